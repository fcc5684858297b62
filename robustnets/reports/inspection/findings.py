"""What looks wrong, in words. Each check goes by what a tensor holds, whatever the architecture."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from robustnets.reports.inspection.measures import MOST_FILTERS, ROUNDED, Measured, Row
from robustnets.storage.contents import constant_role
from robustnets.storage.weights import StoredNetwork

_NAMED = 3  # tensors in a sentence, the worst first
_HUGE = 1e5  # beyond float16's range, and a hundred times the largest weight that we have seen in a sound network
_VANISHED = 1e-10
_EPS = 1e-5  # that BatchNorm adds to a variance. Sound layers have a few variances below it, and never most
_COLLAPSED = _EPS / 100
_SWITCHED_OFF = 1e-6  # a scale that leaves nothing of its channel
_EMBEDDING = re.compile(r"(?i)emb|wte|tok|word|vocab|shared|lookup|table")  # its shape is that of any linear layer
_LEAST_TURN = 0.01  # of a tensor's change; with less across its direction, the change is a rescaling

_WORDS = {
    "not_finite": (
        "{count:,} values are NaN or infinite",
        "Training diverged or overflowed; go back to an earlier checkpoint",
    ),
    "exploded": ("{count:,} tensors have exploded", "Weights there go beyond 100,000, as when training diverges"),
    "vanished": ("{count:,} tensors have vanished", "No weight there reaches 1e-10, so nothing passes through"),
    "dead_filters": (
        "{count:,} filters are dead",
        "A dead filter's weights are almost zero, so it ignores its input. Weight decay leaves some in sound networks",
    ),
    "duplicate_filters": (
        "{count:,} filters are duplicates of others",
        "A duplicate adds nothing new, as after a constant initialisation or the copying of units",
    ),
    "collapsed_batch_norm": (
        "BatchNorm's statistics have collapsed in {count:,} channels",
        "The running variance is almost zero or negative, as when a dead filter feeds the channel",
    ),
    "switched_off": ("BatchNorm silences {count:,} channels", "Most of the layer has a scale near zero"),
    "unused_batch_norm": (
        "{count:,} BatchNorm layers never updated their statistics",
        "The mean is still 0 and the variance 1, as if the layer never ran in train mode",
    ),
    "never_moved": (
        "{count:,} tensors never moved",
        "A tensor that is the same in every checkpoint is frozen, unused, or left out of the optimiser",
    ),
    "only_rescaled": (
        "{count:,} tensors were only rescaled",
        "The direction never changed, as when weight decay acts and no gradient arrives",
    ),
}
_SINGULAR = {
    "values are": "value is",
    "tensors have": "tensor has",
    "tensors were": "tensor was",
    "filters are duplicates of others": "filter is a duplicate of another",
    "filters are": "filter is",
    "tensors": "tensor",
    "channels": "channel",
    "BatchNorm layers never updated their": "BatchNorm layer never updated its",
}


@dataclass(frozen=True)
class Finding:
    """One kind of fault, and every tensor that has it."""

    kind: str
    """Such as `dead_filters` or `never_moved`."""
    tensors: dict[str, tuple[int, int]]
    """For each, how many of its values, filters or channels are at fault, and how many it has."""
    when: str = ""
    """Among several checkpoints, which have it."""

    @property
    def count(self) -> int:
        """Over all its tensors."""
        return sum(count for count, _ in self.tensors.values())

    def __str__(self) -> str:
        what, why = _WORDS[self.kind]
        what = what.format(count=self.count)
        for plural, singular in _SINGULAR.items() if self.count == 1 else ():
            what = what.replace(f"1 {plural}", f"1 {singular}")
        worst = sorted(self.tensors.items(), key=lambda item: -item[1][0] / item[1][1])
        names = [name + f" ({count:,} of {size:,})" * (size > 1) for name, (count, size) in worst[:_NAMED]]
        more = f" and {len(worst) - _NAMED:,} more" * (len(worst) > _NAMED)
        return f"{what}{' ' * bool(self.when)}{self.when}: {', '.join(names)}{more}. {why}."


Fault = tuple[str, str, int, int]
"""A kind, a tensor, a count and out of how many."""


def gathered(faults: Sequence[Fault]) -> list[Finding]:
    """The gravest kind first."""
    kinds = {kind: {name: (count, of) for own, name, count, of in faults if own == kind and count} for kind in _WORDS}
    return [Finding(kind, tensors) for kind, tensors in kinds.items() if tensors]


def dated(findings: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Of several checkpoints: each kind as it is in the last that has it, with the first that does."""
    found = []
    for kind in _WORDS:
        having = {label: one for label, own in findings.items() for one in own if one.kind == kind}
        if labels := list(having):
            first = f" (first in {labels[0]}; {len(labels)} of {len(findings)} checkpoints)" * (len(labels) > 1)
            found.append(replace(having[labels[-1]], when=f"in {labels[-1]}{first}"))
    return found


def tensor_faults(name: str, found: Measured, network: StoredNetwork) -> Iterator[Fault]:
    row, shape = found.row, found.row["shape"]
    if found.is_mask or constant_role(name, network.weights[name].stored):
        return
    yield "not_finite", name, row["not_finite"], math.prod(shape)
    if math.prod(shape) > 1:  # a lone number may be what a mask is filled with
        yield "exploded", name, int(found.largest > _HUGE), 1
        yield "vanished", name, int(0 < found.largest < _VANISHED and len(shape) > 1), 1
    # A single row is a token or a bias, which may well be zero.
    if len(shape) > 1 and 1 < shape[0] <= MOST_FILTERS and math.prod(shape[1:]) > 1:
        if not _is_padding(name, row, network):
            yield "dead_filters", name, row["dead_filters"] or 0, shape[0]
        yield "duplicate_filters", name, row["duplicate_filters"] or 0, shape[0]


def _is_padding(name: str, row: Row, network: StoredNetwork) -> bool:
    """Whether the one dead row is an embedding's for padding: all zero, first, second or last, and with no bias."""
    if row["dead_filters"] != 1 or len(row["shape"]) != 2 or f"{name.removesuffix('weight')}bias" in network.weights:
        return False
    if not _EMBEDDING.search(name):
        return False
    return any(not network.weights[name].read(ends).any(1).all() for ends in (slice(2), slice(-1, None)))


def batch_norm_faults(network: StoredNetwork) -> Iterator[Fault]:
    unused, trained = [], False
    for name, values in network.statistics.items():
        yield "not_finite", name, int((~values.isfinite()).sum()), len(values)
        stem, _, role = name.rpartition("_")
        if role == "mean":
            continue
        layer = stem.removesuffix("running").removesuffix("moving")
        mean = network.statistics.get(f"{stem}_mean")
        scale = network.weights[f"{layer}weight"].read().abs() if f"{layer}weight" in network.weights else None
        if (values == 1).all() and not (mean is not None and mean.any()):
            unused.append(name)
            trained |= scale is not None and len(scale.unique()) > 1
            continue
        trained = True
        least = _EPS if values.median() < _EPS else _COLLAPSED
        yield "collapsed_batch_norm", name, int((values < least).sum()), len(values)
        if scale is not None and 2 * (off := int((scale < _SWITCHED_OFF).sum())) > len(scale):
            yield "switched_off", f"{layer}weight", off, len(scale)
    if trained:  # before training, the initial statistics are right
        yield from (("unused_batch_norm", name, 1, 1) for name in unused)


def motion_faults(histories: Mapping[str, Sequence[Row]]) -> Iterator[Fault]:
    """`histories` has each tensor's change from the first checkpoint to each later one."""
    moves = {
        name: [row for row in rows if row["status"] not in ("identical", ROUNDED)] for name, rows in histories.items()
    }
    for name, moved in moves.items() if any(moves.values()) else ():
        yield "never_moved", name, int(not moved), 1
        yield "only_rescaled", name, int(bool(moved) and all(map(_is_rescaling, moved))), 1


def _is_rescaling(row: Row) -> bool:
    if len(row["shape"]) < 2 or math.prod(row["shape"]) < 8 or not row.get("cosine", 0) > 0:
        return False
    return math.sqrt(max(1 - row["cosine"] ** 2, 0)) < _LEAST_TURN * min(row["change"], 1) and row["change"] > 1e-5
