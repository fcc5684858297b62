"""The set of images that an attacker may submit."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """(N,) values, shaped to broadcast over `images`."""
    return values.view(-1, *[1] * (images.ndim - 1))


@dataclass(frozen=True)
class Ball:
    """Images in [0, 1] within `eps` of a clean one, in the norm `linf` or `l2`."""

    norm: str
    eps: float

    @classmethod
    def whole_cube(cls, norm: str, images: Tensor) -> "Ball":
        return cls(norm, 1.0 if norm == "linf" else math.sqrt(images[0].numel()))

    def length(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), math.inf if self.norm == "linf" else 2, dim=1)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """`images` brought into the ball. Those inside it keep every bit."""
        if self.norm == "linf":
            return images.clamp(clean - self.eps, clean + self.eps).clamp_(0, 1)
        images = images.clamp(0, 1)  # first, so that no length is spent outside the cube
        length = per_image(self.length(images - clean), images)
        return torch.where(length > self.eps, torch.lerp(clean, images, self.eps / length), images)

    def contains(self, images: Tensor, clean: Tensor) -> Tensor:
        """(N,) bools, allowing for rounding. NaN is outside."""
        in_cube = ((images >= 0) & (images <= 1)).flatten(1).all(1)
        return in_cube & (self.length(images - clean) <= self.eps * (1 + 1e-5) + 1e-7)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of unit length that gains the most along `gradient`."""
        if self.norm == "linf":
            return gradient.sign()
        gradient = gradient / per_image(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
        return gradient / per_image(self.length(gradient), gradient).clamp(min=1e-12)

    def random_point(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """A point on the ball's edge, as far as [0, 1] allows."""
        noise = torch.randn(clean.shape, generator=generator, device=clean.device, dtype=clean.dtype)
        return self.project(clean + self.eps * self.steepest(noise), clean)
