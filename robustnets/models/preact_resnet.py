"""The pre-activation ResNet-18."""

from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import scaled
from robustnets.models.residual import residual_network
from robustnets.models.stages import MEAN, STD


def preact_resnet18(
    width: float = 1.0, classes: int = 10, mean: Sequence[float] = MEAN, std: Sequence[float] = STD
) -> nn.Module:
    """Four stages of two blocks, with 64 to 512 channels: the usual network of adversarial training on CIFAR.

    Rice, Wong and Kolter, "Overfitting in adversarially robust deep learning" (2020), https://arxiv.org/abs/2002.11569
    """
    stages = [scaled(channels, width) for channels in (64, 128, 256, 512)]
    return residual_network(stages[0], stages, 2, classes, mean, std)
