"""Reading weights from our files and other people's, without running their code."""

import argparse
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from robustnets.errors import InputError, first_line
from robustnets.storage.records import Record, read_header, read_record

Weights = str | os.PathLike[str] | nn.Module | Mapping[str, Tensor]
"""A network: a checkpoint file, a module or a state dict."""

LAW_PREFIX = "law/"
"""In a defense's file, the tensors that belong to its laws."""

_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights")
_NUMPY_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [  # plain data that training scripts often save beside their weights
    argparse.Namespace,
    TorchVersion,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name under NumPy 1
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]
_WRAPPERS = ("module", "_orig_mod")
_STATISTICS = ("running_mean", "running_var")


def read_checkpoint(file: str | os.PathLike[str]) -> tuple[Record | None, dict[str, Tensor]]:
    """A file's record, if it is ours, and its state dict on the CPU."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"no such checkpoint: {path}")
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
    if is_safetensors or path.suffix == ".safetensors":
        if read_header(path):
            return read_record(path)
        return None, _unwrapped(_in_natural_order(safetensors.torch.load_file(path)))
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a broken pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading them could run code. If you trust it, convert it:\n"
                "  load it with torch.load(file, weights_only=False), and torch.save only its state dict"
            ) from None
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error)[:80]})"
        raise InputError(f"{path} is damaged or is not a checkpoint{cause}") from None
    if state := _find_state(content):
        return None, _unwrapped(state)
    raise InputError(f"{path} holds no state dict, at its top or under any of: {', '.join(_NESTS)}")


@dataclass(frozen=True)
class Network:
    parameters: dict[str, Tensor]
    """The learned floating-point tensors, in the network's order."""
    feeds_batch_norm: set[str]
    """The weights that BatchNorm directly follows."""
    record: Record | None


def read_network(source: Weights) -> Network:
    record, learned = None, None
    if isinstance(source, nn.Module):
        state, learned = _unwrapped(source.state_dict()), _unwrapped(dict(source.named_parameters()))
    elif isinstance(source, Mapping):
        state = _unwrapped(_find_state(source))
    elif isinstance(source, str | os.PathLike):
        record, state = read_checkpoint(source)
    else:
        raise InputError(f"a replicate is a file, a module or a state dict, not {type(source).__name__}")
    parameters = {
        name: tensor.detach()
        for name, tensor in (learned or state).items()
        if tensor.is_floating_point()
        and tensor.numel()
        and not name.endswith(_STATISTICS)
        and not name.startswith(LAW_PREFIX)
    }
    feeding, layer = set(), None
    for name, tensor in state.items():
        if tensor.ndim > 1:
            layer = name
        elif layer and name.endswith("running_var") and tensor.shape == state[layer].shape[:1]:
            feeding.add(layer)
    return Network(parameters, feeding, record)


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor of `model` from `state`, which may name them under one more prefix (`model.`)."""
    own = {plain_name(name): name for name in model.state_dict()}
    given = _unwrapped(state)
    first = next(iter(own), "")
    prefixes = [name.removesuffix(first) for name in given if f".{name}".endswith(f".{first}")]
    complete = [p for p in prefixes if all(p + name in given or "num_batches" in name for name in own)]
    if len(complete) > 1 and "" not in complete:
        raise InputError(f"{source} holds several such networks, under {' and '.join(complete)}; save one")
    prefix = min(complete, key=len, default="")
    chosen = {name.removeprefix(prefix): tensor for name, tensor in given.items() if name.startswith(prefix)}
    try:
        model.load_state_dict({own.get(name, name): tensor for name, tensor in chosen.items()})
    except RuntimeError as error:
        cause = str(error).split("\n")[1].strip()
        raise InputError(f"{source} does not fit {type(model).__name__}: {cause[:200]}") from None


def plain_name(name: str) -> str:
    """A tensor's name without what DataParallel and torch.compile put before it."""
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return ".".join(part for part in parts if part != "_orig_mod")


def _unwrapped(state: Mapping[str, object]) -> dict[str, Tensor]:
    return {plain_name(str(name)): value for name, value in state.items() if isinstance(value, Tensor)}


def _find_state(content: object) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {}
    for nest in _NESTS:
        if state := _find_state(content.get(nest)):
            return state
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def _in_natural_order(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A foreign safetensors file has lost the layers' order; at least put `layer2` before `layer10`."""
    return dict(sorted(state.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(9), item[0])))
