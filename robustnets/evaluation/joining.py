"""One verdict from those on its parts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch

from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, joined
from robustnets.evaluation.examples import Example, chosen_by_rule
from robustnets.evaluation.verdict import AttackResult, Verdict
from robustnets.storage.records import content_hash


def join(parts: Sequence[Verdict]) -> Verdict:
    first = parts[0]
    if len({(part.eps, part.norm, part.seed) for part in parts}) > 1:
        raise InputError(
            "the parts of a verdict must share eps, norm and seed; give each call of evaluate the same ones"
        )

    def whole(found: Iterable[Estimate | str | None], missing: str = "clean") -> Estimate:
        """Where an attack did not run, as one that a check adds may not, it has left the images as they were."""
        pairs = zip(found, parts, strict=True)
        return joined([one if isinstance(one, Estimate) else getattr(part, missing) for one, part in pairs])

    def attack(source: str, name: str) -> AttackResult:
        each = [
            next((one for one in part.attacks if (one.source, one.attack) == (source, name)), None) for part in parts
        ]
        ran = [one for one in each if one]
        return replace(
            ran[0],
            accuracy=whole(one.accuracy if one else None for one in each),
            distances=[distance for one in ran for distance in one.distances or []] or None,
            progress=_progress(each, parts),
            **_costs(ran),
        )

    ran = {threat for part in parts for threat, found in part.threats.items() if isinstance(found, Estimate)}
    images = [part.adversarial for part in parts if part.adversarial is not None]
    bases = [part.undefended for part in parts if part.undefended]
    remaining = [part.remaining for part in parts if part.remaining is not None]
    extras: dict[str, Any] = {
        name: whole((getattr(part, name) for part in parts), "robust")  # a part may have met no rejection
        for name in ("evading", "targeted", "certified")
        if any(getattr(part, name) for part in parts)
    }
    return replace(
        first,
        clean=whole(part.clean for part in parts),
        robust=whole(part.robust for part in parts),
        threats={t: whole(part.threats[t] for part in parts) if t in ran else why for t, why in first.threats.items()},
        graybox={name: whole(part.graybox.get(name) for part in parts) for name in first.graybox},
        attacks=[
            attack(*key) for key in dict.fromkeys((one.source, one.attack) for part in parts for one in part.attacks)
        ],
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        random=any(part.random for part in parts),
        draws=max(part.draws for part in parts),
        images_digest=content_hash([part.images_digest for part in parts]),
        curve=[(eps, whole(part.curve[place][1] for part in parts)) for place, (eps, _) in enumerate(first.curve)],
        resubmitted={tries: whole(part.resubmitted[tries] for part in parts) for tries in first.resubmitted},
        adversarial=torch.cat(images) if len(images) == len(parts) else None,
        undefended=join(bases) if len(bases) == len(parts) else None,
        labels=tuple(label for part in parts for label in part.labels),
        approximation=Counter(part.approximation for part in parts).most_common(1)[0][0],
        remaining=sum(remaining) / len(remaining) if remaining else None,
        unreliable=next((part.unreliable for part in parts if part.unreliable), None),
        checks={name: all(one.checks.get(name, True) for one in parts) for part in parts for name in part.checks},
        examples=_examples(parts),
        **_costs(parts),
        **extras,
    )


def _progress(each: Sequence[AttackResult | None], parts: Sequence[Verdict]) -> list[tuple[int, float]]:
    """Where an attack ended sooner, its part stays as it was left."""
    curves = [one.progress if one else [] for one in each]
    if any(one and not one.progress for one in each):  # a part that was stored without it
        return []
    sizes = [len(part.clean.per_image) for part in parts]

    def accuracy(place: int) -> float:
        pairs = zip(curves, parts, strict=True)
        found = [curve[: place + 1][-1][1] if curve else part.clean.value for curve, part in pairs]
        return round(fmean(found, sizes), 4)

    longest = max(curves, key=len)
    return [(calls, accuracy(place)) for place, (calls, _) in enumerate(longest)]


def _examples(parts: Sequence[Verdict]) -> list[Example]:
    starts = accumulate((len(part.clean.per_image) for part in parts), initial=0)
    found = [
        replace(one, row=start + one.row) for part, start in zip(parts, starts, strict=False) for one in part.examples
    ]
    return [found[place] for place in chosen_by_rule([one.outcome for one in found])]


def _costs(spent: Sequence[Verdict | AttackResult]) -> dict[str, Any]:
    return {cost: sum(getattr(one, cost) for one in spent) for cost in ("seconds", "queries", "gradients")}
