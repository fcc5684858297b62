"""Folding BatchNorm into the convolution before it, in any network."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robustnets.defense.sites import CONVOLUTIONS

Pairs = list[tuple[str, str]]
"""The names of a convolution and of the BatchNorm that alone takes its output."""


@dataclass(frozen=True)
class Folded:
    convolutions: dict[int, tuple[Tensor, Tensor]]
    """By the id of a convolution's weight, the weight and bias that do its BatchNorm's work too."""
    norms: set[int]
    """The ids of those BatchNorms' running means."""


def find_pairs(network: nn.Module, images: Tensor) -> Pairs:
    with torch.no_grad(), _Uses() as seen:
        network(images[:1].clone())
    modules = dict(network.named_modules())
    convolutions = {
        id(one.weight): name for name, one in modules.items() if type(one) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    }
    norms = {id(getattr(one, "running_mean", one)): name for name, one in modules.items()}
    return [
        (convolutions[id(weight)], norms[id(mean)])
        for weight, between, mean in seen.chains
        if id(weight) in convolutions
        and all(seen.uses[id(tensor)] == 1 for tensor in (weight, between, mean))
        and type(modules.get(norms.get(id(mean), ""))) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    ]


def fold(network: nn.Module, pairs: Pairs, drawn: Collection[str]) -> Folded:
    """From the weights as they are now. A convolution whose weight is among `drawn` is left out."""
    folded = Folded({}, set())
    for names in (names for names in pairs if f"{names[0]}.weight" not in drawn):
        convolution: Any = network.get_submodule(names[0])
        norm: Any = network.get_submodule(names[1])
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        folded.convolutions[id(convolution.weight)] = nn.utils.fuse_conv_bn_weights(
            convolution.weight, convolution.bias, *statistics
        )
        folded.norms.add(id(norm.running_mean))
    return folded


class _Uses(TorchFunctionMode):
    """Counts the operations that take each tensor, and notes which convolution's output a BatchNorm takes."""

    def __init__(self) -> None:
        super().__init__()
        self.uses = Counter[int]()
        self.chains: list[tuple[Tensor, Tensor, Tensor]] = []
        self._weights: dict[int, Tensor] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._alive.append(result)
        if not isinstance(result, int | torch.Size):  # asking for a shape is no use
            self.uses.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if func in CONVOLUTIONS and len(args) > 1:
            self._weights[id(result)] = args[1]
        elif func is functional.batch_norm and id(args[0]) in self._weights and not kwargs["training"]:
            self.chains.append((self._weights[id(args[0])], args[0], args[1]))
        return result
