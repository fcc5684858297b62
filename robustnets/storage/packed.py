"""The weights that torch's quantised layers pack into tuples and script objects, under their layers' names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from robustnets.storage.pickles import Inert

_PACKED = re.compile(r"(^|\.)_packed_params(\._packed_params|\._packed_weight)?$|(?<=\d)\.param$")
_DEEPEST = 7  # levels; a recurrent layer has its weights six down
_WIDEST = 5  # and among the first five items of each


def with_packed_opened(held: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """`fc._packed_params._packed_params` becomes `fc.weight` and `fc.bias`."""
    if not any(isinstance(key, str) and _PACKED.search(key) for key in held):
        return held
    opened = {}
    for key, value in held.items():
        layers = list(_layers(value, _DEEPEST, set())) if isinstance(key, str) and _PACKED.search(key) else []
        if not layers:
            opened[key] = value
        for number, tensors in enumerate(layers):
            for role, tensor in zip(("weight", "bias"), tensors, strict=False):
                opened[f"{_PACKED.sub('', key)}.{role}{number if layers[1:] else ''}".lstrip(".")] = tensor
    return opened


def is_packed(attribute: object) -> bool:
    """Whether an attribute of a pickled module is the script object in which it keeps quantised weights."""
    return isinstance(attribute, Inert) and attribute.name.endswith(" ScriptObject")


def _layers(value: object, depth: int, seen: set[int]) -> Iterator[list[Any]]:
    """Each weight, with its bias if it has one."""
    if isinstance(value, Inert) and id(value) not in seen:
        seen.add(id(value))
        value = value.given["state"]
    elif isinstance(value, torch.ScriptObject):
        value = value.__getstate__()
    if isinstance(value, Tensor) and value.ndim > 1:
        yield [value]
    elif isinstance(value, list | tuple) and value and depth:
        if isinstance(value[0], Tensor) and value[0].ndim > 1:
            yield list(value[:2])
        else:
            for part in value[:_WIDEST]:
                yield from _layers(part, depth - 1, seen)
