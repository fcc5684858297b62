"""Defending a network that you have, as `robustnets defend checkpoint=...` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from robustnets.data.dataset import Dataset
from robustnets.data.matching import matched
from robustnets.defense.bagged import Bagged
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.sites import own_copy
from robustnets.defense.sources import Source
from robustnets.distribution.fitting import fit_laws
from robustnets.distribution.laws import Law
from robustnets.errors import InputError
from robustnets.hardware import device_of, pick_device
from robustnets.progress import progress_bar
from robustnets.quantities import takes
from robustnets.training.recipes import Recipe
from robustnets.tuning.retraining import Retrained, defended, train_further
from robustnets.tuning.search import candidates_for, search
from robustnets.tuning.settings import RetrainingSettings, TuningSettings


@takes(TuningSettings)
def tune(
    model: nn.Module,
    data: Dataset,
    budget: float = TuningSettings().budget,
    epochs: int = 2,
    *,
    fraction: float = 0,
    laws: Mapping[str, Law] | None = None,
    sources: Sequence[Source] | None = None,
    recipe: str | Recipe = "sgd",
    seed: int = 0,
    device: str | torch.device = "auto",
    precision: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> RandomEnsemble:
    """The most robust random ensemble of `model` that costs at most `budget` of its clean accuracy.

    It is what `robustnets defend defense=tuned` saves for a checkpoint of `model`, which is left as it is. The search
    sets `fraction`, the noises, `shift` and `mirror`; what it tried is in the result's `trials`. It looks at
    `data.for_tuning`, so judge the result on `data.for_verdicts`.

    Args:
        laws: by default, those of `model`'s own weights.
        sources: further sources of randomness, which every candidate has as they are.
        recipe: by which candidates are trained further; a preset's name, or a `Recipe`.
        seed: of that training.
    """
    given = {"budget": budget, "epochs": epochs, "fraction": fraction, "source": sources}
    asked, data = TuningSettings.parse(given | settings), _suited(data, model)
    if laws is None:
        laws = fit_laws([model]) if any(one.needs_laws for one in candidates_for(asked, model, data)) else {}
    recipe, place = Recipe.of(recipe), pick_device(device)

    def network_for(candidate: TuningSettings) -> nn.Module | None:
        if not candidate.epochs:
            return own_copy(model).to(place)
        retrained = _trained(model, data, laws, candidate, recipe, seed, progress, device=place, precision=precision)
        return retrained.network if retrained.status == "ok" else None

    tuning = search(asked, asked.control(replicate=False), network_for, data, laws, progress)
    vars(tuning.defended)["trials"] = tuning.trials
    return tuning.defended.to(device_of(model, place))


@takes(RetrainingSettings)
def retrain(
    model: nn.Module,
    data: Dataset,
    epochs: int,
    *,
    laws: Mapping[str, Law] | None = None,
    sources: Sequence[Source] | None = None,
    recipe: str | Recipe = "sgd",
    seed: int = 0,
    device: str | torch.device = "auto",
    precision: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> RandomEnsemble:
    """The random ensemble of a copy of `model` that is trained for `epochs` more, with the draws on.

    It is what `robustnets defend defense.epochs=...` saves for a checkpoint of `model`. The arguments are `tune`'s.
    """
    asked, data = RetrainingSettings.parse({"epochs": epochs, "source": sources} | settings), _suited(data, model)
    if not asked.epochs:
        raise InputError("epochs must be above 0; RandomEnsemble defends a network as it is")
    asked = asked.but(mirror=asked.mirror and data.mirror)
    if laws is None:
        laws = fit_laws([model]) if asked.needs_laws else {}
    retrained = _trained(model, data, laws, asked, recipe, seed, progress, device=device, precision=precision)
    if retrained.status != "ok":
        raise InputError(f"the retrained network is unusable ({retrained.status}); change rate or epochs")
    return defended(retrained.network, laws, asked).to(device_of(model, torch.device("cpu")))


def _trained(
    model: nn.Module,
    data: Dataset,
    laws: Mapping[str, Law],
    settings: RetrainingSettings,
    recipe: str | Recipe,
    seed: int,
    progress: bool,
    **options: Any,
) -> Retrained:
    with progress_bar("training further", show=progress) as advance:
        return train_further(model, data, laws, settings, Recipe.of(recipe), seed, advance=advance, **options)


def _suited(data: Dataset, model: nn.Module) -> Dataset:
    if not isinstance(model, nn.Module) or not isinstance(data, Dataset):
        raise InputError("give a torch.nn.Module, as from load_model, and then a Dataset, as from load_dataset")
    if isinstance(model, RandomEnsemble | Bagged):
        raise InputError("the model is a defense already; give its .base")
    return matched(data, model, trained=True).with_train_images(None)
