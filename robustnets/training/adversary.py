"""The attacks that adversarial training learns from."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def perturbed(network: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int) -> Tensor:
    """Sign steps up the loss from a random start, within an L-infinity ball.

    One step is fast FGSM (Wong, Rice and Kolter, 2020), and more are PGD (Madry et al., 2018).
    """
    stride = eps * (1.25 if steps == 1 else 2 / steps)
    low, high = (images - eps).clamp_(min=0), (images + eps).clamp_(max=1)
    point = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp_(0, 1)
    for _ in range(steps):
        loss = functional.cross_entropy(network(point.requires_grad_()), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, point)
        point = (point.detach() + stride * gradient.sign()).clamp_(low, high)
    return point


def has_collapsed(epoch: dict[str, float]) -> bool:
    """Whether the network has learnt to withstand one step alone, by bending its loss and not by being robust."""
    one_step, many = epoch.get("fgsm_accuracy", 0), epoch.get("pgd_accuracy", 0)
    return many < min(one_step / 2, one_step - 0.2)
