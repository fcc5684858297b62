"""Which units of a network can change places without changing its function, and where their weights lie."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustnets.storage.checkpoints import Network
from robustnets.storage.contents import State

CHAIN = "The layers are assumed to feed each other in the order of the state dict, with no skip connections."
LAYER_BY_LAYER = (
    "The layers do not form a chain, so each layer's filters and inputs are matched by themselves, and the "
    "lined-up weights need not make a working network."
)
_USUAL_EPS = 1e-5  # of BatchNorm, which a state dict does not hold
_MOST_COLOURS = 4
_RECENT = 4  # earlier layers tried as the one that feeds a layer
_MOST_INPUTS = 4096  # matched one by one; the assignment takes time cubic in their number


@dataclass(frozen=True, eq=False)
class Slot:
    """Where some units' values lie along one axis of one tensor."""

    name: str
    axis: int
    positions: Tensor
    """(units, positions of each). A channel has several in the linear layer after a flatten."""
    rows: tuple[int, int] | None = None
    """For the inputs of a grouped convolution: the filters that read them."""

    def view(self, state: Mapping[str, Tensor]) -> Tensor:
        return state[self.name] if self.rows is None else state[self.name][slice(*self.rows)]

    def values(self, state: Mapping[str, Tensor]) -> Tensor:
        """(units, positions of each, the layer's other axis, its kernel)."""
        taken = self.view(state).index_select(self.axis, self.positions.flatten()).movedim(self.axis, 0)
        return taken.reshape(*self.positions.shape, taken.shape[1] if taken.ndim > 1 else 1, -1)


@dataclass(frozen=True, eq=False)
class Units:
    """Units that can be put in any order, if all their slots follow."""

    slots: list[Slot]
    are_blocks: bool = False
    """Whether each is a whole group of a grouped convolution or of GroupNorm, with an order of its own inside."""
    fed_by: list[int] | None = None
    """For a layer's inputs that are matched by themselves: the earlier `Units` that they may be."""

    def __len__(self) -> int:
        return len(self.slots[0].positions)

    def reorder(self, state: Mapping[str, Tensor], order: Tensor) -> None:
        """In place, so that unit `order[i]` comes to place `i`. Tensors that `state` lacks are passed over."""
        moved = order != torch.arange(len(order))
        for slot in self.slots if moved.any() else ():
            if slot.name in state:
                view = slot.view(state)
                to, source = (at.flatten().to(view.device) for at in (slot.positions, slot.positions[order]))
                view.index_copy_(slot.axis, to, view.index_select(slot.axis, source))


@dataclass(frozen=True)
class Scaled:
    """The tensors that go with a weight whose filters feed BatchNorm alone, and so may have any length."""

    bias: str | None
    mean: str
    variance: str
    eps: float


@dataclass(frozen=True)
class Wiring:
    units: list[Units]
    """In the order of the forward pass, with blocks first."""
    scaled: dict[str, Scaled] = field(default_factory=dict)
    unaligned: dict[str, str] = field(default_factory=dict)
    """The tensors with hidden units that must stay where they are, and why."""
    assumed: str | None = None
    """None if the wiring was traced and checked."""


def guessed_wiring(network: Network, may_follow: bool = True) -> Wiring:
    """From the shapes of a state dict and their order, for want of a module.

    With `may_follow`, a layer is taken to be fed by the one before it if their shapes fit.
    """
    state = network.tensors
    # A safetensors file sorts its tensors by name, which puts a bias before its weight and 10 before 2.
    places = {name: place for place, name in enumerate(state)}
    is_sorted = any(places.get(re.sub("bias$", "weight", name), place) > place for name, place in places.items())
    if is_sorted:
        state = {name: state[name] for name in sorted(state, key=_as_numbered)}
    layers = [name for name, tensor in state.items() if tensor.ndim > 1 and name in network.parameters]
    before = dict(zip(layers[1:], layers, strict=False))
    spans = {name: _span(state[earlier], state[name]) * may_follow for name, earlier in before.items()}
    is_chain = all(spans.values())
    rows = {name: [_whole(name, 0, len(state[name]))] for name in layers}
    columns = {name: [_whole(name, 1, state[name].shape[1])] for name in layers}
    scaled: dict[str, Scaled] = {}
    unaligned = {}
    for name, previous, following in _vectors(state, layers):
        as_long = [layer for layer in layers if len(state[layer]) == len(state[name])]
        if is_sorted and previous not in as_long and len(as_long) == 1:
            previous = as_long[0]
        if previous in as_long:
            rows[previous].append(_whole(name, 0, len(state[name])))
            if name.endswith("running_var") and previous in network.feeds_batch_norm and not is_sorted:
                bias = previous.removesuffix("weight") + "bias"
                mean = name.removesuffix("var") + "mean"
                scaled.setdefault(previous, Scaled(bias if bias in state else None, mean, name, _USUAL_EPS))
        elif following and len(state[name]) == state[following].shape[1]:
            span = spans.get(following, 0)
            slots = rows[previous] if previous and (span > 1 or is_chain) else columns[following]
            slots.append(_whole(name, 0, len(state[name]), span or 1))
        elif name in network.parameters:
            unaligned[name] = "its length fits neither of the layers beside it"
    for name, span in spans.items():
        if is_chain or span > 1:
            rows[before[name]].append(_whole(name, 1, state[name].shape[1], span))
            del columns[name]

    seeing = [name for name in layers if _may_read_colours(state, name, layers)]
    seeing += [] if is_sorted and seeing and not is_chain else layers[:1]
    units: list[Units] = []
    for name in layers:
        # The last layer's rows are the classes, unless it looks like the end of a bare feature extractor.
        gives_classes = name == layers[-1] and name not in scaled and (state[name].ndim == 2 or len(rows[name]) > 1)
        width = state[name].shape[1]
        if is_sorted and not is_chain:  # any layer may then be the last
            gives_classes = state[name].ndim == 2 and all(state[one].shape[1] != len(state[name]) for one in layers)
        if name in columns and name not in seeing:
            if width > _MOST_INPUTS:
                unaligned[name] = "what feeds it is unknown, and it has too many inputs to match one by one"
            else:
                alike = [number for number, one in enumerate(units) if len(one) == width and one.fed_by is None]
                units.append(Units(columns[name], fed_by=None if gives_classes else alike[-_RECENT:]))
        if not gives_classes:
            units.append(Units(rows[name]))
    return Wiring(units, scaled, unaligned, None if len(layers) < 2 else CHAIN if is_chain else LAYER_BY_LAYER)


def _span(earlier: Tensor, later: Tensor) -> int:
    """How many inputs of `later` each unit of `earlier` would feed: 1, a flattened square's pixels, or 0 for none."""
    span, rest = divmod(later.shape[1], len(earlier))
    is_flattened = later.ndim == 2 and (earlier.ndim == 3 or (earlier.ndim == 4 and math.isqrt(span) ** 2 == span))
    return span if not rest and (span == 1 or is_flattened) else 0


def _may_read_colours(state: State, name: str, layers: list[str]) -> bool:
    width = state[name].shape[1]
    return width <= _MOST_COLOURS and all(len(state[one]) != width for one in layers)


def _vectors(state: State, layers: list[str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Each bias or statistic, with the layers before and after it."""
    beside, passed = [None, *layers, None], 0
    for name, tensor in state.items():
        passed += name == beside[passed + 1]
        if tensor.ndim == 1 and len(tensor) > 1:
            yield name, beside[passed], beside[passed + 1]


def _as_numbered(name: str) -> tuple[str, bool]:
    """A key for sorting: layers by their numbers, and each one's weight first."""
    layer, _, own = name.rpartition(".")
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), layer), own != "weight"


def _whole(name: str, axis: int, size: int, span: int = 1) -> Slot:
    return Slot(name, axis, torch.arange(size).view(-1, span))
