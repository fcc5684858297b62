"""One pass over the replicates: each one's order of units, the moments of their weights, and how well they agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from robustnets.distribution.alignment import Aligner, Orders, scrambled
from robustnets.distribution.networks import is_copy, require_usable, shapes_of
from robustnets.distribution.symmetries import aligner_for
from robustnets.seeds import generator_for
from robustnets.storage.checkpoints import Network
from robustnets.uncertainty.agreement import NULLS, agreement
from robustnets.uncertainty.replicates import Replicate
from robustnets.uncertainty.variance import Moments


@dataclass(frozen=True)
class Matched:
    aligner: Aligner
    orders: list[Orders]
    """Of each replicate, and then of each of the seeds."""
    moments: Moments
    agreement: dict[str, dict[str, Any]]
    references: list[int]
    """The numbers of those that are the reference itself, as whatever file or object it was given."""


def match(
    replicates: Sequence[Replicate],
    seeds: Sequence[Replicate],
    reference: Replicate,
    shape: Sequence[int] | None,
    rescale: bool,
) -> Matched:
    """The `seeds` get orders too, but count neither in the moments nor in the agreement."""
    wanted = reference.network()
    require_usable(wanted, reference.label, shapes := shapes_of(wanted))

    def read(replicate: Replicate) -> Network:
        require_usable(network := replicate.network(), replicate.label, shapes, reference.label)
        return network

    aligner, listed = aligner_for(wanted, map(read, replicates), reference.model, shape), [*replicates, *seeds]
    # Made at once: small tensors that were kept from each pass would keep the allocator from reusing the large.
    orders = [[torch.empty(len(units), dtype=torch.int64) for units in aligner.wiring.units] for _ in listed]
    moments, found, references = Moments(), [], []
    for number, (one, kept) in enumerate(zip(listed, orders, strict=True)):
        order, cosines = aligner.match(network := read(one))
        for place, own in zip(kept, order, strict=True):
            place.copy_(own)
        found.append(cosines)
        if number < len(replicates):
            moments.add(aligner.apply(network.parameters, order, rescale))
        if is_copy(network, wanted):
            references.append(number)
    del network
    # The reference agrees with itself, which says nothing.
    others = [number for number in range(len(replicates)) if number not in references] or [0]
    nulls = [
        aligner.match(scrambled(replicates[others[null % len(others)]].network(), generator_for("null", null)))[1]
        for null in range(NULLS)
    ]
    words = agreement(wanted.parameters, aligner.wiring, [found[number] for number in others], nulls)
    return Matched(aligner, orders, moments, words, references)
