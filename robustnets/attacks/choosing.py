"""Trying each approximation on a few images, and keeping those that fool the served model best.

Compare Yao et al., 2021: https://arxiv.org/abs/2102.11860
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.approximations import GIVEN, MEMBER, OWN, candidates, variations
from robustnets.attacks.ball import Ball
from robustnets.attacks.descent import Descent
from robustnets.attacks.goal import Goal
from robustnets.attacks.standing import Standing
from robustnets.attacks.victim import Approximation, Victim
from robustnets.errors import InputError, first_line, is_out_of_memory
from robustnets.hardware import has_fast_bf16
from robustnets.seeds import generator_for

_PROBE = 7  # images; a prime, so that it is unlikely to be taken for a number of networks
_SAME = 0.9999  # the cosine between two gradients that differ only by rounding
_ALIKE = 0.95  # the cosine above which bfloat16 costs no strength
_TRIAL_IMAGES, _TRIAL_STEPS = 32, 8
_KEPT = 3
_NEAR_THE_BEST = 0.8  # of its progress; so few images cannot rank the ones above that


def with_approximations(
    victim: Victim,
    images: Tensor,
    goal: Goal,
    ball: Ball,
    given: nn.Module | None = None,
    more: Iterable[Approximation] = (),
) -> Victim:
    """`victim`, with the approximations worth attacking it through; with none if nothing gives a gradient."""
    trial = _Trial(victim.stream("approximations"), images, goal, ball)
    trial.add(candidates(victim, images, given))
    trial.add(more)
    if trial.working:
        trial.add(variations(victim, trial.ranked()[0], ball, images))
    return replace(victim, approximations=tuple(map(trial.with_precision, trial.ranked())))


class _Trial:
    def __init__(self, victim: Victim, images: Tensor, goal: Goal, ball: Ball) -> None:
        self.victim, self.ball = victim, ball
        rows = goal[: 4 * _TRIAL_IMAGES].holds(victim.labels(images[: 4 * _TRIAL_IMAGES]))
        rows = rows.long().argsort(descending=True, stable=True)[:_TRIAL_IMAGES]  # those still to be fooled first
        self.images, self.goal = images[rows], goal[rows]
        # Away from the clean images, which a quantiser may leave as they are.
        generator = generator_for(victim.seed, "probe", device=images.device)
        self.probe = ball.random_point(self.images[: min(_PROBE, victim.batch)], generator)
        self.working: dict[Approximation, Tensor] = {}
        self._progress: dict[Approximation, float] = {}

    def add(self, approximations: Iterable[Approximation]) -> None:
        """Keep those with a gradient of their own. A failure of the user's own is theirs to mend."""
        for approximation in approximations:
            try:
                self._add(approximation)
            except Exception as error:  # a model that is run in a way that it does not expect can raise anything
                if is_out_of_memory(error) or (isinstance(error, InputError) and approximation.name in (OWN, MEMBER)):
                    raise
                if approximation.name == GIVEN:
                    raise InputError(
                        f"approximation must map images to differentiable (images, classes) scores: {first_line(error)}"
                    ) from error

    def _add(self, approximation: Approximation) -> None:
        gradient, logits = self._gradient(approximation)
        if not gradient.any():
            return
        noisy = approximation.averaged or (self.victim.random and approximation.exact)
        noisy = noisy or not all(torch.equal(logits, self._gradient(approximation, draw)[1]) for draw in self._draws)
        # One draw of a random choice is one of its networks, so only like is compared with like.
        if not any(
            other.noisy == noisy and _cosine(gradient, seen).min() > _SAME for other, seen in self.working.items()
        ):
            spread = (logits.amax(2) - logits.amin(2)).median().item() or 1.0
            self.working[replace(approximation, noisy=noisy, spread=spread, networks=logits.shape[1])] = gradient

    def ranked(self) -> list[Approximation]:
        if len(self.working) < 2:
            return list(self.working)
        for approximation in self.working:
            if approximation not in self._progress:
                self._progress[approximation] = self._tried(approximation)
        ordered = sorted(self.working, key=lambda one: -self._progress[one])
        best = self._progress[ordered[0]]
        near = [one for one in ordered if self._progress[one] >= max(_NEAR_THE_BEST * best, 0)]
        # One without noise leads, as its short runs tell target classes apart; for a random model, only an exact one.
        near.sort(key=lambda one: not one.is_mixture if self.victim.random else one.noisy)
        return near[:_KEPT] + [one for one in near[_KEPT:] if one.name == OWN]

    def with_precision(self, approximation: Approximation) -> Approximation:
        if self.victim.dtype != torch.float32 or not has_fast_bf16(self.images.device):
            return approximation
        faster = replace(approximation, bfloat16=True)
        try:
            alike = _cosine(self._gradient(faster)[0], self.working[approximation]).median() > _ALIKE
        except (RuntimeError, TypeError):
            return approximation
        return faster if alike else approximation

    @property
    def _draws(self) -> range:
        return range(1, 9 if self.victim.random else 2)

    def _gradient(self, approximation: Approximation, draw: int = 0) -> tuple[Tensor, Tensor]:
        points = self.probe.clone().requires_grad_()
        with warnings.catch_warnings(action="ignore"):
            logits = self.victim.stream("probe", draw).logits(approximation, points, bfloat16=True)
            if logits.ndim != 3 or logits.shape[2] - self.victim.classes not in (0, 1):
                raise ValueError(f"it gives shape {tuple(logits[:, 0].shape)}")
            (gradient,) = torch.autograd.grad(self.goal[: len(points)].margins(logits).sum(), points)
        return gradient.nan_to_num(0, 0, 0).flatten(1), logits.detach()

    def _tried(self, approximation: Approximation) -> float:
        """The share of the served margin that a short run takes, plus the share of the images that it fools."""
        standing = Standing(self.victim, self.images, self.goal)
        margin, chance = standing.margin.clone(), standing.chance()
        try:
            points, _ = Descent(approximation, _TRIAL_STEPS, 1)(
                self.victim, self.ball, self.images, self.goal, self.images
            )
        except (RuntimeError, IndexError, ValueError) as error:  # it works only for some draws or batches
            if is_out_of_memory(error):
                raise
            return -1.0
        standing.offer(torch.arange(len(points), device=points.device), points)
        share = (1 - standing.margin / margin).nan_to_num(0).clamp(0, 1) * (margin > 0)
        return max(0.0, (share.mean() + (chance - standing.chance()).mean()).item())


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    """For each image; 1 where both are zero."""
    both_zero = ~(first.any(1) | second.any(1))
    return functional.cosine_similarity(first.double(), second.double(), eps=1e-300).masked_fill(both_zero, 1)
