"""The study's steps, for Python."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.data.dataset import Dataset
from robustnets.errors import InputError
from robustnets.hardware import describe
from robustnets.presets import read_defaults, read_preset
from robustnets.study.factory import factory_for
from robustnets.study.plan import Plan
from robustnets.study.replicates import is_sound
from robustnets.study.settings import Settings
from robustnets.study.steps import run_steps
from robustnets.study.workspace import Workspace


def train(
    model: str | Callable[[], nn.Module],
    data: Dataset,
    *,
    replicates: str | Sequence[str] = "both",
    count: int = 3,
    width: float = 1.0,
    recipe: str = "sgd",
    seed: int = 0,
    out: str | os.PathLike[str] = "runs",
    device: str = "auto",
    precision: str = "auto",
    logger: str = "csv",
    progress: bool = True,
    **changes: Any,
) -> list[Path]:
    """Train `count` replicates of each kind, as `robustnets train` does, and return their files, kind by kind.

    Those already under `out` are reused. One that diverged or stayed at chance is named in a warning and left out.

    Args:
        model: `cnn`, `vgg16`, `inception_v3`, or a function that builds your own network.
        replicates: `both` for bootstrap and seed; or one kind, or a list of kinds.
        changes: settings of the recipe, such as `epochs=10`.
    """
    values = read_defaults()
    values |= {"out": out, "seed": seed, "device": str(device), "precision": precision}
    values["data"] = {"name": data.name, "root": None, "train_images": None}
    values["recipe"] = read_preset("recipe", recipe) | changes
    values["logger"] = read_preset("logger", logger)
    values["replicates"] |= {"count": count} | ({} if replicates == "both" else {"kinds": replicates})
    factory = None
    if isinstance(model, str):
        values["model"] = {"name": model, "width": width}
    elif isinstance(model, nn.Module):
        raise InputError("each replicate needs its own initialisation: pass a function that builds the network")
    else:
        factory = factory_for(model)
        values["model"] = {"_target_": factory.name}
    space = Workspace(Settings.parse(values), lambda: data, factory, progress)
    steps = Plan(space).steps("train")
    run_steps(steps, describe(space.device), lambda step: None)
    for step in steps:
        if not is_sound(step):
            warnings.warn(f"{step.label} is left out ({step.record.result['status']}): {step.path}", stacklevel=2)
    return [step.path for step in steps if is_sound(step)]
