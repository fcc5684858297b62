"""Finding out what kind of model this is, from a few calls."""

from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from robustnets.attacks.victim import Victim
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.errors import InputError, first_line, is_out_of_memory
from robustnets.hardware import rows_per_call
from robustnets.outputs import tensors_in

SAMPLE = 64
"""Images on which what a model offers is checked."""
_CALLS = 48  # a choice made once a call, and one time in ten, is then missed under 1% of the time
_AT_CHANCE = 0.2  # of accuracy: three standard errors on that sample
_FAR_WORSE = 3  # times less accurate than `forward`: such a `predict` may expect other inputs
_WRAP = "Give the model a predict(images) that returns a tensor of class numbers, or set use_predict=False."


def probe(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    seed: int = 0,
    batch: int | None = None,
    use_predict: bool | None = None,
) -> tuple[Victim, str | None]:
    """`model` as a victim, with its classes, its outputs and its randomness; and why its `predict`, if it has one
    that cannot be scored, was passed over."""
    dtype = next(
        (tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()),
        images.dtype,
    )
    victim = Victim(model, seed, batch or rows_per_call(images), images.device, dtype)
    sample, truth = images[: min(SAMPLE, victim.batch)], labels[: min(SAMPLE, victim.batch)]
    victim = _with_outputs(victim, sample, truth)
    if labels.max() >= victim.classes:
        raise InputError(
            f"a label is {labels.max()}, and the model has {victim.classes} classes; labels count from 0. Is the "
            "model for this data set?"
        )
    victim, passed_over = _with_predict(victim, images[:SAMPLE], labels[:SAMPLE], use_predict)
    moved = (0.9 * sample[:2]).flip(-1)  # a model may behave otherwise away from clean images
    looking = victim.stream("randomness")
    victim = replace(victim, random=varies(looking, sample[:8], 2) or varies(looking, moved, _CALLS))
    return _with_layout(victim, sample[:2]), passed_over


def varies(victim: Victim, images: Tensor, calls: int) -> bool:
    """Whether repeating a call ever changes its answer."""
    asks = [victim.scores, victim.labels] if victim.uses_predict else [victim.scores]
    firsts = [ask(images).nan_to_num() for ask in asks]
    return any(
        not torch.equal(ask(images).nan_to_num(), first)
        for _ in range(calls)
        for ask, first in zip(asks, firsts, strict=True)
    )


def _with_outputs(victim: Victim, images: Tensor, labels: Tensor) -> Victim:
    victim, answer = _first_answer(victim, images)
    tensors = tensors_in(answer)
    fitting = {
        place: (tensor[: len(labels)].argmax(1) == labels).float().mean().item()
        for place, tensor in enumerate(tensors)
        if tensor.ndim == 2 and len(tensor) == victim.padded(len(images)) and tensor.shape[1] > 1
    }
    if not fitting:
        found = f"shape {tuple(tensors[0].shape)}" if tensors else f"a {type(answer).__name__}"
        raise InputError(
            f"the model must return (images, classes) scores for two classes or more, and returned {found}"
        )
    # Scores are narrower than features, and the main head comes before an auxiliary one. One that is at chance, where
    # another is far above it, is no head at all.
    widths = {place: tensors[place].shape[1] for place in fitting}
    above = {place: accuracy - 1 / widths[place] for place, accuracy in fitting.items()}
    idle = {place: abs(gain) < _AT_CHANCE < max(above.values()) / 2 for place, gain in above.items()}
    output = min(fitting, key=lambda place: (widths[place] <= int(labels.max()), idle[place], widths[place]))
    scores = tensors[output].detach().double()
    if scores.isnan().any():
        raise InputError(
            "the model returns NaN for clean images, so nothing can be measured; if its training diverged, "
            "robustnets inspect FILE names the layers"
        )
    # Probabilities, percentages and counts of votes all have the same total for every image.
    totals = scores.sum(1)
    total = totals[0] if len(images) > 1 else 1
    shares = bool((scores >= 0).all() and ((totals - total).abs() < 0.01 * total).all())
    return replace(victim, classes=scores.shape[1], output=output, probabilities=shares)


def _first_answer(victim: Victim, images: Tensor) -> tuple[Victim, object]:
    """Without gradients, or with them for a model that takes its own, as a purifier does."""
    for needs_grad in (False, True):
        try:
            tried = replace(victim, needs_grad=needs_grad)
            return tried, tried.stream("probe").ask(tried.model, images)
        except Exception as error:  # a user's code can raise anything
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            failure = error
    cause = f"{type(failure).__name__}: {first_line(failure)}"
    if isinstance(failure, TypeError | NotImplementedError):
        raise InputError(
            f"model(images) failed ({cause}); wrap it in a module whose forward takes only the images"
        ) from failure
    about_shape = any(word in cause.lower() for word in ("shape", "size", "channel", "dimension"))
    what = "cannot take" if about_shape else "failed on"
    raise InputError(f"the model {what} images of shape {tuple(images.shape[1:])}: {cause}") from failure


def _with_predict(victim: Victim, images: Tensor, labels: Tensor, asked: bool | None) -> tuple[Victim, str | None]:
    """`predict` is believed if it answers these images with class numbers that are not far worse than `forward`'s."""
    offered = getattr(victim.model, "predict", None)
    if asked is False or (not asked and (not callable(offered) or isinstance(offered, nn.Module))):
        return victim, None
    for needs_grad in (victim.needs_grad, True):
        serving = replace(victim, uses_predict=True, needs_grad=needs_grad)
        try:
            served = serving.stream("probe").labels(images)
            break
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
    else:
        if asked:
            raise InputError(f"predict(images) cannot be scored: {cause}. {_WRAP}")
        return victim, f"predict(images) cannot be scored ({cause}), so this verdict is on forward. {_WRAP}"
    answered = (served >= 0) & (served < victim.classes)
    ours, plain = ((found == labels)[answered].sum() for found in (served, victim.stream("probe").labels(images)))
    if not asked and not isinstance(victim.model, RandomEnsemble) and _FAR_WORSE * (ours + 1) < plain:
        raise InputError(
            f"predict gets {ours} of {answered.sum()} clean images right and forward {plain}, so predict may expect "
            "other inputs. Set use_predict=False to judge forward, or use_predict=True to judge predict"
        )
    return serving, None


def _with_layout(victim: Victim, images: Tensor) -> Victim:
    """Channels-last, in which convolutions are fastest, unless the model cannot take it (it uses `.view`), or may
    draw noise in that layout, which makes a noisy network three times as slow."""
    if images.ndim != 4 or (victim.random and not isinstance(victim.model, RandomEnsemble)):
        return victim
    faster = replace(victim, layout=torch.channels_last)
    try:
        faster.stream("probe").scores(images)
        faster.stream("probe").labels(images)
    except InputError:
        return victim
    return faster
