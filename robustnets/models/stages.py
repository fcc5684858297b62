"""The plain stack of convolutions that the three-layer CNN and VGG16 share.

No layer that feeds BatchNorm has a bias: it would get no gradient, and BatchNorm's shift does its job.
"""

from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import scaled

MEAN, STD = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
"""About those of photographs. A study uses its training images' own."""


def convolution_stages(stages: Sequence[tuple[int, int]], width: float) -> tuple[dict[str, nn.Module], int]:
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
