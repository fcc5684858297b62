"""Running a network with drawn parameters, without writing to it."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.convolution import per_image_convolution
from robustnets.defense.sites import CONVOLUTIONS
from robustnets.errors import InputError

_WORTH_HALVING = 2**19  # values; on fewer, one call beats several


class RegroupedBatchError(Exception):
    """The network has split or stacked its images, so that a layer's rows are no longer the draws' rows."""


class Substitution(TorchFunctionMode):
    """Inside this block, and in this thread only, convolutions and BatchNorm get drawn parameters.

    `drawn` has, by a parameter's id, its value for each of the `rows` images, or one value for all. With
    `for_gradients`, a backward pass may follow.
    """

    def __init__(self, drawn: Mapping[int, Tensor], rows: int, rescale: bool, for_gradients: bool) -> None:
        super().__init__()
        self._drawn, self._rows, self._rescale, self._for_gradients = drawn, rows, rescale, for_gradients
        self.unused = set(drawn)
        """The ids of the parameters whose draw has not taken effect."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs)
        if func is functional.max_pool2d and _is_plain_halving(*args, **kwargs):
            return _halved(args[0])
        result = func(*args, **kwargs)
        if func is functional.batch_norm and id(bias := kwargs["bias"]) in self._drawn:
            return _with_bias(result, self._take(bias, result) - bias)
        return result

    def _take(self, parameter: Tensor, inputs: Tensor) -> Tensor:
        if self._rows > 1 and len(inputs) != self._rows:
            raise RegroupedBatchError(self)
        if self._for_gradients and _is_checkpointed():
            raise InputError(
                "switch off activation checkpointing around the layers that are drawn: it runs them again without "
                "the draw, so the gradients would be wrong"
            )
        if len(inputs):
            self.unused.discard(id(parameter))
        return self._drawn[id(parameter)]

    def _convolve(
        self,
        func: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if id(weight) not in self._drawn:
            return func(input, weight, bias, *args, **kwargs)
        if input.ndim < weight.ndim:  # one image, with no batch axis
            return self._convolve(func, input[None], weight, bias, *args, **kwargs)[0]
        if len(weights := self._take(weight, input)) == 1:
            outputs = func(input, weights[0], None, *args, **kwargs)
        else:
            outputs = per_image_convolution(func, input, weights, *args, **kwargs)
        if self._rescale:
            outputs = outputs * (_size(func(input, weight, None, *args, **kwargs)) / _size(outputs)).to(outputs.dtype)
        if bias is None:
            return outputs
        return _with_bias(outputs, self._take(bias, input) if id(bias) in self._drawn else bias[None])


def _is_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` is among the callers. Torch has no public way to ask."""
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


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
    """2x2 max-pooling without the indices that torch always computes, which saves up to a tenth of serving."""
    rows = torch.maximum(inputs[..., :-1:2, :], inputs[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _with_bias(outputs: Tensor, biases: Tensor) -> Tensor:
    return outputs + biases.to(outputs.dtype).view(*biases.shape, *[1] * (outputs.ndim - 2))


def _size(responses: Tensor) -> Tensor:
    """Of each filter's response to each image."""
    axes = list(range(2, responses.ndim))
    return torch.linalg.vector_norm(responses.float(), dim=axes, keepdim=True).clamp(min=1e-6)
