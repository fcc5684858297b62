"""Networks as users write them, for `serving.py`. The first four helped to set the constants of `predict`."""

import torch
from torch import nn


def unit(before, after, size=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation())


def pooled(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def tiny():
    """Under a million multiplications, and no BatchNorm: so little work that ours beside it shows most."""
    layers = [(nn.Conv2d(before, after, 3, 2, 1), nn.ReLU()) for before, after in ((3, 16), (16, 32), (32, 64))]
    return nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(1024, 10))


def strided():
    return nn.Sequential(unit(3, 32, 5, stride=2), unit(32, 64, stride=2), unit(64, 128, stride=2), pooled(128))


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(unit(before, after, stride=stride), unit(after, after, activation=nn.Identity))
        self.skip = unit(before, after, 1, stride, activation=nn.Identity) if stride > 1 else nn.Identity()

    def forward(self, inputs):
        return (self.body(inputs) + self.skip(inputs)).relu()


def residual():
    return nn.Sequential(unit(3, 16), Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2), pooled(64))


def depthwise():
    blocks = [
        nn.Sequential(unit(before, before, 3, stride, before, nn.ReLU6), unit(before, after, 1, activation=nn.ReLU6))
        for before, after, stride in ((32, 64, 2), (64, 128, 2), (128, 128, 1), (128, 256, 2))
    ]
    return nn.Sequential(unit(3, 32, activation=nn.ReLU6), *blocks, pooled(256))


def lenet():
    """Large kernels, no BatchNorm, and most of its weights in linear layers."""
    stages = [(nn.Conv2d(before, after, 5), nn.ReLU(), nn.MaxPool2d(2)) for before, after in ((3, 20), (20, 50))]
    return nn.Sequential(*sum(stages, ()), nn.Flatten(), nn.Linear(1250, 500), nn.ReLU(), nn.Linear(500, 10))


class Growing(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.new = unit(before, 16, activation=nn.SiLU)

    def forward(self, inputs):
        return torch.cat([inputs, self.new(inputs)], 1)


def dense():
    stages = [(nn.AvgPool2d(2), Growing(before), Growing(before + 16)) for before in (24, 56, 88)]
    return nn.Sequential(unit(3, 24, activation=nn.SiLU), *sum(stages, ()), pooled(120))


NETWORKS = {build.__name__: build for build in (strided, residual, depthwise, tiny, lenet, dense)}
