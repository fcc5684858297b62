"""Lining a network's units up with a reference's.

Hidden units can be permuted without changing a network's function, so replicates hold like filters in different places.
This undoes that by weight matching: a linear assignment for one set of units at a time, until none moves (Ainsworth et
al., 2023, Git Re-Basin, https://arxiv.org/abs/2209.04836).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robustnets.distribution.wiring import Slot, Units, Wiring
from robustnets.storage.checkpoints import Network
from robustnets.storage.contents import State

Orders = list[Tensor]
"""For each of a wiring's `units`: which unit comes to each place."""

_SWEEPS = 3  # through the network; the first decides most, and each costs as much again
_VECTOR_WEIGHT = 0.2  # a bias or a norm's scale counts as this much, beside a whole filter of length 1


class Aligner:
    """Matches networks to one reference."""

    def __init__(self, reference: Network, wiring: Wiring) -> None:
        held = reference.tensors
        self.reference, self.wiring = reference, wiring
        self._units = [replace(one, slots=[slot for slot in one.slots if slot.name in held]) for one in wiring.units]
        self._lengths = {name: _lengths(held[name]) for name in wiring.scaled if name in reference.parameters}
        self._weights: dict[str, tuple[Tensor | float, Tensor]] = {}
        for name, tensor in self._directions(reference.parameters).items():
            centre = tensor.mean() if tensor.ndim < 2 else 0.0
            typical = (tensor - centre).norm() / math.sqrt(len(tensor) if tensor.ndim else 1)
            self._weights[name] = (
                centre,
                (1 / typical).nan_to_num(posinf=0) * (1 if tensor.ndim > 1 else _VECTOR_WEIGHT),
            )
        self._wanted = self._comparable(reference.parameters)
        self._prints = [_fingerprints(one, held) for one in self._units]

    def match(self, network: Network) -> tuple[Orders, dict[str, float]]:
        """The best orders found, and then each weight matrix's or kernel's cosine with the reference's."""
        ours, held = self._comparable(network.parameters), network.tensors
        if any(one.are_blocks for one in self._units):
            held = {name: tensor.clone() for name, tensor in held.items()}
        orders = [torch.arange(len(one)) for one in self._units]
        twins = []
        for number, one in enumerate(self._units):
            twins.append(self._prints[number][:, None] == _fingerprints(one, held))
            orders[number] = self._first_order(number, ours, orders, twins[number])
            one.reorder(ours, orders[number])
            if one.are_blocks:
                one.reorder(held, orders[number])
        for _ in range(1, _SWEEPS):
            has_moved = False
            for number, one in enumerate(self._units):
                if not one.are_blocks:
                    order = _assign(self._likeness(one, ours), twins[number][:, orders[number]])
                    one.reorder(ours, order)
                    orders[number] = orders[number][order]
                    has_moved |= bool((order != torch.arange(len(one))).any())
            if not has_moved:
                break
        return orders, {name: _cosine(one, self._wanted[name]) for name, one in ours.items() if one.ndim > 1}

    def apply(self, tensors: Mapping[str, Tensor], orders: Sequence[Tensor], rescale: bool = False) -> State:
        """Copies of some or all of a network's tensors, on the CPU, with their units in these orders.

        With `rescale`, a filter that feeds BatchNorm gets the length of its match, and the statistics follow.
        """
        state = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        for one, order in zip(self._units, orders, strict=True):
            one.reorder(state, order)
        for name in self._lengths.keys() & state.keys() if rescale else ():
            scaled, own, wanted = self.wiring.scaled[name], _lengths(state[name]), self._lengths[name]
            stretch = torch.where((own > 0) & (wanted > 0), wanted / own, 1)
            state[name] = state[name] * stretch
            for other in {scaled.bias, scaled.mean} & state.keys():
                state[str(other)] = state[str(other)] * stretch.flatten()
            if scaled.variance in state:
                state[scaled.variance] = (state[scaled.variance] + scaled.eps) * stretch.flatten() ** 2 - scaled.eps
        return state

    def _first_order(self, number: int, ours: State, orders: Orders, twins: Tensor) -> Tensor:
        """Before later units are in order, their weights count only by what no order of theirs changes."""
        one = self._units[number]
        order = _assign(self._likeness(one, ours, self._units[number:]), twins)
        if one.fed_by is None or twins.any(1).all():
            return order

        def fit(inputs: Tensor) -> float:
            """How well the layer's filters would then match."""
            name = one.slots[0].name
            likeness = self._wanted[name].flatten(1) @ ours[name][:, inputs].flatten(1).T
            return likeness[torch.arange(len(likeness)), _assign(likeness)].sum().item()

        return max([order, torch.arange(len(one)), *(orders[earlier] for earlier in one.fed_by)], key=fit)

    def _likeness(self, units: Units, ours: State, pending: Sequence[Units] = ()) -> Tensor:
        """(the reference's units, ours): larger for closer weights."""
        unsettled = {(slot.name, slot.axis) for one in pending for slot in one.slots}
        total = torch.zeros(len(units), len(units), dtype=torch.float64)
        for slot in units.slots:
            if slot.name in ours and not (units.are_blocks and slot.axis):
                sides = [slot.values(side) for side in (self._wanted, ours)]
                if any((slot.name, axis) in unsettled for axis in range(ours[slot.name].ndim) if axis != slot.axis):
                    sides = [_in_any_order(side) for side in sides]
                total += _block_likeness(*sides) if units.are_blocks else sides[0].flatten(1) @ sides[1].flatten(1).T
        return total

    def _directions(self, parameters: State) -> State:
        """In float32, without the lengths of filters that feed BatchNorm."""
        state = {name: tensor.detach().to("cpu", torch.float32) for name, tensor in parameters.items()}
        for name in self._lengths:
            lengths = _lengths(state[name]).clamp(min=1e-20)
            state[name] = state[name] / lengths
            if (bias := self.wiring.scaled[name].bias) in state:  # BatchNorm takes it away again
                state[str(bias)] = torch.zeros_like(state[str(bias)])
        return state

    def _comparable(self, parameters: State) -> State:
        """On a scale at which every layer has an equal say."""
        return {
            name: (tensor - self._weights[name][0]).mul_(self._weights[name][1]).contiguous()
            for name, tensor in self._directions(parameters).items()
        }


def scrambled(network: Network, generator: torch.Generator) -> Network:
    """The null: the same kernels and weights on each input, dealt out at random to the layer's units.

    Each layer keeps its law, and each kernel its shape, but no unit is any longer one that training made.
    """
    dealt = {}
    for name, tensor in network.parameters.items():
        tensor = tensor.detach().cpu()
        if tensor.ndim:
            order = torch.rand(tensor.shape[:2], generator=generator).argsort(0)
            tensor = tensor[order] if tensor.ndim == 1 else tensor[order, torch.arange(tensor.shape[1])]
        dealt[name] = tensor
    return replace(network, parameters=dealt, tensors=network.tensors | dealt)


def checksums(values: Tensor) -> Tensor:
    """For each row, a number that depends on every bit of its values, and not on their order."""
    bits = values.detach().to("cpu", torch.float32).flatten(1).contiguous().view(torch.int32)
    mixed = (bits >> 16).bitwise_xor_(bits)  # a plain sum of 16-bit weights has so few values that rows share them
    return mixed.mul_(mixed + 1).sum(1)


def _fingerprints(units: Units, state: State) -> Tensor:
    """Equal for units with the very same values. These are paired first, as rounding hides a nearly dead unit."""
    total = torch.zeros(len(units), dtype=torch.int64)
    for slot in units.slots:
        total = total * 31 + _checksums_of(slot, state)
    return total


def _checksums_of(slot: Slot, state: State) -> Tensor:
    view = slot.view(state)
    return checksums(view.movedim(slot.axis, 0)[..., None])[slot.positions].sum(1)


def _in_any_order(values: Tensor) -> Tensor:
    """Sums and lengths over the layer's other axis. Their distance is at most that of the weights in any order."""
    return torch.stack([values.sum(2) / math.sqrt(values.shape[2]), values.square().sum(2).sqrt()], 2).double()


def _block_likeness(theirs: Tensor, ours: Tensor) -> Tensor:
    """Less the squared distance from each member of their block to the nearest in ours."""
    blocks, members = theirs.shape[:2]
    distances = torch.cdist(theirs.reshape(blocks * members, -1), ours.reshape(blocks * members, -1))
    return -distances.square().view(blocks, members, blocks, members).amin(3).sum(1)


def _assign(likeness: Tensor, twins: Tensor | None = None) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    # Taking off the means changes no assignment, and makes the solver quicker.
    likeness = likeness.double() - likeness.mean(0) - likeness.mean(1, keepdim=True)
    if twins is not None:
        likeness += twins * (4 * likeness.abs().max() + 1)
    return torch.from_numpy(linear_sum_assignment(likeness.numpy(), maximize=True)[1])


def _lengths(weight: Tensor) -> Tensor:
    lengths = weight.detach().to("cpu", torch.float32).flatten(1).norm(dim=1)
    return lengths.view(-1, *[1] * (weight.ndim - 1))


def _cosine(first: Tensor, second: Tensor) -> float:
    squares = first.square().sum().item() * second.square().sum().item()
    return (first * second).sum().item() / math.sqrt(squares) if squares else float(torch.equal(first, second))
