"""Families that can take any shape: mixtures of normals, and the empirical law."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from pydantic import FiniteFloat
from scipy import special
from torch import Tensor

from robustnets.distribution.families import Family, Noise, Normal, Positive
from robustnets.distribution.summary import Floats, Summary
from robustnets.quantities import Share

_MOST_COMPONENTS = 3
_MOST_EM_CYCLES = 40
_EM_TOLERANCE = 1e-5  # nats a weight, a hundredth of what decides between families
_LONGEST_LEAP = 16  # SQUAREM's step length; 1 is plain EM
_MOST_KNOTS = 48  # a summary has about as many bins between its tails


@dataclass(frozen=True)
class Mixture(Family):
    """A Gaussian mixture fitted by EM: two or three normals, whichever has the lower BIC, narrowest first."""

    name = "mixture"
    shares: Sequence[Share]
    locs: Sequence[FiniteFloat]
    scales: Sequence[Positive]

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        def bic(mixture: Mixture) -> float:
            return mixture.free_parameters * math.log(summary.size) - 2 * float(
                summary.counts @ mixture.log_pdf(summary.values)
            )

        return min((cls._fit(summary, size) for size in range(2, _MOST_COMPONENTS + 1)), key=bic)

    @classmethod
    def _fit(cls, summary: Summary, size: int) -> Self:
        centre, unit, x = summary.standardised()
        # A component is at least as wide as the gaps between so few values, or it would sit on one.
        least = max(1e-6, 4 / summary.size)
        powers = np.stack([np.ones_like(x), x, x * x])
        weighted = (powers * summary.shares).T

        def improve(state: Floats) -> tuple[Floats, Floats]:
            """One EM step on (starts, [log share, loc, log variance], size); and the likelihood before it."""
            log_share, loc, log_variance = state[:, 0], state[:, 1], state[:, 2]
            log_share = log_share - np.logaddexp.reduce(log_share, axis=1, keepdims=True)
            precision = np.exp(-log_variance)
            constant = log_share - (log_variance + loc * loc * precision) / 2
            terms = np.stack([constant, loc * precision, -precision / 2], 2) @ powers
            top = terms.max(1, keepdims=True)
            terms = np.exp(terms - top)
            total = terms.sum(1, keepdims=True)
            sums = (terms / total) @ weighted
            mass = sums[..., 0] + 1e-300
            loc = sums[..., 1] / mass
            variance = np.maximum(sums[..., 2] / mass - loc * loc, least**2)
            return np.stack([np.log(mass), loc, np.log(variance)], 1), (np.log(total) + top)[:, 0] @ summary.shares

        # Two starts: components that share a centre and differ in width, and components side by side.
        even, nothing = np.full(size, -math.log(size)), np.zeros(size)
        side_by_side = (summary.quantile((np.arange(size) + 0.5) / size) - centre) / unit
        nested = np.linspace(-1.5, 1 + 2 * math.log(summary.std / unit), size)
        state = _accelerated(improve, np.array([[even, nothing, nested], [even, side_by_side, nothing - 1.5]]))
        log_share, loc, log_variance = state[:, state[2].argsort()]
        scales = unit * np.exp(log_variance / 2)
        return cls(special.softmax(log_share).tolist(), (centre + unit * loc).tolist(), scales.tolist())

    @property
    def free_parameters(self) -> int:
        return 3 * len(self.shares) - 1

    @property
    def consistent(self) -> bool:
        alike = len(self.shares) == len(self.locs) == len(self.scales) <= _MOST_COMPONENTS
        return alike and math.isclose(sum(self.shares), 1, rel_tol=1e-6)

    def log_pdf(self, x: Floats) -> Floats:
        parts = zip(self.shares, self.locs, self.scales, strict=True)
        return np.logaddexp.reduce([math.log(share + 1e-300) + Normal(*rest).log_pdf(x) for share, *rest in parts])

    def cdf(self, x: Floats) -> Floats:
        return special.ndtr((x[..., None] - self.locs) / self.scales) @ self.shares

    def sample(self, noise: Noise) -> Tensor:
        which = torch.bucketize(noise.uniform(), noise.table(np.cumsum(self.shares)[:-1]))
        return noise.table(self.locs)[which] + noise.table(self.scales)[which] * noise.normal()


@dataclass(frozen=True)
class Empirical(Family):
    """Uniform between the weights' own quantiles, with exponential tails so that no value is impossible."""

    name = "empirical"
    knots: Sequence[FiniteFloat]
    ranks: Sequence[Share]
    tails: Sequence[Positive]
    """The scales of the lower and the upper tail."""

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        # As many knots as Rice's rule gives a histogram bins, closer together towards the tails.
        count = int(np.clip(2 * summary.size ** (1 / 3), 3, _MOST_KNOTS))
        ranks = np.sin(np.pi / 2 * (np.arange(count) + 0.7) / (count + 0.4)) ** 2
        least = 1e-5 * summary.std + 1e-9 * abs(summary.mean)
        knots = summary.quantile(ranks) + least * (np.arange(count) - count // 2)  # ties get a finite density
        beyond = np.maximum([knots[0] - summary.values, summary.values - knots[-1]], 0) @ summary.shares
        return cls(knots.tolist(), ranks.tolist(), np.maximum(beyond / ranks[0], least).tolist())

    @property
    def free_parameters(self) -> int:
        return len(self.knots) + 2

    @property
    def consistent(self) -> bool:
        alike = 2 <= len(self.knots) == len(self.ranks) <= _MOST_KNOTS and len(self.tails) == 2
        return alike and min(np.diff(self.knots)) >= 0 and min(np.diff([0, *self.ranks, 1])) > 0

    def _beyond(self, x: Floats) -> tuple[Floats, Floats]:
        return np.maximum(self.knots[0] - x, 0) / self.tails[0], np.maximum(x - self.knots[-1], 0) / self.tails[1]

    def log_pdf(self, x: Floats) -> Floats:
        densities = np.diff([0, *self.ranks, 1]) / [self.tails[0], *np.diff(self.knots), self.tails[1]]
        return np.log(densities)[np.searchsorted(self.knots, x)] - np.add(*self._beyond(x))

    def cdf(self, x: Floats) -> Floats:
        below, above = self._beyond(x)
        return np.interp(x, self.knots, self.ranks) + self.ranks[0] * (np.exp(-below) - np.exp(-above))

    def sample(self, noise: Noise) -> Tensor:
        rank, ranks, knots = noise.uniform(), noise.table(self.ranks), noise.table(self.knots)
        cell = torch.bucketize(rank, ranks[1:-1])
        along = ((rank - ranks[cell]) / ranks.diff()[cell]).clamp_(0, 1)
        below, above = ((end / self.ranks[0]).log_().clamp_(max=0) for end in (rank, 1 - rank))
        return knots[cell] + along * knots.diff()[cell] + self.tails[0] * below - self.tails[1] * above


def _accelerated(improve: Callable[[Floats], tuple[Floats, Floats]], states: Floats) -> Floats:
    """The best end of EM from several starts, with SQUAREM's extrapolation.

    Varadhan and Roland, 2008, https://doi.org/10.1111/j.1467-9469.2007.00585.x
    """
    reached = np.full(len(states), -np.inf)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_EM_CYCLES):
            once, _ = improve(states)
            twice, likelihood = improve(once)
            if (likelihood - reached).max() < _EM_TOLERANCE:
                break
            reached = likelihood
            change, bend = once - states, twice - 2 * once + states
            length = np.sqrt(np.square(change).sum((1, 2)) / (np.square(bend).sum((1, 2)) + 1e-30))
            length = np.clip(length, 1, _LONGEST_LEAP)[:, None, None]
            leapt, after_leap = improve(states + 2 * length * change + length**2 * bend)
            states = np.where((after_leap >= likelihood)[:, None, None], leapt, twice)
    return twice[likelihood.argmax()]
