"""The step that finds the most robust defense within a budget of clean accuracy, on the tuning images."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustnets.defense.files import write_model
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.evaluate import evaluate, score
from robustnets.progress import progress_bar
from robustnets.study.defenses import build_defense, named_step
from robustnets.study.replicates import is_sound, require_sound
from robustnets.study.searches import NOISES
from robustnets.study.settings import DefenseSettings
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace

_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.4, 2, 3)  # of a candidate's noise
_DRAWS = 2


@dataclass(frozen=True)
class _Tried:
    defense: DefenseSettings
    network: Step | Given
    clean_change: float
    fits: bool


def tuning_step(
    space: Workspace,
    lineage: dict[str, Any],
    control: Step | Given,
    laws: Step | None,
    candidates: Mapping[DefenseSettings, Step | Given],
) -> Step:
    """`candidates` gives each one's network. `control` is the undefended one, from which the budget counts."""
    asked, tuning = space.settings.defense, space.data.for_tuning
    clean, attacked = tuning[: asked.clean_images], tuning[: asked.images]

    def tried(defense: DefenseSettings, network: Step | Given, reference: Estimate) -> _Tried:
        found = score(build_defense(space, network, laws, defense), clean.images, clean.labels, draws=_DRAWS)
        changes = [ours - theirs for ours, theirs in zip(found.per_image, reference.per_image, strict=True)]
        # A standard error to spare, or half of all choices would break the budget on other images.
        change, error = statistics.fmean(changes), statistics.pstdev(changes) / len(changes) ** 0.5
        return _Tried(defense, network, change, change - error >= -asked.budget)

    def strongest(defense: DefenseSettings, network: Step | Given, reference: Estimate) -> _Tried:
        """By bisection, the most noise that fits; or the least, if none does."""
        scales, best = list(_SCALES) if any(getattr(defense, noise) for noise in NOISES) else [1], None
        while scales:
            middle = len(scales) // 2
            trial = tried(_scaled(defense, scales[middle]), network, reference)
            best, scales = (trial, scales[middle + 1 :]) if trial.fits else (best, scales[:middle])
        return best or trial

    def robust(trial: _Tried) -> float:
        model = build_defense(space, trial.network, laws, trial.defense)
        options: dict[str, Any] = {"threats": ["whitebox"], "attacks": ["adaptive"], "progress": False}
        return evaluate(model, attacked.images, attacked.labels, asked.eps, draws=_DRAWS, **options).robust.value

    def make(path: Path, finish: Finish) -> None:
        require_sound(control)
        reference = score(space.load(control.path), clean.images, clean.labels)
        trials = [_Tried(asked.but(epochs=0, members=1), control, 0.0, True)]  # no defense always fits
        sound = {defense: network for defense, network in candidates.items() if is_sound(network)}
        robusts = [robust(trials[0])]
        with progress_bar("tuning", show=space.show_progress) as advance:
            for number, (defense, network) in enumerate(sound.items()):
                advance(number / len(sound), f"candidate {number + 1}/{len(sound)}")
                trials.append(trial := strongest(defense, network, reference))
                robusts.append(robust(trial) if trial.fits else -1)
        best = trials[robusts.index(max(robusts))]
        rows = [
            {
                "settings": trial.defense.described,
                "clean_change": trial.clean_change,
                "robust": found if trial.fits else None,
                "chosen": trial is best,
            }
            for trial, found in zip(trials, robusts, strict=True)
        ]
        result = {"tuning": rows, "images": {"split": "tuning", "clean": len(clean), "attacked": len(attacked)}}
        write_model(path, build_defense(space, best.network, laws, best.defense), finish(result))

    inputs = {"control": control, "images": Given(tuning.digest)} | ({"laws": laws} if laws else {})
    # The candidates are part of the key, so that a better search is never answered from an older one.
    inputs |= {f"candidate {defense.described}": network for defense, network in candidates.items()}
    step = named_step(space, lineage, inputs, make)
    passes = len(candidates) * (asked.members * len(clean) + (100 + 4 * asked.members) * len(attacked))
    step.seconds = lambda: passes * space.seconds_per_image
    return step


def _scaled(defense: DefenseSettings, scale: float) -> DefenseSettings:
    return defense.but(**{noise: min(1, round(scale * getattr(defense, noise), 6)) for noise in NOISES})
