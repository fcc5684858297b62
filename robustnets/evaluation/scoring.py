"""Choosing one candidate for each image, and scoring it on draws that had no say in the choice."""

import math
from collections.abc import Sequence

import torch
from scipy.special import binom
from torch import Tensor

from robustnets.attacks.goal import Goal
from robustnets.attacks.victim import Victim
from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.seeds import generator_for

_CALLS = 64  # a score spans at least this many calls, in case each call shares one draw among its images
_ROUNDS = (4, 4, 8, 16, 32)  # selection draws, for the images whose choice is still open


def default_draws(images: int) -> int:
    """At 10 draws, images already cause most of a score's variance. Few images get more."""
    return min(max(10, math.ceil(1000 / images)), 100)


def score_images(victim: Victim, images: Tensor, goal: Goal, draws: int) -> Estimate:
    """The chance that the served label is a safe one, from `draws` fresh answers for each image."""
    return score_with_answers(victim, images, goal, draws)[0]


def score_with_answers(victim: Victim, images: Tensor, goal: Goal, draws: int) -> tuple[Estimate, Tensor]:
    """That score, and the labels (draws, N) that were served."""
    count = len(images)
    if not victim.random:
        served = victim.labels(images)
        return estimate_accuracy(goal.holds(served).cpu()), served.cpu()[None]
    calls = max(math.ceil(count / victim.batch), min(math.ceil(_CALLS / draws), max(1, count // 2)))
    shuffle = generator_for(victim.seed, "calls")
    groups = [
        (draw, rows) for draw in range(draws) for rows in torch.randperm(count, generator=shuffle).tensor_split(calls)
    ]
    right = torch.zeros(draws, count, dtype=torch.float64)
    answers = torch.zeros(draws, count, dtype=torch.long)
    for draw, rows in groups:
        served = victim.labels(images[rows])
        right[draw, rows], answers[draw, rows] = goal[rows].holds(served).cpu().double(), served.cpu()
    # Residuals that move together within a call are what the spread between images does not show.
    residuals = right - right.mean(0)
    together = sum(residuals[draw, rows].sum().item() ** 2 for draw, rows in groups) - residuals.square().sum().item()
    return estimate_accuracy(right.mean(0), max(together, 0) / (count**2 * draws * max(draws - 1, 1))), answers


def survives_resubmission(score: Estimate, draws: int, tries: int) -> Estimate:
    """The chance that all of `tries` answers are right: the share of such subsets of the draws, which is unbiased."""
    right = (torch.tensor(score.per_image) * draws).round().numpy()
    return estimate_accuracy(binom(right, tries) / binom(draws, tries), tries**2 * score.shared_variance)


def choose(victim: Victim, candidates: Sequence[Tensor], goal: Goal) -> Tensor:
    """For each image, the candidate that the model gets right least often. Ties go to the earlier one."""
    racing = torch.ones(len(candidates), len(goal), dtype=torch.bool, device=victim.device)
    for later, candidate in enumerate(candidates):
        for earlier in candidates[:later]:
            racing[later] &= (candidate != earlier).flatten(1).any(1)
    right = torch.zeros(racing.shape, device=victim.device)
    tries = 0
    for draws in _ROUNDS if victim.random else (1,):
        tries += draws
        for number, candidate in enumerate(candidates):
            rows = (racing[number] & (racing.sum(0) > 1)).nonzero()[:, 0]
            for _ in range(draws if len(rows) else 0):
                right[number, rows] += goal[rows].holds(victim.labels(candidate[rows]))
            if not victim.random or tries >= 8 or len(candidates) == 2:  # nothing beats a sure fooling
                racing[number + 1 :, rows[right[number, rows] == 0]] = False
        racing &= _may_lead(right, racing, tries, len(candidates))
    chosen = candidates[0].clone()
    right[0] -= (right[0] * (1 - right[0] / tries)).sqrt() / 2  # and a near tie goes to it
    winners = right.masked_fill(~racing, torch.inf).argmin(0)
    for number, candidate in enumerate(candidates[1:], 1):
        chosen[winners == number] = candidate[winners == number]
    return chosen


def _may_lead(right: Tensor, racing: Tensor, tries: int, candidates: int) -> Tensor:
    """Which candidates are not clearly behind the leader."""
    fewest, leader = right.masked_fill(~racing, torch.inf).min(0)
    pooled = (right + fewest + 1) / (2 * tries + 2)
    errors = torch.full((candidates, 1), 1.0 if candidates == 2 else 2.2, device=right.device)
    errors[0] = 2.6  # the first is the likeliest to be best, so it takes more to drop it
    close = right - fewest <= errors * (2 * tries * pooled * (1 - pooled)).sqrt()
    hopeless = (fewest == tries) & (tries >= (4 if candidates == 2 else 16))
    is_leader = torch.arange(len(right), device=right.device)[:, None] == leader
    return is_leader | (close & ~hopeless)
