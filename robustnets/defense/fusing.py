"""Finding the BatchNorm, max-pooling and ReLU that can be done in one step with the convolution before them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Kind = Literal["norm", "pool", "relu"]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Those of a step, after its input."""

_RELUS = (functional.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_)


def kind_of(func: Callable[..., Any], kwargs: dict[str, Any]) -> Kind | None:
    if func in _RELUS or (func is functional.hardtanh and kwargs["min_val"] == 0):  # ReLU6
        return "relu"
    if func is functional.batch_norm and not kwargs["training"]:
        return "norm"
    return "pool" if func is functional.max_pool2d else None


@dataclass
class Awaiting:
    """A convolution that runs once the steps after it are known. It is no tensor, so any other use of it fails."""

    run: Callable[[dict[Kind, Arguments]], Tensor]
    expected: list[Kind]
    steps: dict[Kind, Arguments] = field(default_factory=dict)

    def then(self, kind: Kind | None, arguments: Arguments) -> "Awaiting | Tensor":
        if kind != self.expected[len(self.steps)]:
            raise TypeError("the network takes other steps than it did in its trial")
        steps = self.steps | {kind: arguments}
        return self.run(steps) if len(steps) == len(self.expected) else Awaiting(self.run, self.expected, steps)

    def dim(self) -> int:
        return 4

    def relu(self: Any) -> Tensor:
        return torch.relu(self)  # the mode must run the step, or it would also replace the steps inside it

    relu_ = relu

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, torch's functions hand it to the mode that made it."""
        return NotImplemented


class Chains(TorchFunctionMode):
    """Watches a pass, to find the steps after each convolution whose inputs nothing else reads."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, list[Kind]] = {}
        """By the id of the convolution's weights."""
        self._ended: set[int] = set()
        self._links: dict[int, tuple[Tensor, int, int]] = {}  # by id: outputs, their weights' id, and the steps so far

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs := kwargs or {}))
        read = [] if func is Tensor.dim else [one for one in tree_leaves((args, kwargs)) if id(one) in self._links]
        for one in read:
            _, weight, steps = self._links[id(one)]
            chain, kind = self.found[weight], kind_of(func, kwargs)
            if kind and steps == len(chain) and weight not in self._ended and _commutes(kind, chain, kwargs):
                chain.append(kind)
                self._links[id(outputs)] = outputs, weight, steps + 1
            else:
                self._end(weight, steps)
        if func is torch.conv2d and len(args) > 1:
            if (weight := id(args[1])) in self.found:
                self._end(weight, 0)
            else:
                self.found[weight], self._links[id(outputs)] = [], (outputs, weight, 0)
        return outputs

    def _end(self, weight: int, steps: int) -> None:
        del self.found[weight][steps:]
        self._ended.add(weight)


def keeps_order(gains: Tensor | None) -> bool:
    """Whether a BatchNorm with these weights does, so that it may go before the max-pooling that it follows."""
    return gains is None or bool((gains >= 0).all())


def _commutes(kind: Kind, chain: list[Kind], kwargs: dict[str, Any]) -> bool:
    """Whether, with this step, the chain still does what BatchNorm, pooling and ReLU do in that order."""
    if kind in chain or (kind == "norm" and "relu" in chain):
        return False
    return kind != "norm" or "pool" not in chain or keeps_order(kwargs["weight"])
