"""The three-layer CNN and VGG16.

No layer that feeds BatchNorm has a bias: it would get no gradient, and BatchNorm's shift does its job.
"""

from collections import OrderedDict

from torch import nn

from robustnets.models.layers import Normalize, scaled

_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def cnn(width: float, classes: int, normalize: Normalize) -> nn.Module:
    """Three convolutions of 32, 64 and 128 channels, and one linear layer."""
    layers, channels = _convolutions([(32, 1), (64, 1), (128, 1)], width)
    head = {"flatten": nn.Flatten(), "fc": nn.Linear(channels * 4 * 4, classes)}
    return nn.Sequential(OrderedDict({"normalize": normalize, **layers, **head}))


def vgg16(width: float, classes: int, normalize: Normalize) -> nn.Module:
    """13 convolutions with BatchNorm, and 3 fully connected layers of 512 units, as is usual on CIFAR."""
    layers, channels = _convolutions(list(_VGG16_STAGES), width)
    head = {
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(channels, channels),
        "fc1_relu": nn.ReLU(inplace=True),
        "fc2": nn.Linear(channels, channels),
        "fc2_relu": nn.ReLU(inplace=True),
        "fc3": nn.Linear(channels, classes),
    }
    return nn.Sequential(OrderedDict({"normalize": normalize, **layers, **head}))


def _convolutions(stages: list[tuple[int, int]], width: float) -> tuple[dict[str, nn.Module], int]:
    """Stages of (channels, convolutions), each of which halves the image; and the channels that come out."""
    layers: dict[str, nn.Module] = {}
    before, number = 3, 0
    for full, count in stages:
        channels = scaled(full, width)
        for position in range(1, count + 1):
            number += 1
            layers[f"conv{number}"] = nn.Conv2d(before, channels, 3, padding=1, bias=False)
            if position == count:  # pooling first leaves BatchNorm and ReLU a quarter of the work
                layers[f"pool{number}"] = nn.MaxPool2d(2)
            layers[f"bn{number}"] = nn.BatchNorm2d(channels)
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
            before = channels
    return layers, before
