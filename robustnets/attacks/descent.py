"""Projected descent on the margin, for models whose gradient may be noisy."""

import math
from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.ball import Ball
from robustnets.attacks.target import Target, margins

ANY_RIVAL = -1
_FADING = -math.log(0.85)


@dataclass
class Runs:
    """Descents side by side, one a row."""

    clean: Tensor
    labels: Tensor
    point: Tensor
    rival: Tensor
    """The class aimed at, or `ANY_RIVAL`."""
    margin: Tensor
    """The mean margin at `point` over draws; negative means fooled."""
    noise: Tensor
    """The standard deviation of that margin over draws."""
    opposed: Tensor
    """Whether one draw's gradient has pointed against the others', so that their mean may hide a way down."""
    draws: Tensor
    """How many draws each step takes."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Runs":
        return Runs(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __setitem__(self, rows: Tensor, runs: "Runs") -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(runs, field.name)


Focus = Literal["mean", "unfooled", "boundary"]
"""Which draws count in a gradient: all alike, those not yet fooled, or those nearest to changing their answer."""


def descend(
    target: Target, ball: Ball, runs: Runs, steps: int, stride: float, focus: Focus = "mean", rough: bool = True
) -> Runs:
    """`runs` after `steps` momentum steps, whose length shrinks from `stride` times eps to nothing."""
    result = runs[torch.arange(len(runs), device=runs.labels.device)]
    for rows in torch.arange(len(runs), device=runs.labels.device).tensor_split(-(-len(runs) // target.batch) or 1):
        if len(rows):
            result[rows] = _descend(target, ball, runs[rows], steps, stride, focus, rough)
    return result


def _descend(target: Target, ball: Ball, runs: Runs, steps: int, stride: float, focus: Focus, rough: bool) -> Runs:
    noisy = target.noisy_gradient
    point, momentum = runs.point.clone(), torch.zeros_like(runs.point)
    kept = torch.full_like(runs.margin, torch.inf)
    late = torch.zeros(3, len(runs), dtype=torch.float64, device=point.device)  # count, sum, sum of squares
    takers = [(runs.draws > draw).nonzero()[:, 0] for draw in range(int(runs.draws.max()))]
    # An ensemble is fooled only if its members go wrong together, so they are all pushed at the class that they favour.
    favoured = point.new_full((len(runs), target.classes), -torch.inf) if target.members > 1 else None
    memory = 0.88 if favoured is not None and focus != "mean" else 0.75 if noisy else 0.5
    for step in range(steps):
        left = 1 - step / steps
        momentum *= memory
        for rows in takers:
            # The draws that count are singled out ever more sharply.
            width = runs.noise[rows] * (0.4 + 1.5 * left)
            logits, images = draw_logits(target, point[rows], rough)
            if favoured is not None:
                # The log of a fading sum of probabilities; they themselves would all be 0 for saturated outputs.
                favoured[rows] = (favoured[rows] - _FADING).logaddexp(logits.detach().log_softmax(2)[:, 0].to(favoured))
                logits = _against_leader(logits, runs.labels[rows], runs.rival[rows], favoured[rows])
            margin, gradient = margin_gradient(
                target, logits, images, runs.labels[rows], runs.rival[rows], focus, width
            )
            if noisy and focus == "mean":
                runs.opposed[rows] |= (
                    functional.cosine_similarity(gradient.flatten(1), momentum[rows].flatten(1), eps=1e-30) < -0.5
                )
            momentum.index_add_(0, rows, gradient)
            if step >= steps // 2:
                late[:, rows] += torch.stack([torch.ones_like(margin), margin, margin**2]).double().mean(2)
        if not noisy:
            better = margin.mean(1) < kept
            runs.point[better], kept = point[better], torch.minimum(kept, margin.mean(1))
        point = ball.project(point - ball.eps * stride * left * ball.steepest(momentum), runs.clean)

    mean = late[1] / late[0]
    if noisy or margin.shape[1] > 1:
        # So few draws can miss the spread, so the earlier estimate keeps a say.
        variance = (late[2] - late[0] * mean**2).clamp(min=0) + 2 * runs.noise**2
        runs.noise = (variance / (late[0] + 1)).sqrt().to(runs.noise)
    if noisy:
        runs.point = point
    runs.margin = mean.to(runs.margin) if noisy else kept
    return runs


def draw_logits(target: Target, images: Tensor, rough: bool) -> tuple[Tensor, Tensor]:
    """One draw's logits, and the copy of `images` that their gradient leads to."""
    images = images.detach().requires_grad_()
    return target.logits(images, rough), images


def _against_leader(logits: Tensor, labels: Tensor, rivals: Tensor, favoured: Tensor) -> Tensor:
    """With no classes left but the true one, the one aimed at, and the most `favoured` of the others."""
    leaders = favoured.scatter(1, labels[:, None], -torch.inf).argmax(1)
    kept = torch.stack([labels, leaders, torch.where(rivals == ANY_RIVAL, leaders, rivals)], 1)
    return logits + torch.full_like(favoured, -torch.inf).scatter_(1, kept, 0)[:, None]


def margin_gradient(
    target: Target, logits: Tensor, images: Tensor, labels: Tensor, rivals: Tensor, focus: Focus, width: Tensor
) -> tuple[Tensor, Tensor]:
    """One draw's margins (N, members), and the gradient of the margins over `rivals`, weighted by `focus`.

    The margin is linear in the logits, so its gradient survives saturated outputs.
    """
    margin = margins(logits, labels)
    rows = torch.arange(len(images), device=images.device)
    aimed = torch.where(rivals[:, None] == ANY_RIVAL, margin, logits[rows, :, labels] - logits[rows, :, rivals])
    weight = torch.ones_like(margin)
    if focus != "mean":
        standing = (margin.detach() / width[:, None].clamp(min=1e-30)).clamp(-20, 20)
        weight = standing.sigmoid() * ((-standing).sigmoid() if focus == "boundary" else 1)
    (gradient,) = torch.autograd.grad(aimed, images, weight / target.spread)
    return margin.detach(), gradient.nan_to_num_(0, 0, 0)
