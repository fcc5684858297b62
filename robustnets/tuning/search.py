"""Finding the most robust defense within a budget of clean accuracy, on the tuning images."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from robustnets.data.dataset import Dataset, Split
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.distribution.laws import Law
from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.evaluate import evaluate, score
from robustnets.progress import progress_bar
from robustnets.tuning.candidates import NOISES
from robustnets.tuning.retraining import defended
from robustnets.tuning.settings import TuningSettings

_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.4, 2, 3)  # of a candidate's noise; eight, so that bisection takes three trials
_DRAWS = 2  # for each image's score: enough to rank candidates, as the images cause most of its variance

NetworkFor = Callable[[TuningSettings], nn.Module | None]
"""Gives the base as these settings train it further (with `epochs=0`, as it is); None if that training failed."""


@dataclass(frozen=True)
class Trial:
    """A candidate at the most noise that fits the budget, or at the least if none does."""

    settings: dict[str, Any]
    clean_change: float
    """Its clean accuracy, less the control's."""
    robust: float | None = None
    """Its white-box accuracy; None if it is over the budget."""
    chosen: bool = False


@dataclass(frozen=True)
class Tuning:
    defended: RandomEnsemble
    trials: list[Trial]
    """The first is the control, with no defense."""
    clean_images: int
    attacked_images: int

    @property
    def recorded(self) -> dict[str, Any]:
        """As plain values, for a record."""
        images = {"split": "tuning", "clean": self.clean_images, "attacked": self.attacked_images}
        return {"tuning": list(map(asdict, self.trials)), "images": images}


def candidates_for(settings: TuningSettings, base: nn.Module, data: Dataset) -> list[TuningSettings]:
    return settings.candidates(sum(parameter.ndim > 2 for parameter in base.parameters()), data.mirror)


def search(
    settings: TuningSettings,
    control: TuningSettings,
    network_for: NetworkFor,
    data: Dataset,
    laws: Mapping[str, Law],
    progress: bool = True,
) -> Tuning:
    """Try each candidate, and keep the most robust. The budget counts from `control`.

    `network_for` is asked for `control`, and for each candidate that has epochs. The others defend the control.
    """
    clean, attacked = data.for_tuning[: settings.clean_images], data.for_tuning[: settings.images]
    if (undefended := network_for(control)) is None:
        raise InputError("training the base further, without draws, made it unusable; change rate or epochs")
    reference = score(undefended, clean.images, clean.labels)
    candidates = candidates_for(settings, undefended, data)

    best = defended(undefended, laws, control.but(members=1))  # no defense always fits the budget
    trials, chosen = [Trial(best.settings, 0.0, _robust(best, attacked, settings.eps))], 0
    networks = [network_for(candidate) if candidate.epochs else undefended for candidate in candidates]
    with progress_bar("tuning", show=progress) as advance:
        for number, (candidate, network) in enumerate(zip(candidates, networks, strict=True)):
            advance(number / len(candidates), f"candidate {number + 1}/{len(candidates)}")
            if network is None:
                continue
            model, change, fits = _strongest(candidate, network, laws, clean, reference)
            robust = _robust(model, attacked, settings.eps) if fits else None
            if robust is not None and robust > (trials[chosen].robust or 0):
                best, chosen = model, len(trials)
            trials.append(Trial(model.settings | candidate.training, change, robust))
    trials[chosen] = replace(trials[chosen], chosen=True)
    return Tuning(best, trials, len(clean), len(attacked))


def _strongest(
    candidate: TuningSettings, network: nn.Module, laws: Mapping[str, Law], clean: Split, reference: Estimate
) -> tuple[RandomEnsemble, float, bool]:
    """By bisection, the most noise within the budget, or else the least: its model, its cost, and whether it fits."""
    scales, best = list(_SCALES) if any(getattr(candidate, noise) for noise in NOISES) else [1], None
    while scales:
        middle = len(scales) // 2
        noises = {noise: min(1, round(scales[middle] * getattr(candidate, noise), 6)) for noise in NOISES}
        model = defended(network, laws, candidate.but(**noises))
        found = score(model, clean.images, clean.labels, draws=_DRAWS)
        changes = [ours - theirs for ours, theirs in zip(found.per_image, reference.per_image, strict=True)]
        # A standard error to spare, or half of all choices would break the budget on other images.
        change, error = statistics.fmean(changes), statistics.pstdev(changes) / len(changes) ** 0.5
        if change - error >= -candidate.budget:
            best, scales = (model, change, True), scales[middle + 1 :]
        else:
            scales = scales[:middle]
    return best or (model, change, False)


def _robust(model: RandomEnsemble, attacked: Split, eps: float) -> float:
    options: dict[str, Any] = {"threats": ["whitebox"], "attacks": ["adaptive"], "draws": _DRAWS, "progress": False}
    return evaluate(model, attacked.images, attacked.labels, eps, **options).robust.value
