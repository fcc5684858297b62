"""From what a forward pass ties together, to the units that can change places.

Positions that are joined make one unit. Two units can change places if neither is held, and each has as many positions
as the other in every tensor and in every operation's result.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustnets.distribution.wiring import Slot, Units

ANYWHERE = 0
"""The label of a value that suits every unit alike, such as a zero of padding."""
GIVEN = "given"
"""The reason that holds what has one order in all replicates anyway: the image, the classes, places in a kernel."""
CONSTANT = "it is tied to a constant that differs between units"

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class _Axis:
    name: str
    axis: int
    rows: tuple[int, int] | None = None


class Ties:
    def __init__(self) -> None:
        self._count = ANYWHERE + 1
        self._axes: dict[_Axis, Tensor] = {}
        self._held: dict[str, Tensor] = {}
        self._pairs: list[Tensor] = []
        self._marks: list[Tensor] = []
        self._groups: list[Tensor] = []

    def axes(self, name: str, shape: Sequence[int]) -> list[Tensor]:
        """The labels along each axis of a weight."""
        return [self._along(_Axis(name, axis), size) for axis, size in enumerate(shape)]

    def grouped_inputs(self, name: str, shape: Sequence[int], groups: int) -> Tensor:
        """(groups, inputs of each), for the weight of a grouped convolution."""
        step = shape[0] // groups
        return torch.stack([self._along(_Axis(name, 1, (at, at + step)), shape[1]) for at in range(0, shape[0], step)])

    def held(self, reason: str) -> Tensor:
        """A label that holds in place whatever is joined with it."""
        if reason not in self._held:
            self._held[reason] = self._new(1)[0]
        return self._held[reason]

    def are_given(self, labels: Tensor) -> bool:
        """Whether they stem from the image and from constants alone."""
        return set(labels.unique().tolist()) <= {ANYWHERE, int(self.held(GIVEN)), int(self.held(CONSTANT))}

    def join(self, first: Tensor, second: Tensor) -> None:
        pairs = torch.stack(torch.broadcast_tensors(first, second)).view(2, -1)
        self._pairs.append(pairs[:, (pairs[0] != pairs[1]) & (pairs != ANYWHERE).all(0)])

    def merged(self, labels: Tensor, dims: Iterable[int]) -> Tensor:
        """One label for all those along `dims`, which are joined."""
        self.join(one := labels.amax(list(dims), keepdim=True), labels)
        return one

    def mark(self, labels: Tensor) -> None:
        """These went through an operation, which sets them apart from units that did not."""
        self._marks.append(labels.flatten())

    def group(self, labels: Tensor) -> None:
        """(groups, members): members change places within a group, and groups as wholes."""
        self._groups.append(labels)

    def resolve(self) -> tuple[list[Units], dict[str, str | None]]:
        """The units; and for each tensor that was used, why some of its hidden units stay in place, or None."""
        tensors: dict[tuple[str, int], list[Tensor]] = {}
        for axis, labels in self._axes.items():
            tensors.setdefault((axis.name, axis.axis), []).append(labels)
        marks = [*self._marks, *map(torch.cat, tensors.values())]
        unit_of, reasons = self._components(self._pairs)
        units = list(self._alike(unit_of, reasons, marks + [row for labels in self._groups for row in labels]))
        if self._groups:
            whole = [torch.stack([labels[:, :1].expand_as(labels), labels]).view(2, -1) for labels in self._groups]
            units = [*self._alike(*self._components(self._pairs + whole), marks, are_blocks=True), *units]

        moving = {(slot.name, slot.axis) for one in units for slot in one.slots}
        found: dict[str, str | None] = {}
        for (name, number), labels_of in tensors.items():
            own = dict.fromkeys(unit_of[torch.cat(labels_of).numpy()].tolist())
            why = next((reasons[unit] for unit in own if reasons.get(unit, GIVEN) != GIVEN), None)
            is_free = sum(map(len, labels_of)) > len(labels_of) and not own.keys() & reasons.keys()
            if is_free and (name, number) not in moving and len(labels_of) == 1:
                why = "its units are mixed, or each is treated in a way of its own"
            found[name] = found.get(name) or why
        return units, found

    def _alike(
        self, unit_of: Numbers, held: dict[int, str], marks: list[Tensor], are_blocks: bool = False
    ) -> Iterator[Units]:
        # A random number for each mark makes a unit's sum a hash of how often it has each.
        stream, hashes = random.Random(0), np.zeros(self._count, np.int64)
        for labels in marks:
            np.add.at(hashes, unit_of[labels.numpy()], stream.getrandbits(40))
        is_free = np.ones(self._count, bool)
        if are_blocks:
            is_free = np.isin(np.arange(self._count), unit_of[torch.cat([one.flatten() for one in self._groups])])
        is_free[list(held)] = False
        slots: dict[int, list[Slot]] = {}
        for axis, labels in self._axes.items():
            own = unit_of[labels.numpy()]
            for kind in dict.fromkeys(hashes[own[is_free[own]]].tolist()) if not (are_blocks and axis.rows) else ():
                at = np.flatnonzero((hashes[own] == kind) & is_free[own])
                positions = at[np.argsort(own[at], kind="stable")].reshape(len(set(own[at])), -1)
                slots.setdefault(kind, []).append(Slot(axis.name, axis.axis, torch.from_numpy(positions), axis.rows))
        return (Units(own, are_blocks) for own in slots.values() if len(own[0].positions) > 1)

    def _components(self, pairs: list[Tensor]) -> tuple[Numbers, dict[int, str]]:
        """Each label's unit, and why each held unit is held."""
        from scipy.sparse import coo_array, csgraph

        first, second = torch.cat([torch.zeros(2, 0, dtype=torch.int32), *pairs], 1).numpy()
        labels = {why: int(label) for why, label in self._held.items()}
        ties = ~np.isin([first, second], list(labels.values())).any(0)
        graph = coo_array((np.ones(ties.sum()), (first[ties], second[ties])), shape=(self._count, self._count))
        unit_of = csgraph.connected_components(graph, directed=False)[1]
        reasons: dict[int, str] = {}
        for why in sorted(labels, key=lambda why: why == GIVEN):  # a unit with a given order needs no other reason
            joined = np.concatenate([first[second == labels[why]], second[first == labels[why]]])
            reasons |= dict.fromkeys(unit_of[joined].tolist(), why)
        return unit_of, reasons

    def _along(self, axis: _Axis, size: int) -> Tensor:
        if axis not in self._axes:
            self._axes[axis] = self._new(size)
        return self._axes[axis]

    def _new(self, count: int) -> Tensor:
        self._count += count
        return torch.arange(self._count - count, self._count, dtype=torch.int32)


def compact(labels: Tensor) -> Tensor:
    """A copy with one place along each axis on which the labels do not vary."""
    for dim, size in enumerate(labels.shape):
        if size > 1 and torch.equal(labels, labels.narrow(dim, 0, 1).expand_as(labels)):
            labels = labels.narrow(dim, 0, 1)
    return labels.clone(memory_format=torch.contiguous_format)
