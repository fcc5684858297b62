"""Whether a network can be served in bfloat16, and how narrow a lead is then too narrow to trust.

It is tried on made-up images, so that an answer never depends on what was served before it, or beside it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.defense.fusing import Awaiting, Chains
from robustnets.defense.rounding import Rounded, Rounding
from robustnets.hardware import has_fast_bf16
from robustnets.outputs import logits_in

# A lead within so many typical rounding errors is in doubt. Near a boundary a real image's error is up to twice the
# made-up ones', and has long tails: with 4, up to one barely fooling image in 300 changed its label.
_ERRORS = 6.5
_TRIED = 16  # images, which give the typical error to within a fifth
_COARSEST = 0.025  # of the typical lead: a larger error leaves too many images in doubt. Ours have at most 0.016.
# InstanceNorm magnifies the rounding of a faint image without limit. So some images are tried with this share of their
# contrast, and may then err only so many times as much. Our networks err less on them.
_FAINT, _MOST_MAGNIFIED = 1 / 16, 3


class Trials:
    """One network's trials in bfloat16, for each size of image. They are made again when its tensors change."""

    def __init__(self) -> None:
        self._made: dict[torch.Size, tuple[_Snapshot, Rounding] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Trials, ()  # a copy's tensors have other ids

    def passed(self, network: nn.Module, images: Tensor) -> Rounding | None:
        """None if such images are to be served in float32."""
        if not (images.is_cpu and images.ndim == 4 and images.dtype is torch.float32 and has_fast_bf16(images.device)):
            return None
        if torch.is_autocast_enabled("cpu") or not torch._C._get_mkldnn_enabled():  # without which it is emulated
            return None
        if (tensors := _unhooked_tensors(network)) is None:
            return None
        made = self._made.get(shape := images.shape[1:])
        if shape not in self._made or (made and not made[0].matches(tensors)):
            made = self._made[shape] = _tried(network, tensors, shape)
        return made[1] if made and made[1].doubt < torch.inf else None


class _Snapshot:
    """Some tensors' values. A tensor's version would miss what is written through its `.data`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._places = tensors, _places(tensors)  # while they are held, no others get their ids
        self._values = [(values := one.detach().numpy(), values.copy("K")) for one in tensors]

    def matches(self, tensors: list[Tensor]) -> bool:
        return _places(tensors) == self._places and all((now == then).all() for now, then in self._values)


def typical_lead(logits: Tensor) -> Tensor:
    """(N,): the root mean square of one class's lead over another, in logits (members, classes, N)."""
    return (2 * logits.var(1).mean(0)).sqrt()


def _places(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(one), one.data_ptr()) for one in tensors]


def _unhooked_tensors(network: nn.Module) -> list[Tensor] | None:
    """Its parameters and buffers; or None if it has hooks, which are owed the true activations."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None
    modules, tensors = [network], []
    for module in modules:  # `parameters` takes several times as long
        if module._forward_hooks or module._forward_pre_hooks:
            return None
        modules += [part for part in module._modules.values() if part is not None]
        tensors += [one for one in (*module._parameters.values(), *module._buffers.values()) if one is not None]
    return tensors


def _tried(network: nn.Module, tensors: list[Tensor], shape: torch.Size) -> tuple[_Snapshot, Rounding] | None:
    """None if it fails in bfloat16, or writes or keeps tensors of its own, as it then would with any weights."""
    with torch.random.fork_rng([]), suppress(Exception):
        snapshot, vivid = _Snapshot(tensors), _made_up(shape)
        faint = 0.6 + _FAINT * (vivid[: _TRIED // 4] - 0.5)
        with Chains() as chains:
            network(vivid[:1].clone())
        exact, exact_faint = (logits_in(network(images.clone()))[..., None] for images in (vivid, faint))
        if not snapshot.matches(tensors):
            return None
        own = set(map(id, tensors))
        # A scripted layer reads its input out of sight, and fails on one that is awaited.
        for fused in ({weight: chain for weight, chain in chains.found.items() if weight in own}, {}):
            rounding = Rounding(fused, own)
            with suppress(Exception):
                error, error_faint = (
                    _error(network, vivid, exact, rounding),
                    _error(network, faint, exact_faint, rounding),
                )
                # With no error at all, these images have not reached its convolutions.
                if 0 < error < _COARSEST * typical_lead(exact) and error_faint < _MOST_MAGNIFIED * error:
                    rounding.doubt = _ERRORS * error
                return snapshot, rounding
    return None


def _error(network: nn.Module, images: Tensor, exact: Tensor, rounding: Rounding) -> float:
    """How far rounding typically moves a lead in the logits `exact` (images, classes, 1)."""
    given = images.clone()
    with _keeping_nothing(network), Rounded({}, given, rounding):
        rounded = logits_in(network(given))[..., None]
    return typical_lead(rounded - exact).item()


@contextmanager
def _keeping_nothing(network: nn.Module) -> Iterator[None]:
    """Undoes, and fails on, a pass that leaves a tensor on a layer: a buffer cast to the inputs' type, or features."""
    places = [(one, dict(one)) for layer in network.modules() for one in (vars(layer), layer._buffers)]
    try:
        yield
    finally:
        changed = [
            (place, before)
            for place, before in places
            if any(isinstance(one, Tensor | Awaiting) and one is not before.get(name) for name, one in place.items())
        ]
        for place, before in changed:
            for name in place.keys() - before.keys():
                del place[name]
            place.update(before)
    if changed:
        raise TypeError("the network would keep rounded values")


def _made_up(shape: torch.Size) -> Tensor:
    """Blotches of every size, the larger the stronger, as photographs have."""
    generator, (channels, *grid) = torch.Generator().manual_seed(0), shape
    images = torch.full((_TRIED, *shape), 0.5, dtype=torch.float32, device="cpu")
    for side in (2**power for power in range(1, max(grid).bit_length())):
        blotches = torch.randn(_TRIED, channels, side, side, generator=generator, dtype=images.dtype, device="cpu")
        images += functional.interpolate(blotches, grid, mode="bilinear") * 0.3 / side**0.5
    return images.clamp_(0, 1)
