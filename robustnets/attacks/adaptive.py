"""Our white-box attack: PGD at each target class and from restarts, through each approximation, for as long as it pays.

Every image that is not surely fooled gets an untargeted run, and then a short one at each likely target class (Gowal
et al., https://arxiv.org/abs/1910.09338). After that the search has two moves for each approximation: refining the best
point, and restarting. One rule decides where they go and when they end:

    A move is first made on a sample of the standing images, near the boundary and far from it. The margin that it takes
    there gives, for every other image, the chance that it would be fooled too. The move is made on each image for which
    that chance is worth its gradients, and then offered again at twice the length.

So no image is given up without evidence from this very model.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from robustnets.attacks.approximations import GIVEN, MEMBER, OWN
from robustnets.attacks.attacked import victim_of
from robustnets.attacks.ball import Ball
from robustnets.attacks.descent import Descent
from robustnets.attacks.goal import Goal
from robustnets.attacks.protocol import Found
from robustnets.attacks.standing import Standing, spread_of
from robustnets.attacks.victim import Approximation, Victim
from robustnets.errors import is_out_of_memory
from robustnets.seeds import generator_for

# docs/performance.md gives what _WORTH, _MOST, _TRIFLE and the target classes buy.
_WORTH = 50_000  # gradients that one more fooled image is worth: a tenth of a point for 50 gradients an image
_MOST = 900  # gradients an image, on average, after which no move starts; AutoAttack takes as many
_FEWEST_IMAGES = 32  # fewer may spend as much as these would
_FEWEST_ROWS = 8  # a call on fewer images takes about as long
_SAMPLE = 12  # images nearest the boundary, and as many at random, on which a move is first made
_TRIFLE = 30  # gradients an image, over all images: a restart that costs less needs no evidence
_CAUTION = 2  # another image may lose twice the margin that any in the sample did
_OPENING, _SCOUTING, _POLISHING, _REFINING = 10, 5, 12, 40  # steps of each kind of run
_TARGETS = 9  # classes, as in AutoAttack
_RANDOM_TARGETS, _RANDOM_SCOUTING = 3, 8  # a random model's draws already differ in their leading class
_STRIDE, _RANDOM_STRIDE = 0.25, 0.5  # of eps, when going on from a point


@dataclass(frozen=True)
class Adaptive:
    """Lowers the chance of a right answer, for a random or a deterministic model, with nothing to tune."""

    transfer: bool = False
    """The images are for another model: push each as far as one pass goes, whether this one is fooled or not."""
    start: Tensor | None = field(default=None, repr=False, compare=False)
    """Images that another attack found, to go on from."""

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        victim = victim_of(model, images, labels, Ball(norm, eps))
        return self.search(victim, images, Goal.untargeted(labels, victim.classes), Ball(norm, eps))

    def search(self, victim: Victim, images: Tensor, goal: Goal, ball: Ball, one_pass: bool = False) -> Found:
        search, everything = _Search(victim, images, goal, ball), torch.arange(len(images), device=images.device)
        best = victim.approximations[0]
        if self.transfer:
            return Found([search.restart(best, everything, 1, to_the_end=True), search.open(best, everything)])
        if self.start is not None:
            search.standing.offer(everything, self.start)
        for run in (search.open, search.restart):
            if len(rows := search.standing.unfooled.nonzero()[:, 0]):
                search.attempt(run, best, rows)
        remaining = None if one_pass else search.converge()
        return Found([search.standing.points], remaining, credit=dict(search.credit))


@dataclass
class _Move:
    kind: Literal["restart", "refine"]
    approximation: Approximation
    length: int = 1
    """Multiplies its steps."""
    gains: Tensor | None = None
    """Amounts of margin that it may take from an image, all equally likely."""
    cost: float = 0.0
    """Gradients an image."""


class _Search:
    def __init__(self, victim: Victim, images: Tensor, goal: Goal, ball: Ball) -> None:
        self.victim, self.images, self.goal, self.ball = victim, images, goal, ball
        self.standing = Standing(victim, images, goal)
        self.credit: dict[str, float] = dict.fromkeys((one.name for one in victim.approximations), 0.0)
        self._generator = generator_for(victim.seed, "restarts", device=images.device)
        self._runs, self._began = itertools.count(), victim.usage["gradients"]

    def converge(self) -> float:
        """Make moves while any is worth its cost. Returns the accuracy that the next ones would be expected to take."""
        best, *others = self.victim.approximations
        moves = [_Move("refine", best), *(_Move(kind, one) for kind in ("restart", "refine") for one in others)]
        moves.append(_Move("restart", best, length=2))
        for move in moves:
            self._make(move, self._sample())
        while self._spent < _MOST * max(len(self.images), _FEWEST_IMAGES):
            move = max(moves, key=self._return_on)
            if self._return_on(move) <= 1:
                break
            self._make(move, self._worthwhile(move).nonzero()[:, 0])
        # Each doubling takes about half of what the last one did, and those halves add up to twice the first.
        return min(
            2 * torch.stack([self._promise(move) for move in moves]).amax(0).mean().item(),
            self.standing.chance().mean().item(),
        )

    def attempt(
        self, run: Callable[[Approximation, Tensor], Tensor], approximation: Approximation, rows: Tensor
    ) -> Tensor:
        """Keep what `run` finds, where that is better. Returns the margin that it took from each image."""
        before = self._spent
        try:
            points = run(approximation, rows)
        except (RuntimeError, IndexError) as error:  # a stand-in of our making may fail on a rare draw or branch
            if approximation.name in (OWN, MEMBER, GIVEN) or is_out_of_memory(error):
                raise
            return self.standing.margin.new_zeros(len(rows))
        lowered, taken = self.standing.offer(rows, points)
        self.credit[approximation.name] += taken.sum().item() / len(self.images)
        if progress := self.victim.progress:
            progress.reached(self.images[rows], self.standing.chance()[rows, 0], (self._spent - before) / len(rows))
        return lowered

    def open(self, approximation: Approximation, rows: Tensor) -> Tensor:
        clean = self.images[rows]
        return Descent(approximation, _OPENING, 1)(self._stream(), self.ball, clean, self.goal[rows], clean)[0]

    def restart(self, approximation: Approximation, rows: Tensor, length: int = 1, to_the_end: bool = False) -> Tensor:
        """A short run at each target class, from the clean image or at greater lengths from a random point; then a
        polish of the best."""
        victim, ball, clean, goal = self._stream(), self.ball, self.images[rows], self.goal[rows]
        few = victim.random or to_the_end
        scores = sum(self._draws(approximation, points).mean(1) for points in (clean, self.standing.points[rows]))
        scouting = Descent(approximation, length * (_RANDOM_SCOUTING if victim.random else _SCOUTING), 1)
        best, lowest = clean.clone(), clean.new_full((len(rows),), torch.inf)
        going = torch.arange(len(rows), device=rows.device)
        targets = goal.target_classes(torch.as_tensor(scores), _RANDOM_TARGETS if few else _TARGETS).T
        runs = [(scouting, target) for target in targets]
        if victim.random and approximation.is_mixture:  # where they pull apart, fooling some beats fooling none
            everyone = range(approximation.networks)
            groups = {group for size in (1, len(everyone) - 1) for group in itertools.combinations(everyone, size)}
            fewer = [replace(scouting, networks=group, steps=length * _SCOUTING) for group in sorted(groups)]
            runs += [(descent, target) for descent in fewer for target in targets[:2]]
        for descent, target in runs:
            start = clean[going] if length == 1 else ball.random_point(clean[going], self._generator)
            # The same draws for every class, so that luck does not choose among them.
            points, margins = descent(victim.stream("scouting"), ball, clean[going], goal[going], start, target[going])
            better = margins < lowest[going]
            best[going[better]], lowest[going[better]] = points[better], margins[better]
            if not few and len(hopeful := (margins < 0).nonzero()[:, 0]):
                fooled = hopeful[victim.margins(points[hopeful], goal[going[hopeful]]) < 0]
                best[going[fooled]] = points[fooled]
                if not len(going := going[~torch.isin(going, going[fooled])]):
                    return best
        best[going] = self._go_on(approximation, rows[going], best[going], length * _POLISHING, bfloat16=True)
        return best

    def refine(self, approximation: Approximation, rows: Tensor, length: int) -> Tensor:
        """In full precision, unless the model's own noise drowns the rounding."""
        return self._go_on(approximation, rows, self.standing.points[rows], length * _REFINING, self.victim.random)

    def _go_on(self, approximation: Approximation, rows: Tensor, start: Tensor, steps: int, bfloat16: bool) -> Tensor:
        goal, spread = self.goal[rows], None
        if (self.victim.random and approximation.noisy) or approximation.networks > 1:
            spread = spread_of(goal.margins(self._draws(approximation, start))).clamp(min=0.01 * approximation.spread)
        stride = _RANDOM_STRIDE if self.victim.random or approximation.noisy else _STRIDE
        descent = Descent(approximation, steps, stride, watched=True, bfloat16=bfloat16)
        return descent(self._stream(), self.ball, self.images[rows], goal, start, noise=spread)[0]

    def _make(self, move: _Move, rows: Tensor) -> None:
        """On `rows`, and then on every other image for which their gains show it to be worthwhile."""
        before, untried, gains = self._spent, self.standing.unfooled, []
        run = self.restart if move.kind == "restart" else self.refine
        while len(rows):
            gains.append(self.attempt(partial(run, length=move.length), move.approximation, rows))
            untried[rows] = False
            seen = torch.cat(gains)
            move.cost = max(1, (self._spent - before) / len(seen))
            # For a random model, one image's gain is mostly the noise of measuring it.
            likely = seen.mean()[None].clamp(min=0) if self.victim.random else seen
            move.gains = likely + seen.std(correction=0) / len(seen) ** 0.5 if self.victim.random else _CAUTION * seen
            rows = (untried & self._worthwhile(move)).nonzero()[:, 0]
            move.gains = likely / 2  # twice the length is expected to take half as much
        move.length, move.cost = 2 * move.length, 2 * move.cost

    def _sample(self) -> Tensor:
        standing = self.standing
        rows = standing.unfooled.nonzero()[:, 0]
        rows = rows[(standing.margin[rows] / standing.noise[rows].clamp(min=1e-20)).abs().argsort(stable=True)]
        nearest, rest = rows[:_SAMPLE], rows[_SAMPLE:]
        return torch.cat(
            [nearest, rest[torch.randperm(len(rest), generator=self._generator, device=rest.device)[:_SAMPLE]]]
        )

    def _promise(self, move: _Move) -> Tensor:
        """(N,): the chance of a right answer that the move is expected to take from each image."""
        standing = self.standing
        lowered = standing.chance(0 if move.gains is None else move.gains)
        return (standing.chance() - lowered).mean(1) * standing.unfooled

    def _worthwhile(self, move: _Move) -> Tensor:
        return self.standing.unfooled if self._is_a_trifle(move) else self._promise(move) * _WORTH > move.cost

    def _is_a_trifle(self, move: _Move) -> bool:
        """Where a network is flat, a restart takes all of the margin or none, which a sample does not show."""
        standing = int(self.standing.unfooled.sum())
        cheap = standing > 0 and move.cost * max(standing, _FEWEST_ROWS) < _TRIFLE * len(self.images)
        return cheap and move.kind == "restart" and not move.approximation.noisy and not self.victim.random

    def _return_on(self, move: _Move) -> float:
        """What the move would be worth, over what it would cost."""
        if self._is_a_trifle(move):
            return torch.inf
        promise = self._promise(move)[self._worthwhile(move)]
        return promise.sum().item() * _WORTH / max(move.cost * max(len(promise), _FEWEST_ROWS), 1)

    @torch.no_grad()
    def _draws(self, approximation: Approximation, points: Tensor) -> Tensor:
        """(N, draws and networks, classes): enough to see a random model's spread."""
        victim, count = self._stream(), 3 if approximation.noisy and self.victim.random else 1
        parts = points.split(victim.batch)
        return torch.cat(
            [torch.cat([victim.logits(approximation, part, True).detach() for part in parts]) for _ in range(count)], 1
        )

    def _stream(self) -> Victim:
        return self.victim.stream(next(self._runs))

    @property
    def _spent(self) -> int:
        return self.victim.usage["gradients"] - self._began
