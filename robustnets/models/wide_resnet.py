"""The wide ResNet."""

from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import scaled
from robustnets.models.residual import residual_network
from robustnets.models.settings import WIDE_RESNET, blocks_for
from robustnets.models.stages import MEAN, STD


def wide_resnet(
    width: float = 1.0,
    classes: int = 10,
    mean: Sequence[float] = MEAN,
    std: Sequence[float] = STD,
    depth: int = WIDE_RESNET["depth"],
    widen: int = WIDE_RESNET["widen"],
) -> nn.Module:
    """WRN-`depth`-`widen`: three stages, with `widen` times 16, 32 and 64 channels, and no dropout.

    Zagoruyko and Komodakis, "Wide Residual Networks" (2016), https://arxiv.org/abs/1605.07146
    """
    stages = [scaled(widen * channels, width) for channels in (16, 32, 64)]
    return residual_network(scaled(16, width), stages, blocks_for(depth), classes, mean, std)
