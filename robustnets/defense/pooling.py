"""Max-pooling without the indices that torch always computes, which saves about a tenth of serving the CNN or VGG16."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from robustnets.defense.convolution import pair

_WORTH_UNFOLDING = 2**19  # values; on fewer, one call beats several


def max_pooled(
    inputs: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """Just what `functional.max_pool2d` returns; or None where this does not apply or would not pay."""
    if inputs.requires_grad or not inputs.is_cpu or inputs.numel() < _WORTH_UNFOLDING:
        return None
    kernel = pair(kernel_size)
    if ceil_mode or return_indices or any(pair(padding)) or pair(dilation) != (1, 1) or min(kernel) < 2:
        return None
    for axis, size, step in zip((-2, -1), kernel, pair(stride or kernel), strict=True):
        inputs = reduce(torch.maximum, inputs.unfold(axis, size, step).unbind(-1))
    return inputs
