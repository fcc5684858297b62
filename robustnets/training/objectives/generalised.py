"""Generalised cross-entropy, for a training too short or a network too small to make every image robust."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustnets.training.objectives.protocol import Objective


@dataclass(frozen=True)
class Generalised:
    """(1 - exp(-q L)) / q of an objective's loss L. For cross-entropy that is (1 - p_y^q) / q.

    It scales an image's gradient by p_y^q, so that the images which cannot be made robust count for less.

    Zhang and Sabuncu, 2018, equation 6: https://arxiv.org/abs/1805.07836.
    """

    objective: Objective
    q: float

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses, logits = self.objective(network, images, labels)
        return -torch.expm1(-self.q * losses) / self.q, logits
