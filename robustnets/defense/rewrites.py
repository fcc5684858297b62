"""Layers that torch is slow at on a CPU, computed another way.

Each rewrite stands in for one function of `torch.nn.functional`, on the very arguments that the network gave it, so
it is right in any network. It returns None where it does not apply or would not pay.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.defense.convolution import pair

# On fewer values than these, torch's one call is faster.
_WORTH_UNFOLDING, _WORTH_CONVOLVING = 2**19, 2**16


def rewritten(func: Callable[..., Any], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """What `func`, a key of `REWRITES`, would return."""
    return REWRITES[func](inputs, *args, **kwargs) if inputs.is_cpu and inputs.ndim == 4 else None


def _max_pool(
    inputs: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """Without the indices that torch always computes, which only a gradient needs."""
    kernel = pair(kernel_size)
    if inputs.requires_grad or ceil_mode or any(pair(padding)) or pair(dilation) != (1, 1) or min(kernel) < 2:
        return None
    if inputs.numel() < _WORTH_UNFOLDING:
        return None
    for axis, size, step in zip((2, 3), kernel, pair(stride or kernel), strict=True):
        inputs = reduce(torch.maximum, inputs.unfold(axis, size, step).unbind(-1))
    return inputs


def _average_pool(
    inputs: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    """Where windows overlap, as in Inception: a convolution of each channel with a constant is five times as fast."""
    channels, (height, width), steps = inputs.shape[1], pair(kernel_size), pair(stride or kernel_size)
    if ceil_mode or not count_include_pad or divisor_override or torch.is_autocast_enabled("cpu"):
        return None
    fast = inputs.dtype == torch.float32 and inputs.is_contiguous(memory_format=torch.channels_last)
    if not fast or inputs.numel() < _WORTH_CONVOLVING or height * width <= steps[0] * steps[1]:
        return None
    weights = inputs.new_full((channels, 1, height, width), 1 / (height * width))
    return functional.conv2d(inputs, weights, None, steps, pair(padding), 1, channels)


REWRITES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.max_pool2d: _max_pool,
    functional.avg_pool2d: _average_pool,
}
