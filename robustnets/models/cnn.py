"""The three-layer CNN."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import Normalize
from robustnets.models.stages import MEAN, STD, convolution_stages


def cnn(width: float = 1.0, classes: int = 10, mean: Sequence[float] = MEAN, std: Sequence[float] = STD) -> nn.Module:
    """Three convolutions of 32, 64 and 128 channels, and one linear layer. The sizes are our choice.

    Sullivan, "A Graybox Defense Through Bootstrapping Deep Neural Network" (2022), https://doi.org/10.25394/pgs.21542988
    """
    layers, channels = convolution_stages([(32, 1), (64, 1), (128, 1)], width)
    head = {"flatten": nn.Flatten(), "fc": nn.Linear(channels * 4 * 4, classes)}
    return nn.Sequential(OrderedDict({"normalize": Normalize(mean, std), **layers, **head}))
