"""Sources as plain data, and back. Only our own are ever built from a name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from robustnets.defense.settings import MOST_SOURCES
from robustnets.defense.sources import InputNoise, Mirror, RedrawnWeights, Shift, Source, WeightNoise
from robustnets.errors import InputError, require_choice
from robustnets.quantities import Checked
from robustnets.storage.records import content_hash

_OURS: dict[str, Any] = {kind.__name__: kind for kind in (RedrawnWeights, WeightNoise, InputNoise, Shift, Mirror)}


class _Description(Checked):
    name: str
    arguments: dict[str, Any]
    built_in: bool


class _Stored(Checked):
    sources: Annotated[list[_Description], Field(max_length=MOST_SOURCES)]


def describe(source: Source) -> dict[str, Any]:
    """Its class's name, and its arguments: a dataclass's fields, or else its public attributes."""
    kind = type(source)
    names = [field.name for field in fields(source)] if is_dataclass(source) else getattr(source, "__dict__", ())
    arguments = {name: getattr(source, name) for name in names if not name.startswith("_")}
    if isinstance(source, nn.Module):
        del arguments["training"]
        arguments |= source.state_dict()
    plain = json.loads(json.dumps(arguments, default=_plain))
    return {"name": kind.__name__, "arguments": plain, "built_in": kind in _OURS.values()}


def restore(described: object, given: Sequence[Source]) -> list[Source]:
    """The sources that were described. A user's must be among those `given`, with the same arguments."""
    offered = [(describe(source), source) for source in given]
    sources = []
    for one in _Stored.parse({"sources": described}, "defense").model_dump()["sources"]:
        if one["built_in"]:
            require_choice("source", one["name"], _OURS)
            if one["arguments"].keys() != {field.name for field in fields(_OURS[one["name"]])}:
                raise InputError(f"{_shown(one)} does not have that source's arguments")
            sources.append(_OURS[one["name"]](**one["arguments"]))
        elif matches := [source for description, source in offered if description == one]:
            sources.append(matches[0])
        else:
            instead = f", not {', '.join(_shown(description) for description, _ in offered)}" if given else ""
            raise InputError(
                f"the defense draws from {_shown(one)}{instead}: pass that in sources= (or set defense.source._target_)"
            )
    return sources


def _shown(description: Mapping[str, Any]) -> str:
    return f"{description['name']}({', '.join(f'{key}={value!r}' for key, value in description['arguments'].items())})"


def _plain(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        return "tensor " + content_hash(None, {"": torch.as_tensor(value)})[:16]
    return list(value) if isinstance(value, Sequence) else getattr(value, "__name__", type(value).__name__)
