"""The network of pre-activation residual blocks that `preact_resnet18` and `wide_resnet` share.

He et al., "Identity Mappings in Deep Residual Networks" (2016), https://arxiv.org/abs/1603.05027
"""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from robustnets.models.layers import Normalize


class PreActBlock(nn.Module):
    """x + conv2(relu(bn2(conv1(relu(bn1(x)))))). Where the shape changes, a 1x1 convolution stands in for x."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(before)
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 or before != after else None

    def forward(self, inputs: Tensor) -> Tensor:
        activated = self.bn1(inputs).relu_()
        residual = self.conv2(self.bn2(self.conv1(activated)).relu_())
        return residual + (inputs if self.shortcut is None else self.shortcut(activated))


def residual_network(
    stem: int, stages: Sequence[int], blocks: int, classes: int, mean: Sequence[float], std: Sequence[float]
) -> nn.Module:
    """`stem` and `stages` are numbers of channels. Each stage has so many `blocks`, and all but the first halve the
    image."""
    layers = OrderedDict[str, nn.Module](
        normalize=Normalize(mean, std), conv1=nn.Conv2d(3, stem, 3, padding=1, bias=False)
    )
    before = stem
    for number, channels in enumerate(stages, 1):
        first = PreActBlock(before, channels, stride=1 if number == 1 else 2)
        rest = [PreActBlock(channels, channels, stride=1) for _ in range(blocks - 1)]
        layers[f"layer{number}"], before = nn.Sequential(first, *rest), channels
    layers.update(
        bn=nn.BatchNorm2d(before),
        relu=nn.ReLU(inplace=True),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(before, classes),
    )
    return nn.Sequential(layers)
