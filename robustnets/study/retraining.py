"""The step that trains a base further: with the draws on, against an adversary, or with neither as a control."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustnets.defense.files import write_model
from robustnets.defense.settings import DrawSettings
from robustnets.defense.variant import Variant
from robustnets.distribution.laws import load_laws
from robustnets.study.keys import keyed
from robustnets.study.replicates import require_sound, run_training, training_seconds
from robustnets.study.settings import DefenseSettings
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace
from robustnets.training.designs import Design
from robustnets.training.drawing import Members


def retraining_step(
    space: Workspace, lineage: dict[str, Any], base: Step | Given, laws: Step | None, defense: DefenseSettings
) -> Step:
    settings, data = space.settings, space.data
    recipe = defense.recipe_from(settings.recipe)
    # The recipe's augmentation does what a member's shift and mirror would.
    variant = defense.variant.model_copy(update={"shift": 0, "mirror": False})
    variant = variant if variant.changes else Variant(layers=1, fraction=0)
    is_control = not variant.changes and defense.adversary is None
    training = {
        "recipe": keyed("retraining.recipe", recipe),
        "draws": keyed("retraining.draws", variant),
        "is_control": is_control,
    }
    recorded = lineage | {"retraining": training | {"precision": settings.precision, "seed": settings.seed}}
    how = ["with draws"] * variant.changes + [f"against {recipe.adversary}"] * bool(recipe.attack_steps)
    label = " ".join([lineage["model"]["name"], "retrained", *how])

    def make(path: Path, finish: Finish) -> None:
        require_sound(base)
        network = space.load(base.path)
        learner = (
            Members(network, load_laws(laws.path) if laws else {}, DrawSettings(**dict(variant)))
            if variant.changes
            else network
        )
        result = run_training(space, learner, Design("retrained", 0, settings.seed), recipe, path, label, recorded)
        if is_control and _tuning_accuracy(space, before := space.load(base.path)) > _tuning_accuracy(space, network):
            # A defense must not look good beside a base that more training has spoilt.
            network, result = before, {"status": "ok", "kept_base": True}
        write_model(path, network, finish(result))
        path.with_suffix(".ckpt").unlink(missing_ok=True)

    inputs = {"base": base, "train": Given(data.train.digest), "test": Given(data.test.digest)}
    inputs |= {"laws": laws} if laws else {}
    return Step("retrained", label, settings.out, recorded, inputs, make, lambda: training_seconds(space, recipe))


def _tuning_accuracy(space: Workspace, network: nn.Module) -> float:
    from robustnets.training.outcome import accuracy

    return accuracy(network, space.data.for_tuning, space.device, torch.contiguous_format)
