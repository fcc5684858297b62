"""Gaussian noise on the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.defense.sources.protocol import Site, check_fields


@dataclass(frozen=True)
class InputNoise:
    """Gaussian noise of standard deviation `sigma` on every pixel, not clipped, as in randomised smoothing.

    Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized Smoothing", 2019.
    https://arxiv.org/abs/1902.02918
    """

    sigma: float
    """For pixels in [0, 1]."""

    def __post_init__(self) -> None:
        check_fields(self, sigma="input_noise")

    def sample(self, site: Site, count: int, generator: torch.Generator) -> Tensor:
        """A standard normal image for each member."""
        return torch.randn(count, *site.shape, generator=generator, device=generator.device)

    def apply(self, values: Tensor, draw: Tensor) -> Tensor:
        """Each image with its noise added."""
        return values.add(draw.to(values.dtype), alpha=self.sigma)
