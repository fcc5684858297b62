"""A replicate or a defense, to and from its file."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.defense.committee import Committee
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.distribution.laws import Laws
from robustnets.errors import InputError
from robustnets.models.architecture import Architecture, architecture_of
from robustnets.models.layers import Normalized
from robustnets.storage.checkpoints import LAW_PREFIX, load_weights, plain_name, read_checkpoint
from robustnets.storage.records import Record, write_record


def load_model(file: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """A replicate or a saved defense, in eval mode. It takes floats in [0, 1].

    Our architectures rebuild themselves. For any other, and for other people's checkpoints, pass a `model`
    to load the weights into: nothing is ever imported by a name in a file.
    """
    record, tensors = read_checkpoint(file)
    if record and record.kind not in ("replicate", "retrained", "defense"):
        raise InputError(f"{file} holds {record.kind}, not a model")
    held = record.result if record else {}
    if model is None:
        if not held.get("architecture"):
            raise InputError(f"{file} is not of our architectures: pass the network as model= (or set model._target_)")
        model = Architecture(**held["architecture"]).build()
        model.to(memory_format=torch.channels_last)
    elif held.get("normalize") and not isinstance(model, Normalized):
        model = Normalized(model, **held["normalize"])
    if "committee" in held:
        model = Committee(copy.deepcopy(model) for _ in range(held["committee"]))
    load_weights(model, {name: tensor for name, tensor in tensors.items() if not name.startswith(LAW_PREFIX)}, file)
    if "defense" in held:
        return RandomEnsemble(model, Laws.from_stored(held["laws"], tensors), **held["defense"])
    return model.eval()


def save_defense(defended: RandomEnsemble, file: str | os.PathLike[str]) -> None:
    """Write one file that `load_model` serves with no replicates at hand. No seed is saved."""
    write_model(Path(file), defended, Record("defense", {}))


def write_model(path: Path, model: nn.Module, record: Record) -> None:
    """Write a network or a defense, adding to `record` what `load_model` needs."""
    held: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    if isinstance(model, RandomEnsemble):
        held["defense"] = model.settings
        held["laws"], tensors = Laws(model.drawing.laws).to_stored()
        model = model.base
    weights = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
    if isinstance(model, Committee):
        held["committee"], model = len(model.networks), model.base
    held["architecture"] = architecture_of(model)
    held["normalize"] = model.statistics if isinstance(model, Normalized) else None
    write_record(path, replace(record, result=record.result | held), weights | tensors)
