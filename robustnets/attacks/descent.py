"""Projected gradient descent on the margin, with momentum and a shrinking step.

PGD: Madry et al., https://arxiv.org/abs/1706.06083. Momentum: Dong et al., https://arxiv.org/abs/1710.06081.
Where the gradient is noisy, each step takes a fresh draw and the steps average them. That is expectation over
transformation (EOT): Athalye et al., https://arxiv.org/abs/1707.07397.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.goal import Goal
from robustnets.attacks.victim import Approximation, Victim

_MOMENTUM = 0.5  # low, as a run of five steps has no time to correct an overshoot
_WIDTHS = (1.9, 0.4)  # in standard deviations, at a run's start and end: the draws that count are singled out ever more
_FADING = 0.85  # of the members' mean probabilities, a step
_SHARPNESS = 500  # only a network within 1/500 of the scores' range from its boundary counts as partly fooled
_MOST_LEANING = 3  # times eps
_SHORT = 40  # steps; a longer noisy run takes smaller ones and leans further, so that all its draws count


@dataclass(frozen=True)
class Descent:
    """One run's settings."""

    approximation: Approximation
    steps: int
    stride: float
    """The first step, as a share of eps. It shrinks linearly to nothing."""
    watched: bool = False
    """Ask the served model, if it is deterministic, about every point on the way, and keep its best."""
    bfloat16: bool = True
    networks: tuple[int, ...] | None = None
    """Attack only these of the approximation's networks. All of them still count in choosing the best point."""

    def __call__(
        self,
        victim: Victim,
        ball: Ball,
        clean: Tensor,
        goal: Goal,
        start: Tensor,
        target: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The best points from `start`, and their margins.

        Args:
            target: (N,) target classes; by default whichever class leads.
            noise: (N,) the margins' spread over draws or networks. If given, those nearest the boundary count most,
                as only they can change the chance of a right answer.
        """
        batches = torch.arange(len(clean), device=clean.device).tensor_split(-(-len(clean) // victim.batch))
        parts = [
            self._run(
                victim,
                ball,
                clean[rows],
                goal[rows],
                start[rows],
                *(v if v is None else v[rows] for v in (target, noise)),
            )
            for rows in batches
        ]
        points, margins = zip(*parts, strict=True)
        return torch.cat(points), torch.cat(margins)

    def _run(
        self,
        victim: Victim,
        ball: Ball,
        clean: Tensor,
        goal: Goal,
        point: Tensor,
        target: Tensor | None,
        noise: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Nothing here waits for the device."""
        approximation = self.approximation
        asks = self.watched and not victim.random and not approximation.exact
        length = max(1, self.steps / _SHORT) ** 0.5
        momentum, favoured, margins = torch.zeros_like(point), torch.zeros((), device=point.device), []
        best, lowest = point, point.new_full((len(point),), torch.inf)
        leaning = (point - clean) / ball.eps
        for step in range(self.steps):
            left = 1 - step / self.steps
            point = point.detach().requires_grad_()
            logits = victim.logits(approximation, point, self.bfloat16)
            aimed = target
            if approximation.averaged and target is None:
                favoured = _FADING * favoured + logits.detach().double().softmax(2).mean(1)
                aimed = favoured.masked_fill(goal.safe[:, : logits.shape[2]], -1).argmax(1)
            loss = goal.margins(logits, aimed)
            margin = loss.detach() if approximation.averaged else goal.margins(logits.detach())
            weight = torch.ones_like(margin)
            if noise is not None:
                width = noise * (_WIDTHS[1] + (_WIDTHS[0] - _WIDTHS[1]) * left)
                standing = (margin / width[:, None].clamp(min=1e-30)).clamp(-20, 20)
                weight = standing.sigmoid() * (-standing).sigmoid()
            if self.networks is not None:
                loss, weight = loss[:, self.networks], weight[:, self.networks]
            (gradient,) = torch.autograd.grad(loss, point, weight / approximation.spread)
            point = point.detach()
            margins.append(victim.margins(point, goal) if asks else _overall(margin / approximation.spread))
            best = torch.where(per_image(margins[-1] < lowest, point), point, best)
            lowest = lowest.fmin(margins[-1].to(lowest))
            gradient.nan_to_num_(0, 0, 0)
            if approximation.noisy:
                leaning = _leaned(ball, leaning, gradient, self.stride * left / length, _MOST_LEANING * length)
                point = ball.project(clean + ball.eps * leaning, clean)
            else:
                momentum = _MOMENTUM * momentum + gradient
                point = ball.project(point - ball.eps * self.stride * left * ball.steepest(momentum), clean)
        if approximation.noisy and not asks:  # the lowest of noisy margins is only the luckiest
            return point, torch.stack(margins[self.steps // 2 :]).mean(0).to(lowest)
        return best, lowest


def _overall(margins: Tensor) -> Tensor:
    """(N,), from each network's margin in units of the scores' range. Of several, it matters how many are fooled."""
    return margins[:, 0] if margins.shape[1] == 1 else ((_SHARPNESS * margins).tanh() + margins).mean(1)


def _leaned(ball: Ball, leaning: Tensor, gradient: Tensor, stride: float, most: float) -> Tensor:
    """A step with lazy projection (dual averaging; Nesterov, https://doi.org/10.1007/s10107-007-0149-x).

    The change is in units of eps and may go beyond the ball, so that one unlucky draw does not pull a pixel off the
    edge where many have put it. The gradient keeps its proportions, as signs would drop most of what a draw says.
    """
    if ball.norm == "linf":
        usual = per_image(gradient.flatten(1).abs().mean(1), gradient).clamp(min=1e-37)
        return (leaning - stride * gradient / usual).clamp(-most, most)
    leaning = leaning - stride * ball.steepest(gradient)
    return leaning / per_image(ball.length(leaning) / most, leaning).clamp(min=1)
