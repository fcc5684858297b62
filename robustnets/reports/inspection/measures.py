"""What is measured of one tensor, and of its change, a block at a time."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor
from torch.nn import functional

from robustnets.distribution.choice import choose_law
from robustnets.distribution.laws import LayerLaw
from robustnets.distribution.summary import Summary, merge, summarise
from robustnets.reports.inspection.spectrum import TOO_LARGE, Spectrum, is_kernel, spectrum_of, squared_singular_values
from robustnets.storage.weights import BLOCK, Weight

Row = dict[str, Any]

DEAD_FILTER = 1e-3
"""Of the length of the layer's longer filters."""
MOST_FILTERS = 16_384
"""A matrix with more rows is a table with one for each word or item. Unused ones are alike, and mean no harm."""
ROUNDED = "differs by rounding"
"""The status of a tensor that was only saved in another floating-point type."""

# One filter repeats another if they differ by under this share of their length; or if it is a multiple of the other,
# to within what bfloat16 rounds. Sound attention layers have filters that are nearly parallel, at other lengths.
_NEAR, _PARALLEL = 0.01, 0.003
_SKETCH = 32  # random projections of a filter, which keep its angle with others
_LEAST_WIDTH = 4  # filters of fewer weights coincide by chance
_NARROW = 16  # and those of fewer than this, or of one input channel, are often parallel: only equal ones count
_MOST_ROWS = 2**22  # whose lengths are kept
_FILTERS_AT_ONCE = 512
_DOUBLES = 2**18  # values widened to float64 at a time, so that they stay in the cache
_RANKS = ndtr(np.linspace(-6, 6, 4001))  # at which two tensors too large to sort are compared


@dataclass(frozen=True)
class Measured:
    row: Row
    law: LayerLaw | None
    summary: Summary | None
    """Of its finite values."""
    largest: float
    """The largest size among them."""
    spectrum: Spectrum | None
    is_mask: bool
    """Whether it holds only zeros and ones, or zeros and what attention takes as minus infinity."""


def measure(name: str, weight: Weight) -> Measured:
    summary, finite, largest, is_mask = _summarised(weight)
    law = choose_law([summary], weight.shape) if summary else None
    evidence = law.evidence if law else {}
    row: Row = {"tensor": name, "shape": list(weight.shape), "dtype": weight.dtype}
    row |= {key: evidence.get(key) for key in ("mean", "std", "skew", "kurtosis")}
    row |= {"law": law and law.family, "ks": evidence.get("ks")}
    row |= {"not_finite": math.prod(weight.shape) - finite}
    row |= dict.fromkeys(("norm", "dead_filters", "duplicate_filters", "spectral_norm", "stable_rank", "alpha"))
    spectrum = None
    if summary and not row["not_finite"]:
        row["norm"] = math.hypot(summary.mean, summary.std) * math.sqrt(summary.size)
        if len(weight.shape) > 1:
            row |= _filters(weight, largest or 1.0)
            spectrum = spectrum_of(weight)
            squares = squared_singular_values(weight) if is_kernel(weight) else spectrum and spectrum.eigenvalues
            if isinstance(squares, np.ndarray):
                row |= {"spectral_norm": math.sqrt(squares[-1]), "stable_rank": float(squares.sum() / squares[-1])}
            row["alpha"] = spectrum and spectrum.alpha
    return Measured(row, law, summary, largest, spectrum, is_mask)


def _summarised(weight: Weight) -> tuple[Summary | None, int, float, bool]:
    """The summary, number and largest size of the finite values; and whether it is a mask."""
    count, largest = 0, 0.0
    summaries, is_mask = [], len(weight.shape) > 1 and weight.stored.is_floating_point()
    for block in weight.blocks():
        values = weight.read(*block).numpy().ravel()
        values.sort()  # with any NaN last
        marks = np.array([-np.inf, -1e4, 0, 1, np.inf], values.dtype)
        before, after = np.searchsorted(values, marks), np.searchsorted(values, marks, "right")
        zeros, ones = (after - before)[2:4]
        is_mask = is_mask and 0 < zeros < len(values) and len(values) - zeros in (ones, after[1])
        if len(finite := values[after[0] : before[-1]]):
            count, largest = count + len(finite), max(largest, -float(finite[0]), float(finite[-1]))
            summaries += [summarise(finite)] if largest < TOO_LARGE else []
    return merge(summaries) if count and largest < TOO_LARGE else None, count, largest, bool(is_mask)


def _filters(weight: Weight, largest: float) -> Row:
    height, width = weight.size
    if height > _MOST_ROWS:
        return {}
    compared = 1 < height <= MOST_FILTERS and width >= _LEAST_WIDTH
    squares, sketch = torch.zeros(height), torch.zeros(height * compared, _SKETCH)
    for rows, columns in weight.blocks():
        # In these units squares stay within float32. Denormals, of which dead filters are full, are very slow.
        block = functional.hardshrink(weight.read(rows, columns).div_(largest).float(), 1e-15)
        squares[rows] += torch.linalg.vector_norm(block, dim=1) ** 2
        if compared:
            sketch[rows] += block @ _projection(block.shape[1], columns.start)
    lengths = squares.sqrt()
    long, longest = lengths.quantile(0.95), lengths.max()
    if long <= DEAD_FILTER * longest and largest < 1 / DEAD_FILTER:  # nearly all are dead, and none has exploded
        long = longest
    alive = lengths > DEAD_FILTER * long
    row: Row = {"dead_filters": int((~alive).sum())}
    if compared and (width < _NARROW or weight.shape[1] == 1):
        filters = weight.read()[alive] if height * width <= BLOCK else sketch[alive]
        row["duplicate_filters"] = len(filters) - len(np.unique(filters.numpy(), axis=0))
    elif compared:
        row["duplicate_filters"] = _repeated(sketch[alive])
    return row


@lru_cache(maxsize=4)
def _projection(width: int, seed: int) -> Tensor:
    return torch.randn(width, _SKETCH, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _repeated(filters: Tensor) -> int:
    """How many repeat an earlier one.

    Such a pair's directions are close in every coordinate: once sorted by the first, only neighbours need comparing.
    """
    directions = functional.normalize(filters, dim=1, eps=0)
    first, order = directions[:, 0].sort()
    directions, lengths = directions[order], filters.norm(dim=1)[order]
    lowest, count = torch.searchsorted(first, first - _NEAR), 0
    for start in range(0, len(filters), _FILTERS_AT_ONCE):
        low, end = int(lowest[start]), start + _FILTERS_AT_ONCE
        cosines = (directions[start:end] @ directions[low:end].T).tril_(start - low - 1)
        if cosines.max() > 1 - _NEAR**2 / 2:
            apart, longer = 2 - 2 * cosines, lengths[start:end, None] / lengths[low:end] - 1
            count += int(((apart < _PARALLEL**2) | (apart + longer**2 < _NEAR**2)).any(1).sum())
    return count


def change(first: Weight, second: Weight) -> Row:
    """How the second differs from the first, of the same shape. `change` is relative to the first's length."""
    sums = torch.zeros(4, dtype=torch.float64)
    largest, identical = torch.zeros((), dtype=torch.float64), True
    narrower = min(first.stored.dtype, second.stored.dtype, key=lambda dtype: dtype.itemsize)
    rounded = first.dtype != second.dtype and narrower.is_floating_point and first.scale is second.scale is None
    for block in first.blocks():
        pieces = (weight.read(*block).flatten().split(_DOUBLES) for weight in (first, second))
        for a, b in zip(*pieces, strict=True):
            a, b = a.double(), b.double()
            identical = identical and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
            rounded = rounded and torch.equal(a.to(narrower).double(), b.to(narrower).double())
            difference = b - a
            sums += torch.stack([a @ a, b @ b, a @ b, difference @ difference])
            largest = torch.maximum(largest, difference.abs_().max())
    if identical:
        return {"status": "identical", "change": 0.0}
    status = ROUNDED if rounded else "differs"
    return {
        "status": status if largest.isfinite() else "differs, with NaN or infinite values",
        "change": (sums[3] / sums[0]).sqrt().item(),
        "largest_change": largest.item(),
        "cosine": (sums[2] / sums[0].sqrt() / sums[1].sqrt()).item(),
    }


def change_of_law(first: Weight, second: Weight, before: Summary, after: Summary) -> Row:
    """The ratio of the spreads, and the Wasserstein-1 distance in units of the pooled spread."""
    if math.prod(first.shape) <= BLOCK:
        a, b = (np.sort(weight.read().numpy(), axis=None) for weight in (first, second))
        distance = np.abs(a - b).mean(dtype=np.float64)
    else:
        distance = np.trapezoid(np.abs(before.quantile(_RANKS) - after.quantile(_RANKS)), _RANKS)
    spread = merge([before, after]).std
    return {
        "std_ratio": after.std / before.std if before.std else None,
        "distance": float(distance) / spread if spread else None,
    }
