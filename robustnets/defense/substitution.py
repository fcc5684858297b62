"""Running a network with drawn parameters, without writing to it."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.convolution import per_image_convolution
from robustnets.defense.exporting import is_exporting
from robustnets.defense.pooling import max_pooled
from robustnets.defense.sites import CONVOLUTIONS
from robustnets.defense.undrawn import SparseDraw
from robustnets.errors import InputError


class RegroupedBatchError(Exception):
    """The network has split or stacked its images, so that a layer's rows are no longer the draws' rows."""


class Substitution(TorchFunctionMode):
    """Inside this block, and in this thread only, convolutions and BatchNorm get drawn parameters.

    `drawn` has, by a parameter's id, its value for each of the `images`, or one value for all. With `for_gradients`,
    a backward pass may follow.
    """

    def __init__(
        self, drawn: Mapping[int, Tensor | SparseDraw], images: Tensor, rescale: bool, for_gradients: bool
    ) -> None:
        super().__init__()
        self._drawn, self._images, self._rescale, self._for_gradients = drawn, images, rescale, for_gradients
        self._rows = None if is_exporting() else len(images)  # an export's batch has no size yet
        self._calls = 0
        self.unused = set(drawn)
        """The ids of the parameters whose draw has not taken effect."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._calls += 1
        if func in CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs)
        if func is functional.max_pool2d and self._rows and (pooled := max_pooled(*args, **kwargs)) is not None:
            return pooled
        result = func(*args, **kwargs)
        if func is functional.batch_norm and id(bias := kwargs["bias"]) in self._drawn:
            return with_bias(result, self._take(bias, result) - bias)
        return result

    def _is_untouched(self, inputs: Tensor) -> bool:
        """Whether these are the network's images, to which nothing was done: here, or out of sight and in place."""
        return self._calls == 1 and inputs is self._images and not inputs.is_inference() and not inputs._version

    def _take(self, parameter: Tensor, inputs: Tensor) -> Any:
        if self._rows not in (None, 1) and len(inputs) != self._rows:
            raise RegroupedBatchError(self)
        if self._for_gradients and _is_checkpointed():
            raise InputError(
                "switch off activation checkpointing around the layers that are drawn: it runs them again without "
                "the draw, so the gradients would be wrong"
            )
        if self._rows is None or len(inputs):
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
        if isinstance(weights := self._take(weight, input), SparseDraw):
            weights.undrawn.reads_images &= self._is_untouched(input)
            own_bias = None if id(bias) in self._drawn else bias
            if (outputs := weights.convolve(input, weight, own_bias, *args, **kwargs)) is not None:
                return outputs if bias is None or own_bias is bias else with_bias(outputs, self._take(bias, input))
            weights = weights.written_into(weight)
        if len(weights) == 1:
            outputs = func(input, weights[0], None, *args, **kwargs)
        else:
            outputs = per_image_convolution(func, input, weights, *args, **kwargs)
        if self._rescale:
            outputs = outputs * (_size(func(input, weight, None, *args, **kwargs)) / _size(outputs)).to(outputs.dtype)
        if bias is None:
            return outputs
        return with_bias(outputs, self._take(bias, input) if id(bias) in self._drawn else bias[None])


def _is_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` is among the callers. Torch has no public way to ask."""
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


def with_bias(outputs: Tensor, biases: Tensor) -> Tensor:
    return outputs + biases.to(outputs.dtype).view(*biases.shape, *[1] * (outputs.ndim - 2))


def _size(responses: Tensor) -> Tensor:
    """Of each filter's response to each image."""
    axes = list(range(2, responses.ndim))
    return torch.linalg.vector_norm(responses.float(), dim=axes, keepdim=True).clamp(min=1e-6)
