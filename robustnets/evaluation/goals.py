"""The figures for an attacker who wants more than a wrong answer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.approximations import DETECTOR, GIVEN, with_detector
from robustnets.attacks.choosing import with_approximations
from robustnets.attacks.goal import Goal
from robustnets.attacks.query import AdaptiveQuery
from robustnets.attacks.victim import Approximation
from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.evaluation.scoring import choose, score_images
from robustnets.evaluation.trial import Trial

_WAYPOINTS = 8
_PROBES = 32  # images along whose way a detector's threshold is sought


def evading(trial: Trial, adversarial: Tensor) -> Estimate | None:
    """Accuracy when a rejected attack counts as a failed one; None for a model that rejects nothing.

    A clean image that is rejected still counts as an error, or rejecting everything would be perfectly robust
    (Tramèr, https://arxiv.org/abs/2107.11630).
    """
    victim, reject = trial.defender, trial.request.reject
    if reject is None and victim.uses_predict:
        answers = victim.stream("rejections").labels(torch.cat([trial.images, adversarial]))
        reject = next(iter(answers[(answers < 0) | (answers >= victim.classes)].tolist()), None)
    if reject is None:
        return None
    goal = Goal.evading(trial.case.labels, victim.classes, reject)
    accepting = Goal(~(goal.safe & ~trial.goal.safe))
    # Part of the way to an adversarial image, the classifier may be fooled before the detector notices.
    ways = [trial.images.lerp(adversarial, step / _WAYPOINTS) for step in range(_WAYPOINTS + 1)]
    probes = torch.cat([points[:_PROBES] for points in ways])
    rows = torch.arange(len(trial.images[:_PROBES]), device=probes.device).repeat(len(ways))
    rejected = ~accepting[rows].holds(victim.stream("rejections").labels(probes))
    held, used = _held(trial, "evading", goal, ways[::-1], with_detector(probes, rejected))
    is_a_class = 0 <= reject < victim.classes and not victim.uses_predict
    if (
        trial.ball.eps
        and rejected.any()
        and not is_a_class
        and not any(DETECTOR in name or name == GIVEN for name in used)
    ):
        trial.doubt = trial.doubt or "No gradient of the detector was found, so only the classifier was attacked."
    accepted = score_images(victim.stream("scoring", "accepted"), trial.images, accepting, trial.draws)
    return estimate_accuracy(torch.tensor(held.per_image) * torch.tensor(accepted.per_image), held.shared_variance)


def targeted(trial: Trial, adversarial: Tensor) -> Estimate | None:
    """How often the attacker gets the answer that `target` names."""
    if trial.request.target is None:
        return None
    targets = torch.tensor(trial.request.target, device=trial.images.device).expand(len(trial.images))
    if targets.max() >= trial.defender.classes:
        raise InputError(
            f"a target is class {targets.max()}, and the model has {trial.defender.classes} classes, numbered from 0"
        )
    held, _ = _held(trial, "targeted", Goal.targeted(targets, trial.defender.classes), [adversarial, trial.images])
    return estimate_accuracy([1 - chance for chance in held.per_image], held.shared_variance)


def _held(
    trial: Trial, purpose: str, goal: Goal, candidates: list[Tensor], more: Iterable[Approximation] = ()
) -> tuple[Estimate, list[str]]:
    """The chance that the defender wins against a white-box attacker with this goal, and that one's approximations."""
    trial.case.announce(purpose)
    victim = trial.defender.stream("attack", purpose)
    if trial.ball.eps:
        victim = with_approximations(victim, trial.images, goal, trial.ball, trial.case.approximation, more)
        attack = Adaptive() if victim.approximations else AdaptiveQuery(trial.request.query_budget)
        candidates = attack.search(victim, trial.images, goal, trial.ball).candidates + candidates
    chosen = choose(trial.defender.stream("selection", purpose), candidates, goal)
    held = score_images(trial.defender.stream("scoring", purpose), chosen, goal, trial.draws)
    return held, [approximation.name for approximation in victim.approximations]
