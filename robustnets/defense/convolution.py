"""A convolution with other weights for every image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Up to so many weights a filter, a batched matrix product of patches beats a grouped convolution, with which serving
# the CNN takes a quarter to a third longer.
_SMALL_PATCH = 128


def per_image_convolution(
    convolve: Callable[..., Tensor],
    inputs: Tensor,
    weights: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`convolve` on inputs (N, C, ...) and weights (N, filters, C / groups, ...), without a bias."""
    if torch.is_autocast_enabled(inputs.device.type):
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
    if inputs.ndim == 4 and groups == 1 and weights[0, 0].numel() <= _SMALL_PATCH and not isinstance(padding, str):
        return _by_patches(inputs, weights, pair(stride), pair(padding), pair(dilation))
    count = len(inputs)
    stacked = inputs.reshape(1, -1, *inputs.shape[2:])
    outputs = convolve(stacked, weights.flatten(0, 1), None, stride, padding, dilation, groups * count)
    outputs = outputs.reshape(count, -1, *outputs.shape[2:])
    return _like(inputs, outputs)


def windows(
    inputs: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """(N, C, ..., height, width): for each weight of a filter, in order, the input that it meets at each place."""
    padded = functional.pad(inputs.contiguous(), [padding[1], padding[1], padding[0], padding[0]])
    height, width = (padded.shape[2 + axis] - dilation[axis] * (kernel[axis] - 1) for axis in (0, 1))
    if not padded.requires_grad:  # the gradient of this view would be slow
        return padded.unfold(2, height, dilation[0]).unfold(3, width, dilation[1])[..., :: stride[0], :: stride[1]]
    shifted = [
        padded[:, :, top : top + height : stride[0], left : left + width : stride[1]]
        for top in range(0, kernel[0] * dilation[0], dilation[0])
        for left in range(0, kernel[1] * dilation[1], dilation[1])
    ]
    return torch.stack(shifted, 2)


def _by_patches(
    inputs: Tensor, weights: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    met = windows(inputs, weights.shape[3:], stride, padding, dilation)
    grid = met.shape[-2:]
    patches = met.reshape(len(inputs), -1, grid.numel())
    if weights.shape[1] < 16:  # a product with so few columns is several times slower than its transpose
        return _like(inputs, torch.bmm(weights.flatten(2), patches).unflatten(2, grid))
    outputs = torch.bmm(patches.mT, weights.flatten(2).mT)
    return _like(inputs, outputs.unflatten(1, grid).permute(0, 3, 1, 2))


def _like(inputs: Tensor, outputs: Tensor) -> Tensor:
    """In the inputs' memory format, as a convolution's outputs are."""
    last = inputs.ndim == 4 and inputs.stride(1) == 1
    return outputs.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    """Torch takes NumPy's integers too."""
    return (value[0], value[-1]) if isinstance(value, Sequence) else (int(value), int(value))
