"""Signs that a figure is too high, and what is tried before it is reported.

They follow Athalye et al. (https://arxiv.org/abs/1802.00420) and Carlini et al. (https://arxiv.org/abs/1902.06705).
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.approximations import FLOATS, GIVEN, MEMBER, OWN
from robustnets.attacks.ball import Ball
from robustnets.attacks.bridge import Torchattacks
from robustnets.attacks.descent import Descent
from robustnets.attacks.named import by_name, uses_gradients
from robustnets.attacks.outside import has_outside_scores
from robustnets.attacks.query import AdaptiveQuery
from robustnets.attacks.table import ATTACKS, unfit
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.trial import Trial

_SAMPLE = 16  # images for a check that runs an attack of its own
_ODD_SAMPLE = 17  # a prime, so that a layer's width is unlikely to be taken for the number of images
_CHECK_QUERIES, _CHECK_STEPS = 300, 10
_MISLED = 0.4  # of the standing images; a good stand-in errs only on those near the boundary
_MATTERS = 0.01  # accuracy
_FOOLED_MORE = 0.05  # of a sample's accuracy, which one image that changes sides exceeds
_LEFT_STANDING = 0.15  # a model that always gives one answer is right on about a tenth of CIFAR-10
_FLAT = 0.1  # of the images
_SMALL_L2 = 16 / 255  # as large as any usual L-infinity eps, and far below any usual L2 one


def run_checks(trial: Trial) -> None:
    """Each failed check adds a warning, and attempts that could lower the white-box figure."""
    if (
        not trial.ball.eps
        or "whitebox" not in trial.case.threats
        or not any(map(uses_gradients, trial.case.attacks.values()))
    ):
        return
    if not trial.attackable("whitebox").approximations:
        trial.checks["own_gradient"] = False
        _doubt(trial, "The model's gradient is missing or zero, and no stand-in for it was found.")
        return
    uses_stand_in = _check_gradients(trial)
    _check_stand_in(trial)
    _check_outside_scores(trial)
    _check_huge_eps(trial)
    _check_convergence(trial)
    if "query" not in trial.case.threats and (uses_stand_in or trial.request.threats is None):
        _check_with_queries(trial)
    _check_other_threats(trial)


def check_settings(trial: Trial, clean: Estimate) -> None:
    chance = 1 / trial.defender.classes
    needed = chance + min(0.1, max(chance / 2, 2 * math.sqrt(chance * (1 - chance) / len(trial.images))))
    if _fails(trial, "above_chance", clean.value < needed):
        trial.warn(
            f"Clean accuracy is {clean.value:.1%}, near chance ({chance:.1%}), so robustness means little. "
            "Are the weights loaded, the normalisation right, and the labels in the model's order?"
        )
    if trial.ball.norm == "l2" and 0 < trial.ball.eps <= _SMALL_L2:
        trial.warn(
            f"An L2 eps of {trial.ball.eps:.3g} is shared among all pixels, so nearly any model withstands it. "
            "Papers use 0.5 on CIFAR-10; did you mean norm=linf?"
        )


def _check_gradients(trial: Trial) -> bool:
    """Returns whether the model's own gradient was passed over."""
    victim = trial.attackable("whitebox").stream("checks", "gradients")
    best = victim.approximations[0]
    passed_over = not {OWN, MEMBER} & {approximation.name for approximation in victim.approximations}
    images = trial.images[: min(_SAMPLE, victim.batch)].clone().requires_grad_()
    logits = victim.logits(best, images)
    (gradient,) = torch.autograd.grad(trial.goal[: len(images)].margins(logits).sum(), images)
    vanishes = ~gradient.nan_to_num(0, 0, 0).flatten(1).any(1)
    flat = vanishes.float().mean().item()
    if _fails(trial, "own_gradient", passed_over):
        trial.warn(
            f"The model's own gradient is missing or misleads, so the attacks used a stand-in: {best.name}. "
            "Scores come from the real model. Plain PGD may overrate it."
        )
    # Where the softmax rounds to 1, the gradient of cross-entropy is exactly 0.
    elif _fails(trial, "unsaturated", (logits.detach().float().softmax(2).amax(2) == 1).float().mean() > 0.5):
        trial.warn(
            f"The outputs are saturated (logits span {best.spread:.0f}), so cross-entropy gradients vanish and a "
            "stock PGD would overrate this model. The attacks here use the margin, or rescale the logits."
        )
    if _fails(trial, "gradient_not_zero", flat > _FLAT) and len(_survivors(trial, vanishes)):
        _doubt(trial, f"The gradient vanishes on {flat:.0%} of sampled images.")
    return passed_over


def _check_stand_in(trial: Trial) -> None:
    """A stand-in that is easily fooled where the model is not says little about the model."""
    victim = trial.attackable("whitebox").stream("checks", "stand-in")
    best = victim.approximations[0]
    if best.exact or victim.random or "adaptive" not in trial.case.attacks:
        return
    if len(rows := _survivors(trial)) < _SAMPLE / 2:
        return
    clean, goal = trial.images[rows], trial.goal[rows]
    points, margins = Descent(best, _CHECK_STEPS, 1)(victim, trial.ball, clean, goal, clean)
    misled = ((margins < 0) & goal.holds(victim.labels(points))).float().mean()
    if _fails(trial, "faithful_stand_in", misled > _MISLED):
        _doubt(trial, f"The best stand-in is fooled on {misled:.0%} of sampled images on which the model is not.")


def _check_outside_scores(trial: Trial) -> None:
    """A gradient that works may still be that of only a part of the model."""
    victim = trial.attackable("whitebox").stream("checks", "outside")
    if isinstance(victim.model, RandomEnsemble) or {FLOATS, GIVEN} & {one.name for one in victim.approximations}:
        return
    images = trial.images[: min(_ODD_SAMPLE, victim.batch)]
    if _fails(trial, "whole_gradient", has_outside_scores(victim, images, trial.ball)):
        _doubt(trial, "A part of the model's scores is computed where no gradient reaches, such as in NumPy.")


def _check_huge_eps(trial: Trial) -> None:
    """An attacker who may send any image at all should win nearly always."""
    victim, images = trial.attackable("whitebox").stream("checks", "huge"), trial.images[:_SAMPLE]
    found = Adaptive().search(
        victim, images, trial.goal[:_SAMPLE], Ball.whole_cube(trial.ball.norm, images), one_pass=True
    )
    left = trial.check_score(found.candidates[0], slice(_SAMPLE), draws=4).value
    if left > _LEFT_STANDING and left * len(images) <= 1:  # one image decides nothing
        return
    if _fails(trial, "huge_eps", left > _LEFT_STANDING):
        _doubt(
            trial,
            f"With an eps so huge that any image is allowed, {left:.0%} accuracy was left standing: either the "
            "gradients mislead, or the model hardly depends on its input.",
        )


def _check_convergence(trial: Trial) -> None:
    attempts = [attempt for attempt in trial.attempts if attempt.source == "whitebox"]
    if remaining := [attempt.found.remaining for attempt in attempts if attempt.found.remaining is not None]:
        if _fails(trial, "converged", min(remaining) > _MATTERS):
            trial.warn(
                "The attack was still gaining at its end, so the true robust accuracy may be about "
                f"{100 * min(remaining):.1f} points lower. Say so beside the figure."
            )
        return
    stepped = [one for one in trial.case.attacks.values() if isinstance(one, Torchattacks) and one.uses_gradients]
    for attack in [attack for attack in stepped if ATTACKS[attack.name].iterative and attempts][-1:]:
        if _fails(trial, "converged", _fools_survivors(trial, attack.name, replace(attack, steps=3 * attack.steps))):
            trial.warn(f"{attack.name} was still improving at its last step, so the adaptive attack was added.")
            trial.attack("whitebox", "adaptive", Adaptive())


def _check_with_queries(trial: Trial) -> None:
    """Where gradients work, an attacker without them fools none of the images that they left."""
    if trial.doubt:
        return
    if _fails(trial, "queries_add_nothing", _fools_survivors(trial, "adaptive_query", AdaptiveQuery(_CHECK_QUERIES))):
        before = trial.check_score(trial.worst_of("whitebox"))  # type: ignore[arg-type]
        _add_queries(trial)
        lead = paired_difference(before, trial.check_score(trial.worst_of("whitebox")))  # type: ignore[arg-type]
        if trial.defender.random:  # on so few images, its draws alone can set the check off
            trial.checks["queries_add_nothing"] = lead.low <= 0
        if lead.low > 0:
            _doubt(
                trial,
                f"Query attacks beat every gradient by {100 * lead.value:.1f} points, a sign of masked gradients.",
            )


def _check_other_threats(trial: Trial) -> None:
    """The white-box attacker can do all that the others can, so none of them should do better."""
    others = {t: found for t in ("query", "transfer", "graybox") if (found := trial.worst_of(t)) is not None}
    whitebox = trial.worst_of("whitebox")
    if whitebox is None or not others:
        return
    ours = trial.check_score(whitebox)
    leads = {threat: paired_difference(ours, trial.check_score(found)) for threat, found in others.items()}
    for threat, lead in leads.items():
        trial.checks[f"beats_{threat}"] = not (lead.value > _MATTERS and (lead.low > 0 or not trial.defender.random))
    threat = max(leads, key=lambda threat: leads[threat].value)
    lead = leads[threat]
    if not trial.checks[f"beats_{threat}"]:
        beat = f"The {threat} threat beat the white-box attack by {100 * lead.value:.1f} points"
        trial.warn(
            f"{beat}, a sign of masked gradients or of too weak an attack. "
            "The adaptive attack then started from its images."
        )
        if threat == "query" and lead.low > 0 and "adaptive" in trial.case.attacks:
            trial.doubt = trial.doubt or f"{beat}."
        trial.attack(
            "whitebox", "adaptive, restarted", Adaptive(start=trial.choose([others[threat], whitebox], "restart"))
        )


def _fails(trial: Trial, check: str, failed: Tensor | bool | None) -> bool:
    """Record a check's outcome. None means that it had nothing to test."""
    if failed is not None:
        trial.checks[check] = not failed
    return bool(failed)


def _survivors(trial: Trial, among: Tensor | None = None) -> Tensor:
    """Some rows that the white-box attacks have left standing; of those that `among` marks, if given."""
    worst = trial.worst_of("whitebox")
    if worst is None:
        return trial.case.labels[:0]
    rows = slice(4 * _SAMPLE if among is None else len(among))
    standing = torch.tensor(trial.check_score(worst[rows], rows).per_image, device=worst.device) > 0.5
    return (standing if among is None else standing & among).nonzero()[:_SAMPLE, 0]


def _fools_survivors(trial: Trial, name: str, attack: Torchattacks | AdaptiveQuery) -> bool | None:
    """None if there are no survivors to try it on."""
    worst, rows = trial.worst_of("whitebox"), _survivors(trial)
    if worst is None or not len(rows):
        return None
    before = trial.check_score(worst[rows], rows)
    for candidate in trial.find("whitebox", f"{name}, as a check", attack, rows).candidates:
        after = trial.check_score(trial.ball.project(candidate.nan_to_num(), trial.images[rows]), rows)
        if before.value - after.value > _FOOLED_MORE:
            return True
    return False


def _doubt(trial: Trial, reason: str) -> None:
    trial.doubt = trial.doubt or reason
    trial.warn(f"{reason} Query attacks were added, as they need no gradient.")
    _add_queries(trial)


def _add_queries(trial: Trial) -> None:
    """Give the white-box attacker the query attacks, sharing those that the query threat has run."""
    for name in ("adaptive_query", "square"):
        runs = {attempt.source: attempt for attempt in trial.attempts if attempt.name == name}
        if "query" in runs and "whitebox" not in runs:
            trial.attempts.append(replace(runs["query"], source="whitebox", seconds=0.0, queries=0))
        elif not runs and not unfit(name, trial.ball.norm, trial.defender.classes, trial.images.shape[1:]):
            trial.attack("whitebox", name, by_name(name, trial.request.steps, trial.request.query_budget))
