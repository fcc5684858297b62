"""Running attacks against one model, and keeping each one's best candidates."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.attacked import AttackedModel
from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.choosing import with_approximations
from robustnets.attacks.goal import Goal
from robustnets.attacks.named import uses_gradients
from robustnets.attacks.progress import Progress
from robustnets.attacks.protocol import Attack, Found
from robustnets.attacks.table import ATTACKS, unfit
from robustnets.attacks.victim import Victim
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.request import Request
from robustnets.evaluation.scoring import choose, score_images, score_with_answers
from robustnets.evaluation.verdict import AttackResult
from robustnets.seeds import all_seeded

_FOOLS = 0.75  # a minimal attack's distance counts if the model is right no more often than this


@dataclass(frozen=True)
class Case:
    """What is judged."""

    sources: Mapping[str, Victim]
    """The network that each threat has. That of `whitebox` is the defender."""
    images: Tensor
    labels: Tensor
    request: Request
    attacks: Mapping[str, Attack]
    """By the name under which each is reported."""
    threats: Sequence[str]
    draws: int
    """That score each image, if the model is random."""
    approximation: nn.Module | None
    announce: Callable[[str], None]


@dataclass(frozen=True)
class Attempt:
    """One attack's run, reduced to a candidate for each image."""

    source: str
    name: str
    chosen: Tensor
    found: Found
    """Without its candidates."""
    seconds: float
    queries: int
    gradients: int
    progress: Progress | None
    """None for an attack on another network, which never sees the defender's answers."""


@dataclass
class Trial:
    case: Case
    attempts: list[Attempt] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checks: dict[str, bool] = field(default_factory=dict)
    """Whether each check that has run passed."""
    doubt: str | None = None
    """Why no gradient attack can be trusted on this model, if none can."""
    _attackable: dict[str, Victim] = field(default_factory=dict)
    _worst: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    _scored: list[tuple[Tensor, tuple[Estimate, Tensor]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.defender, self.images, self.request = self.case.sources["whitebox"], self.case.images, self.case.request
        self.ball = Ball(self.request.norm, self.request.radius)
        self.draws = self.case.draws if self.defender.random else 1

    @cached_property
    def goal(self) -> Goal:
        return Goal.untargeted(self.case.labels, self.defender.classes)

    def attackable(self, source: str) -> Victim:
        """This source's network, with the approximations that give its gradients."""
        if source not in self._attackable:
            given = self.case.approximation if source == "whitebox" else None
            self._attackable[source] = with_approximations(
                self.case.sources[source], self.images, self.goal, self.ball, given
            )
        return self._attackable[source]

    def attack(self, source: str, name: str, attack: Attack) -> Attempt | None:
        """Run `attack` on the network that this source has, and judge what it finds on the defender."""
        if name in ATTACKS and (reason := unfit(name, self.ball.norm, self.defender.classes, self.images.shape[1:])):
            self.warn(f"{name} did not run: {reason}.")
            return None
        self.case.announce(f"{source}: {name}")
        usage = self.case.sources[source].usage
        began, before = time.perf_counter(), usage.copy()
        progress = None
        if self.case.sources[source].model is self.defender.model:
            progress = Progress(self.images, self.case.labels, self.ball, self.defender.random)
        found = self.find(source, name, attack, progress=progress)
        seconds, used = time.perf_counter() - began, usage - before
        inside = [self._verified(name, candidate, found.nearest is not None) for candidate in found.candidates]
        chosen = self.choose([*inside, self.images], source, name)
        attempt = Attempt(
            source, name, chosen, replace(found, candidates=[]), seconds, used["queries"], used["gradients"], progress
        )
        self.attempts.append(attempt)
        return attempt

    def find(
        self,
        source: str,
        name: str,
        attack: Attack,
        rows: Tensor | slice = slice(None),
        progress: Progress | None = None,
    ) -> Found:
        """What `attack` returns for these rows, unverified."""
        images, labels, gradients = self.images[rows], self.case.labels[rows], uses_gradients(attack)
        if not self.ball.eps:
            return Found([images])
        if isinstance(attack, Adaptive) and self.case.sources[source].model is not self.defender.model:
            attack = replace(attack, transfer=True)
        victim = (self.attackable(source) if gradients else self.case.sources[source]).stream("attack", source, name)
        victim = replace(victim, progress=progress)
        with all_seeded(victim.seed, images.device):
            found = attack(AttackedModel(victim, gradients), images, labels, self.ball.eps, self.ball.norm)
        return found if isinstance(found, Found) else Found([found])

    def choose(self, candidates: Sequence[Tensor], *purpose: object) -> Tensor:
        return choose(self.defender.stream("selection", *purpose), candidates, self.goal)

    def worst_of(self, prefix: str) -> Tensor | None:
        """The choice among the attempts of the sources that start with `prefix`; None if there are none."""
        chosen = [attempt.chosen for attempt in self.attempts if attempt.source.startswith(prefix)]
        if chosen and (prefix, len(chosen)) not in self._worst:
            self._worst[prefix, len(chosen)] = self.choose(chosen, prefix, len(chosen))
        return self._worst.get((prefix, len(chosen)))

    def score(self, images: Tensor) -> Estimate:
        """Every score starts the scoring stream again, so that equal images get equal scores."""
        return self.scored(images)[0]

    def scored(self, images: Tensor) -> tuple[Estimate, Tensor]:
        """The score, and the answers (draws, N) behind it."""
        for seen, found in self._scored:
            if torch.equal(seen, images):
                return found
        scoring = self.defender.stream("scoring")
        self._scored.append((images, score_with_answers(scoring, images, self.goal, self.draws)))
        return self._scored[-1][1]

    def check_score(self, images: Tensor, rows: Tensor | slice = slice(None), draws: int = 10) -> Estimate:
        """A score on draws of its own, for decisions that the reported scores must not depend on."""
        return score_images(self.defender.stream("checks"), images, self.goal[rows], draws)

    def result(self, attempt: Attempt) -> AttackResult:
        cost = attempt.seconds, attempt.queries, attempt.gradients
        result = AttackResult(attempt.source, attempt.name, self.score(attempt.chosen), *cost)
        if attempt.progress:
            result = replace(result, progress=attempt.progress.curve(torch.tensor(self.score(self.images).per_image)))
        if attempt.found.nearest is None:
            return result
        norm = self.ball.norm if attempt.name == "fab" else "l2"
        nearest = attempt.found.nearest.nan_to_num().clamp(0, 1)
        lengths = replace(self.ball, norm=norm).length(nearest - self.images).tolist()
        outcomes = zip(lengths, self.score(nearest).per_image, self.score(self.images).per_image, strict=True)
        distances = [0.0 if clean <= 0.5 else length if right <= _FOOLS else None for length, right, clean in outcomes]
        return replace(result, distances=distances, distance_norm=norm)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _verified(self, name: str, candidate: Tensor, unbounded: bool) -> Tensor:
        """No attack is trusted to have stayed inside the ball and [0, 1]."""
        candidate = candidate.detach().to(self.images)
        if not unbounded and not self.ball.contains(candidate, self.images).all():
            self.warn(
                f"{name} returned images outside the ball or [0, 1]; they were brought back inside. Check its eps and "
                "its clipping."
            )
        finite = per_image(candidate.isfinite().flatten(1).all(1), candidate)
        return self.ball.project(torch.where(finite, candidate, self.images), self.images)
