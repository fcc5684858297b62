"""Training a base further: with the draws on, against an adversary, or with neither as a control.

Training with the noise that is served follows Liu et al., "Towards Robust Neural Networks via Random Self-ensemble",
2018. https://arxiv.org/abs/1712.00673
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from robustnets.data import seen
from robustnets.data.dataset import Dataset
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.settings import EnsembleSettings
from robustnets.defense.sites import own_copy
from robustnets.distribution.laws import Law
from robustnets.hardware import device_of
from robustnets.models.architecture import architecture_of
from robustnets.training.designs import Design
from robustnets.training.members import Members, centred_on
from robustnets.training.outcome import Trained, accuracy
from robustnets.training.recipes import Recipe
from robustnets.tuning.settings import RetrainingSettings


@dataclass(frozen=True)
class Retrained:
    network: nn.Module
    trained: Trained | None
    """What the training measured; None if it only spoilt the base, which `network` then equals."""

    @property
    def status(self) -> str:
        return self.trained.status if self.trained else "ok"

    @property
    def recorded(self) -> dict[str, Any]:
        """As plain values, for a record."""
        return self.trained.recorded if self.trained else {"status": "ok", "kept_base": True}


def train_further(
    base: nn.Module,
    data: Dataset,
    laws: Mapping[str, Law],
    settings: RetrainingSettings,
    recipe: Recipe,
    seed: int,
    **options: Any,
) -> Retrained:
    """Train a copy of `base` by `settings.recipe_from(recipe)`, with `settings.training_draws` on.

    Those two, with `settings.only_trains_longer`, are all that it reads of `settings`. `options` go to `train_network`.
    """
    from robustnets.training.fit import train_network  # which imports Lightning

    data.require_training()
    network, draws = own_copy(base), settings.training_draws
    learning = [parameter.requires_grad for parameter in base.parameters()]
    for parameter, learns in zip(network.parameters(), learning, strict=True):
        parameter.requires_grad_(learns or not any(learning))  # frozen layers stay so, unless all are
    # A user's network or source may decide things in Python, which a recorded step would not repeat.
    options.setdefault("cuda_graph", bool(architecture_of(base)) and not draws.given_sources)
    learner = Members(network, laws, draws) if draws.changes else network
    trained = train_network(learner, data, settings.recipe_from(recipe), design=Design("retrained", 0, seed), **options)
    seen.note(network, trained.provenance)
    if settings.only_trains_longer:  # a defense must not look good beside a base that more training has spoilt
        device = device_of(network, torch.device("cpu"))
        before = own_copy(base).to(device)
        was, now = (accuracy(one, data.for_tuning, device, torch.contiguous_format) for one in (before, network))
        if was > now:
            return Retrained(before, None)
    return Retrained(network, trained)


def defended(network: nn.Module, laws: Mapping[str, Law], settings: EnsembleSettings) -> RandomEnsemble:
    """The ensemble around a network that may have been trained further, so that its laws must be centred anew."""
    served = {name: getattr(settings, name) for name in EnsembleSettings.model_fields}
    return RandomEnsemble(network, centred_on(own_copy(network), laws), **served)
