"""Fitting a law for each weight or each filter, from replicates that line up."""

import math

import torch
from scipy import special
from torch import Tensor

from robustnets.distribution.laws import CentredLaw

_WHOLE_FILTER = 150  # a filter with no more weights, as in a first layer, is one block; else each kernel is
_LEAST_SHRINKAGE = 1e-4  # of a covariance towards the identity, so that its Cholesky factor exists


class Spread:
    """The running mean and scatter of one tensor over replicates, by Welford's online algorithm."""

    def __init__(self, shape: torch.Size, joint: bool) -> None:
        self.count = 0
        self.mean, self.squares = torch.zeros(shape), torch.zeros(shape)
        block = math.prod(shape[1:] if math.prod(shape[1:]) <= _WHOLE_FILTER else shape[2:])
        self.products = torch.zeros(block, block, dtype=torch.float64) if joint and len(shape) > 2 else None

    def add(self, tensor: Tensor) -> None:
        self.count += 1
        change = tensor - self.mean
        self.mean += change / self.count
        change *= math.sqrt(1 - 1 / self.count)
        self.squares += change**2
        if self.products is not None:
            blocks = change.reshape(-1, len(self.products))
            self.products += blocks.T @ blocks

    def law(self, centre: Tensor | None) -> CentredLaw:
        centre = self.mean if centre is None else centre.to("cpu", torch.float32, copy=True).contiguous()
        freedom = self.count - 1
        variance = self.squares / freedom
        evidence = {
            "replicates": self.count,
            "std": centre.std(correction=0).item(),
            "spread": variance.mean().sqrt().item(),
        }
        if self.products is None:
            scale, shrinkage = _shrunk(variance, freedom)
            return CentredLaw(centre, scale, None, evidence | {"shrinkage": shrinkage})

        block = len(self.products)
        identity = torch.eye(block, dtype=torch.float64)
        covariance = self.products / self.products.diagonal().mean() if self.products.any() else identity
        towards_identity = block / (block + freedom * variance.numel() / block)
        covariance = torch.lerp(covariance, identity, max(towards_identity, _LEAST_SHRINKAGE))
        # Correlated weights tell less about their filter's variance than independent ones would.
        independent = variance[0].numel() * block / covariance.square().sum().item()
        by_filter = variance.mean(list(range(1, variance.ndim)), keepdim=True)
        scale, shrinkage = _shrunk(by_filter, freedom * independent)
        factor = torch.linalg.cholesky(covariance).float()
        return CentredLaw(centre, scale, factor, evidence | {"shrinkage": shrinkage})


def _shrunk(variance: Tensor, freedom: float) -> tuple[Tensor, float]:
    """Standard deviations pulled towards the layer's by empirical Bayes, and the weight of that pull.

    The log of a sample variance has a known variance; only what exceeds it is a real difference between
    weights. These are limma's moderated variances (Smyth, 2004, https://doi.org/10.2202/1544-6115.1027).
    """
    logs = variance[variance > 0].log()
    real = logs.var().item() - float(special.polygamma(1, freedom / 2)) if len(logs) > 1 else 0
    prior_freedom = 1 + 2 / real if real > 0 else math.inf  # trigamma(d / 2) is near 2 / (d - 1)
    shrinkage = 1 / (1 + freedom / prior_freedom)
    prior = variance.mean()
    if real > 0:
        prior = (logs.mean() - _log_bias(freedom) + _log_bias(prior_freedom)).exp()
    return torch.lerp(variance, prior, shrinkage).sqrt().clamp(min=1e-30), shrinkage


def _log_bias(freedom: float) -> float:
    """The mean log of a sample variance, less the log of the true one."""
    return float(special.digamma(freedom / 2)) - math.log(freedom / 2)
