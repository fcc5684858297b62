"""Standard errors and intervals from replicates, and the split of their variance between the data and the seed."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Self

import torch
from scipy import special
from torch import Tensor

from robustnets.errors import InputError
from robustnets.training.designs import Design

Read = Callable[[int], Mapping[str, Tensor]]
"""From a replicate's number to the quantities that it gives, by name."""

NO_CONTRAST = (
    "splitting the variance needs two bootstrap replicates and two seed replicates (pass those as seeds=), or the "
    "files of a crossed design"
)


class Interval(NamedTuple):
    """The two ends, for each value."""

    low: Tensor
    """The lower ends."""
    high: Tensor
    """The upper ends."""


class Moments:
    """The running mean and sum of squared deviations of named tensors, by Welford's algorithm."""

    def __init__(self, draws: Iterable[Mapping[str, Tensor]] = ()) -> None:
        self.count = 0
        self.mean: dict[str, Tensor] = {}
        self.squares: dict[str, Tensor] = {}
        for draw in draws:
            self.add(draw)

    def add(self, draw: Mapping[str, Tensor]) -> None:
        self.count += 1
        for name, tensor in draw.items():
            if name not in self.mean:
                dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
                self.mean[name], self.squares[name] = (torch.zeros(tensor.shape, dtype=dtype) for _ in range(2))
            change = tensor.to(self.mean[name]) - self.mean[name]
            self.mean[name].add_(change, alpha=1 / self.count)
            self.squares[name].addcmul_(change, change, value=1 - 1 / self.count)


def interval(mean: Tensor, standard_error: Tensor, count: int, level: float) -> Interval:
    """Where one more replicate would fall; by the bootstrap principle, also where the population's value lies.

    Student's t allows for a standard error from few replicates, and the 1 / count for the error of their mean. The
    percentile interval has neither: the whole range of 10 replicates holds an eleventh only 82% of the time.
    """
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    reach = float(special.stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(1 + 1 / count) * standard_error
    return Interval(mean - reach, mean + reach)


@dataclass(frozen=True)
class Split:
    """Shares of the variance between replicates, which sum to 1; or all 0, if nothing varies."""

    data: float
    """The share that is due to the choice of training examples."""
    seed: float
    """The share that is due to the seed."""
    interaction: float | None
    """What neither explains alone. Only a crossed design tells it apart; otherwise it is in the other two."""

    @classmethod
    def of(cls, data: float, seed: float, interaction: float | None = None) -> Self:
        """From estimates of variance, which chance can make negative."""
        data, seed, rest = (max(part or 0.0, 0.0) for part in (data, seed, interaction))
        total = data + seed + rest or 1
        return cls(data / total, seed / total, None if interaction is None else rest / total)


@dataclass(frozen=True)
class BesideSeeds:
    """Seed replicates vary by the seed alone. What bootstrap replicates vary beyond that is the data's part."""

    resampled: Sequence[int]
    seeds: Sequence[int]

    def without(self, numbers: Sequence[int]) -> "BesideSeeds":
        """Without these replicates, in each group that can spare them."""
        kept = [([one for one in group if one not in numbers], group) for group in (self.resampled, self.seeds)]
        return BesideSeeds(*(fewer if len(fewer) > 1 else group for fewer, group in kept))

    def split(self, read: Read) -> dict[str, Split]:
        total, seed = (_within([group], read) for group in (self.resampled, self.seeds))
        return {name: Split.of(total[name] - seed[name], seed[name]) for name in total}


@dataclass(frozen=True)
class Crossed:
    """Every resample with every seed: the variance components of a two-way analysis of variance."""

    grid: Sequence[Sequence[int]]
    """By resample, and then by seed."""

    def split(self, read: Read) -> dict[str, Split]:
        resamples, seeds = len(self.grid), len(self.grid[0])
        given_resample = _within(self.grid, read)  # the seed's part and the interaction
        given_seed = _within(list(zip(*self.grid, strict=True)), read)  # the data's part and the interaction
        splits = {}
        for name, total in _within([[one for row in self.grid for one in row]], read).items():
            squares = given_resample[name] * resamples * (seeds - 1) + given_seed[name] * seeds * (resamples - 1)
            rest = (squares - total * (resamples * seeds - 1)) / (resamples - 1) / (seeds - 1)
            splits[name] = Split.of(given_seed[name] - rest, given_resample[name] - rest, rest)
        return splits


def contrast_of(designs: Sequence[Design | None], further_seeds: int) -> BesideSeeds | Crossed | None:
    """How the variance can be split. The last `further_seeds` were given as seed replicates."""
    own = len(designs) - further_seeds
    cells = {(one.seed, *one.cell): number for number, one in enumerate(designs[:own]) if one and one.kind == "crossed"}
    if len({study for study, _, _ in cells}) == 1:
        rows: dict[int, dict[int, int]] = {}
        for (_, resample, seed), number in cells.items():
            rows.setdefault(resample, {})[seed] = number
        widest = max(rows.values(), key=len)
        grid = [[row[seed] for seed in widest] for row in rows.values() if row.keys() >= widest.keys()]
        if min(len(grid), len(widest)) > 1:
            return Crossed(grid)
    kinds = [one.kind if one else "bootstrap" for one in designs[:own]] + ["seed"] * further_seeds
    resampled = [number for number, kind in enumerate(kinds) if kind in ("bootstrap", "bayesian")]
    seeds = [number for number, kind in enumerate(kinds) if kind == "seed"]
    return BesideSeeds(resampled, seeds) if min(len(resampled), len(seeds)) > 1 else None


def _within(groups: Sequence[Sequence[int]], read: Read) -> dict[str, float]:
    """The variance within a group, summed over a quantity's values, as a mean over the groups."""
    found: dict[str, float] = {}
    for group in groups:
        for name, squares in Moments(map(read, group)).squares.items():
            found[name] = found.get(name, 0) + squares.sum().item() / (len(group) - 1) / len(groups)
    return found
