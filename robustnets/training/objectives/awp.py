"""Adversarial weight perturbation."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustnets.errors import InputError
from robustnets.hardware import with_tensors
from robustnets.training.objectives.adversarial import Adversarial

_CHECKPOINTED = "recipe.awp needs activation checkpointing switched off: it would run layers again unperturbed"


@dataclass(frozen=True)
class AWP:
    """max over |v_l| <= gamma |w_l|, for each layer l, of an adversarial objective's loss at the weights w + v.

    x' is found at w, and v by one step up the batch's loss, as the authors do. The weights w + v are passed to the
    network and never written into it, so the gradient arrives at w by an ordinary backward pass.

    Wu, Xia and Wang, 2020, algorithm 1: https://arxiv.org/abs/2004.05884.
    """

    objective: Adversarial
    gamma: float
    """The size of each kernel's and matrix's perturbation, as a share of its own Frobenius norm."""

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        batch = images, self.objective.perturb(network, images, labels), labels
        weights = {name: w for name, w in network.named_parameters() if w.ndim > 1 and w.requires_grad}
        gradients = self._gradients(network, weights, batch) if weights else ()
        perturbed = {name: w + self._step(w, g) for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return self.objective.loss(with_tensors(network, perturbed), *batch)

    def _step(self, weight: Tensor, gradient: Tensor) -> Tensor:
        direction = (gradient / gradient.norm()).nan_to_num(0, 0, 0)  # none, if the gradient is zero or overflows
        return self.gamma * weight.detach().norm() * direction

    def _gradients(
        self, network: nn.Module, weights: dict[str, nn.Parameter], batch: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, ...]:
        """Taken on stand-ins, so that neither BatchNorm's statistics nor a hook of DDP's sees this pass."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        try:
            with torch.enable_grad(), torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTED):
                losses, _ = self.objective.loss(with_tensors(network, leaves | buffers), *batch)
                return torch.autograd.grad(losses.sum(), list(leaves.values()), materialize_grads=True)
        except RuntimeError as error:
            if _CHECKPOINTED in str(error):
                raise InputError(_CHECKPOINTED) from None
            raise
