"""A replicate or a defense, to and from its file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from robustnets.data import seen
from robustnets.defense.bagged import Bagged
from robustnets.defense.ensemble import RandomEnsemble, stored_settings
from robustnets.defense.settings import MOST_MEMBERS
from robustnets.defense.sources import Source
from robustnets.distribution.laws import CentredLaw, Laws, LayerLaw
from robustnets.errors import InputError
from robustnets.models.architecture import Architecture, architecture_of
from robustnets.models.layers import Normalized
from robustnets.quantities import Checked, Count, Number
from robustnets.storage.checkpoints import LAW_PREFIX, load_weights, read_checkpoint
from robustnets.storage.contents import plain_name
from robustnets.storage.records import Record, write_record
from robustnets.storage.status import warn_if_failed


class _Statistics(Checked):
    mean: list[Number]
    std: list[Annotated[Number, Field(gt=0)]]


class _Held(Checked):
    """The fields of a record's result that say how to build its model."""

    architecture: Architecture | None = None
    dtype: Literal["float16", "bfloat16", "float64"] | None = None
    """Of that architecture's weights, if it is not float32."""
    normalize: _Statistics | None = None
    committee: Annotated[Count, Field(le=MOST_MEMBERS)] | None = None
    defense: dict[str, Any] | None = None
    laws: dict[str, Any] = Field(default_factory=dict)


def load_model(
    file: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    key: str | None = None,
    sources: Sequence[Source] = (),
) -> nn.Module:
    """A replicate or a saved defense, in eval mode. It takes floats in [0, 1].

    Nothing is ever imported by a name in a file, so what is your own is passed in.

    Args:
        model: the network to load the weights into, unless it is one of our architectures.
        key: chooses among several networks in one file, such as `model_ema`.
        sources: your own sources of randomness, where the file is a defense that was saved with some.
    """
    record, tensors = read_checkpoint(file, key)
    if record and record.kind not in ("replicate", "retrained", "defense"):
        raise InputError(f"{file} holds {record.kind}, not a model")
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(LAW_PREFIX)}
    try:
        result = record.result if record else {}
        held = _Held.parse({name: result[name] for name in _Held.model_fields if name in result})
        if held.defense is None and held.laws:
            raise InputError("it holds a defense's laws, but no settings")
        given = sources if isinstance(sources, Sequence) else [sources]
        settings = None if held.defense is None else stored_settings(held.defense, given)
        laws = Laws.from_stored(held.laws, tensors)
        model = _skeleton(held, weights, model)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    load_weights(model, weights, file)
    seen.mark(model, record)
    warn_if_failed(record, file)
    if settings is None:
        return model.eval()
    _require_numbers(tensors, f"{file} cannot be served")
    return RandomEnsemble(model, laws, **dict(settings))


def save_defense(defended: RandomEnsemble | Bagged, file: str | os.PathLike[str]) -> None:
    """Write one file that `load_model` serves with no replicates at hand. No seed is saved.

    What would not load again as the same defense is refused, and nothing is written.
    """
    if not isinstance(defended, nn.Module):
        raise InputError(f"save_defense takes the defense and then the file, not a {type(defended).__name__} first")
    if isinstance(defended, RandomEnsemble):
        if type(defended) is not RandomEnsemble or _has_hooks(defended):
            raise InputError("a file cannot hold a subclass's code or a hook; save the state_dict() of this defense")
        if defended.frozen:
            raise InputError("a file holds no seed: save the defense before freeze(seed), and freeze it after loading")
        if other := next((law for law in defended.laws.values() if type(law) not in (LayerLaw, CentredLaw)), None):
            raise InputError(f"a file holds the laws of fit_laws, and not a {type(other).__name__}")
        stored_settings(defended.settings, defended.sources)
    _require_numbers(defended.state_dict(), "the defense cannot be saved")
    write_model(Path(file).expanduser(), defended, Record("defense", {}))


def write_model(path: Path, model: nn.Module, record: Record) -> None:
    """Write a network or a defense, adding to `record` what `load_model` needs."""
    held: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    context = seen.carried(model) | record.context
    if isinstance(model, RandomEnsemble):
        held["defense"] = model.settings
        held["laws"], tensors = model.laws.to_stored()
        model = model.base
    weights = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
    if isinstance(model, Bagged):
        model.require_alike()
        held["committee"], model = len(model.networks), model.base
    held["architecture"] = architecture_of(model) if record.kind != "defense" or _is_as_built(model) else None
    if held["architecture"] and (dtype := next(model.parameters()).dtype) != torch.float32:
        held["dtype"] = str(dtype).removeprefix("torch.")
    held["normalize"] = model.statistics if isinstance(model, Normalized) else None
    write_record(path, replace(record, result=record.result | held, context=context), weights | tensors)


def _skeleton(held: _Held, weights: Mapping[str, Tensor], model: nn.Module | None) -> nn.Module:
    """The module for the weights. Nothing is built that is larger than the file's own tensors."""
    copies, stored = held.committee or 1, sum(tensor.numel() for tensor in weights.values())

    def require_enough_for(network: nn.Module) -> None:
        if (needed := copies * sum(parameter.numel() for parameter in network.parameters())) > stored:
            raise InputError(f"its record describes {needed:,} weights, and it holds {stored:,}")

    if held.committee and isinstance(model, Bagged):
        model = model.base
    if model is None:
        if held.architecture is None:
            raise InputError("it is not of our architectures: pass the network as model= (or set model._target_)")
        require_enough_for(held.architecture.outline())
        model = held.architecture.build().to(getattr(torch, held.dtype or "float32"))
        model.to(memory_format=torch.channels_last)
    elif held.normalize and not isinstance(model, Normalized):
        model = Normalized(model, held.normalize.mean, held.normalize.std)
    if held.committee is None:
        return model
    require_enough_for(model)
    return Bagged([model] * copies)


def _is_as_built(model: nn.Module) -> bool:
    """Whether it is one of our architectures, with nothing but its weights changed since."""
    if (described := architecture_of(model)) is None or any(map(_has_hooks, model.modules())):
        return False
    built, saved = Architecture(**described).build(), model.state_dict()
    constants = [(name, buffer) for name, buffer in built.named_buffers() if name not in saved]
    return (
        repr(built) == repr(model)
        and built.state_dict().keys() == saved.keys()
        and all(torch.equal(own := model.get_buffer(name), buffer.to(own)) for name, buffer in constants)
    )


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _require_numbers(tensors: Mapping[str, object], consequence: str) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.isnan().any():
            raise InputError(f"{consequence}: {name} {'holds NaN' if isinstance(tensor, Tensor) else 'is no tensor'}")
