"""Running members with their convolutions in bfloat16, which takes half the time on a CPU that has it.

The network's own `forward` runs, with some of its steps replaced. `precision` says whether a network can take that,
and how far off its answers then are.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robustnets.defense.convolution import pair, per_image_convolution
from robustnets.defense.patches import LARGEST_PATCH, Patches, convolved, patches_of
from robustnets.defense.substitution import Substitution, with_bias
from robustnets.defense.undrawn import Indices

T = TypeVar("T")
_Norm = tuple[Any, ...]
"""A BatchNorm's mean, variance, weight, bias and epsilon; or nothing."""

_RELUS = {functional.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}


@dataclass
class Rounding:
    """How to run a network in bfloat16, for as long as its tensors keep their values."""

    folds: set[int]
    """The ids of the weights of convolutions whose outputs go to a BatchNorm alone, which is folded into them."""
    own: set[int]
    """The ids of its parameters and buffers. Other tensors may differ in each pass."""
    doubt: float = math.inf
    """In logits: rounding could have given a class a lead of this much."""
    _made: dict[tuple[object, ...], Any] = field(default_factory=dict)

    def made(self, make: Callable[..., T], *parts: Tensor | float | None) -> T:
        """`make(*parts)`, made once if its tensors are the network's own."""
        key = (make, *(id(part) if isinstance(part, Tensor) else part for part in parts))
        if (made := self._made.get(key)) is None:
            made = make(*parts)
            if all(id(part) in self.own for part in parts if isinstance(part, Tensor)):
                self._made[key] = made
        return made


@dataclass
class _Awaiting:
    """A convolution that runs once its BatchNorm is known. It is no tensor, so any other use of it fails."""

    run: Callable[..., Tensor]

    def dim(self) -> int:
        return 4


class Rounded(Substitution):
    """A `Substitution` whose two-dimensional convolutions give bfloat16, channels-last.

    `shared` is the first drawn layer's patches, which of their images each row is, and the id of that layer's weights.
    """

    def __init__(
        self,
        drawn: Mapping[int, Tensor],
        images: Tensor,
        rounding: Rounding,
        shared: tuple[Patches, Indices, int] | None = None,
    ) -> None:
        super().__init__(drawn, images, rescale=False, for_gradients=False)
        self._rounding, self._shared = rounding, shared

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d:
            self._calls += 1
            run = partial(self._rounded, *args, **kwargs)
            return _Awaiting(run) if len(args) > 1 and id(args[1]) in self._rounding.folds else run(norm=())
        inputs = args[0] if args else None
        if isinstance(inputs, _Awaiting) and func is functional.batch_norm:
            if not kwargs["training"] and id(kwargs["bias"]) not in self._drawn:
                return inputs.run(norm=(*args[1:], kwargs["weight"], kwargs["bias"], kwargs["eps"]))
            args = (inputs.run(norm=()), *args[1:])
        elif isinstance(inputs, Tensor) and inputs.dtype is torch.bfloat16:
            if func in _RELUS:
                return _clamped(inputs, None, _RELUS[func] or kwargs.get("inplace", False))
            if func is functional.hardtanh and kwargs["min_val"] == 0:  # ReLU6
                return _clamped(inputs, kwargs["max_val"], kwargs["inplace"])
            if (
                func is functional.linear
            ):  # it is little of the work, and rounding the logits would be much of the error
                args = (inputs.float(), *args[1:])
            elif func is Tensor.view:  # it may count on the layout that the network's images have
                args = (inputs.contiguous(), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)

    def _rounded(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        norm: _Norm,
    ) -> Tensor:
        if id(weight) not in self._drawn:
            halved = self._rounding.made(_folded, weight, bias, *norm)
            return torch.conv2d(_halved(input), *halved, stride, padding, dilation, groups)
        if bias is not None and id(bias) in self._drawn:
            bias = self._take(bias, input)
        scale, biases = self._rounding.made(_affine, weight, bias, *norm)
        weights = self._take(weight, input) * scale if norm else self._take(weight, input)
        if groups > 1 or isinstance(padding, str) or weight.shape[1:].numel() > LARGEST_PATCH:
            geometry = (stride, padding, dilation, groups)
            outputs = per_image_convolution(torch.conv2d, _halved(input), weights.bfloat16(), *geometry)
            return with_bias(outputs, torch.atleast_2d(biases))
        return convolved(self._patches(input, weight, pair(stride), pair(padding), pair(dilation)), weights, biases)

    def _patches(self, inputs: Tensor, weight: Tensor, *geometry: tuple[int, int]) -> Tensor:
        if self._shared and self._shared[2] == id(weight) and inputs.dtype is torch.float32:
            kept, owners, _ = self._shared
            kept.reads_images &= self._is_untouched(inputs)
            if kept.holds(inputs, owners, weight, None, *geometry):
                return kept.of(owners)
        return patches_of(inputs, weight, *geometry)


def _halved(values: Tensor) -> Tensor:
    return values.to(torch.bfloat16, memory_format=torch.channels_last)


def _affine(weight: Tensor, bias: Tensor | None, *norm: Any) -> tuple[Tensor, Tensor]:
    """A factor for each filter, and a bias, with which a convolution does the work of the BatchNorm after it too."""
    scale, bias = weight.new_ones(len(weight)), weight.new_zeros(len(weight)) if bias is None else bias
    if norm:
        mean, variance, gain, shift, epsilon = norm
        scale = (scale if gain is None else gain) / (variance + epsilon).sqrt()
        bias = scale * (bias - mean) + (0 if shift is None else shift)
    return scale.view(-1, 1, 1, 1), bias


def _folded(weight: Tensor, bias: Tensor | None, *norm: Any) -> tuple[Tensor, Tensor]:
    scale, bias = _affine(weight, bias, *norm)
    return _halved(weight * scale), bias.bfloat16()


def _clamped(values: Tensor, most: float | None, in_place: bool) -> Tensor:
    """To [0, most]. Read as integers, negative floats are negative and the others keep their order; and torch clamps
    integers six times as fast."""
    bits = values.view(torch.int16)
    top = None if most is None else int(np.float32(most).view(np.int32)) >> 16
    if not in_place:
        return bits.clamp(0, top).view(torch.bfloat16)
    bits.clamp_(0, top)
    return values
