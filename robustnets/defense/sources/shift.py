"""A random translation of the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.defense.sources.protocol import Site, check_fields


@dataclass(frozen=True)
class Shift:
    """The image moved by up to `pixels` along each axis, with its edge repeated.

    Akin to the random padding of Xie et al., "Mitigating Adversarial Effects Through Randomization", 2018.
    https://arxiv.org/abs/1711.01991
    """

    pixels: int
    """The largest move along an axis."""

    def __post_init__(self) -> None:
        check_fields(self, pixels="shift")

    def sample(self, site: Site, count: int, generator: torch.Generator) -> Tensor:
        """Each member's move along each axis."""
        shape = (count, len(site.shape) - 1)
        return torch.randint(-self.pixels, self.pixels + 1, shape, generator=generator, device=generator.device)

    def apply(self, values: Tensor, draw: Tensor) -> Tensor:
        """Each image, moved by its draw."""
        if not self.pixels:
            return values
        origins = torch.zeros_like(draw[:, :1])  # for each new pixel, the flat index of the old one
        for axis, side in enumerate(values.shape[2:]):
            along = (torch.arange(side, device=values.device) + draw[:, axis, None]).clamp_(0, side - 1)
            origins = (origins[:, :, None] * side + along[:, None]).flatten(1)
        flat = values.flatten(2)
        return flat.gather(2, origins[:, None].expand_as(flat)).view_as(values)
