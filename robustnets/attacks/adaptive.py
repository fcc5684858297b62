"""Our white-box attack: scout each image's likeliest rival classes, then push where it is still in doubt."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.ball import Ball
from robustnets.attacks.descent import ANY_RIVAL, Focus, Runs, descend, draw_logits, margin_gradient
from robustnets.attacks.found import Found
from robustnets.attacks.target import Target, margins
from robustnets.seeds import generator_for

_WORTH_A_ROUND = 0.01  # of accuracy


def adaptive(
    target: Target,
    images: Tensor,
    labels: Tensor,
    ball: Ball,
    effort: int = 1,
    start: Tensor | None = None,
    to_transfer: bool = False,
) -> Found:
    """Lower the chance of a right answer, for a random or a deterministic model, with nothing to tune.

    Args:
        effort: multiplies the steps, the rivals tried, and how far off an image may be and still be tried.
        start: images to go on from, in place of the clean ones.
        to_transfer: the images are for another model, so push each as far as it goes, fooled or not.
    """
    points, improving = [], 0.0
    for rows in torch.arange(len(images), device=images.device).split(16 * target.batch):
        search = _Search(target, ball, images[rows], labels[rows], effort, to_transfer)
        search.open(None if start is None else start[rows])
        search.scout()
        improving += search.refine() * len(rows) / len(images)
        points.append(search.best.point)
    return Found([torch.cat(points)], improving)


class _Search:
    """The best run so far for each image."""

    def __init__(
        self, target: Target, ball: Ball, images: Tensor, labels: Tensor, effort: int, to_transfer: bool
    ) -> None:
        self.target, self.ball, self.effort, self.to_transfer = target, ball, effort, to_transfer
        self.noisy = target.noisy_gradient
        # One member says little about an ensemble: short runs get about half as far, and misjudge where they are.
        self.ensemble = target.members > 1
        self.short_run = effort * (6 if self.noisy else 4)
        with torch.no_grad():
            looks = [
                [target.logits(part, rough=True) for _ in range(3 if self.noisy else 1)]
                for part in images.split(target.batch)
            ]
        logits = torch.cat([torch.cat(look, 1) for look in looks])
        margin = margins(logits, labels)
        self.clean_margin = margin.mean(1)
        rivals = logits.mean(1).scatter(1, labels[:, None], -torch.inf)
        self.rivals = rivals.topk(min(target.classes - 1, effort * (4 if self.noisy or to_transfer else 9))).indices
        noise = margin.std(1, correction=int(margin.shape[1] > 1))
        self.best = Runs(
            clean=images,
            labels=labels,
            point=images.clone(),
            rival=torch.full_like(labels, ANY_RIVAL),
            margin=margin.mean(1),
            noise=noise,
            opposed=torch.zeros_like(labels).bool(),
            draws=torch.ones_like(labels),
        )

    def open(self, start: Tensor | None) -> None:
        """A short run at whichever class leads."""
        rows = self._in_doubt(math.inf, sure=6, error=2)
        runs = self.best[rows]
        if start is not None:
            runs.point = start[rows]
        self.best[rows] = descend(self.target, self.ball, runs, self.short_run, 1 if start is None else 0.25)

    def scout(self) -> None:
        """A short run at each further rival, and with more effort from random points too."""
        generator = generator_for(self.target.seed, "starts", device=self.rivals.device)
        for rank in [*range(1, self.rivals.shape[1]), *[None] * (self.effort - 1)]:
            rows = self._in_doubt(0.6 if self.noisy else math.inf if rank in (1, 2) else 0.3, sure=2)
            runs = self.best[rows]
            if rank is None:
                runs.point = self.ball.random_point(runs.clean, generator)
                runs.rival = torch.full_like(rows, ANY_RIVAL)
            else:
                runs.point, runs.rival = runs.clean.clone(), self.rivals[rows, rank]
            runs = descend(self.target, self.ball, runs, self.short_run, 1)
            # A noisy margin must win clearly, or luck would replace a good rival with a poor one.
            better = runs.margin < self.best.margin[rows] - 0.7 * self.noisy * runs.noise
            self.best[rows[better]] = runs[better]

    def refine(self) -> float:
        """Long runs on ever fewer images, while they gain. Returns the accuracy that one more might take."""
        if self.ensemble:
            self._push(self._in_doubt(1, sure=6, error=1), 2, "boundary")
        else:
            self._push(self._in_doubt(0.3, sure=6), 1, "unfooled")
        if self.to_transfer:
            return 0.0
        if not self.noisy and self.target.rough_ok and self.target.route == "outputs":  # trust no rounded margin
            self.best.margin = margins(self.target.outputs(self.best.point), self.best.labels)
        gain = 0.0
        for later in range(3):
            rows = self._in_doubt(0.2 if self.ensemble else 0.1, sure=2.5, error=0.3)
            if self.noisy and not later:
                self.best.draws[rows] = self._draws_needed(self.best[rows])
            before = self.best.margin[rows]
            self._push(rows, 1.2 if self.ensemble else 0.5, "boundary", rough=self.noisy)
            gain = self._gain(before, self.best[rows], first=not later)
            if gain < _WORTH_A_ROUND:
                break
        return gain

    def _push(self, rows: Tensor, stride: float, focus: Focus, rough: bool = True) -> None:
        runs = self.best[rows]
        runs.rival = torch.full_like(rows, ANY_RIVAL)
        focus = focus if self.best.noise.any() else "mean"
        self.best[rows] = descend(self.target, self.ball, runs, 4 * self.short_run, stride, focus, rough)

    def _in_doubt(self, reach: float, sure: float, error: float = 0) -> Tensor:
        """The images that are not fooled by `sure` standard deviations, and that more work could fool: those whose
        margin, less two standard deviations, is within `reach` times what the attack has taken off it so far.

        An ensemble's margin may also be off by `error` times the standard deviation of one member's.
        """
        best = self.best
        # Where draws show no spread, as when only `predict` is random, no margin is known to be enough.
        if self.to_transfer or (self.target.random and not best.noise.any()):
            return torch.arange(len(best), device=best.labels.device)
        best.noise = best.noise.maximum(best.noise.square().mean().sqrt() / 2)  # a few draws can agree by luck
        noise = self._served_noise(best.noise)
        # The slack also covers the rounding of a search in bfloat16.
        slack = 0.01 * self.target.spread + self.ensemble * error * best.noise
        unfooled = best.margin >= -sure * noise - slack
        taken = (self.clean_margin - best.margin).clamp(min=0)
        within = reach == math.inf or self.effort > 2 or best.margin <= 2 * noise + reach * taken + slack
        return (unfooled & (best.opposed | within)).nonzero()[:, 0]

    def _served_noise(self, noise: Tensor) -> Tensor:
        """An ensemble averages its members' noise down, but is not quite the mean of their margins."""
        members = self.target.members
        return noise * (members**-0.5 + 0.1 * (members > 1))

    def _draws_needed(self, runs: Runs) -> Tensor:
        """More draws a step for an image whose draws' gradients point apart, and most where they oppose."""
        needed = torch.ones_like(runs.labels)
        for rows in torch.arange(len(runs), device=needed.device).split(self.target.batch) if len(runs) else []:
            part = runs[rows]
            looks = (draw_logits(self.target, part.point, True) for _ in range(2))
            first, second = (
                margin_gradient(self.target, *look, part.labels, part.rival, "mean", part.noise)[1].flatten(1)
                for look in looks
            )
            agreement = functional.cosine_similarity(first, second, eps=1e-30)
            usual = (2 / agreement.clamp(min=0.01) - 2).ceil().clamp(1, 8 if self.ensemble else 2)
            needed[rows] = torch.where(part.opposed, 8, usual).long()
        return needed

    def _gain(self, before: Tensor, runs: Runs, first: bool) -> float:
        """The share of all images that another round like the last might fool."""
        if not self.noisy:
            return ((runs.margin > 0) & (before - runs.margin > 2 * runs.margin)).sum().item() / len(self.best)
        noise = self._served_noise(runs.noise).clamp(min=1e-30)
        gains = torch.special.ndtr(before / noise) - torch.special.ndtr(runs.margin / noise)
        surely = (gains.sum() - 2 * gains.square().sum().sqrt()).item() / len(self.best)
        return surely / (3 if first else 1)  # the first also shows the gain from shorter steps and more draws
