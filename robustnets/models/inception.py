"""Inception v3 for 32x32 images, from torchvision's blocks."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.models.layers import Normalize, scaled
from robustnets.models.stages import MEAN, STD


class _Convolution(nn.Module):
    """A convolution, BatchNorm and ReLU, with the names and epsilon of torchvision's `BasicConv2d`."""

    def __init__(self, before: int, after: int, **options: Any) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, bias=False, **options)
        self.bn = nn.BatchNorm2d(after, eps=0.001)

    def forward(self, features: Tensor) -> Tensor:
        features = functional.relu(self.bn(self.conv(features)), inplace=True)
        if self.training and features.requires_grad and features.is_cpu:
            # A branch's gradient is a slice of its block's, on which the CPU's ReLU is not vectorised.
            # Copying it first gives the same bits, and takes a tenth off a channels-last step.
            layout = torch.contiguous_format if features.is_contiguous() else torch.channels_last
            features.register_hook(lambda gradient: gradient.contiguous(memory_format=layout))
        return features


def inception_v3(
    width: float = 1.0, classes: int = 10, mean: Sequence[float] = MEAN, std: Sequence[float] = STD
) -> nn.Module:
    """All 94 convolutions under torchvision's names, without the auxiliary head.

    The stem shrinks the image once instead of three times, so the blocks see grids of 15, 7 and 3.
    On smaller grids the outer weights of a kernel would meet only padding, and never learn.

    Szegedy et al., "Rethinking the Inception Architecture for Computer Vision" (2016), https://arxiv.org/abs/1512.00567
    """
    from torchvision.models import inception

    def conv(before: int, after: int, **options: Any) -> nn.Module:
        return _Convolution(scaled(before, width), scaled(after, width), **options)

    layers = OrderedDict(
        normalize=Normalize(mean, std),
        Conv2d_1a_3x3=_Convolution(3, scaled(32, width), kernel_size=3, padding=1),
        Conv2d_2a_3x3=conv(32, 32, kernel_size=3, padding=1),
        Conv2d_2b_3x3=conv(32, 64, kernel_size=3, padding=1),
        maxpool1=nn.MaxPool2d(3, stride=2),
        Conv2d_3b_1x1=conv(64, 80, kernel_size=1),
        Conv2d_4a_3x3=conv(80, 192, kernel_size=3, padding=1),
        Mixed_5b=inception.InceptionA(192, 32, conv),
        Mixed_5c=inception.InceptionA(256, 64, conv),
        Mixed_5d=inception.InceptionA(288, 64, conv),
        Mixed_6a=inception.InceptionB(288, conv),
        Mixed_6b=inception.InceptionC(768, 128, conv),
        Mixed_6c=inception.InceptionC(768, 160, conv),
        Mixed_6d=inception.InceptionC(768, 160, conv),
        Mixed_6e=inception.InceptionC(768, 192, conv),
        Mixed_7a=inception.InceptionD(768, conv),
        Mixed_7b=inception.InceptionE(1280, conv),
        Mixed_7c=inception.InceptionE(2048, conv),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(scaled(2048, width), classes),
    )
    return nn.Sequential(layers)
