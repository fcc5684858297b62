"""SGD, with Muon's orthogonalised steps for the kernels where a recipe asks for them."""

from typing import Any

import torch
from torch import Tensor, nn

from robustnets.hardware import has_fast_bf16
from robustnets.training.recipes import Recipe

_MUON_MOMENTUM = 0.8


class Optimiser(torch.optim.Optimizer):
    """Nesterov momentum."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
        plain = {"peak": recipe.lr, "momentum": recipe.momentum, "decay": recipe.weight_decay, "muon": False}
        muon = {"peak": recipe.muon_lr, "momentum": _MUON_MOMENTUM, "decay": 0.0, "muon": True}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in learned if p.ndim <= 1], "decay": 0.0},
            {"params": [p for p in learned if p.ndim == 2]},
            {"params": [p for p in learned if p.ndim > 2], **(muon if recipe.muon_lr else {})},
        ]
        super().__init__([group for group in groups if group["params"]], plain)

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:  # type: ignore[override]
        """`rate` multiplies each group's peak rate. It is a tensor so that a recorded step can follow the schedule."""
        for group in self.param_groups:
            if weights := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update(weights, group, rate)

    def _update(self, weights: list[Tensor], group: dict[str, Any], rate: Tensor) -> None:
        steps: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        if group["decay"]:
            torch._foreach_add_(steps, weights, alpha=group["decay"])
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, steps)
        torch._foreach_add_(steps, velocities, alpha=group["momentum"])
        if group["muon"]:
            _orthogonalise(steps)
        torch._foreach_mul_(steps, rate)
        torch._foreach_add_(weights, steps, alpha=-group["peak"])


def _orthogonalise(steps: list[Tensor]) -> None:
    """Bring each step's singular values near 1, in place, by Newton-Schulz iteration (Jordan et al., 2024)."""
    alike: dict[torch.Size, list[Tensor]] = {}
    for step in steps:
        alike.setdefault(step.shape, []).append(step.movedim(1, -1))  # contiguous, if channels-last
    for kernels in alike.values():
        dtype = torch.bfloat16 if has_fast_bf16(kernels[0].device) else torch.float32
        matrices = torch.stack(kernels).flatten(2).to(dtype)
        tall = matrices.shape[1] > matrices.shape[2]
        matrices = matrices.mT if tall else matrices
        matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
        for _ in range(3):
            gram = matrices @ matrices.mT
            matrices = torch.baddbmm(
                matrices, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrices, beta=3.4445
            )
        for kernel, matrix in zip(kernels, matrices.mT if tall else matrices, strict=True):
            kernel.copy_(matrix.reshape(kernel.shape))
