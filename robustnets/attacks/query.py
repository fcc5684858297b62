"""A query attack that adapts to noise.

Square keeps a change if one answer improves, and noise swamps the small changes that it tries. Here each
pair of queries differs across the whole image, by as much as the ball allows, and no single answer decides
anything: all of them are averaged into one estimate of the way down (an evolution strategy).
"""

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.found import Found
from robustnets.attacks.target import Target, margins
from robustnets.seeds import generator_for

_PATTERNS = ((8, 8), (4, 32), (16, 16), (4, 32), (16, 16), (2, 32), (4, 4))  # cells down and across


def adaptive_query(target: Target, images: Tensor, labels: Tensor, ball: Ball, queries: int) -> Found:
    """At most `queries` answers for each image, and fewer for one that is surely fooled."""
    generator = generator_for(target.seed, "patterns", device=images.device)
    batches = zip(images.split(target.batch), labels.split(target.batch), strict=True)
    parts = [_search(target, *batch, ball, queries // 2, generator) for batch in batches]
    return Found([torch.cat(candidates) for candidates in zip(*parts, strict=True)])


def _search(
    target: Target, clean: Tensor, labels: Tensor, ball: Ball, pairs: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The end of the estimated way down, and the query that had the lowest margin."""
    leaning = torch.zeros_like(clean)  # beyond 1, a pixel stays at the ball's edge in more and more queries
    best, lowest = clean.clone(), torch.full_like(labels, torch.inf, dtype=clean.dtype)
    level, energy = torch.zeros_like(lowest), torch.zeros_like(lowest)
    rows = torch.arange(len(clean), device=clean.device)
    reach, rate = 1.7 if target.random else 1.0, 2.2 / pairs**0.5

    def at(leaning: Tensor, clean: Tensor) -> Tensor:
        return ball.project(clean + ball.eps * (leaning if ball.norm == "linf" else ball.steepest(leaning)), clean)

    for pair in range(pairs):
        pattern = _pattern(clean[rows], _PATTERNS[pair % len(_PATTERNS)], generator)
        answers = []
        for side in (reach, -reach):
            query = at(leaning[rows] + side * pattern, clean[rows])
            answers.append(margin := margins(target.outputs(query), labels[rows]).nan_to_num(0).clamp(-1e15, 1e15))
            lower = margin < lowest[rows]
            best[rows[lower]], lowest[rows[lower]] = query[lower], margin[lower].to(lowest)
        gap, memory = (answers[0] - answers[1]).to(lowest), max(1 / (pair + 1), 0.05)
        energy[rows] = energy[rows].lerp(gap**2, memory)
        level[rows] = level[rows].lerp((answers[0] + answers[1]).to(lowest) / 2, memory)
        step = per_image(rate * gap / energy[rows].sqrt().clamp(min=1e-30), clean)
        leaning[rows] = (leaning[rows] - step * pattern).clamp(-4, 4)
        if not target.random:
            rows = rows[lowest[rows] >= 0]
        elif pair >= 8:
            rows = rows[level[rows] >= -1.5 * energy[rows].sqrt()]
        if not len(rows):
            break
    return at(leaning.sign() if ball.norm == "linf" else leaning, clean), best


def _pattern(images: Tensor, cells: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Random signs, constant over the cells of a grid, as networks respond most to coarse patterns."""
    shape = images.shape if images.ndim != 4 else (*images.shape[:2], *map(min, cells, images.shape[2:]))
    signs = 2 * torch.randint(2, shape, generator=generator, device=images.device, dtype=images.dtype) - 1
    return functional.interpolate(signs, images.shape[2:]) if images.ndim == 4 else signs
