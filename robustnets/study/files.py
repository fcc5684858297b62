"""Judging several checkpoints in one command: each as if it were the only one, and all checked before any work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.files import load_model
from robustnets.errors import InputError
from robustnets.study.job import Job
from robustnets.study.settings import NormalizeSettings
from robustnets.study.steps import Step
from robustnets.study.workspace import Workspace, shared_dataset


def for_each_file(job: Job, steps_of: Callable[[Workspace], Iterable[Step[Any]]]) -> list[Step[Any]]:
    """A file that cannot be judged is named, with the others that cannot."""
    if callable(job.own_data):
        job = replace(job, own_data=cache(job.own_data))
        job.own_data()  # type: ignore[misc, operator]
    elif job.own_data is None:
        shared_dataset(job.settings.data)  # a fault of the data, or of the model's code, is no file's
    if job.own_model is not None:
        Workspace(job).build(0)
    steps: list[Step[Any]] = []
    faults: dict[Path, str] = {}
    for file in map(Path, job.settings.checkpoint):
        try:
            steps += steps_of(_workspace_for(job, file))
        except InputError as error:
            faults[file] = str(error) if str(file) in str(error) else f"{file}: {error}"
    if faults:
        first, *others = faults
        listed = ", ".join(map(str, others[:3])) + f" and {len(others) - 3} more" * (len(others) > 3)
        further = f" These cannot be judged either: {listed}" * bool(others)
        raise InputError(f"{faults[first]}\nNothing was attacked.{further}")
    return steps


def _workspace_for(job: Job, file: Path) -> Workspace:
    """A file that does not fit the user's model may be one of ours, which rebuilds itself."""
    job = replace(job, settings=job.settings.model_copy(update={"checkpoint": [file]}))
    space = Workspace(job)
    try:
        network = space.checkpoints[0].load()
    except InputError as error:
        try:
            network = load_model(file, key=job.settings.checkpoint_key)
        except InputError:
            raise error from None
        settings = job.settings.model_copy(update={"normalize": NormalizeSettings()})
        space = Workspace(replace(job, settings=settings, own_model=None))
    _require_numbers(network)
    return space


def _require_numbers(network: nn.Module) -> None:
    for name, weight in network.named_parameters():
        if weight.isnan().any():
            raise InputError(f"{name} holds NaN, as after a training that diverged; leave this file out")
