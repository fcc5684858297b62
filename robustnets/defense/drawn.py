"""Running a network with drawn parameters, without writing to it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.convolution import per_image_convolution
from robustnets.defense.sites import CONVOLUTIONS


class Drawn(TorchFunctionMode):
    """Inside this block, convolutions and BatchNorm get drawn parameters. It holds for one thread only.

    `copies` has, by a parameter's id, its value for each image or one value for all.
    """

    def __init__(self, copies: Mapping[int, Tensor], rescale: bool) -> None:
        super().__init__()
        self._copies, self._rescale = copies, rescale

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs or {})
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
            return func(input, weight, bias, *args, **kwargs)
        if len(weights) == 1:
            outputs = func(input, weights[0], None, *args, **kwargs)
        else:
            outputs = per_image_convolution(func, input, weights, *args, **kwargs)
        if self._rescale:
            outputs = outputs * (_size(func(input, weight, None, *args, **kwargs)) / _size(outputs)).to(outputs.dtype)
        return outputs if bias is None else _with_bias(outputs, self._copies.get(id(bias), bias[None]))


def _with_bias(outputs: Tensor, biases: Tensor) -> Tensor:
    return outputs + biases.to(outputs.dtype).view(*biases.shape, *[1] * (outputs.ndim - 2))


def _size(responses: Tensor) -> Tensor:
    """Of each filter's response to each image."""
    axes = list(range(2, responses.ndim))
    return torch.linalg.vector_norm(responses.float(), dim=axes, keepdim=True).clamp(min=1e-6)
