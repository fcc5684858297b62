"""What adversarial objectives share: a radius, and the inner maximisation over its ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.quantities import parse_eps


@dataclass(frozen=True)
class Adversarial:
    """An objective with an L-infinity ball. `Classifier` validates robust accuracy at its radius."""

    eps: float
    """The radius, for images in [0, 1]."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_eps(self.eps, "linf"))

    def uniform_noise(self, images: Tensor) -> Tensor:
        """A random start: uniform over the ball."""
        return torch.empty_like(images).uniform_(-self.eps, self.eps)

    def maximise(
        self, loss: Callable[[Tensor], Tensor], images: Tensor, noise: Tensor, steps: int, step_size: float
    ) -> Tensor:
        """Sign steps up `loss` from `images + noise`, each projected onto the ball around `images` and onto [0, 1].

        It never waits for the device, so a CUDA graph can record it.
        """
        low, high = (images - self.eps).clamp_(min=0), (images + self.eps).clamp_(max=1)
        point = (images + noise).clamp_(0, 1)
        with torch.enable_grad():
            for _ in range(steps):
                (gradient,) = torch.autograd.grad(loss(point.requires_grad_()), point)
                point = (point.detach() + step_size * gradient.sign()).clamp_(low, high)
        return point
