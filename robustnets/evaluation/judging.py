"""From the networks that each threat has to a verdict."""

import math
import time
from collections import Counter
from dataclasses import replace

from torch import Tensor

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.named import UsersOwn, uses_gradients
from robustnets.attacks.probing import varies
from robustnets.attacks.protocol import Attack
from robustnets.attacks.victim import Victim
from robustnets.errors import InputError
from robustnets.evaluation import goals
from robustnets.evaluation.certificates import certificate_of
from robustnets.evaluation.checks import check_settings, run_checks
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.examples import examples_of
from robustnets.evaluation.request import THREATS
from robustnets.evaluation.scoring import survives_resubmission
from robustnets.evaluation.trial import Case, Trial
from robustnets.evaluation.verdict import Verdict
from robustnets.quantities import format_eps
from robustnets.storage.records import content_hash

_LACKING = {"transfer": "no surrogate was given", "graybox": "the model has no base, and none was given"}
_NOTHING_LEFT = 0.01  # an upper bound this low cannot flatter


def surely_classified(victim: Victim, images: Tensor) -> Victim:
    """Some models draw only for some inputs, such as those near a boundary, which a probe may not meet."""
    if victim.random:
        return victim
    looking = victim.stream("randomness", "everywhere")
    return replace(victim, random=any(varies(looking, part, calls=3) for part in images.split(victim.batch)))


def judge(case: Case) -> Verdict:
    """The verdict at the case's eps, with the curve over the others."""
    verdict = _judge_at(case, None)
    curve, warnings, carried = [], list(verdict.warnings), None
    unreliable = verdict.unreliable
    for eps in case.request.curve:
        at_eps = verdict if eps == verdict.eps else _judge_at(replace(case, request=case.request.at(eps)), carried)
        carried, unreliable = at_eps.adversarial, unreliable or at_eps.unreliable
        curve.append((eps, at_eps.robust))
        warnings += [f"At eps {format_eps(eps)}: {text}" for text in at_eps.warnings if text not in verdict.warnings]
    return replace(verdict, curve=curve, warnings=warnings, unreliable=unreliable)


def _judge_at(case: Case, carried: Tensor | None) -> Verdict:
    """`carried` are candidates from a smaller ball."""
    began, trial = time.perf_counter(), Trial(case)
    counters = list({id(victim.usage): victim.usage for victim in case.sources.values()}.values())
    before = sum(counters, Counter[str]())
    skipped = {threat: _attack(trial, threat) for threat in reversed(THREATS)}
    run_checks(trial)
    if not trial.attempts and trial.ball.eps:
        reasons = trial.warnings or [f"{threat}: {skipped[threat]}." for threat in case.threats]
        raise InputError(f"no attack could run. {' '.join(reasons)}")

    case.announce("scoring")
    worst = {threat: found for threat in reversed(THREATS) if (found := trial.worst_of(threat)) is not None}
    adversarial = trial.choose([*worst.values(), *([] if carried is None else [carried])] or [case.images], "robust")
    if (seen := surely_classified(trial.defender, adversarial)).random and not trial.defender.random:
        return _judge_at(replace(case, sources={**case.sources, "whitebox": seen, "query": seen}), carried)
    (clean, clean_answers), (robust, answers) = trial.scored(case.images), trial.scored(adversarial)
    check_settings(trial, clean)
    graybox = {part: trial.worst_of(f"graybox_{part}") for part in ("base", "served")}
    whitebox = [attempt.found for attempt in trial.attempts if attempt.source == "whitebox"]
    credit = next((found.credit for found in whitebox if found.credit), {})
    evading = goals.evading(trial, adversarial)
    verdict = Verdict(
        clean=clean,
        robust=robust,
        threats={threat: trial.score(worst[threat]) if threat in worst else skipped[threat] for threat in THREATS},
        graybox={part: trial.score(found) for part, found in graybox.items() if found is not None},
        attacks=[trial.result(attempt) for attempt in trial.attempts],
        warnings=trial.warnings,
        eps=trial.ball.eps,
        norm=trial.ball.norm,
        seed=case.request.seed,
        random=trial.defender.random,
        draws=trial.draws,
        images_digest=content_hash(None, {"images": case.images, "labels": case.labels}),
        seconds=0,
        queries=0,
        gradients=0,
        resubmitted={
            tries: survives_resubmission(robust, trial.draws, min(tries, trial.draws))
            for tries in case.request.resubmit
        },
        adversarial=adversarial,
        labels=tuple(case.labels.tolist()),
        approximation=max(credit, key=credit.__getitem__, default=None),
        remaining=min((found.remaining for found in whitebox if found.remaining is not None), default=None),
        unreliable=_unreliable(trial.doubt) if trial.doubt and (evading or robust).value > _NOTHING_LEFT else None,
        evading=evading,
        targeted=goals.targeted(trial, adversarial),
        certified=_certified(trial),
        checks=trial.checks,
        examples=examples_of((case.images, adversarial), (clean, robust), (clean_answers, answers), case.labels),
    )
    used = sum(counters, Counter[str]()) - before
    return replace(verdict, seconds=time.perf_counter() - began, queries=used["queries"], gradients=used["gradients"])


def _attack(trial: Trial, threat: str) -> str:
    """Run the threat's attacks. Returns what to say of it if it ends with no attempt."""
    case = trial.case
    sources = [source for source in case.sources if source.startswith(threat)]
    if threat not in case.threats:
        return "not asked for" if case.request.threats else "only run as a check; name it in threats for its figure"
    reason = "none of the attacks applies" if sources else _LACKING[threat]
    for source in sources:
        for name, attack in _attacks_for(case, source).items():
            needs_gradient = trial.ball.eps and uses_gradients(attack) and not isinstance(attack, UsersOwn)
            if needs_gradient and not trial.attackable(source).approximations:
                reason = "the attacker's network has no gradient"
            else:
                trial.attack(source, name, attack)
    return reason


def _attacks_for(case: Case, source: str) -> dict[str, Attack]:
    """Query attacks serve the query threat, and all others the rest. The dearest source gets only the strongest."""
    fitting = {name: attack for name, attack in case.attacks.items() if uses_gradients(attack) != (source == "query")}
    ours: dict[str, Attack] = {name: attack for name, attack in fitting.items() if isinstance(attack, Adaptive)}
    return ours if ours and source == "graybox_served" else fitting


def _unreliable(doubt: str) -> str:
    return (
        f"{doubt} So the true accuracy may be far lower. Pass approximation=, a differentiable module that computes "
        "nearly what the model does, such as the network without its preprocessing (on the command line, "
        "attack.approximation._target_=)."
    )


def _certified(trial: Trial) -> Estimate | None:
    if trial.request.certify is None:
        return None
    trial.case.announce("certifying")
    # An L-infinity ball lies inside the L2 ball through its corners.
    radius = trial.ball.eps * (math.sqrt(trial.images[0].numel()) if trial.ball.norm == "linf" else 1)
    return certificate_of(
        trial.defender, trial.images, trial.case.labels, trial.request.certify, radius=radius
    ).estimate(radius)
