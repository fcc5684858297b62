"""Signs that a figure is too high (after Athalye et al., 2018), and what is tried before it is reported."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.adaptive import adaptive
from robustnets.attacks.ball import Ball
from robustnets.attacks.table import ATTACKS, unfit
from robustnets.attacks.target import margins
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.trial import Trial
from robustnets.seeds import all_seeded

_SAMPLE = 16  # images for a check that runs an attack of its own
_MATTERS = 0.01  # accuracy


def run_checks(trial: Trial) -> None:
    """Each failed check adds a warning, and attempts that could lower the white-box figure."""
    if not trial.request.eps or not _whitebox_is_asked(trial):
        return
    _check_gradients(trial)
    if trial.defender.route:
        _check_huge_eps(trial)
        _check_convergence(trial)
    _check_other_threats(trial)


def check_clean(trial: Trial, clean: Estimate) -> None:
    chance = 1 / trial.defender.classes
    if clean.value < chance + min(0.1, max(chance / 2, 2 * math.sqrt(chance * (1 - chance) / len(trial.labels)))):
        trial.warn(
            f"Clean accuracy is {clean.value:.1%}, near chance ({chance:.1%}), so robustness means little. "
            "Are the weights loaded, the normalisation right, and the labels in the model's order?"
        )


def _whitebox_is_asked(trial: Trial) -> bool:
    return "whitebox" in trial.request.threats and bool(trial.request.attacks_for("whitebox"))


def _check_gradients(trial: Trial) -> None:
    target = trial.defender.stream("checks", "gradients")
    if target.route is None:
        trial.warn("The model's gradient is missing or zero, so the white-box figure comes from query attacks.")
        _try_queries(trial)
        return
    images, labels = trial.images[:_SAMPLE].clone().requires_grad_(), trial.labels[:_SAMPLE]
    logits = target.logits(images)
    (gradient,) = torch.autograd.grad(margins(logits, labels).sum(), images)
    flat = (~gradient.nan_to_num(0, 0, 0).flatten(1).any(1)).float().mean().item()
    # Where the softmax rounds to 1, the gradient of cross-entropy is exactly 0.
    saturated = (functional.softmax(logits.detach().float(), 2).amax(2) == 1).float().mean().item()
    if flat > 0.1:
        trial.warn(f"The gradient vanishes on {flat:.0%} of sampled images, so query attacks were added.")
        _try_queries(trial)
    elif saturated > 0.5:
        trial.warn(
            f"The outputs are saturated (logits span {target.spread:.0f}), so cross-entropy gradients vanish and a "
            "stock PGD would overrate this model. The attacks here use the margin, or rescale the logits."
        )
    elif target.route == "opened" and not target.probabilities:
        trial.warn(
            "The outputs have no usable gradient (a vote, rounding or detach), so the attacks used the logits "
            "inside the model as a stand-in, and query attacks were added. Scores come from the real outputs."
        )
        _try_queries(trial)


def _check_huge_eps(trial: Trial) -> None:
    """An attacker who may send any image at all should win nearly always."""
    target = trial.defender.stream("checks", "huge")
    images, labels = trial.images[:_SAMPLE], trial.labels[:_SAMPLE]
    with all_seeded(target.seed, images.device):
        found = adaptive(target, images, labels, Ball.whole_cube(trial.request.norm, images))
    left = trial.check_score(found.candidates[0], slice(_SAMPLE), draws=4).value
    if left > 0.15:
        trial.warn(
            f"With an eps so huge that any image is allowed, {left:.0%} accuracy was left standing. Either the "
            "gradients mislead, or the model hardly depends on its input. Query attacks were added."
        )
        _try_queries(trial)


def _check_convergence(trial: Trial) -> None:
    attempts = [attempt for attempt in trial.attempts if attempt.source == "whitebox"]
    ours = [attempt for attempt in attempts if attempt.name in ("adaptive", "adaptive_long")]
    if ours:
        longest = max(ours, key=lambda attempt: attempt.gradients)
        slow = [longest.name] * (longest.improving > _MATTERS)
    else:
        stepped = [attempt for attempt in attempts if attempt.name in ATTACKS and ATTACKS[attempt.name].iterative]
        slow = [attempt.name for attempt in stepped[-1:] if _gains_from_more_steps(trial, attempt.name)]
    if slow:
        longer = _try_harder(trial, trial.worst_of("whitebox"))
        outcome = "It too was still improving, so the figure may be too high." if longer > _MATTERS else "It settled."
        trial.warn(f"{slow[0]} was still improving at its last step, so a longer adaptive attack was added. {outcome}")


def _gains_from_more_steps(trial: Trial, name: str) -> bool:
    best = trial.worst_of("whitebox")
    assert best is not None
    standing = (torch.tensor(trial.check_score(best).per_image) > 0.5).nonzero()[: 2 * _SAMPLE, 0]
    if not len(standing):
        return False
    longer = trial.find(name, trial.defender.stream("checks", "steps"), standing, effort=3).candidates[0]
    longer = trial.ball.project(longer.nan_to_num(), trial.images[standing])
    before, after = (trial.check_score(images, standing).value for images in (best[standing], longer))
    return before - after > 0.05


def _check_other_threats(trial: Trial) -> None:
    """The white-box attacker can do all that the others can, so none of them should do better."""
    others = {
        threat: found for threat in ("query", "transfer", "graybox") if (found := trial.worst_of(threat)) is not None
    }
    whitebox = trial.worst_of("whitebox")
    if whitebox is None or not others:
        return
    ours = trial.check_score(whitebox)
    leads = {threat: paired_difference(ours, trial.check_score(found)) for threat, found in others.items()}
    threat = max(leads, key=lambda threat: leads[threat].value)
    lead = leads[threat]
    if lead.value > _MATTERS and (lead.low > 0 or not trial.defender.random):
        trial.warn(
            f"The {threat} threat beat the white-box attack by {100 * lead.value:.1f} points, a sign of masked "
            "gradients or of too weak an attack. A longer white-box attack then started from its images."
        )
        if trial.defender.route:
            _try_harder(trial, trial.choose([others[threat], whitebox], "restart"), "adaptive, restarted")


def _try_harder(trial: Trial, start: Tensor | None, name: str = "adaptive, longer") -> float:
    attempt = trial.attack("whitebox", name, "adaptive", trial.defender, effort=4, start=start)
    return attempt.improving if attempt else 0.0


def _try_queries(trial: Trial) -> None:
    """Give the white-box attacker the query attacks, sharing those that the query threat has run."""
    for name in ("adaptive_query", "square"):
        runs = {attempt.source: attempt for attempt in trial.attempts if attempt.name == name}
        if "query" in runs and "whitebox" not in runs:
            trial.attempts.append(replace(runs["query"], source="whitebox", seconds=0.0, queries=0))
        elif not runs and not unfit(name, trial.request.norm, trial.defender.classes, trial.images.shape[1:]):
            trial.attack("whitebox", name, name, trial.defender)
