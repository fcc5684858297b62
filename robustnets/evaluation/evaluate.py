"""The evaluator's entry points."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.attacks.probing import probe
from robustnets.attacks.target import Target, borrowed
from robustnets.errors import InputError, require_count
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.inputs import prepared
from robustnets.evaluation.judging import judge, surely_classified, with_curve
from robustnets.evaluation.request import Attack, make_request
from robustnets.evaluation.scoring import default_draws, score_images
from robustnets.evaluation.verdict import Verdict
from robustnets.hardware import device_of
from robustnets.progress import progress_bar
from robustnets.seeds import all_seeded, derive_seed


def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any,
    eps: float | str = 8 / 255,
    norm: str = "linf",
    seed: int = 0,
    base: nn.Module | None = None,
    surrogate: nn.Module | None = None,
    threats: Iterable[str] | None = None,
    attacks: Iterable[Attack] | Attack | None = None,
    *,
    keep_mode: bool = False,
    steps: int = 20,
    queries: int = 1000,
    draws: int | None = None,
    curve: Iterable[float | str] = (),
    resubmit: Iterable[int] | int = (),
    batch_size: int | None = None,
    judge_base: bool = True,
    progress: bool = True,
) -> Verdict:
    """Attack any classifier, random or not, and score it on fresh draws.

    The models, the images and the global random generators are left as they were.

    Args:
        model: maps images to (N, classes) logits, log-probabilities or probabilities.
        images: (N, C, H, W), as uint8 or as floats in [0, 1].
        eps: the ball's radius on the scale of [0, 1]; text such as "8/255" works.
        norm: `linf` or `l2`.
        base: the undefended network, for the graybox threat. By default `model.base`, if there is one.
        surrogate: an independently trained network, for the transfer threat.
        threats: any of query, transfer, graybox and whitebox. By default all that apply.
        attacks: names from `attacks.table`, or callables `attack(model, images, labels[, eps, norm])`.
        keep_mode: evaluate in the mode that the model is in, as a dropout defense needs.
        steps: for torchattacks' iterative attacks. The adaptive attack sets its own.
        queries: each query attack's budget for each image.
        draws: fresh answers that score each image; by default 10, and more for under 100 images.
        curve: further values of eps at which to measure robust accuracy.
        resubmit: numbers of times that the attacker may send an image.
        batch_size: images in each call of the model. Lower it if memory runs out.
        judge_base: also give the base its own verdict, as `undefended`, when the graybox threat runs.
    """
    request = make_request(eps, norm, seed, threats, attacks, steps, queries, draws, curve, resubmit)
    with _bench(model, images, labels, request.seed, keep_mode, batch_size) as (images, labels, enlist):
        defender = enlist(model, "defender")
        sources = {"whitebox": defender, "query": defender}
        if "graybox" in request.threats or base is not None:
            sources |= _graybox_sources(defender, base, enlist)
        if surrogate is not None:
            sources["transfer"] = enlist(surrogate, "surrogate")
        for source, target in sources.items():
            if target.classes != defender.classes:
                raise InputError(
                    f"the network for {source} has {target.classes} classes, and the model {defender.classes}"
                )

        planned = sum(
            len(request.attacks_for(source)) for source in sources if source.partition("_")[0] in request.threats
        )
        judged = judge_base and "graybox_base" in sources and bool({"query", "whitebox"} & set(request.threats))
        with progress_bar("attacking", show=progress) as advance:
            started, total = count(), planned * (1 + len(request.curve)) + judged * len(request.attacks) + 1

            def announce(note: str) -> None:
                advance(min(next(started) / total, 0.99), note)

            verdict = judge(sources, images, labels, request, announce)
            verdict = with_curve(verdict, sources, images, labels, request, announce)
            if judged:
                plain = dict.fromkeys(("whitebox", "query"), sources["graybox_base"])
                plain |= {name: target for name, target in sources.items() if name == "transfer"}
                verdict = replace(verdict, undefended=judge(plain, images, labels, request, announce))
    return verdict


def score(
    model: nn.Module,
    images: Any,
    labels: Any,
    seed: int = 0,
    draws: int | None = None,
    *,
    keep_mode: bool = False,
    batch_size: int | None = None,
) -> Estimate:
    """Accuracy on these images as they are, scored as a verdict scores.

    With a verdict's `adversarial`, `seed` and `draws`, it gives that verdict's `robust` again, unless the model
    draws from a generator of its own and has no `with_seed`.
    """
    require_count("draws", 2 if draws is None else draws)
    with _bench(model, images, labels, seed, keep_mode, batch_size, gradients=False) as (images, labels, enlist):
        target = surely_classified(enlist(model, "defender"), images)
        return score_images(target.stream("scoring"), images, labels, draws or default_draws(len(images)))


@contextmanager
def _bench(
    model: nn.Module, images: Any, labels: Any, seed: int, keep_mode: bool, batch: int | None, gradients: bool = True
) -> Iterator[tuple[Tensor, Tensor, Callable[[nn.Module, str], Target]]]:
    """Checked images and labels, and a function that makes a model a target until the block ends."""
    require_count("batch_size", 1 if batch is None else batch)
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        images, labels = prepared(model, images, labels)
        stack.enter_context(all_seeded(derive_seed(seed, "evaluation"), images.device))

        def enlist(network: nn.Module, role: str) -> Target:
            made_in_inference = any(tensor.is_inference() for tensor in chain(network.parameters(), network.buffers()))
            if made_in_inference or device_of(network, images.device) != images.device:
                network = copy.deepcopy(network).to(images.device)
            stack.enter_context(borrowed(network, keep_mode and role in ("defender", "served")))
            return probe(network, images, labels, derive_seed(seed, role), batch, gradients)

        yield images, labels, enlist


def _graybox_sources(
    defender: Target, base: nn.Module | None, enlist: Callable[[nn.Module, str], Target]
) -> dict[str, Target]:
    sources = {}
    if base is not None:
        sources["graybox_base"] = enlist(base, "base")
    elif isinstance(offered := getattr(defender.model, "base", None), nn.Module):
        with suppress(InputError):  # a submodule may have that name and be no classifier
            if (target := enlist(offered, "base")).classes == defender.classes:
                sources["graybox_base"] = target
    # Lightning modules have a `freeze` of another meaning, which takes no seed.
    if callable(freeze := getattr(defender.model, "freeze", None)) and "seed" in inspect.signature(freeze).parameters:
        sources["graybox_served"] = enlist(freeze(derive_seed(defender.seed, "served")), "served")
    return sources
