"""Where an attack stands: each image's best point so far, as the served model judges it."""

import torch
from torch import Tensor

from robustnets.attacks.goal import Goal
from robustnets.attacks.victim import Victim
from robustnets.defense.ensemble import RandomEnsemble

# Draws for each of two points that are compared. One of three networks, chosen at random, is missed by 16 once in 650
# times. Our ensembles' answers are dear and vary smoothly, so that on common random numbers a few tell points apart.
_DRAWS, _ENSEMBLE_DRAWS = 16, 6
_SOFTNESS = 0.3  # of the margins' spread: a draw this near the boundary counts as partly right
_TIE_BREAK = 0.01  # far from the boundary, where no draw changes sides, the margin itself decides
_SURE = 2.5  # standard deviations: beyond them, under 1% of draws differ


class Standing:
    def __init__(self, victim: Victim, clean: Tensor, goal: Goal) -> None:
        self._victim, self._goal, self._comparisons = victim, goal, 0
        self.points = clean.clone()
        margins = self._margins(torch.arange(len(clean), device=clean.device), clean)
        self.margin = margins.mean(1)
        """(N,): the mean served margin at `points`. Negative means fooled."""
        self.noise = spread_of(margins)
        """(N,): its standard deviation over draws; 0 for a deterministic model."""

    @property
    def unfooled(self) -> Tensor:
        """(N,) bools: the images that are not surely fooled."""
        return self.margin >= -_SURE * self.noise

    def chance(self, lower_by: Tensor | float = 0) -> Tensor:
        """Each image's rough chance of a right answer, were its margin so much lower: (N, 1) or (N, len(lower_by))."""
        margin = self.margin[:, None] - lower_by
        return torch.special.ndtr(margin / self.noise[:, None]).nan_to_num(1)

    def offer(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Keep those of `points` that are better. Returns how much margin that took from each image, and how much
        chance of a right answer."""
        self._comparisons += 1
        new = self._margins(rows, points)
        if not self._victim.random:
            old, better = self.margin[rows, None], new[:, 0] < self.margin[rows]
            lowered, taken = (old - new)[:, 0].clamp(min=0), ((old >= 0) & (new < 0))[:, 0].float()
        else:
            old = self._margins(rows, self.points[rows])
            width = _SOFTNESS * (spread_of(old) + spread_of(new))[:, None].double() / 2 + 1e-30
            # Where draws repeat exactly, as in a choice among networks, no unseen draw lies just across the boundary.
            edge = width / 100 if (old.sort(1).values.diff() == 0).any(1).float().mean() > 0.5 else width
            gains = (old / edge).sigmoid() - (new / edge).sigmoid()
            lower = old - new
            better = (gains + _TIE_BREAK * lower / width).sum(1) >= 0
            # Each draw measures a choice that the others make, as a draw that had a say would flatter it.
            chosen = (gains.sum(1, keepdim=True) - gains) + _TIE_BREAK * (
                lower.sum(1, keepdim=True) - lower
            ) / width > 0
            lowered, taken = (lower * chosen).mean(1), (gains * chosen).mean(1).float()
        kept = torch.where(better[:, None], new, old)
        self.points[rows[better]], self.margin[rows] = points[better], kept.mean(1)
        self.noise[rows] = ((spread_of(kept) ** 2 + self.noise[rows] ** 2) / 2).sqrt()
        return lowered, taken

    def _margins(self, rows: Tensor, points: Tensor) -> Tensor:
        """(rows, draws). Within one comparison, every call has the same draws."""
        victim = self._victim.stream("standing", self._comparisons)
        draws = _ENSEMBLE_DRAWS if isinstance(victim.model, RandomEnsemble) else _DRAWS
        draws = draws if victim.random else 1
        return torch.stack([victim.margins(points, self._goal[rows]) for _ in range(draws)], 1)


def spread_of(margins: Tensor) -> Tensor:
    """(N,), over (N, draws). A few draws can agree by luck, so no image's is taken to be under half the usual."""
    spread = margins.std(1, correction=int(margins.shape[1] > 1))
    return spread.maximum(spread.square().mean().sqrt() / 2)
