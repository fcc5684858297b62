"""How much work an image is for a network, and so how many to give it at once.

All is counted and nothing is timed, so the same seed always gives the same calls.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.sites import CONVOLUTIONS
from robustnets.errors import InputError, first_line
from robustnets.hardware import eval_mode, layout_for, rows_per_call, rows_worth_a_call
from robustnets.outputs import logits_in

# What each costs on a CPU, in the time of a multiplication inside a convolution.
_CALL = 40_000_000  # our own part of a call: selecting draws, and asking whether the answers are settled
_LAYER = 5_000_000  # starting a layer
_WEIGHT = 70  # each call lays the weights out anew
_ACTIVATION = 40  # the normalisation and nonlinearity that follow a layer
_MOST_WORTH = 64  # images; a network that seems lighter still may do its work out of sight
_FEWEST_WORTHS = 8  # in a call, so that its fixed cost is a small part of it
_CACHED = 2**22  # activations of one layer that stay in a CPU's cache
_SAME = 1e-4  # logits that differ by less may have been summed in another order


@dataclass(frozen=True)
class Layer:
    """A convolution's sizes, for one image."""

    patch: int
    """The inputs that one filter reads at one position."""
    filters: int
    positions: int
    channels_last: bool
    """Whether its outputs are."""
    first: bool
    work: int


@dataclass(frozen=True)
class Workload:
    layout: torch.memory_format
    """Of the images."""
    per_call: int
    """Images to give the network at once."""
    worth_a_call: int
    """So many images take about as long as the call itself does."""
    layers: dict[str, Layer]
    """The two-dimensional convolutions, by the names of their weights."""
    work: int
    """For one image, in multiplications."""
    classes: int
    mixes: bool
    """Whether an image's logits depend on the others in its call, as under BatchNorm without running statistics."""


@torch.no_grad()
def workload_of(network: nn.Module, images: Tensor) -> Workload:
    """For images of this shape, type and device. It refuses those that the network cannot take."""
    try:
        answer = network(images[:1].clone(memory_format=torch.contiguous_format))
    except (RuntimeError, ValueError) as error:
        given = f"a batch of shape {tuple(images.shape)} and {images.dtype}"
        raise InputError(f"the defense's base cannot take {given}: {first_line(error)}") from error
    classes = logits_in(answer).numel()
    # Two images, as one in channels-last can still be viewed with its channels in the batch.
    layout = layout_for(network, images[[0, 0]]) if images.ndim == 4 else torch.contiguous_format
    with torch.random.fork_rng([]), _Count(network) as count:
        network(images[:1].clone(memory_format=layout))
    if (mixes := _mixes(network, images)) or images.device.type != "cpu" or not count.per_image:
        return Workload(layout, rows_per_call(images), rows_worth_a_call(images), {}, count.per_image, classes, mixes)
    worth = min(max(1, round(count.per_call / count.per_image)), _MOST_WORTH)
    per_call = max(_FEWEST_WORTHS * worth, _CACHED // count.widest)
    return Workload(
        layout, min(per_call, 4 * rows_per_call(images)), worth, count.layers, count.per_image, classes, False
    )


def _mixes(network: nn.Module, images: Tensor) -> bool:
    """Whether a made-up image's logits change with the image beside it, and not by chance."""

    def alike(*companions: Tensor) -> bool:
        answers = []
        for companion in companions:
            with torch.random.fork_rng([]):
                answers.append(logits_in(network(torch.stack([faint, companion]).to(images)))[0])
        return torch.allclose(answers[0], answers[1], rtol=_SAME, atol=_SAME, equal_nan=True)

    with eval_mode(network), suppress(Exception):  # it may take no two images, or only real ones
        vivid = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
        faint = 0.2 + vivid / 4
        return not alike(faint, vivid) and alike(faint, faint)
    return False


class _Count(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in network.named_parameters()}
        self.per_call, self.per_image, self.widest = _CALL, 0, 1
        self.layers: dict[str, Layer] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs := kwargs or {}))
        if (func in CONVOLUTIONS or func is functional.linear) and outputs.numel():
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            patch = weight.shape[1:].numel()
            work = outputs.numel() * (patch + _ACTIVATION)
            if func is torch.conv2d and outputs.ndim == 4 and id(weight) in self._names:
                last = outputs.is_contiguous(memory_format=torch.channels_last)
                layer = Layer(patch, len(weight), outputs.shape[2:].numel(), last, not self.per_image, work)
                self.layers.setdefault(self._names[id(weight)], layer)
            self.per_call += _LAYER + _WEIGHT * weight.numel()
            self.per_image += work
            self.widest = max(self.widest, outputs.numel())
        return outputs
