"""What an attack returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Found:
    candidates: list[Tensor]
    """Each has the images' shape. The likeliest to fool comes first."""
    improving: float = 0.0
    """The share of the images on which the attack was still gaining ground when it stopped."""
    nearest: Tensor | None = None
    """From a minimal-distance attack: the nearest fooling images that it found, at whatever distance."""
