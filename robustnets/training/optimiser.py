"""A recipe's optimiser: our SGD, with Muon's orthogonalised steps for the kernels if asked; or one of torch's."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from robustnets.errors import InputError, first_line
from robustnets.hardware import has_fast_bf16
from robustnets.training.recipes import Recipe

_MUON_MOMENTUM = 0.8
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's polynomial, which lifts small singular values fastest
_NEWTON_SCHULZ_STEPS = 3


def optimiser_for(network: nn.Module, recipe: Recipe, fused: bool = False) -> torch.optim.Optimizer:
    """With `fused`, SGD and Adam update all the weights in one kernel."""
    groups, chosen = _groups(network), recipe.optimizer
    if not groups:
        raise InputError("the network has no weights that learn: all have requires_grad=False")
    if chosen == "muon" and groups[-1]["name"] != "kernels":
        raise InputError("recipe.optimizer=muon is for convolutions, and the network has none that learn")
    if chosen in ("adam", "adamw"):
        adam = torch.optim.Adam if chosen == "adam" else torch.optim.AdamW
        return adam(groups, recipe.lr, weight_decay=recipe.weight_decay, fused=fused or None)
    return _users(chosen, groups, recipe) if callable(chosen) else Optimiser(network, recipe, fused)


def _groups(network: nn.Module) -> list[dict[str, Any]]:
    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"name": "biases", "params": [p for p in learned if p.ndim <= 1], "weight_decay": 0.0},
        {"name": "matrices", "params": [p for p in learned if p.ndim == 2]},
        {"name": "kernels", "params": [p for p in learned if p.ndim > 2]},
    ]
    return [group for group in groups if group["params"]]


def _users(make: Callable[..., Any], groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    """It is given the recipe's rate and weight decay, if it takes them and has not been given its own."""
    wanted = inspect.signature(make).parameters.keys() - getattr(make, "keywords", {})
    try:
        made = make(groups, **{name: getattr(recipe, name) for name in ("lr", "weight_decay") if name in wanted})
        if not isinstance(made, torch.optim.Optimizer):
            raise TypeError(f"it gave a {type(made).__name__}")
        inspect.signature(made.step).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            "recipe.optimizer must take groups of parameters, and give a torch optimiser whose step needs no closure: "
            + first_line(error)
        ) from None
    return made


class Optimiser(torch.optim.Optimizer):
    """SGD with Nesterov momentum, or Muon (Jordan et al., 2024: https://kellerjordan.github.io/posts/muon/).

    torch's own SGD reads its rate on the host, which would freeze the schedule in a CUDA graph.
    """

    def __init__(self, network: nn.Module, recipe: Recipe, fused: bool = False) -> None:
        plain = {"lr": recipe.lr, "momentum": recipe.momentum, "weight_decay": recipe.weight_decay, "muon": False}
        muon = {"lr": recipe.muon_lr, "momentum": _MUON_MOMENTUM, "weight_decay": 0.0, "muon": True}
        kernels = muon if recipe.muon_lr and recipe.optimizer != "sgd" else {}
        super().__init__(
            [group | kernels if group["name"] == "kernels" else group for group in _groups(network)], plain
        )
        self._fused = fused

    def step(self, closure: Callable[[], Any] | None = None, *, rate: Tensor | None = None) -> Any:
        """`rate` multiplies each group's `lr`. It is a tensor so that a recorded step can follow the schedule."""
        loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update(weights, group, rate)
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Tensor], group: dict[str, Any], rate: Tensor | None) -> None:
        steps: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        if self._fused and not group["muon"]:
            shared = {name: group[name] for name in ("weight_decay", "momentum")}
            lr: Any = group["lr"] if rate is None else group["lr"] * rate
            sgd(weights, steps, velocities, fused=True, lr=lr, dampening=0, nesterov=True, maximize=False, **shared)
            return
        if group["weight_decay"]:
            torch._foreach_add_(steps, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, steps)
        torch._foreach_add_(steps, velocities, alpha=group["momentum"])
        if group["muon"]:
            _orthogonalise(steps)
        if rate is not None:
            torch._foreach_mul_(steps, rate)
        torch._foreach_add_(weights, steps, alpha=-group["lr"])


def _orthogonalise(steps: list[Tensor]) -> None:
    """Bring each step's singular values near 1, in place, by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    alike: dict[torch.Size, list[Tensor]] = {}
    for step in steps:
        alike.setdefault(step.shape, []).append(step.movedim(1, -1))  # contiguous, if channels-last
    for kernels in alike.values():
        dtype = torch.bfloat16 if has_fast_bf16(kernels[0].device) else torch.float32
        matrices = torch.stack(kernels).flatten(2).to(dtype)
        tall = matrices.shape[1] > matrices.shape[2]
        matrices = matrices.mT if tall else matrices
        matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = matrices @ matrices.mT
            matrices = torch.baddbmm(
                matrices, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
            )
        for kernel, matrix in zip(kernels, matrices.mT if tall else matrices, strict=True):
            kernel.copy_(matrix.reshape(kernel.shape))
