"""Backward pass differentiable approximation (BPDA): the model's true forward pass, with a backward pass that works.

Athalye, Carlini and Wagner, 2018: https://arxiv.org/abs/1802.00420
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "sign"}
_DECISIONS = {"softmax", "log_softmax", "sigmoid", "tanh", "argmax", "max", "topk", "sort", "argsort"}
_REVERSED = {"argmin", "min"}  # decisions among distances
_READINGS = {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__", "numpy", "tolist", "unbind", "__getitem__"}
_ENTRANCES = {  # where an image meets a network, or is moved so that it no longer lines up with the one that came in
    *("conv1d", "conv2d", "linear", "matmul", "__matmul__", "einsum"),
    *("interpolate", "pad", "grid_sample", "avg_pool2d", "flip", "roll", "permute", "transpose", "__getitem__"),
}
_DEPTH = 8  # operations between a softmax and the decision that is taken from it: sums, means, stacks and a log


class Unmasked(TorchFunctionMode):
    """Inside this block a model computes what it always does, but gradients reach `images`.

    Rounding passes them straight through, and an image that has left the graph (for NumPy, Pillow or a table) is
    joined to it again where it enters a network.

    Args:
        identity: join every such image straight to `images`, so that the backward pass skips all that came before,
            an inner optimisation included. Otherwise all that is differentiable is kept, and `detach` is ignored.
        force_grad: also ignore a `no_grad` inside the model.
    """

    def __init__(self, images: Tensor, classes: int, identity: bool, force_grad: bool) -> None:
        super().__init__()
        self.logits: list[Tensor] = []
        """Those that went into a softmax or a vote, each as (N, networks, classes)."""
        self.statistics: list[Tensor] = []
        """Each value (N,) that the model compared or read out, as a detector does with its test statistic."""
        self.running = True
        self._images, self._classes, self._identity, self._force_grad = images, classes, identity, force_grad
        self._joined = {images.shape: images.clone()}  # by shape, the latest image that is in the graph
        self._decided: set[Any] = set()
        self._last_read: Tensor | None = None

    def __exit__(self, *error: Any) -> None:
        self.running = False
        super().__exit__(*error)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled" and self._force_grad:
            return None
        if name in _ENTRANCES or any(isinstance(arg, nn.Parameter) for arg in args):
            args = tuple(map(self._rejoined, args))
        first = args[0] if args else None
        if not (isinstance(first, Tensor) and first.requires_grad):
            return func(*args, **kwargs)
        self._note_statistic(name, first)
        if name in ("numpy", "__array__"):
            return func(first.detach(), *args[1:], **kwargs)
        if name == "detach" and not self._identity:
            return first
        result = func(*args, **kwargs)
        if name in _ROUNDINGS:
            result = result.detach() + (first - first.detach())
        elif (
            name in _DECISIONS | _REVERSED
            and (logits := self._by_network(first)) is not None
            and not self._follows(first)
        ):
            self.logits.append(-logits if name in _REVERSED else logits)
            self._decided.add(first.grad_fn)
        if not self._identity and self._is_image(result) and result.requires_grad:
            self._joined[result.shape] = result
        return result

    def _note_statistic(self, name: str, tensor: Tensor) -> None:
        count = len(self._images)
        if name in _READINGS and tensor.numel() == count and tensor is not self._last_read:
            self.statistics.append(tensor.flatten())
            self._last_read = tensor
        elif name in ("argmax", "max") and tensor.shape == (count, 2):  # a detector that is a classifier
            self.statistics.append(tensor[:, 1] - tensor[:, 0])

    def _is_image(self, value: Any) -> bool:
        like = self._images
        return isinstance(value, Tensor) and value.ndim == like.ndim > 2 and value.shape[:2] == like.shape[:2]

    def _rejoined(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or not value.is_floating_point():
            return value
        is_flat = value.shape == self._images.flatten(1).shape
        source = self._joined.get(self._images.shape if is_flat else value.shape)
        if source is None or (value.requires_grad and not self._identity):
            return value
        slope = channel_fit(source.detach(), value.detach().reshape(source.shape))[0]
        return _Shortcut.apply(value, (slope * source).reshape(value.shape).to(value.dtype), self)

    def _follows(self, tensor: Tensor) -> bool:
        """Whether `tensor` is computed from logits already kept, as a mean of their softmaxes is."""
        nodes = {tensor.grad_fn}
        for _ in range(_DEPTH):
            if nodes & self._decided:
                return True
            nodes = {parent for node in nodes if node for parent, _ in node.next_functions}
        return False

    def _by_network(self, tensor: Tensor) -> Tensor | None:
        count = len(self._images)
        if tensor.ndim not in (2, 3) or tensor.shape[-1] != self._classes:
            return None
        if tensor.shape[-2] == count:
            return tensor.reshape(-1, count, self._classes).transpose(0, 1)
        return tensor if tensor.ndim == 3 and len(tensor) == count else None


class _Shortcut(torch.autograd.Function):
    """`value`, whose gradient goes to `source` instead. Gradients that the model takes itself keep their way."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, block: Unmasked) -> Tensor:
        ctx.block = weakref.ref(block)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        block = ctx.block()
        return (gradient, None, None) if block and block.running else (None, gradient, None)


def channel_fit(source: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's slope and offset with which `source` comes nearest to `result`: a normalisation, if any."""
    axes = [axis for axis in range(source.ndim) if axis != 1 or source.ndim == 2]
    source, result = source.float(), result.float()
    centre, level = source.mean(axes, keepdim=True), result.mean(axes, keepdim=True)
    variance = (source - centre).square().mean(axes, keepdim=True)
    slope = ((source - centre) * (result - level)).mean(axes, keepdim=True) / variance
    slope = torch.where(variance > 1e-12, slope, 1)
    return slope, level - slope * centre
