"""Finding out what kind of model this is, from a few calls."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.target import Target, margins
from robustnets.errors import InputError, first_line
from robustnets.hardware import has_fast_bf16, layout_for, rows_per_call

_PROBE = 7  # images; a prime, so that it is unlikely to be taken for a number of members
_CALLS = 48  # a choice made once a call, and one time in ten, is then missed under 1% of the time


def probe(
    model: nn.Module, images: Tensor, labels: Tensor, seed: int, batch: int | None, gradients: bool = True
) -> Target:
    """`model` as a target, with its classes, its randomness and a way to its gradient."""
    sample, truth = images[:_PROBE], labels[:_PROBE]
    moved = (0.9 * sample[:2]).flip(-1)  # a model may behave otherwise away from clean images
    dtype = next((tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()), images.dtype)
    layout = layout_for(model, sample[:2].to(dtype)) if images.ndim == 4 else torch.contiguous_format
    target = Target(model, seed, batch or rows_per_call(images), layout, dtype)
    try:
        with torch.no_grad():
            scores = target.stream("probe").raw(torch.cat([sample, moved]))
    except RuntimeError as error:
        raise InputError(
            f"the model cannot take images of shape {tuple(sample.shape[1:])}: {first_line(error)}"
        ) from error
    if scores.isnan().any():
        raise InputError("the model returns NaN for clean images")
    if labels.max() >= scores.shape[1]:
        raise InputError(f"a label is {labels.max()}, and the model has {scores.shape[1]} classes")
    sums_to_one = bool((scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-3)
    target = replace(target, classes=scores.shape[1], probabilities=sums_to_one)
    looking = target.stream("randomness")
    target = replace(target, random=varies(looking, sample, 2) or varies(looking, moved, _CALLS))
    return _with_gradient(target, sample, truth) if gradients else target


@torch.no_grad()
def varies(target: Target, images: Tensor, calls: int) -> bool:
    """Whether repeating a call ever changes its answer."""
    asks = [target.raw, target.labels] if callable(getattr(target.model, "predict", None)) else [target.raw]
    firsts = [ask(images).nan_to_num() for ask in asks]
    return any(
        not torch.equal(ask(images).nan_to_num(), first)
        for _ in range(calls)
        for ask, first in zip(asks, firsts, strict=True)
    )


def _with_gradient(target: Target, images: Tensor, labels: Tensor) -> Target:
    """The first route with a gradient for every image, or else the one with the most."""
    routes = ["opened", "outputs"] if target.probabilities else ["outputs", "opened"]
    if callable(getattr(target.model, "member", None)):
        routes.insert(0, "member")
    best, most = replace(target, route=None), 0
    for route in routes:
        found = _gradient(replace(target, route=route), images, labels)
        if found is not None and (alive := int(found[0].flatten(1).any(1).sum())) > most:
            best, most, gradient = replace(target, route=route, spread=found[1]), alive, found[0]
        if most == len(images):
            break
    if most == len(images) and target.dtype == torch.float32 and has_fast_bf16(images.device):
        rough = _gradient(replace(best, rough_ok=True), images, labels)
        if rough is not None and functional.cosine_similarity(rough[0].flatten(1), gradient.flatten(1)).median() > 0.95:
            return replace(best, rough_ok=True)
    return best


def _gradient(target: Target, images: Tensor, labels: Tensor) -> tuple[Tensor, float] | None:
    """The margin's gradient, with zeros for NaN, and the scores' usual range; None if there is no graph."""
    images = images.clone().requires_grad_()
    try:
        logits = target.stream("probe").logits(images, rough=True)
        (gradient,) = torch.autograd.grad(margins(logits, labels).sum(), images)
    except (RuntimeError, TypeError):
        return None
    spread = (logits.amax(2) - logits.amin(2)).detach().median().item()
    return gradient.nan_to_num(0, 0, 0), spread or 1.0
