"""Millions of weights as a few hundred weighted points with the same likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

Floats = NDArray[np.float64]

# Bins are cut at these quantiles, and at these shares of the largest weight, in half octaves.
_RANKS = np.union1d(np.linspace(0, 1, 49)[1:-1], expit(np.linspace(-18, 18, 73)))
_OCTAVES = 2.0 ** -np.arange(0, 30, 0.5)
_NORMAL_IQR = 1.349  # a standard normal's interquartile range
_EXACT = 256  # up to this many values are their own summary


@dataclass(frozen=True)
class Summary:
    """Ascending `values`, each standing for `counts` weights.

    Sorted weights are cut into bins, and a bin becomes two points that keep its mean and variance. Bins
    narrow towards both tails, where an outlier gets its own, and towards zero, where dead filters pile up.
    It is a quantile sketch that can be merged, in the manner of the t-digest (Dunning and Ertl, 2019,
    https://arxiv.org/abs/1902.04023).
    """

    values: Floats
    counts: Floats

    @cached_property
    def size(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def shares(self) -> Floats:
        return self.counts / self.size

    @cached_property
    def mean(self) -> float:
        return float(self.shares @ self.values)

    @cached_property
    def std(self) -> float:
        return float(np.sqrt(self.shares @ (self.values - self.mean) ** 2))

    @cached_property
    def ranks(self) -> Floats:
        """The share of the weights below each point's middle."""
        return np.cumsum(self.shares) - self.shares / 2

    @property
    def constant(self) -> bool:
        return bool(self.values[-1] - self.values[0] <= 1e-12 * abs(self.mean))

    def quantile(self, ranks: Floats | Sequence[float]) -> Floats:
        return np.interp(ranks, self.ranks, self.values)

    def moments(self) -> dict[str, float]:
        """Kurtosis is the excess over a normal's."""
        standard = (self.values - self.mean) / (np.inf if self.constant else self.std)
        skew, fourth = float(self.shares @ standard**3), float(self.shares @ standard**4)
        return {"mean": self.mean, "std": self.std, "skew": skew, "kurtosis": fourth - 3 if fourth else 0.0}

    def standardised(self) -> tuple[float, float, Floats]:
        """The median, a spread that outliers do not move, and the values in those units."""
        low, centre, high = self.quantile([0.25, 0.5, 0.75]).tolist()
        unit = (high - low) / _NORMAL_IQR or self.std
        return centre, unit, (self.values - centre) / unit

    def where(self, keep: NDArray[np.bool_]) -> "Summary":
        return Summary(self.values[keep], self.counts[keep])


def sorted_values(tensor: Tensor) -> NDArray[np.floating]:
    """Ascending, with any NaN last. Half precision is widened."""
    wide = tensor.detach().cpu().to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    return np.sort(wide.numpy(), axis=None)


def summarise(ascending: NDArray[np.floating]) -> Summary:
    """Summarise finite values in ascending order."""
    if len(ascending) <= _EXACT:
        return Summary(ascending.astype(np.float64), np.ones(len(ascending)))
    if not 1e-10 < max(-ascending[0], ascending[-1]) < 1e15:  # squares would leave float32's range
        ascending = ascending.astype(np.float64)
    starts = _bin_starts(ascending, (_RANKS * len(ascending)).round().astype(np.int64))
    counts = np.diff(starts, append=len(ascending))
    # Measured from its first value, a bin's sums lose nothing to float32 or to a mean far from zero.
    offsets = np.repeat(ascending[starts], counts)
    np.subtract(ascending, offsets, out=offsets)
    mean = np.add.reduceat(offsets, starts) / counts
    square = np.add.reduceat(np.square(offsets, out=offsets), starts) / counts
    return _points(ascending, starts, counts.astype(np.float64), mean, square)


def merge(summaries: Sequence[Summary]) -> Summary:
    """One summary of all their weights, no longer than any summary."""
    values = np.concatenate([summary.values for summary in summaries])
    order = values.argsort(kind="stable")
    values, weights = values[order], np.concatenate([summary.counts for summary in summaries])[order]
    if len(values) <= _EXACT or len(summaries) == 1:
        return Summary(values, weights)
    starts = _bin_starts(values, np.searchsorted(weights.cumsum(), _RANKS * weights.sum()))
    offsets = values - np.repeat(values[starts], np.diff(starts, append=len(values)))
    counts = np.add.reduceat(weights, starts)
    mean, square = (np.add.reduceat(weights * offsets**power, starts) / counts for power in (1, 2))
    return _points(values, starts, counts, mean, square)


def _bin_starts(ascending: NDArray[np.floating], by_rank: NDArray[np.int64]) -> NDArray[np.int64]:
    levels = max(-ascending[0], ascending[-1]) * _OCTAVES
    by_size = np.searchsorted(ascending, np.concatenate([levels, -levels]).astype(ascending.dtype))
    starts = np.unique(np.concatenate([[0], by_rank, by_size]))
    return starts[starts < len(ascending)]


def _points(
    ascending: NDArray[np.floating], starts: NDArray[np.int64], counts: Floats, mean: Floats, square: Floats
) -> Summary:
    """Two points inside each bin, given its first two moments about its first value."""
    first = ascending[starts].astype(np.float64)
    room = ascending[np.append(starts[1:], len(ascending)) - 1] - first - mean
    variance = np.clip(square - mean**2, 0, np.maximum(mean * room, 0))
    spread = variance > 0
    above = np.where(spread, np.clip(np.sqrt(variance), variance / np.where(spread, mean, 1), room), 0)
    below = variance / np.where(spread, above, 1)
    upper_share = below / np.where(spread, above + below, 1)
    values = np.stack([first + mean - below, first + mean + above], 1).ravel()
    weights = np.stack([counts * (1 - upper_share), counts * upper_share], 1).ravel()
    return Summary(np.maximum.accumulate(values[weights > 0]), weights[weights > 0])
