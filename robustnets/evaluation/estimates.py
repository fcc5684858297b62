"""Accuracies and their differences, with 95% intervals that cover images and draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """An accuracy in [0, 1], or a difference between two, with its 95% interval. It prints in percent."""

    value: float
    """The mean over images."""
    low: float
    """The interval's lower end."""
    high: float
    """The interval's upper end."""
    per_image: tuple[float, ...] = field(default=(), repr=False)
    """Each image's own figure, such as its chance of a right answer."""
    shared_variance: float = field(default=0.0, repr=False)
    """What draws shared between images add to the variance of `value`."""

    def __str__(self) -> str:
        return f"{100 * self.value:.1f}% [{100 * self.low:.1f}, {100 * self.high:.1f}]"

    def in_points(self) -> str:
        """As text for a difference, in percentage points with signs."""
        return f"{100 * self.value:+.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}]"


def estimate_accuracy(per_image: ArrayLike, shared_variance: float = 0.0) -> Estimate:
    """The mean of values in [0, 1]. For values of 0 and 1 alone, the interval is Agresti and Coull's."""
    return _estimate(per_image, shared_variance, (0.0, 1.0), _Z**2 / 2)


def joined(parts: Sequence[Estimate]) -> Estimate:
    """The accuracy on all the images of `parts`, whose draws are independent."""
    values = [value for part in parts for value in part.per_image]
    return estimate_accuracy(
        values, sum(part.shared_variance * (len(part.per_image) / len(values)) ** 2 for part in parts)
    )


def paired_difference(first: Estimate, second: Estimate, level: float = 0.95) -> Estimate:
    """`first` less `second`, on the same images. For 0 and 1 alone, the interval is Bonett and Price's."""
    # Their draws may be correlated either way, so the standard errors are added.
    shared = (math.sqrt(first.shared_variance) + math.sqrt(second.shared_variance)) ** 2
    return _estimate(
        np.subtract(first.per_image, second.per_image), shared, (-1.0, 1.0), 1.0, NormalDist().inv_cdf((1 + level) / 2)
    )


def _estimate(
    per_image: ArrayLike, shared_variance: float, ends: tuple[float, float], padding: float, z: float = _Z
) -> Estimate:
    """`padding` imaginary images at each end keep the interval honest where all real ones agree."""
    values = np.asarray(per_image, dtype=np.float64)
    padded, weights = np.append(values, ends), np.append(np.ones_like(values), [padding, padding])
    centre = np.average(padded, weights=weights)
    variance = np.average((padded - centre) ** 2, weights=weights) / weights.sum() + shared_variance
    value, reach = values.mean(), z * math.sqrt(variance)
    low, high = np.clip([min(centre - reach, value), max(centre + reach, value)], *ends).tolist()
    return Estimate(float(value), low, high, tuple(values.tolist()), shared_variance)
