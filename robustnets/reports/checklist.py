"""A verdict against the checklist of Carlini et al. (2019, https://arxiv.org/abs/1902.06705), in our own words.

An item passes only on a test that ran and could have failed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from robustnets.attacks.table import ATTACKS
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.request import USUAL_EPS
from robustnets.evaluation.verdict import Verdict
from robustnets.quantities import format_eps
from robustnets.reports.curves import Sweep
from robustnets.reports.results import Result
from robustnets.reports.wording import in_words

FAILED, PASSED, DONE, NOT_RUN, UNKNOWN, NO_NEED = "failed", "passed", "done", "not run", "unknown", "no need"
_ORDER = (FAILED, PASSED, DONE, UNKNOWN, NOT_RUN, NO_NEED)
_MATTERS = 0.01  # accuracy, as in the evaluator's own checks
_TELLING = 0.5  # of the usual eps: across less, accuracy on a few hundred images may well stay as it is
_SINGLE_STEP = ("fgsm", "ffgsm")
_NEEDS_GRADIENTS = "It needs a white-box attack with gradients, at an eps above 0."


@dataclass(frozen=True)
class Item:
    title: str
    outcome: str
    evidence: str


def checklist(result: Result, sweep: Sweep) -> list[Item]:
    """From those that failed to those that did not run."""
    verdict = result.verdict
    recorded = [
        item
        if "checks" in result.held["verdict"]
        else Item(item.title, UNKNOWN, "An earlier release kept only warnings.")
        for item in _recorded(verdict)
    ]
    items = [*recorded, _single_step(verdict), *_along_eps(verdict, sweep.points(result)), *_procedure(verdict)]
    return sorted(items, key=lambda item: _ORDER.index(item.outcome))


def _recorded(verdict: Verdict) -> Iterator[Item]:
    """The evaluator's own checks."""

    def item(title: str, names: str, passed: str, failed: str, missing: str = _NEEDS_GRADIENTS) -> Item:
        ran = [verdict.checks[name] for name in names.split() if name in verdict.checks]
        if not ran:
            return Item(title, NOT_RUN, missing)
        return Item(title, PASSED, passed) if all(ran) else Item(title, FAILED, failed)

    def against(threat: str) -> str:
        found = verdict.estimates
        if threat not in found or "whitebox" not in found:
            return "Queries fooled no more of a sample of the images that gradients had left standing."
        return (
            f"{found[threat].value:.1%} under the {in_words(threat)} threat, {found['whitebox'].value:.1%} white-box."
        )

    clean, beaten = f"{verdict.clean.value:.1%}", "It did better at first, a sign of masked gradients or a weak attack."
    yield item("Clean accuracy is well above chance", "above_chance", f"{clean}.", f"{clean} is near chance.")
    yield item(
        "The model's own gradient is usable",
        "own_gradient gradient_not_zero",
        "The attacks could follow it, and it is not zero on a sample of the images.",
        "It is missing, zero or misleading."
        + f" The attacks took theirs from {verdict.approximation} (BPDA)."
        * bool(verdict.approximation and not verdict.checks.get("own_gradient")),
    )
    if "faithful_stand_in" in verdict.checks:
        title = "The stand-in for the gradient behaves like the model"
        yield item(
            title, "faithful_stand_in", "It is seldom fooled alone.", "It is often fooled where the model is not."
        )
    if "whole_gradient" in verdict.checks:
        yield item(
            "The gradient reaches all of the model",
            "whole_gradient",
            "No scores from outside its graph were seen to have a say.",
            "A part of its scores has no gradient, so only queries attacked that part.",
        )
    yield item(
        "The outputs are not saturated",
        "unsaturated",
        "On most of a sample, the softmax does not round to 1.",
        "The softmax rounds to 1, which stalls a stock PGD. The attacks here allow for that.",
        "It needs the model's own gradient.",
    )
    yield item(
        "An unlimited attack takes accuracy to about chance",
        "huge_eps",
        "With any image allowed, at most 15% of a sample stayed right.",
        "With any image allowed, over 15% of a sample stayed right.",
    )
    is_open = (verdict.remaining or 0) > _MATTERS  # else the adaptive attack was added, and has converged
    more = "" if verdict.remaining is None else f"{100 * verdict.remaining:.1f} points"
    yield item(
        "The attack has converged",
        "converged",
        f"From its last doubling of steps, a longer one would take about {more}."
        if more
        else "Thrice the steps added little.",
        "It was still gaining at its end." + f" A longer one may take {more} more." * is_open,
        "It needs an iterative white-box attack, and images that it left standing.",
    )
    yield item(
        "An attack without gradients does no better",
        "beats_query queries_add_nothing",
        against("query"),
        beaten,
        "It was not asked for, or no image was left to try. Add query to attack.threats.",
    )
    surrogate = "It needs the white-box threat and another network, attack.surrogate."
    yield item(
        "An attack from another network does no better", "beats_transfer", against("transfer"), beaten, surrogate
    )
    if "graybox" in verdict.estimates:
        yield item("An attack with less knowledge does no better", "beats_graybox", against("graybox"), beaten)


def _is_above(first: Estimate, second: Estimate, verdict: Verdict) -> bool:
    lead = paired_difference(first, second)
    return lead.value > _MATTERS and (lead.low > 0 or not verdict.random)


def _single_step(verdict: Verdict) -> Item:
    title = "Many steps do at least as well as one"
    ours = [one for one in verdict.attacks if one.source == "whitebox" and one.attack in ATTACKS and verdict.eps]
    single = [one for one in ours if one.attack in _SINGLE_STEP]
    many = [one for one in ours if one.attack not in _SINGLE_STEP and ATTACKS[one.attack].kind == "gradient"]
    if not (single and many):
        return Item(title, NOT_RUN, "It needs fgsm and an iterative attack, as in attack.names=[adaptive,fgsm].")
    one, other = (min(group, key=lambda attack: attack.accuracy.value) for group in (single, many))
    evidence = f"{other.attack} left {other.accuracy.value:.1%}, and {one.attack} {one.accuracy.value:.1%}."
    return Item(title, FAILED if _is_above(other.accuracy, one.accuracy, verdict) else PASSED, evidence)


def _along_eps(verdict: Verdict, points: dict[float, Estimate]) -> Iterator[Item]:
    falls, reaches = "A larger eps lowers accuracy", "The curve against eps goes on until accuracy is gone"
    if len(points) < 2:
        yield from (Item(title, NOT_RUN, "It needs two values of eps; set attack.curve.") for title in (falls, reaches))
        return
    first, *_, last = points.values()
    evidence = ", ".join(f"{found.value:.1%} at {format_eps(eps)}" for eps, found in points.items()) + "."
    rises = any(_is_above(after, before, verdict) for before, after in pairwise(points.values()))
    is_gone = last.value <= _MATTERS
    least, *_, most = points
    if not rises and (last.value < first.value or is_gone):
        yield Item(falls, PASSED, evidence)
    elif rises or most - least >= _TELLING * USUAL_EPS[verdict.norm]:
        yield Item(falls, FAILED, evidence)
    else:
        yield Item(falls, NOT_RUN, f"{evidence} These lie too close to tell; add a larger eps to attack.curve.")
    ends = f"It ends at {last.value:.1%}."
    yield Item(reaches, DONE, ends) if is_gone else Item(reaches, NOT_RUN, f"{ends} Add a larger eps to attack.curve.")


def _procedure(verdict: Verdict) -> Iterator[Item]:
    """What the paper asks to be done, where there is nothing to pass."""

    def item(title: str, done: object, evidence: str, missing: str) -> Item:
        return Item(title, DONE, evidence) if done else Item(title, NOT_RUN, missing)

    adapts = verdict.eps and any((one.source, one.attack) == ("whitebox", "adaptive") for one in verdict.attacks)
    title = "An attack that knows the model adapts to it"
    if verdict.unreliable:
        yield Item(title, FAILED, "No attack was found that can be trusted on this model.")
    else:
        automatic = "It adapts by itself. One that is designed for this model might still do better."
        yield item(title, adapts, automatic, "It needs the adaptive attack under the white-box threat.")
    yield item(
        "Each image counts at its worst", verdict.attacks, "Over all attacks, and not their mean.", "No attack ran."
    )
    title = "Attacks average over the model's randomness (EOT)"
    if verdict.random:
        averaged = f"Each image was then scored on {verdict.draws} fresh draws."
        yield item(title, verdict.eps and "whitebox" in verdict.estimates, averaged, "It needs a white-box attack.")
    else:
        yield Item(title, NO_NEED, "No randomness was seen.")
    if base := verdict.undefended:
        evidence = f"It goes from {base.clean.value:.1%} to {base.robust.value:.1%}."
        yield Item("The network is also attacked without its defense", DONE, evidence)
    yield item(
        "An attack aims for a given class",
        verdict.targeted,
        f"It got there on {verdict.targeted}.",
        "Set attack.target.",
    )
    yield item(
        "A lower bound is proven", verdict.certified, f"{verdict.certified}, after smoothing.", "Set attack.certify."
    )
    yield Item("An attack that sees only labels, and plain random noise", NOT_RUN, "robustnets has neither built in.")
    yield Item(
        "Other threats, other attack settings, prior work, and releasing the model",
        NOT_RUN,
        "These are left to you. The threats include rotations and common corruptions.",
    )
