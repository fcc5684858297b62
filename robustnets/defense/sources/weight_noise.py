"""Gaussian noise on the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.defense.settings import DrawSettings
from robustnets.defense.sources.protocol import Site, check_fields


@dataclass(frozen=True)
class WeightNoise:
    """Gaussian noise on all weights of each convolution, `scale` times as wide as those weights are spread.

    He, Rakin and Fan, "Parametric Noise Injection", 2019, but with a fixed scale. https://arxiv.org/abs/1811.09310
    """

    scale: float
    """The noise's standard deviation, as a multiple of that of the layer's weights."""
    layers: int | Sequence[int] = DrawSettings().layers
    """That many first convolutions, or a list of their positions from 1."""

    def __post_init__(self) -> None:
        check_fields(self, scale="weight_noise", layers="layers")

    def sample(self, site: Site, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Standard normal noise for each member, and the factor by which it is scaled."""
        noise = torch.randn(count, *site.shape, generator=generator, device=generator.device)
        return noise, (self.scale * site.tensor.std(correction=0)).expand(count, *[1] * len(site.shape))

    def apply(self, values: Tensor, draw: tuple[Tensor, Tensor]) -> Tensor:
        """Each member's weights with its noise added."""
        noise, sigma = draw
        return values.addcmul(noise.to(values.dtype), sigma)
