"""The eigenvalues of a layer's weights, and the power law of their tail.

These are the measures of WeightWatcher (Martin, Peng and Mahoney, 2021, https://doi.org/10.1038/s41467-021-24025-8),
with its conventions for convolutions, so that the values can be compared.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.linalg import eigvalsh
from torch import Tensor

from robustnets.distribution.summary import Floats
from robustnets.storage.weights import BLOCK, Weight

LARGEST = 4096
"""The most singular values of a matrix whose spectrum is computed; more would take minutes."""

TOO_LARGE = 1e70
"""Only float64 reaches this. Its fourth power nearly overflows, so such a tensor gets no moments or spectrum."""

_MOST_POSITIONS = 1024  # a larger tensor of many dimensions is no convolution's kernel
_CONVOLUTION_2D = 0.5  # WeightWatcher scales the eigenvalues of these by this
_LEAST_FITTED = 20  # eigenvalues; fewer say nothing of a tail
_ROUNDING = 1e-7  # of the largest eigenvalue: below this, float32 leaves only noise
_NEGLIGIBLE = 1e-12  # of the largest weight. Smaller ones make denormals, which slow a matrix product a hundredfold
_PROBES = 8  # points of each tail at which its distance is first bounded


@dataclass(frozen=True)
class Spectrum:
    """A layer's empirical spectral density (ESD), and the power law `x ** -alpha` that fits it from `xmin` up."""

    eigenvalues: Floats = field(repr=False)
    """Squared singular values, ascending. A convolution pools those at each position; a 2-D one halves them."""
    alpha: float | None = None
    """None if there are under 20 eigenvalues, or all are equal."""
    xmin: float | None = None
    """The eigenvalue at which the tail begins."""
    ks: float | None = None
    """The Kolmogorov-Smirnov distance between the tail and the power law."""

    @property
    def lambda_max(self) -> float:
        """The largest eigenvalue."""
        return float(self.eigenvalues[-1])

    @property
    def alpha_weighted(self) -> float | None:
        """Alpha times log10 of the largest eigenvalue."""
        return None if self.alpha is None else self.alpha * math.log10(self.lambda_max)


def spectrum_of(weight: Weight) -> Spectrum | None:
    """None for a vector, and for a matrix that is too large, all zero or not finite."""
    if is_kernel(weight):
        kernel = weight.read().view(*weight.shape[:2], -1)
        if not (unit := _normalise(kernel)) > 0:
            return None
        matrices = np.ascontiguousarray(kernel.numpy().swapaxes(1, 2)).swapaxes(0, 1)  # by position, with whole rows
        pooled = np.sort(np.concatenate([_eigenvalues(_gram(matrix)) for matrix in matrices]))
        values: Floats | None = pooled * unit**2 * (_CONVOLUTION_2D if len(weight.shape) == 4 else 1)
    else:
        values = squared_singular_values(weight)
    return None if values is None else Spectrum(values, *fit_power_law(values))


def is_kernel(weight: Weight) -> bool:
    """Whether it is (out, in, *positions), and small enough to be read whole."""
    shape = weight.shape
    fits = math.prod(shape) <= 4 * BLOCK and min(shape[:2], default=0) <= LARGEST
    return len(shape) > 2 and shape[0] > 1 and math.prod(shape[2:]) <= _MOST_POSITIONS and fits


def squared_singular_values(weight: Weight) -> Floats | None:
    """Of the matrix with a row for each filter, ascending. Its Gram matrix is summed a block at a time."""
    height, width = weight.size
    if len(weight.shape) < 2 or min(height, width) > LARGEST:
        return None
    step, gram, unit = BLOCK // min(height, width), None, 0.0
    for start in range(0, max(height, width), step):
        part = slice(start, start + step)
        block = weight.read(rows=part) if height > width else weight.read(columns=part).T
        before, unit = unit, _normalise(block, unit)
        if math.isnan(unit):
            return None
        if unit:
            values = block.numpy()
            gram = values.T @ values if gram is None else gram * (before / unit) ** 2 + values.T @ values
    return None if gram is None else _eigenvalues(gram) * unit**2


def fit_power_law(ascending: Floats) -> tuple[float | None, float | None, float | None]:
    """Alpha, xmin and their distance, as Clauset, Shalizi and Newman (2009, https://arxiv.org/abs/0706.1062) fit them.

    Each value is tried as xmin, with the likeliest alpha for the values from there up, and the tail nearest to its law
    wins. The gap at a few points of a tail bounds its distance from below, so that most tails need no more.
    """
    values = ascending[ascending > _ROUNDING * ascending[-1]]
    if len(values) < _LEAST_FITTED:
        return None, None, None
    logs, counts = np.log(values / values[-1]), np.arange(len(values), 0, -1)
    excess = logs[::-1].cumsum()[::-1] / counts - logs  # the mean of log(x / xmin), which is 1 / (alpha - 1)
    starts = np.flatnonzero(excess > 100 * _ROUNDING)  # equal values, as an orthogonal matrix has, have no tail

    def distances(starts: np.ndarray, ranks: np.ndarray) -> Floats:
        at = starts[:, None]
        return np.abs(np.expm1((logs[at] - logs[at + ranks]) / excess[at]) + ranks / counts[at]).max(1)

    def distance(start: int) -> float:
        return distances(np.array([start]), np.arange(counts[start])).item()

    probes, best = _PROBES, (math.inf, 0)
    while len(starts):
        bounds = distances(starts, counts[starts, None] * np.arange(probes) // probes)
        best = min(best, (distance(nearest := int(starts[bounds.argmin()])), nearest))
        starts = starts[(bounds < best[0]) & (starts != nearest)]
        probes *= 4
    ks, start = best
    return (None, None, None) if math.isinf(ks) else (1 + 1 / excess[start].item(), values[start].item(), ks)


def _normalise(values: Tensor, least: float = 0.0) -> float:
    """Divide by the largest size, or by `least`, which keeps squares within float32. Gives the divisor, or else NaN."""
    low, high = (end.item() for end in values.aminmax())
    if not -TOO_LARGE < low <= high < TOO_LARGE:
        return math.nan
    if unit := max(-low, high, least):
        torch.hardshrink(values.div_(unit), _NEGLIGIBLE, out=values)
    return unit


def _gram(matrix: np.ndarray) -> np.ndarray:
    """The smaller of the two. NumPy sees that it is symmetric and computes half, which torch does not."""
    return matrix.T @ matrix if len(matrix) > matrix.shape[1] else matrix @ matrix.T


def _eigenvalues(gram: np.ndarray) -> Floats:
    """From the Gram matrix, which is several times as fast as an SVD, and exact to 1e-6 of the largest."""
    return eigvalsh(gram.T, lower=False, overwrite_a=True, check_finite=False).astype(np.float64).clip(min=0)
