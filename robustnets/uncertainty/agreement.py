"""How well a layer lined up, beside how well the same matching lines up scrambled layers."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from robustnets.distribution.wiring import Wiring
from robustnets.storage.contents import State

WELL, PARTLY, POORLY = "well", "partly", "no"
NOT_NEEDED, CANNOT = "not needed", "cannot be"
NULLS = 5
"""Scrambled networks that are matched, whatever the number of replicates."""

# Of the way from the null's cosine to 1. Matching makes anything look alike, so only what exceeds the null counts.
_WELL, _PARTLY = 0.5, 0.1
_STANDARD_ERRORS = 3  # by which the replicates must exceed the null, which matters in a layer of a few weights
_EXACT = 0.9999  # a cosine that only rounding keeps from 1


def agreement(
    parameters: State, wiring: Wiring, found: Sequence[Mapping[str, float]], nulls: Sequence[Mapping[str, float]]
) -> dict[str, dict[str, Any]]:
    """For each tensor: the mean cosine with the reference as `similarity`, that of the `shuffled`, and `lined_up`.

    A bias or a norm's parameter has the word of the layer whose units it belongs to.
    """
    moving = {slot.name for units in wiring.units for slot in units.slots}
    rows: dict[str, dict[str, Any]] = {name: {"similarity": None, "shuffled": None} for name in parameters}
    words = {name: POORLY if name in moving else NOT_NEEDED for name in parameters}
    for name in found[0].keys() & moving:
        own, null = ([one[name] for one in group] for group in (found, nulls))
        similarity, shuffled = statistics.fmean(own), statistics.fmean(null)
        rows[name] = {"similarity": similarity, "shuffled": shuffled}
        error = statistics.stdev(null) * math.sqrt(1 / len(own) + 1 / len(null))
        if similarity > _EXACT:
            words[name] = WELL
        elif (excess := similarity - shuffled) > max(_STANDARD_ERRORS * error, _PARTLY * (1 - shuffled)):
            words[name] = WELL if excess > _WELL * (1 - shuffled) else PARTLY
    for units in reversed(wiring.units):
        layer, held = None, [slot for slot in units.slots if slot.name in parameters]
        for slot in held:
            if slot.name in found[0]:
                layer = slot.name if slot.axis == 0 else layer
            else:
                words[slot.name] = words[layer or next((one.name for one in held if one.name in found[0]), slot.name)]
    return {name: row | {"lined_up": CANNOT if name in wiring.unaligned else words[name]} for name, row in rows.items()}


def unaligned_lines(unaligned: dict[str, str]) -> list[str]:
    """A line for each reason."""
    return [
        f"Cannot be lined up, as {why}: {', '.join(name for name, own in unaligned.items() if own == why)}."
        for why in dict.fromkeys(unaligned.values())
    ]
