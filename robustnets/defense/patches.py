"""A drawn convolution in bfloat16, as a matrix product of each image's patches with each member's filters.

A first layer's filters are so small that this product takes less time than adding each redrawn weight's change to an
undrawn part, and it comes out channels-last.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.defense.undrawn import Indices, Kept, Pair
from robustnets.defense.workload import Layer

LARGEST_PATCH = 160  # weights in a filter: finding patches takes its square, and 7x7 on three colours is within it


def patches_of(inputs: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    """(N, height, width, patch + 1): what a filter's weights meet at each place, and a 1 for its bias.

    Filters of a single 1 each pick them out exactly, and several times as fast as a copy does.
    """
    inputs = inputs.to(torch.bfloat16, memory_format=torch.channels_last)
    filters, biases = _picking(weight.shape[1:])
    return functional.conv2d(inputs, filters, biases, stride, padding, dilation).permute(0, 2, 3, 1)


@cache
def _picking(kernel: torch.Size) -> tuple[Tensor, Tensor]:
    identity = torch.eye(kernel.numel() + 1, dtype=torch.bfloat16, device="cpu")
    return identity[:, :-1].unflatten(1, kernel).contiguous(memory_format=torch.channels_last), identity[-1]


def convolved(patches: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Each row's outputs under its own `weights` (N, filters, ...), and `biases` (N, filters) or (filters,)."""
    filters = patches.new_empty(*weights.shape[:2], patches.shape[3])
    filters[..., :-1], filters[..., -1] = weights.flatten(2), biases
    return torch.bmm(patches.flatten(1, 2), filters.mT).unflatten(1, patches.shape[1:3]).permute(0, 3, 1, 2)


class Patches(Kept):
    """One convolution's patches for some images, found once for all their members."""

    @staticmethod
    def bytes_each(layer: Layer) -> int:
        return 2 * (layer.patch + 1) * layer.positions

    def of(self, owners: Indices) -> Tensor:
        return self._patches.index_select(0, torch.from_numpy(owners))

    def _keep(self, new: slice, weight: Tensor) -> None:
        patches = patches_of(torch.from_numpy(self._inputs[new]), weight, *self._geometry)
        if len(patches) == self._count:
            self._patches = patches
            return
        if not self._seen:
            self._patches = patches.new_empty(self._count, *patches.shape[1:])
        self._patches[new] = patches
