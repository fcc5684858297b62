"""What a training objective is."""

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
