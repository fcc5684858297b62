"""What adversarial objectives share: a ball, and the inner maximisation over it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.ball import Ball, per_image
from robustnets.errors import InputError, require_choice, require_count
from robustnets.quantities import parse_eps

Network = Callable[[Tensor], Tensor]
"""From images to logits."""

_PATH = {"linf": 2, "l2": 2.5}
"""The length of all steps together, in radii. 2 crosses the ball; on a sphere, projection shortens every step, so L2
takes the 2.5 of Madry et al."""
_NEAR = 0.001  # the papers' deviation for a start near the image
_NO_GRADIENT = (
    "the attack needs the gradient of the network's input, and gets none: freeze layers with requires_grad_(False), "
    "not with no_grad or detach"
)


@dataclass(frozen=True)
class Adversarial(ABC):
    """An objective that finds images x' in a ball around the images x, and then takes a loss of both.

    `Classifier` validates robust accuracy in that ball.
    """

    eps: float
    """The radius, for images in [0, 1]."""
    steps: int
    norm: str = field(default="linf", kw_only=True)
    """`linf` or `l2`."""

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, _PATH)
        require_count("steps", self.steps)
        object.__setattr__(self, "eps", parse_eps(self.eps, self.norm))

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss(network, images, self.perturb(network, images, labels), labels)

    @abstractmethod
    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """The adversarial images x'."""

    @abstractmethod
    def loss(self, network: Network, images: Tensor, adversarial: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's loss, and the logits by which training accuracy is counted."""

    @property
    def ball(self) -> Ball:
        return Ball(self.norm, self.eps)

    @property
    def step_size(self) -> float:
        return self.eps * (_PATH[self.norm] / self.steps)

    def random_start(self, images: Tensor) -> Tensor:
        """Uniform over an L-infinity ball. In an L2 ball, the direction and the distance are each uniform."""
        if self.norm == "linf":
            return images + torch.empty_like(images).uniform_(-self.eps, self.eps)
        distances = self.eps * torch.rand(len(images), device=images.device, dtype=images.dtype)
        return images + per_image(distances, images) * self.ball.steepest(torch.randn_like(images))

    def near_start(self, images: Tensor) -> Tensor:
        return images + _NEAR * torch.randn_like(images)

    def maximise(self, losses: Callable[[Tensor], Tensor], images: Tensor, start: Tensor) -> Tensor:
        """Steepest steps up each image's loss from `start`, each projected onto the ball and onto [0, 1].

        It never waits for the device, so a CUDA graph can record it.
        """
        ball, point = self.ball, start.detach().clamp(0, 1)
        with torch.enable_grad():
            for _ in range(self.steps):
                total = losses(point.requires_grad_()).sum()
                gradient = torch.autograd.grad(total, point, allow_unused=True)[0] if total.requires_grad else None
                if gradient is None:
                    raise InputError(_NO_GRADIENT)
                point = ball.project(point.detach() + self.step_size * ball.steepest(gradient), images)
        return point


def divergence(clean: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(clean) || softmax(other)) for each image, in float32 whatever the logits' precision."""
    log_p, log_q = (functional.log_softmax(logits.float(), 1) for logits in (clean, other))
    return (log_p.exp() * (log_p - log_q)).sum(1)
