"""Finding a network's convolutions, in the order that its forward pass runs them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.errors import InputError, first_line
from robustnets.hardware import eval_mode

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
OUT_OF_REACH = "a draw cannot reach a layer that is scripted, or that runs in another thread or on copied weights"


@dataclass
class Convolution:
    """By the names of its parameters."""

    weight: str | None
    """None if it runs on weights that are computed or copied."""
    bias: str | None
    """Its own, or the shift of the BatchNorm after it, which would cancel its own."""
    input: Tensor


@torch.no_grad()
def own_copy(network: nn.Module) -> nn.Module:
    """A copy in eval mode, whose weights do not learn."""
    try:
        copied = copy.deepcopy(network)
    except (RuntimeError, TypeError) as error:  # it holds a lock, a pool of threads, or weight_norm's weights
        raise InputError(
            f"the defense needs a deep copy of the model, which fails: {first_line(error)[:100]}"
        ) from None
    for parameter in copied.parameters():
        parameter.requires_grad_(False)
    return copied.eval()


def first_convolutions(network: nn.Module, images: Tensor, count: int) -> list[Convolution]:
    """The first `count` that the forward pass runs."""
    trace = _traced(network, images)
    if count > len(trace.convolutions):
        raise InputError(
            f"layers reaches convolution {count}, but the forward pass runs {len(trace.convolutions)} convolutions"
            + (f" in the open; {OUT_OF_REACH}" if trace.unused else "")
        )
    if trace.unused:
        # Either never run, as an auxiliary head is, or run out of sight. Only then does a NaN in them spread.
        poisoned = own_copy(network)
        for name, kernel in poisoned.named_parameters():
            if name in trace.unused.values():
                kernel.fill_(torch.nan)
        if any(one.input.isnan().any() for one in _traced(poisoned, images).convolutions[:count]):
            raise InputError(f"the model's first layers run out of sight: {OUT_OF_REACH}")
    return trace.convolutions[:count]


class _Trace(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in network.named_parameters()}
        self._counted = {id(buffer) for buffer in network.buffers()}  # a fixed filter, such as a blur, does not count
        self._channels = 0  # of the last convolution, until a BatchNorm has followed it
        self.convolutions: list[Convolution] = []
        self.unused = {id(kernel): name for name, kernel in network.named_parameters() if kernel.ndim > 2}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS:
            self._convolution(*args, **kwargs)
        elif func is functional.batch_norm and args[0].shape[1] == self._channels:
            self._channels = 0
            self.convolutions[-1].bias = self._names.get(id(kwargs["bias"]), self.convolutions[-1].bias)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):  # asking for a shape is no use
            for argument in (*args, *kwargs.values()):
                for part in argument if isinstance(argument, list | tuple) else [argument]:
                    self.unused.pop(id(part), None)
        return result

    def _convolution(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> None:
        if id(weight) not in self._counted:
            if id(weight) in self._names:
                self._counted.add(id(weight))
            self.convolutions.append(Convolution(self._names.get(id(weight)), self._names.get(id(bias)), input))
            self._channels = len(weight)


def _traced(network: nn.Module, images: Tensor) -> _Trace:
    trace = _Trace(network)
    with torch.no_grad(), eval_mode(network), trace:
        network(images[:1].clone())
    return trace
