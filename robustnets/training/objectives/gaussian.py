"""Gaussian augmentation, for a network that randomised smoothing is to certify."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.protocol import Objective, Preprocessed


@dataclass(frozen=True)
class Gaussian:
    """CE(f(x + d), y), with d drawn from N(0, sigma^2 I) for each image. As in `certify`, x + d is not clipped.

    Cohen, Rosenfeld and Kolter, 2019, section 3.3: https://arxiv.org/abs/1902.02918.

    With an adversarial `objective`, the attack and the loss see the same d. That is SmoothAdv with one sample:
    Salman et al., 2019, https://arxiv.org/abs/1906.04584.
    """

    sigma: float
    objective: Objective = field(default_factory=CrossEntropy)

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.objective(self.noisy(network, images), images, labels)

    def noisy(self, network: nn.Module, images: Tensor) -> nn.Module:
        """x -> f(x + d), with one draw of d for each of `images`."""
        noise = self.sigma * torch.randn_like(images)
        return Preprocessed(network, lambda x: x + noise)
