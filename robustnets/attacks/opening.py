"""Finding a gradient in a model that hides it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEPS = {"round", "floor", "ceil", "trunc", "sign"}
_DECISIONS = {"softmax", "log_softmax", "argmax", "max", "topk", "sort", "argsort"}


class Opened(TorchFunctionMode):
    """Inside this block, rounding and `detach` pass gradients straight through (Athalye et al., 2018), and
    the logits that go into a softmax or a vote are kept in `logits`, each as (N, members, classes)."""

    def __init__(self, count: int, classes: int) -> None:
        super().__init__()
        self._count, self._classes = count, classes
        self.logits: list[Tensor] = []
        self._decided: set[Any] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if name == "_set_grad_enabled" and not first and torch.is_grad_enabled():
            return None  # a `no_grad` inside the model
        if not (isinstance(first, Tensor) and first.requires_grad):
            return func(*args, **kwargs or {})
        if name == "detach":
            return first
        result = func(*args, **kwargs or {})
        if name in _STEPS:
            return result.detach() + (first - first.detach())
        if name in _DECISIONS and not self._follows_decision(first) and (logits := self._by_member(first)) is not None:
            self.logits.append(logits)
            self._decided.add(first.grad_fn)
        return result

    def _follows_decision(self, tensor: Tensor) -> bool:
        """Whether `tensor` is computed from logits already kept, as a mean of their softmaxes is."""
        nodes = {tensor.grad_fn}
        for _ in range(8):
            if nodes & self._decided:
                return True
            nodes = {parent for node in nodes if node for parent, _ in node.next_functions}
        return False

    def _by_member(self, tensor: Tensor) -> Tensor | None:
        if tensor.ndim not in (2, 3) or tensor.shape[-1] != self._classes:
            return None
        if tensor.shape[-2] == self._count:
            return tensor.reshape(-1, self._count, self._classes).transpose(0, 1)
        return tensor if tensor.ndim == 3 and len(tensor) == self._count else None
