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
from robustnets.defense.fusing import Arguments, Awaiting, Kind, keeps_order, kind_of
from robustnets.defense.patches import LARGEST_PATCH, Patches, convolved, patches_of
from robustnets.defense.substitution import Substitution, with_bias
from robustnets.defense.undrawn import Indices

T = TypeVar("T")


@dataclass
class Rounding:
    """How to run a network in bfloat16, for as long as its tensors keep their values."""

    chains: dict[int, list[Kind]]
    """By the id of a convolution's weights, the steps after it that are done with it."""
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
            if torch.is_grad_enabled():
                raise TypeError("the network takes gradients of its own, and none pass through a ReLU on integers")
            self._calls += 1
            if len(args) > 1 and (chain := self._rounding.chains.get(id(args[1]))):
                return Awaiting(partial(self._fused, (args, kwargs)), chain)
            return self._rounded(*args, **kwargs, norm=())
        inputs = args[0] if args else None
        if isinstance(inputs, Awaiting):
            return inputs.then(kind_of(func, kwargs), (args[1:], kwargs))
        if isinstance(inputs, Tensor) and inputs.dtype is torch.bfloat16:
            if kind_of(func, kwargs) == "relu":
                if func in (torch.relu_, Tensor.relu_) or kwargs.get("inplace"):
                    inputs.view(torch.int16).clamp_(*_bounds(kwargs))
                    return inputs
                return inputs.view(torch.int16).clamp(*_bounds(kwargs)).view(torch.bfloat16)
            if (
                func is functional.linear
            ):  # it is little of the work, and rounding the logits would be much of the error
                args = (inputs.float(), *args[1:])
            elif func is Tensor.view:  # it may count on the layout that the network's images have
                args = (inputs.contiguous(), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)

    def _fused(self, convolution: Arguments, steps: dict[Kind, Arguments]) -> Tensor:
        norm: tuple[Any, ...] = ()
        if "norm" in steps:
            statistics, named = steps["norm"]
            norm = (*statistics, named["weight"], self._for_rows(named["bias"]), named["eps"])
            if next(iter(steps)) == "pool" and not self._rounding.made(keeps_order, named["weight"]):
                raise TypeError("the network takes other steps than it did in its trial")
        outputs = self._rounded(*convolution[0], **convolution[1], norm=norm)
        if "relu" in steps:
            outputs = outputs.view(torch.int16)
        if "pool" in steps:
            args, kwargs = steps["pool"]
            outputs = super().__torch_function__(functional.max_pool2d, (), (outputs, *args), kwargs)
        return outputs.clamp_(*_bounds(steps["relu"][1])).view(torch.bfloat16) if "relu" in steps else outputs

    def _for_rows(self, bias: Tensor | None) -> Tensor | None:
        """Or its draws. A bias is drawn with its convolution's weights, whose rows are checked."""
        return self._take(bias, self._images) if bias is not None and id(bias) in self._drawn else bias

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
        norm: tuple[Any, ...],
    ) -> Tensor:
        """`norm` is the mean, variance, weight, bias and epsilon of a BatchNorm to fold in, or empty."""
        if id(weight) not in self._drawn:
            halved = self._rounding.made(_folded, weight, bias, *norm)
            return torch.conv2d(_halved(input), *halved, stride, padding, dilation, groups)
        scale, biases = self._rounding.made(_affine, weight, self._for_rows(bias), *norm)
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


def _bounds(relu: dict[str, Any]) -> tuple[int, int | None]:
    """Those of a ReLU with these keywords, for bfloat16 read as integers, which torch compares several times as fast.

    Negative floats are negative integers, and the others keep their order. So ReLU is exact, and pooling before it too.
    """
    return 0, int(np.float32(relu["max_val"]).view(np.int32)) >> 16 if "max_val" in relu else None
