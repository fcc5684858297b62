"""A query attack that adapts to noise.

Square keeps a change if one answer improves, and noise swamps the small changes that it tries. Here each
pair of queries differs across the whole image, by as much as the ball allows, and no single answer decides
anything: all of them are averaged into one estimate of the way down (an evolution strategy, as in Ilyas
et al., https://arxiv.org/abs/1804.08598).
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.attacked import victim_of
from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.goal import Goal
from robustnets.attacks.protocol import Found
from robustnets.attacks.table import QUERIES
from robustnets.attacks.victim import Victim
from robustnets.seeds import generator_for

_PATTERNS = ((8, 8), (4, 32), (16, 16), (4, 32), (16, 16), (2, 32), (4, 4))  # cells down and across
_NOISY_REACH = 1.7  # a pair of queries to a random model differs by more, to be heard over its noise
_TRAVEL = 2.2  # how far, in units of eps, a pixel that nothing pulls wanders over the whole budget
_MOST_LEANING = 4
_FORGETTING = 0.05  # of the running means, a pair
_SURELY_FOOLED = 1.5  # the mean margin below zero, in units of the gap within a pair
_FIRST_LOOK = 8  # pairs before a random model's image may count as fooled


@dataclass(frozen=True)
class AdaptiveQuery:
    """An attack that needs only the model's outputs, and averages over many so that noise does not mislead it."""

    queries: int = QUERIES
    """The most answers for each image. One that is surely fooled gets fewer."""
    uses_gradients: ClassVar[bool] = False

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        victim = victim_of(model, images, labels, Ball(norm, eps), gradients=False)
        return self.search(victim, images, Goal.untargeted(labels, victim.classes), Ball(norm, eps))

    def search(self, victim: Victim, images: Tensor, goal: Goal, ball: Ball) -> Found:
        generator = generator_for(victim.seed, "patterns", device=images.device)
        batches = torch.arange(len(images), device=images.device).split(victim.batch)
        parts = [_search(victim, images[rows], goal[rows], ball, self.queries // 2, generator) for rows in batches]
        return Found([torch.cat(candidates) for candidates in zip(*parts, strict=True)])


def _search(
    victim: Victim, clean: Tensor, goal: Goal, ball: Ball, pairs: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The end of the estimated way down, and the query that had the lowest margin."""
    leaning = torch.zeros_like(clean)  # beyond 1, a pixel stays at the ball's edge in more and more queries
    best, lowest = clean.clone(), clean.new_full((len(clean),), torch.inf)
    level, energy = torch.zeros_like(lowest), torch.zeros_like(lowest)
    rows = torch.arange(len(clean), device=clean.device)
    reach, rate = _NOISY_REACH if victim.random else 1.0, _TRAVEL / pairs**0.5

    def at(leaning: Tensor, clean: Tensor) -> Tensor:
        return ball.project(clean + ball.eps * (leaning if ball.norm == "linf" else ball.steepest(leaning)), clean)

    for pair in range(pairs):
        pattern = _pattern(clean[rows], _PATTERNS[pair % len(_PATTERNS)], generator)
        answers = []
        for side in (reach, -reach):
            query = at(leaning[rows] + side * pattern, clean[rows])
            answers.append(margin := victim.margins(query, goal[rows]))
            lower = margin < lowest[rows]
            best[rows[lower]], lowest[rows[lower]] = query[lower], margin[lower].to(lowest)
        gap, memory = (answers[0] - answers[1]).to(lowest), max(1 / (pair + 1), _FORGETTING)
        energy[rows] = energy[rows].lerp(gap**2, memory)
        level[rows] = level[rows].lerp((answers[0] + answers[1]).to(lowest) / 2, memory)
        step = per_image(rate * gap / energy[rows].sqrt().clamp(min=1e-30), clean)
        leaning[rows] = (leaning[rows] - step * pattern).clamp(-_MOST_LEANING, _MOST_LEANING)
        if victim.progress:
            victim.progress.reached(clean[rows], (level if victim.random else lowest)[rows] >= 0, len(answers))
        if not victim.random:
            rows = rows[lowest[rows] >= 0]
        elif pair >= _FIRST_LOOK:
            rows = rows[level[rows] >= -_SURELY_FOOLED * energy[rows].sqrt()]
        if not len(rows):
            break
    return at(leaning.sign() if ball.norm == "linf" else leaning, clean), best


def _pattern(images: Tensor, cells: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Random signs, constant over the cells of a grid, as networks respond most to coarse patterns."""
    shape = images.shape if images.ndim != 4 else (*images.shape[:2], *map(min, cells, images.shape[2:]))
    signs = 2 * torch.randint(2, shape, generator=generator, device=images.device, dtype=images.dtype) - 1
    return functional.interpolate(signs, images.shape[2:]) if images.ndim == 4 else signs
