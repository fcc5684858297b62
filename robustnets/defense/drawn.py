"""Running a network with drawn parameters, without writing to it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.convolution import per_image_convolution
from robustnets.defense.folding import Folded
from robustnets.defense.sites import CONVOLUTIONS

_WORTH_HALVING = 2**19  # values; on fewer, one call beats several


class Drawn(TorchFunctionMode):
    """Inside this block, convolutions and BatchNorm get drawn parameters. It holds for one thread only.

    `copies` has, by a parameter's id, its value for each image or one value for all.
    """

    def __init__(self, copies: Mapping[int, Tensor], rescale: bool, folded: Folded | None = None) -> None:
        super().__init__()
        self._copies, self._rescale, self._folded = copies, rescale, folded or Folded({}, set())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs or {})
        if func is functional.batch_norm and id(args[1]) in self._folded.norms:
            return args[0]
        if func is functional.max_pool2d and _is_plain_halving(*args, **kwargs or {}):
            return _halved(args[0])
        result = func(*args, **kwargs or {})
        if func is functional.batch_norm and id(bias := kwargs["bias"]) in self._copies:
            return _with_bias(result, self._copies[id(bias)] - bias)
        return result

    def _convolve(
        self,
        func: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if (weights := self._copies.get(id(weight))) is None:
            return func(input, *self._folded.convolutions.get(id(weight), (weight, bias)), *args, **kwargs)
        if len(weights) == 1:
            outputs = func(input, weights[0], None, *args, **kwargs)
        else:
            outputs = per_image_convolution(func, input, weights, *args, **kwargs)
        if self._rescale:
            outputs = outputs * (_size(func(input, weight, None, *args, **kwargs)) / _size(outputs)).to(outputs.dtype)
        return outputs if bias is None else _with_bias(outputs, self._copies.get(id(bias), bias[None]))


def _is_plain_halving(inputs: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> bool:
    plain = not (rest or options.get("padding") or options.get("ceil_mode")) and options.get("dilation", 1) == 1
    return (
        plain
        and kernel_size == 2
        and stride in (2, None)
        and not inputs.requires_grad
        and inputs.numel() > _WORTH_HALVING
    )


def _halved(inputs: Tensor) -> Tensor:
    """2x2 max-pooling without the indices that torch always computes, which take most of its time."""
    rows = torch.maximum(inputs[..., :-1:2, :], inputs[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _with_bias(outputs: Tensor, biases: Tensor) -> Tensor:
    return outputs + biases.to(outputs.dtype).view(*biases.shape, *[1] * (outputs.ndim - 2))


def _size(responses: Tensor) -> Tensor:
    """Of each filter's response to each image."""
    axes = list(range(2, responses.ndim))
    return torch.linalg.vector_norm(responses.float(), dim=axes, keepdim=True).clamp(min=1e-6)
