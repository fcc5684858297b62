"""Running attacks against one model, and keeping each one's best candidates."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustnets.attacks.adaptive import adaptive
from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.bridge import run_callable, run_named
from robustnets.attacks.found import Found
from robustnets.attacks.query import adaptive_query
from robustnets.attacks.table import Budget, unfit
from robustnets.attacks.target import Target
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.request import Attack, Request
from robustnets.evaluation.scoring import choose, default_draws, score_images
from robustnets.evaluation.verdict import AttackResult
from robustnets.seeds import all_seeded


@dataclass(frozen=True)
class Attempt:
    """One attack's run, reduced to a candidate for each image."""

    source: str
    name: str
    chosen: Tensor
    improving: float
    nearest: Tensor | None
    seconds: float
    queries: int
    gradients: int

    @property
    def threat(self) -> str:
        return self.source.partition("_")[0]


@dataclass
class Trial:
    defender: Target
    images: Tensor
    labels: Tensor
    request: Request
    announce: Callable[[str], None]
    attempts: list[Attempt] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _worst: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    _scored: list[tuple[Tensor, Estimate]] = field(default_factory=list)

    @property
    def ball(self) -> Ball:
        return Ball(self.request.norm, self.request.eps)

    @property
    def draws(self) -> int:
        wanted = self.request.draws or default_draws(len(self.images))
        return max(wanted, 2 * max(self.request.resubmit, default=0)) if self.defender.random else 1

    def attack(
        self, source: str, name: str, attack: Attack, target: Target, effort: int = 1, start: Tensor | None = None
    ) -> Attempt | None:
        """Run `attack` on `target`, the model that this source has, and judge what it finds on the defender."""
        if isinstance(attack, str) and (
            reason := unfit(attack, self.request.norm, target.classes, self.images.shape[1:])
        ):
            self.warn(f"{name} did not run: {reason}.")
            return None
        self.announce(f"{source}: {name}")
        began, before = time.perf_counter(), target.usage.copy()
        found = self.find(attack, target.stream("attack", source, name), effort=effort, start=start)
        seconds, used = time.perf_counter() - began, target.usage - before
        inside = [self._verified(name, candidate, found.nearest is not None) for candidate in found.candidates]
        chosen = self.choose([*inside, self.images], source, name)
        attempt = Attempt(
            source, name, chosen, found.improving, found.nearest, seconds, used["queries"], used["gradients"]
        )
        self.attempts.append(attempt)
        return attempt

    def find(
        self,
        attack: Attack,
        target: Target,
        rows: Tensor | slice = slice(None),
        effort: int = 1,
        start: Tensor | None = None,
    ) -> Found:
        """What `attack` returns for these rows, unverified."""
        images, labels, ball = self.images[rows], self.labels[rows], self.ball
        queries = self.request.queries
        with all_seeded(target.seed, images.device):
            if not isinstance(attack, str):
                return run_callable(attack, target, images, labels, ball)
            if not ball.eps:
                return Found([images])
            if attack in ("adaptive", "adaptive_long"):
                effort = 4 if attack == "adaptive_long" else effort
                return adaptive(
                    target, images, labels, ball, effort, start, to_transfer=target.model is not self.defender.model
                )
            if attack == "adaptive_query":
                return adaptive_query(target, images, labels, ball, queries)
            budget = Budget(
                ball.norm, ball.eps, effort * self.request.steps, queries, target.classes, images[0].numel()
            )
            return run_named(attack, target, images, labels, budget)

    def choose(self, candidates: Sequence[Tensor], *purpose: object) -> Tensor:
        return choose(self.defender.stream("selection", *purpose), candidates, self.labels)

    def worst_of(self, prefix: str) -> Tensor | None:
        """The choice among the attempts of the sources that start with `prefix`; None if there are none."""
        chosen = [attempt.chosen for attempt in self.attempts if attempt.source.startswith(prefix)]
        if chosen and (prefix, len(chosen)) not in self._worst:
            self._worst[prefix, len(chosen)] = self.choose(chosen, prefix, len(chosen))
        return self._worst.get((prefix, len(chosen)))

    def score(self, images: Tensor) -> Estimate:
        """Every score starts the scoring stream again, so that equal images get equal scores."""
        for seen, estimate in self._scored:
            if torch.equal(seen, images):
                return estimate
        self._scored.append((images, score_images(self.defender.stream("scoring"), images, self.labels, self.draws)))
        return self._scored[-1][1]

    def check_score(self, images: Tensor, rows: Tensor | slice = slice(None), draws: int = 10) -> Estimate:
        """A score on draws of its own, for decisions that the reported scores must not depend on."""
        return score_images(self.defender.stream("checks"), images, self.labels[rows], draws)

    def result(self, attempt: Attempt) -> AttackResult:
        result = AttackResult(
            attempt.source,
            attempt.name,
            self.score(attempt.chosen),
            attempt.seconds,
            attempt.queries,
            attempt.gradients,
        )
        if attempt.nearest is None:
            return result
        norm = self.request.norm if attempt.name == "fab" else "l2"
        nearest = attempt.nearest.nan_to_num().clamp(0, 1)
        lengths = replace(self.ball, norm=norm).length(nearest - self.images).tolist()
        outcomes = zip(lengths, self.score(nearest).per_image, self.score(self.images).per_image, strict=True)
        distances = [0.0 if clean <= 0.5 else length if right <= 0.75 else None for length, right, clean in outcomes]
        return replace(result, distances=distances, distance_norm=norm)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _verified(self, name: str, candidate: Tensor, unbounded: bool) -> Tensor:
        """No attack is trusted to have stayed inside the ball and [0, 1]."""
        if not unbounded and not self.ball.contains(candidate, self.images).all():
            self.warn(f"{name} returned images outside the ball or [0, 1]; they were brought back inside.")
        finite = per_image(candidate.isfinite().flatten(1).all(1), candidate)
        return self.ball.project(torch.where(finite, candidate, self.images), self.images)
