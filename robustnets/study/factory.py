"""A user's own architecture, and a fingerprint of it."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from robustnets.errors import InputError
from robustnets.seeds import all_seeded
from robustnets.storage.records import content_hash


@dataclass(frozen=True)
class Factory:
    build: Callable[[], nn.Module]
    name: str
    code: str
    """A hash of the code and the structure behind it, so that an edited network never reuses a result."""


def factory_for(build: Callable[[], nn.Module], target: Any = None) -> Factory:
    """`target` is the class or function that `build` calls, where that is known."""
    with all_seeded(0, torch.device("cpu")):
        network = build()
    if not isinstance(network, nn.Module):
        raise InputError(f"the model's target must give a torch.nn.Module, not a {type(network).__name__}")
    sources = {_source(maker) for maker in {target or build, *map(type, network.modules())}}
    # Plain attributes, such as a noise level, are in neither the structure nor the source.
    options = [
        {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
        for module in network.modules()
    ]
    shapes = {name: tuple(tensor.shape) for name, tensor in network.named_parameters() if not is_lazy(tensor)}
    structure = re.sub(r"0x[0-9a-f]+", "", repr(network))
    name = getattr(target, "__name__", type(network).__name__)
    return Factory(build, name, content_hash([sorted(sources), options, shapes, structure])[:12])


def _source(maker: Any) -> str:
    """Its whole module, where helpers may live; but of a script or notebook, only its own code."""
    home = getattr(maker, "__module__", None) or "torch"
    if home.partition(".")[0] in ("torch", "robustnets", "functools"):
        return ""
    if home != "__main__":
        with suppress(OSError, TypeError, KeyError):
            return inspect.getsource(sys.modules[home])
    functions = vars(maker).values() if inspect.isclass(maker) else [maker]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return repr([(code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]) for code in codes])
