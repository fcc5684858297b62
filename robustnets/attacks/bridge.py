"""torchattacks' attacks and a user's own, made sound for random models."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.found import Found
from robustnets.attacks.table import ATTACKS, Budget
from robustnets.attacks.target import Target
from robustnets.errors import InputError

_USUAL_SPREADS = (2.0, 20.0)  # the range of logits for which cross-entropy neither flattens nor saturates


class Averaged(nn.Module):
    """The model as an outside attack sees it: its scores averaged over draws, in a form that no loss trips on.

    With `gradients=False` it gives one served answer for each query.
    """

    def __init__(self, target: Target, device: torch.device, gradients: bool = True) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.empty(0, device=device), requires_grad=False)  # tells attacks the device
        self.target, self.gradients = target, gradients
        self.draws = min(max(4, target.members), 16) if gradients and target.noisy_gradient else 1
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.gradients:
            if images.requires_grad and torch.is_grad_enabled():
                images = images.view_as(images)
                images.register_hook(_usable)
            scores = torch.cat([self.target.logits(images) for _ in range(self.draws)], 1).mean(1)
            low, high = _USUAL_SPREADS
            scores = scores * (min(max(self.target.spread, low), high) / self.target.spread)
        else:
            scores = self.target.outputs(images)
        # CW, EAD and UPGD hide a class by multiplying its score with 0, so every score must be above 0.
        return scores - scores.detach().amin(1, keepdim=True).clamp(min=scores.detach().amax(1, keepdim=True) - 1e3) + 1


def _usable(gradient: Tensor) -> Tensor:
    """Contiguous for `.view`, and never all zero or NaN, on which the momentum attacks divide 0 by 0."""
    gradient = gradient.nan_to_num(0, 0, 0).contiguous()
    alive = per_image(gradient.flatten(1).any(1), gradient)
    return gradient if alive.all() else torch.where(alive, gradient, 1e-12 * torch.randn_like(gradient))


def run_named(name: str, target: Target, images: Tensor, labels: Tensor, budget: Budget) -> Found:
    """One of torchattacks' attacks, by its name in the table."""
    import torchattacks

    entry = ATTACKS[name]
    model = Averaged(target, images.device, gradients=entry.kind != "query")
    attack = getattr(torchattacks, entry.source)(model, **entry.options(budget))
    run = _RUNNERS.get(name, lambda attack, images, labels: [attack(images, labels)])
    size = max(1, target.batch // model.draws)  # the graphs of all draws are alive at once
    parts = [run(attack, *batch) for batch in zip(images.split(size), labels.split(size), strict=True)]
    candidates = [torch.cat(part).detach() for part in zip(*parts, strict=True)]
    return Found(candidates, nearest=candidates[0] if entry.kind == "minimal" else None)


def run_callable(attack: Callable[..., Any], target: Target, images: Tensor, labels: Tensor, ball: Ball) -> Found:
    """`attack(model, images, labels)`, with `eps` and `norm` if it takes them; or a torchattacks object."""
    if hasattr(attack, "get_logits"):
        found = attack(images.clone(), labels.clone())
    else:
        parameters = inspect.signature(attack.forward if isinstance(attack, nn.Module) else attack).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        options = {key: value for key, value in vars(ball).items() if takes_any or key in parameters}
        found = attack(Averaged(target, images.device), images.clone(), labels.clone(), **options)
    if not isinstance(found, Tensor) or found.shape != images.shape:
        what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise InputError(f"an attack must return a tensor of the images' shape {tuple(images.shape)}, not {what}")
    return Found([found.detach().to(images)])


# The usual entry points of APGD, APGDT, FAB and Square skip an image that one draw gets wrong, and return the
# clean image unless one draw is fooled. Their inner runs do neither.


def _apgd(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    highest_loss, _, _, last_fooling = attack.attack_single_run(images, labels)
    return [highest_loss, last_fooling]


def _apgdt(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    candidates = []
    for rank in range(2, min(attack.model.target.classes, 10) + 1):
        attack.target_class = rank
        candidates += _apgd(attack, images, labels)
    return candidates


def _square(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    attack.init_hyperparam(images)
    # Its first square is sized for square images, and must fit a long one too.
    attack.p_init *= min(images.shape[2:]) / max(images.shape[2:])
    try:
        return [attack.attack_single_run(images, labels)[1]]
    finally:
        attack.p_init /= min(images.shape[2:]) / max(images.shape[2:])


def _fab(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    return [attack.attack_single_run(images, labels)]


def _cw(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    """Two runs, the second with each image's constant lowered if the first fooled it, and raised if not."""
    start = images.clamp(1e-4, 1 - 1e-4)  # a pixel at 0 or 1 would be infinite under atanh
    calls = itertools.count()

    def run(constants: Tensor | float) -> tuple[Tensor, Tensor]:
        # CW stops when its cost rises, which noise makes it do. A falling offset has no gradient.
        attack.f = lambda *arguments: constants * type(attack).f(attack, *arguments) - 1e6 * next(calls)
        found = attack(start, labels)
        lengths = (found - start).flatten(1).norm(dim=1)
        return found, lengths.masked_fill(lengths == 0, torch.inf)

    first, first_length = run(1.0)
    second, second_length = run(torch.where(first_length.isfinite(), 0.1, 20))
    return [torch.where(per_image(second_length < first_length, images), second, first)]


def _upgd(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    """Its margin loss indexes a tensor on the CPU with the labels."""
    attack.margin_loss = lambda images, labels, _: type(attack).margin_loss(attack, images, labels.cpu(), None)
    return [attack(images, labels)]


_RUNNERS = {"upgd": _upgd, "apgd": _apgd, "apgdt": _apgdt, "square": _square, "fab": _fab, "cw": _cw}
