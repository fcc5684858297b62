"""Finding a network's convolutions, in the order that its forward pass runs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustnets.defense.variant import Variant
from robustnets.errors import InputError
from robustnets.hardware import eval_mode

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass(frozen=True)
class Site:
    """A convolution, by the names of its parameters."""

    weight: str
    bias: str | None
    """Its own, or the shift of the BatchNorm after it, which would cancel its own."""


def find_sites(network: nn.Module, images: Tensor, variant: Variant) -> list[Site]:
    """The convolutions that `variant` changes."""
    if not variant.positions:
        return []
    with torch.no_grad(), eval_mode(network), _Watching(network) as watching:
        network(images[:1].clone())
    if variant.deepest > len(watching.sites):
        raise InputError(f"layers={variant.layers}, but the forward pass runs {len(watching.sites)} convolutions")
    sites = []
    for position in variant.positions:
        if (site := watching.sites[position - 1]) is None:
            raise InputError(
                f"convolution {position} computes its weights (as weight_norm does), so they have no law; "
                "remove that parametrisation, and fit the laws again"
            )
        if variant.biases and site.bias is None:
            raise InputError(f"biases is set, but convolution {position} has none, and no BatchNorm after it")
        sites.append(site)
    return sites


class _Watching(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in network.named_parameters()}
        self._seen = {id(buffer) for buffer in network.buffers()}  # a fixed filter, such as a blur, does not count
        self._channels = 0  # of the last convolution, until a BatchNorm has followed it
        self.sites: list[Site | None] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CONVOLUTIONS:
            self._convolution(*args, **kwargs)
        elif func is functional.batch_norm and args[0].shape[1] == self._channels:
            self._channels = 0
            if (site := self.sites[-1]) and id(kwargs["bias"]) in self._names:
                self.sites[-1] = replace(site, bias=self._names[id(kwargs["bias"])])
        return func(*args, **kwargs)

    def _convolution(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> None:
        if id(weight) not in self._names and id(weight) not in self._seen:
            self.sites.append(None)
        elif id(weight) not in self._seen:
            self._seen.add(id(weight))
            self.sites.append(Site(self._names[id(weight)], self._names.get(id(bias))))
            self._channels = len(weight)
