"""The figures for an attacker who wants more than a wrong answer."""

import torch
from torch import Tensor

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.choosing import with_approximations
from robustnets.attacks.goal import Goal
from robustnets.attacks.query import AdaptiveQuery
from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.evaluation.scoring import choose, score_images
from robustnets.evaluation.trial import Trial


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
    held = _held(trial, "evading", goal, adversarial, detector=True)
    accepting = Goal(~(goal.safe & ~trial.goal.safe))
    accepted = score_images(victim.stream("scoring", "accepted"), trial.images, accepting, trial.draws)
    return estimate_accuracy(torch.tensor(held.per_image) * torch.tensor(accepted.per_image), held.shared_variance)


def targeted(trial: Trial, adversarial: Tensor) -> Estimate | None:
    """How often the attacker gets the answer that `target` names."""
    if trial.request.target is None:
        return None
    targets = torch.tensor(trial.request.target, device=trial.images.device).expand(len(trial.images))
    if targets.max() >= trial.defender.classes:
        raise InputError(f"a target is class {targets.max()}, and the model has {trial.defender.classes} classes")
    held = _held(trial, "targeted", Goal.targeted(targets, trial.defender.classes), adversarial)
    return estimate_accuracy([1 - chance for chance in held.per_image], held.shared_variance)


def _held(trial: Trial, purpose: str, goal: Goal, adversarial: Tensor, detector: bool = False) -> Estimate:
    """The chance that the defender wins against a white-box attacker with this goal."""
    trial.case.announce(purpose)
    candidates = [adversarial, trial.images]
    if trial.ball.eps:
        victim = trial.defender.stream("attack", purpose)
        victim = with_approximations(victim, trial.images, goal, trial.ball, trial.case.approximation, detector)
        attack = Adaptive() if victim.approximations else AdaptiveQuery(trial.request.query_budget)
        candidates[:0] = attack.search(victim, trial.images, goal, trial.ball).candidates
    chosen = choose(trial.defender.stream("selection", purpose), candidates, goal)
    return score_images(trial.defender.stream("scoring", purpose), chosen, goal, trial.draws)
