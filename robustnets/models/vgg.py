"""VGG16 for 32x32 images."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import Normalize
from robustnets.models.stages import MEAN, STD, convolution_stages


def vgg16(width: float = 1.0, classes: int = 10, mean: Sequence[float] = MEAN, std: Sequence[float] = STD) -> nn.Module:
    """13 convolutions with BatchNorm, and 3 fully connected layers of 512 units, as is usual on CIFAR.

    Simonyan and Zisserman, "Very Deep Convolutional Networks for Large-Scale Image Recognition" (2015),
    https://arxiv.org/abs/1409.1556
    """
    layers, channels = convolution_stages([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], width)
    head = {
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(channels, channels),
        "fc1_relu": nn.ReLU(inplace=True),
        "fc2": nn.Linear(channels, channels),
        "fc2_relu": nn.ReLU(inplace=True),
        "fc3": nn.Linear(channels, classes),
    }
    return nn.Sequential(OrderedDict({"normalize": Normalize(mean, std), **layers, **head}))
