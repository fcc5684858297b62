"""A random horizontal flip of the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.defense.sources.protocol import Site


@dataclass(frozen=True)
class Mirror:
    """The image, or half of the time its mirror image: test-time augmentation as a defense.

    Pérez et al., "Enhancing Adversarial Robustness via Test-time Transformation Ensembling", 2021.
    https://arxiv.org/abs/2107.14110
    """

    def sample(self, site: Site, count: int, generator: torch.Generator) -> Tensor:
        """Whether each member mirrors its image."""
        return torch.randint(2, (count, *[1] * len(site.shape)), generator=generator, device=generator.device).bool()

    def apply(self, values: Tensor, draw: Tensor) -> Tensor:
        """Each image, mirrored if its draw says so."""
        return torch.where(draw, values.flip(-1), values)
