"""From the networks that each threat has to a verdict."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from robustnets.attacks.probing import varies
from robustnets.attacks.target import Target
from robustnets.errors import InputError
from robustnets.evaluation.checks import check_clean, run_checks
from robustnets.evaluation.request import THREATS, Request
from robustnets.evaluation.scoring import survives_resubmission
from robustnets.evaluation.trial import Trial
from robustnets.evaluation.verdict import Verdict
from robustnets.quantities import format_eps
from robustnets.storage.records import content_hash

_LACKING = {"transfer": "no surrogate was given", "graybox": "the model has no base, and none was given"}


def surely_classified(target: Target, images: Tensor) -> Target:
    """Some models draw only for some inputs, such as those near a boundary, which a probe may not meet."""
    if target.random:
        return target
    looking = target.stream("randomness", "everywhere")
    return replace(target, random=any(varies(looking, part, calls=3) for part in images.split(target.batch)))


def judge(
    sources: dict[str, Target],
    images: Tensor,
    labels: Tensor,
    request: Request,
    announce: Callable[[str], None],
    carried: Tensor | None = None,
) -> Verdict:
    """`carried` are candidates from a smaller ball."""
    began = time.perf_counter()
    counters = list({id(target.usage): target.usage for target in sources.values()}.values())
    before = sum(counters, Counter[str]())
    trial = Trial(sources["whitebox"], images, labels, request, announce)
    skipped = _attack(trial, sources)
    run_checks(trial)
    if not trial.attempts and request.eps:
        reasons = trial.warnings or [f"{threat}: {skipped[threat]}." for threat in request.threats]
        raise InputError(f"no attack could run. {' '.join(reasons)}")

    announce("scoring")
    worst = {threat: found for threat in reversed(THREATS) if (found := trial.worst_of(threat)) is not None}
    adversarial = trial.choose([*worst.values(), *([] if carried is None else [carried])] or [images], "robust")
    if (seen := surely_classified(trial.defender, adversarial)).random and not trial.defender.random:
        return judge(sources | {"whitebox": seen, "query": seen}, images, labels, request, announce, carried)
    clean, robust = trial.score(images), trial.score(adversarial)
    check_clean(trial, clean)
    parts = {part: trial.worst_of(f"graybox_{part}") for part in ("base", "served")}
    threats = {threat: trial.score(worst[threat]) if threat in worst else skipped[threat] for threat in THREATS}
    graybox = {part: trial.score(found) for part, found in parts.items() if found is not None}
    results = [trial.result(attempt) for attempt in trial.attempts]
    used = sum(counters, Counter[str]()) - before
    return Verdict(
        clean=clean,
        robust=robust,
        threats=threats,
        graybox=graybox,
        attacks=results,
        warnings=trial.warnings,
        eps=request.eps,
        norm=request.norm,
        seed=request.seed,
        random=trial.defender.random,
        draws=trial.draws,
        images_digest=content_hash(None, {"images": images, "labels": labels}),
        seconds=time.perf_counter() - began,
        queries=used["queries"],
        gradients=used["gradients"],
        resubmitted={
            tries: survives_resubmission(robust, trial.draws, min(tries, trial.draws)) for tries in request.resubmit
        },
        adversarial=adversarial,
    )


def with_curve(
    verdict: Verdict,
    sources: dict[str, Target],
    images: Tensor,
    labels: Tensor,
    request: Request,
    announce: Callable[[str], None],
) -> Verdict:
    curve, warnings, carried = [], list(verdict.warnings), None
    for eps in request.curve:
        at_eps = (
            verdict
            if eps == request.eps
            else judge(sources, images, labels, replace(request, eps=eps), announce, carried)
        )
        carried = at_eps.adversarial
        curve.append((eps, at_eps.robust))
        warnings += [f"At eps {format_eps(eps)}: {text}" for text in at_eps.warnings if text not in verdict.warnings]
    return replace(verdict, curve=curve, warnings=warnings)


def _attack(trial: Trial, sources: dict[str, Target]) -> dict[str, str]:
    """Run each threat's attacks. Returns what to say of a threat if it ends with no attempt."""
    request, skipped = trial.request, {}
    for threat in reversed(THREATS):
        own = {source: target for source, target in sources.items() if source.startswith(threat)}
        if threat not in request.threats:
            skipped[threat] = "not asked for"
        elif not own:
            skipped[threat] = _LACKING[threat]
        else:
            skipped[threat] = "none of the attacks applies"
            for source, target in own.items():
                for name, attack in request.attacks_for(source).items():
                    if threat == "query" or target.route or not isinstance(attack, str):
                        trial.attack(source, name, attack, target)
                    else:
                        skipped[threat] = "the attacker's network has no gradient"
    return skipped
