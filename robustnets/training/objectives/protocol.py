"""What a training objective is."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn


class Objective(Protocol):
    """The loss of a batch. Any function or object that can be called like this is an objective."""

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor, /) -> tuple[Tensor, Tensor]:
        """Each image's loss, (N,), and the logits by which training accuracy is counted, (N, classes).

        `images` are floats in [0, 1], (N, channels, height, width), and `labels` are int64, (N,). The losses are
        not averaged, as a Bayesian bootstrap weights them. Draw any randomness from the global generators, which
        our training seeds.
        """


class Preprocessed(nn.Module):
    """`network` on images that `change` has changed, for an objective that passes its batch on to another."""

    def __init__(self, network: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.change = network, change

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.change(images))
