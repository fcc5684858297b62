"""The attacks of torchattacks (Kim, https://arxiv.org/abs/2010.01950), made sound for random models."""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.attacked import AttackedModel, victim_of
from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.protocol import Found
from robustnets.attacks.table import ATTACKS, QUERIES, STEPS, Budget
from robustnets.errors import InputError


@dataclass(frozen=True)
class Torchattacks:
    """One of torchattacks' attacks, with a step size that follows eps."""

    name: str
    """Such as `pgd` or `apgd`; docs/attacks.md lists them."""
    steps: int = STEPS
    """For an iterative attack."""
    queries: int = QUERIES
    """For a query attack: its budget for each image."""

    @property
    def uses_gradients(self) -> bool:
        return ATTACKS[self.name].kind != "query"

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        import torchattacks

        victim = victim_of(model, images, labels, Ball(norm, eps), self.uses_gradients)
        entry, budget = (
            ATTACKS[self.name],
            Budget(norm, eps, self.steps, self.queries, victim.classes, images[0].numel()),
        )
        attack = getattr(torchattacks, entry.source)(
            AttackedModel(victim, self.uses_gradients), **entry.options(budget)
        )
        candidates = run(attack, images, labels)
        return Found(candidates, nearest=candidates[0] if entry.kind == "minimal" else None)


@dataclass(frozen=True)
class Rebound:
    """A torchattacks object with its own settings, aimed at each threat's model in place of the one that it holds."""

    attack: Any

    @property
    def uses_gradients(self) -> bool:
        return type(self.attack).__name__ not in {entry.source for entry in ATTACKS.values() if entry.kind == "query"}

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        if self.attack.normalization_used:
            raise InputError("this attack is set to normalised images; normalise inside the model instead")
        attack = copy.deepcopy(self.attack, {id(self.attack.model): model})
        return Found([attack(images, labels)] if attack.targeted else run(attack, images, labels))


def run(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    """The candidates of a torchattacks object whose model is an `AttackedModel`."""
    runner = _RUNNERS.get(type(attack).__name__, lambda attack, images, labels: [attack(images, labels)])
    size = max(1, attack.model.victim.batch // attack.model.draws)  # the graphs of all draws are alive at once
    parts = [runner(attack, *batch) for batch in zip(images.split(size), labels.split(size), strict=True)]
    return [torch.cat(part).detach() for part in zip(*parts, strict=True)]


# The usual entry points of APGD, APGDT, FAB and Square skip an image that one draw gets wrong, and return the
# clean image unless one draw is fooled. Their inner runs do neither.


def _apgd(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    highest_loss, _, _, last_fooling = attack.attack_single_run(images, labels)
    return [highest_loss, last_fooling]


def _apgdt(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    attack, candidates = copy.copy(attack), []
    every = range(2, min(attack.model.victim.classes, attack.n_target_classes + 1) + 1)
    for rank in every if attack.target_class is None else [attack.target_class]:
        attack.target_class = rank
        candidates += _apgd(attack, images, labels)
    return candidates


def _square(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    attack, (height, width) = copy.copy(attack), images.shape[2:]
    attack.init_hyperparam(images)
    ask, random = attack.margin_and_loss, attack.model.victim.random
    if attack.norm == "L2":  # its first tiling needs a square image, so it gets one that is cropped for the model
        images = functional.pad(images, [0, max(height - width, 0), 0, max(width - height, 0)], value=0.5)
    else:  # its first square is sized for square images, and must fit a long one too
        attack.p_init *= min(height, width) / max(height, width)

    def margin_and_loss(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        margin, loss = ask(points[..., :height, :width], labels)
        return torch.ones_like(margin) if random else margin, loss  # one lucky answer must not end the search

    attack.margin_and_loss = margin_and_loss
    return [attack.attack_single_run(images, labels)[1][..., :height, :width]]


def _fab(attack: Any, images: Tensor, labels: Tensor) -> list[Tensor]:
    search = attack.attack_single_run if attack.target_class is None else attack.attack_single_run_targeted
    return [search(images, labels)]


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


_RUNNERS = {"UPGD": _upgd, "APGD": _apgd, "APGDT": _apgdt, "Square": _square, "FAB": _fab, "CW": _cw}
