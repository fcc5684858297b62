"""Families of distributions: each one's density, distribution function, sampler and fit.

Parameters have the names and meanings that `scipy.stats` gives them. Trained weights have heavier tails than a
normal (Fortuin et al., 2022, https://arxiv.org/abs/2102.06571), hence the families beyond it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from scipy import special
from torch import Tensor

from robustnets.distribution.newton import maximise
from robustnets.distribution.summary import Floats, Summary

Positive = Annotated[FiniteFloat, Field(gt=0)]
"""The bounds in a family's fields are checked when a law is read from a file."""

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
_LEAST_LOG_SCALE = -20.0  # of the layer's spread; ties can drive a scale to zero and a likelihood to infinity
_MOST_LOG_SCALE = 8.0  # a Johnson SU this wide is a normal
_MOST_LOG_SHAPE = 14.0  # at a million, a Student-t's df gives a normal, and a generalised normal's beta a uniform
_LEAST_LOG_BETA = -3.0  # below it, a generalised normal's scale underflows
_CUSPS_TRIED = 16
_LARGEST_EXPONENT = 80  # exp of this is still a float32


@dataclass(frozen=True)
class Noise:
    """Random tensors of one shape, on the generator's device."""

    shape: Sequence[int]
    generator: torch.Generator | None

    @property
    def device(self) -> torch.device | None:
        return self.generator.device if self.generator else None

    def uniform(self) -> Tensor:
        """Strictly inside (0, 1)."""
        return torch.rand(self.shape, generator=self.generator, device=self.device).clamp_(min=2**-25)

    def normal(self) -> Tensor:
        return torch.randn(self.shape, generator=self.generator, device=self.device)

    def table(self, values: Sequence[float] | Floats) -> Tensor:
        return _table(tuple(values), self.device)


@lru_cache(maxsize=4096)
def _table(values: tuple[float, ...], device: torch.device | None) -> Tensor:
    """Kept, as a copy to a GPU waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Family(ABC):
    """A parametric family of distributions on the real line; an instance is one of them."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def fit(cls, summary: Summary) -> Self:
        """The maximum-likelihood estimate, for a summary that is not constant."""

    @abstractmethod
    def log_pdf(self, x: Floats) -> Floats: ...

    @abstractmethod
    def cdf(self, x: Floats) -> Floats: ...

    @abstractmethod
    def sample(self, noise: Noise) -> Tensor: ...

    @property
    def free_parameters(self) -> int:
        return len(fields(self))

    @property
    def consistent(self) -> bool:
        """Whether the parameters, each within its bounds, also fit each other."""
        return True


@dataclass(frozen=True)
class Constant(Family):
    """A point mass, for a tensor whose values are all alike."""

    name = "constant"
    loc: FiniteFloat

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        return cls(summary.mean)

    def log_pdf(self, x: Floats) -> Floats:
        """The log of the mass, as there is no density."""
        return np.where(np.isclose(x, self.loc, rtol=1e-6, atol=0), 0.0, -np.inf)

    def cdf(self, x: Floats) -> Floats:
        return np.heaviside(x - self.loc, 0.5)

    def sample(self, noise: Noise) -> Tensor:
        return torch.full(noise.shape, self.loc, device=noise.device)


@dataclass(frozen=True)
class Normal(Family):
    name = "normal"
    loc: FiniteFloat
    scale: Positive

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        return cls(summary.mean, summary.std)

    def log_pdf(self, x: Floats) -> Floats:
        return -(((x - self.loc) / self.scale) ** 2) / 2 - math.log(self.scale) - _LOG_SQRT_2PI

    def cdf(self, x: Floats) -> Floats:
        return special.ndtr((x - self.loc) / self.scale)

    def sample(self, noise: Noise) -> Tensor:
        return self.loc + self.scale * noise.normal()


@dataclass(frozen=True)
class Laplace(Family):
    name = "laplace"
    loc: FiniteFloat
    scale: Positive

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        median = float(summary.quantile([0.5])[0])
        return cls(median, float(summary.shares @ np.abs(summary.values - median)))

    def log_pdf(self, x: Floats) -> Floats:
        return -np.abs(x - self.loc) / self.scale - math.log(2 * self.scale)

    def cdf(self, x: Floats) -> Floats:
        return 0.5 - np.sign(x - self.loc) * np.expm1(-np.abs(x - self.loc) / self.scale) / 2

    def sample(self, noise: Noise) -> Tensor:
        return self.loc + self.scale * (noise.uniform() / noise.uniform()).log_()


@dataclass(frozen=True)
class StudentT(Family):
    """Student's t: power-law tails, which are heavier with fewer degrees of freedom `df`."""

    name = "student_t"
    loc: FiniteFloat
    scale: Positive
    df: Positive

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        centre, unit, x = summary.standardised()

        def decode(points: Floats) -> tuple[Floats, Floats, Floats]:
            return (
                points[:, 0],
                np.exp(np.maximum(points[:, 1], _LEAST_LOG_SCALE)),
                np.exp(np.minimum(points[:, 2], _MOST_LOG_SHAPE)),
            )

        def likelihood(points: Floats) -> Floats:
            loc, scale, df = decode(points)
            squares = np.square(x - loc[:, None]) * (1 / (df * scale * scale))[:, None]
            return cls._log_peak(scale, df) - (df + 1) / 2 * (np.log1p(squares) @ summary.shares)

        # For a Student-t of moderate df, the variance over the squared robust spread is near 1 + 1.5 / df.
        df = 1.5 + 1.5 / max((summary.std / unit) ** 2 - 1, 0.03)
        loc, scale, best = decode(maximise(likelihood, np.array([0, -0.45 / df, math.log(df)]))[None])
        return cls(centre + unit * loc.item(), unit * scale.item(), best.item())

    @staticmethod
    def _log_peak(scale: Any, df: Any) -> Any:
        return -special.betaln(0.5, df / 2) - np.log(scale * np.sqrt(df))

    def log_pdf(self, x: Floats) -> Floats:
        squares = ((x - self.loc) / self.scale) ** 2
        return self._log_peak(self.scale, self.df) - (self.df + 1) / 2 * np.log1p(squares / self.df)

    def cdf(self, x: Floats) -> Floats:
        return special.stdtr(self.df, (x - self.loc) / self.scale)

    def sample(self, noise: Noise) -> Tensor:
        # The polar method, which needs only uniforms (Bailey, 1994, https://doi.org/10.2307/2153537).
        radius = (self.df * torch.expm1((-2 / self.df * noise.uniform().log_()).clamp_(max=_LARGEST_EXPONENT))).sqrt_()
        return self.loc + self.scale * radius * torch.cos(2 * math.pi * noise.uniform())


@dataclass(frozen=True)
class GeneralisedNormal(Family):
    """The generalised Gaussian, or exponential power, with density proportional to `exp(-|x| ** beta)`.

    It is Laplace at beta = 1, and normal at 2 (Nadarajah, 2005, https://doi.org/10.1080/02664760500079464).
    """

    name = "generalised_normal"
    loc: FiniteFloat
    scale: Positive
    beta: Positive

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        centre, unit, x = summary.standardised()

        def profile(points: Floats) -> tuple[Floats, Floats]:
            """The log of beta, and of the best scale for it: what remains is a profile likelihood."""
            log_beta = np.minimum(np.maximum(points[:, 1], _LEAST_LOG_BETA), _MOST_LOG_SHAPE)
            beta = np.exp(log_beta)
            gaps = np.abs(x - points[:, :1])
            widest = np.maximum(gaps[:, 0], gaps[:, -1])
            moment = (gaps / widest[:, None]) ** beta[:, None] @ summary.shares
            return log_beta, np.log(widest) + np.log(beta * moment) / beta

        def likelihood(points: Floats) -> Floats:
            log_beta, log_scale = profile(points)
            inverse = np.exp(-log_beta)
            return -special.gammaln(1 + inverse) - log_scale - inverse

        # The variance over the squared robust spread is 1 at beta = 2, and 1.9 at beta = 1.
        point = maximise(likelihood, np.array([0, max(math.log(2 * (unit / summary.std) ** 2), -1)]))
        if point[1] < 0.1:  # below beta = 1, every value is a cusp: try those near the peak
            nearest = x[np.abs(x - point[0]).argsort()[:_CUSPS_TRIED]]
            cusps = np.column_stack([np.append(nearest, point[0]), np.full(len(nearest) + 1, point[1])])
            point = cusps[likelihood(cusps).argmax()]
        log_beta, log_scale = profile(point[None])
        return cls(centre + unit * float(point[0]), unit * math.exp(log_scale.item()), math.exp(log_beta.item()))

    def _power(self, x: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.minimum(np.abs((x - self.loc) / self.scale) ** self.beta, 1e30)

    def log_pdf(self, x: Floats) -> Floats:
        return -math.lgamma(1 + 1 / self.beta) - math.log(2 * self.scale) - self._power(x)

    def cdf(self, x: Floats) -> Floats:
        power = self._power(x)
        # At a large beta the power underflows, where the law is flat.
        flat = np.abs(x - self.loc) / self.scale / math.gamma(1 + 1 / self.beta)
        return 0.5 + np.sign(x - self.loc) * np.where(power < 1e-30, flat, special.gammainc(1 / self.beta, power)) / 2

    def sample(self, noise: Noise) -> Tensor:
        # A uniform whose half-width is a power of a gamma variate; this form holds at any beta.
        shape = torch.full(noise.shape, 1 + 1 / self.beta, device=noise.device)
        width = torch._standard_gamma(shape, noise.generator).log_().div_(self.beta).add_(math.log(self.scale))
        return self.loc + width.exp_() * (2 * noise.uniform() - 1)


@dataclass(frozen=True)
class JohnsonSU(Family):
    """Skewed and heavy-tailed: `a + b * asinh((x - loc) / scale)` is standard normal.

    Johnson, 1949, https://doi.org/10.1093/biomet/36.1-2.149
    """

    name = "johnson_su"
    loc: FiniteFloat
    scale: Positive
    a: FiniteFloat
    b: Positive

    @classmethod
    def fit(cls, summary: Summary) -> Self:
        centre, unit, x = summary.standardised()

        def profile(points: Floats) -> tuple[Floats, Floats, Floats, Floats]:
            """The scale, the mean and variance of the transformed values, and the log-likelihood."""
            scale = np.exp(np.minimum(np.maximum(points[:, 1], _LEAST_LOG_SCALE), _MOST_LOG_SCALE))
            z = (x - points[:, :1]) / scale[:, None]
            warped = np.arcsinh(z)
            mean = warped @ summary.shares
            variance = np.square(warped - mean[:, None]) @ summary.shares
            return (scale, mean, variance, -(np.log(variance * scale * scale) + np.log1p(z * z) @ summary.shares) / 2)

        point = maximise(lambda points: profile(points)[3], np.array([0.0, 0.5]))
        scale, mean, variance, _ = (part.item() for part in profile(point[None]))
        return cls(centre + unit * float(point[0]), unit * scale, -mean / variance**0.5, variance**-0.5)

    def log_pdf(self, x: Floats) -> Floats:
        z = (x - self.loc) / self.scale
        normal = self.a + self.b * np.arcsinh(z)
        return math.log(self.b / self.scale) - _LOG_SQRT_2PI - (np.log1p(z * z) + normal**2) / 2

    def cdf(self, x: Floats) -> Floats:
        return special.ndtr(self.a + self.b * np.arcsinh((x - self.loc) / self.scale))

    def sample(self, noise: Noise) -> Tensor:
        return self.loc + self.scale * torch.sinh((noise.normal() - self.a) / self.b)
