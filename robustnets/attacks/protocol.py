"""What an attack is."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn


@dataclass(frozen=True)
class Found:
    """What an attack may return in place of one tensor, when it has more to say."""

    candidates: list[Tensor]
    """Each has the images' shape. The likeliest to fool comes first."""
    remaining: float | None = None
    """The accuracy that a longer attack is likely to take, if the attack can tell."""
    nearest: Tensor | None = None
    """From a minimal-distance attack: the nearest fooling images that it found, at whatever distance."""
    credit: dict[str, float] = field(default_factory=dict)
    """The accuracy that each approximation's gradients took."""


class Attack(Protocol):
    """Seeks images within `eps` of `images`, in the norm `linf` or `l2`, that `model` gets wrong.

    It is any callable `(model, images, labels, eps, norm)` that returns those images.

    `model` maps (N, C, H, W) floats in [0, 1] to differentiable (N, classes) logits, averaged over draws. Whatever
    is returned is brought inside the ball and scored afresh. An attack with `uses_gradients = False` gets the served
    outputs instead, and serves the query threat. `eps` and `norm` are passed only to an attack that takes them.
    """

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Tensor | Found: ...
