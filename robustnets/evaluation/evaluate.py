"""The evaluator's entry points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from robustnets.attacks.goal import Goal
from robustnets.attacks.named import as_attack, by_name
from robustnets.attacks.protocol import Attack
from robustnets.attacks.table import ATTACKS
from robustnets.data.seen import refuse_seen
from robustnets.errors import InputError, require_count
from robustnets.evaluation.certificates import ALPHA, SAMPLES, Certificate, certificate_of
from robustnets.evaluation.estimates import Estimate, joined
from robustnets.evaluation.isolation import as_module
from robustnets.evaluation.judging import judge, surely_classified
from robustnets.evaluation.parts import Bench, session_for
from robustnets.evaluation.request import THREATS, Request, listed
from robustnets.evaluation.scoring import default_draws, score_images
from robustnets.evaluation.sources import graybox_sources
from robustnets.evaluation.trial import Case
from robustnets.evaluation.verdict import Verdict
from robustnets.progress import progress_bar
from robustnets.quantities import parse_number, takes, unknown_key


@takes(Request)
def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    eps: float | str | None = None,
    norm: str = "linf",
    seed: int = 0,
    base: nn.Module | None = None,
    surrogate: nn.Module | None = None,
    threats: Iterable[str] | None = None,
    attacks: Iterable[str | Callable[..., Any]] | str | Callable[..., Any] | None = None,
    *,
    approximation: nn.Module | None = None,
    judge_base: bool = True,
    part: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Verdict:
    """Attack any classifier, random or not, and score it on fresh draws.

    The models, the images and the global random generators are left as they were.

    Args:
        model: maps images to (N, classes) logits, log-probabilities, probabilities or votes.
        images: (N, C, H, W), as uint8 or as floats in [0, 1]; or a DataLoader or a Dataset, with no `labels`.
        labels: (N,) class numbers from 0.
        base: the undefended network, for the graybox threat. By default `model.base`, if it behaves as one.
        surrogate: an independently trained network, for the transfer threat.
        attacks: names, or callables as `Attack` describes them. By default the adaptive attack.
        approximation: a differentiable classifier whose gradients may stand in for the model's (BPDA).
        judge_base: also give the base its own verdict, as `undefended`, when the graybox threat runs.
        part: judge only this part of the images, for `Verdict.joined`. A part has up to 1,000.
    """
    request = Request.parse({"eps": eps, "norm": norm, "seed": seed, "threats": threats} | settings)
    named = _named(attacks, request)
    wants_queries = attacks is not None or request.queries or not request.radius
    asked = request.threats or [threat for threat in THREATS if threat != "query" or wants_queries]
    given = {"base": base, "surrogate": surrogate, "approximation": approximation}
    others = {role: as_module(network, role) for role, network in given.items() if network is not None}

    def judged(bench: Bench) -> Verdict:
        defender = bench.probe(bench.model, "defender")
        sources = {"whitebox": defender, "query": defender}
        if "graybox" in asked or base is not None:
            sources |= graybox_sources(defender, bench.images, others.get("base"), bench.probe)
        if surrogate is not None:
            sources["transfer"] = bench.probe(others["surrogate"], "surrogate")
        for source, victim in sources.items():
            if victim.classes != defender.classes:
                raise InputError(
                    f"the network for {source} has {victim.classes} classes, and the model {defender.classes}; "
                    "pass one that was trained on the same classes"
                )
        stand_in = None if approximation is None else bench.hold(others["approximation"])
        own = (
            request.model_copy(update={"target": request.target[bench.rows]})
            if isinstance(request.target, tuple)
            else request
        )
        draws = max(request.draws or default_draws(bench.total), 2 * max(request.resubmit, default=0))
        case = Case(sources, bench.images, bench.labels, own, named, asked, draws, stand_in, announce)
        verdict = judge(case)
        if judge_base and "graybox_base" in sources and {"query", "whitebox"} & set(asked):
            plain = dict.fromkeys(("whitebox", "query"), sources["graybox_base"])
            plain |= {source: victim for source, victim in sources.items() if source == "transfer"}
            verdict = replace(verdict, undefended=judge(replace(case, sources=plain, approximation=None)))
        if doubt := bench.passed_over:
            verdict = replace(verdict, warnings=[doubt, *verdict.warnings], unreliable=verdict.unreliable or doubt)
        assert verdict.adversarial is not None
        return replace(verdict, adversarial=verdict.adversarial.to(bench.home))

    with session_for(model, images, labels, request) as session, progress_bar("attacking", show=progress) as advance:
        refuse_seen(session.model, session.images, session.labels)
        if "base" in others:
            refuse_seen(others["base"], session.images, session.labels)
        if isinstance(request.target, tuple) and len(request.target) != len(session.images):
            raise InputError(f"target must be one class, or one for each of the {len(session.images)} images")
        parts = session.parts(part)
        started, total = count(), len(parts) * (len(named) * (1 + len(request.curve)) * 3 + 1)

        def announce(note: str) -> None:
            advance(min(next(started) / total, 0.99), note)

        return Verdict.joined([session.run(number, judged) for number in parts])


def score(
    model: nn.Module, images: Any, labels: Any = None, seed: int = 0, draws: int | None = None, **settings: Any
) -> Estimate:
    """Accuracy on these images as they are, scored as a verdict scores. It takes `evaluate`'s `keep_mode`,
    `batch_size` and `use_predict`.

    With a verdict's `adversarial`, `seed` and `draws`, it gives that verdict's `robust` again, unless the model
    draws from a generator of its own and has no `with_seed`.
    """
    require_count("draws", 1 if draws is None else draws)
    _refuse_others("score", settings, ("keep_mode", "batch_size", "use_predict"))

    def scored(bench: Bench) -> Estimate:
        victim = surely_classified(bench.probe(bench.model, "defender"), bench.images).stream("scoring")
        goal = Goal.untargeted(bench.labels, victim.classes)
        return score_images(victim, bench.images, goal, draws or default_draws(bench.total))

    with session_for(model, images, labels, Request.parse({"seed": seed} | settings)) as session:
        return joined([session.run(number, scored) for number in session.parts()])


def certify(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    sigma: float | str = 0.25,
    samples: int = SAMPLES,
    *,
    alpha: float = ALPHA,
    radius: float | None = None,
    **settings: Any,
) -> Certificate:
    """Certify the model that randomised smoothing makes of `model`. It takes `evaluate`'s `seed`, `keep_mode` and
    `batch_size`.

    Args:
        sigma: the standard deviation of the Gaussian noise, which is added here. The model should be trained with it.
        samples: the most noisy copies of each image.
        alpha: the chance that an image's radius is too large.
        radius: the one L2 radius of interest. Far fewer samples then decide it, and `radii` say little beyond it.
    """
    require_count("samples", samples)
    _refuse_others("certify", settings, ("seed", "keep_mode", "batch_size"))
    noise, radius = parse_number(sigma, "sigma"), radius if radius is None else parse_number(radius, "radius")
    if noise <= 0 or not 0 < alpha < 1 or (radius or 0) < 0:
        raise InputError("sigma must be above 0, alpha between 0 and 1, and radius at least 0")

    def certified(bench: Bench) -> Certificate:
        victim = bench.probe(bench.model, "defender")
        return certificate_of(victim, bench.images, bench.labels, noise, samples, alpha, radius)

    with session_for(model, images, labels, Request.parse(settings | {"use_predict": False})) as session:
        refuse_seen(session.model, session.images, session.labels)
        parts = [session.run(number, certified) for number in session.parts()]
    return Certificate(torch.cat([one.radii for one in parts]), torch.cat([one.samples for one in parts]), noise, alpha)


def _refuse_others(function: str, settings: Iterable[str], taken: Sequence[str]) -> None:
    """Were `eps` accepted and ignored, a figure without an attack would pass for one under attack."""
    for name in (name for name in settings if name not in taken):
        if name not in (*Request.model_fields, "attacks", "base", "surrogate", "approximation"):
            raise InputError(unknown_key(name, list(taken)))
        radius = ", or pass the L2 radius to certify as radius=" * (function == "certify" and name in ("eps", "norm"))
        raise InputError(
            f"{function} runs no attack, so {name} would have no effect. For accuracy under attack, call "
            f"robustnets.evaluate{radius}"
        )


def _named(attacks: Any, request: Request) -> dict[str, Attack]:
    """By the name under which each is reported."""
    given = [] if attacks is None else [attacks] if callable(attacks) else listed(attacks)
    objects = [as_attack(attack) for attack in given if not isinstance(attack, str)]
    names = request.check_names(
        None if attacks is None else [one for one in given if isinstance(one, str)], bool(objects)
    )
    named = {name: by_name(name, request.steps, request.query_budget) for name in names}
    for name, attack in objects:
        named[f"{name} {len(named) + 1}" if name in named or name in ATTACKS else name] = attack
    return named
