"""The step that trains a replicate."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.files import write_model
from robustnets.errors import InputError
from robustnets.progress import progress_bar
from robustnets.study.keys import keyed
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace
from robustnets.training.designs import Design
from robustnets.training.logs import replicate_logger
from robustnets.training.outcome import stored_status
from robustnets.training.recipes import Recipe


def training_settings(space: Workspace) -> dict[str, Any]:
    """What all replicates of a study have in common."""
    settings = space.settings
    return {
        "data": {"name": space.data.name, "train_images": len(space.data.train), "mirror": space.data.mirror},
        "model": space.model_settings,
        "recipe": keyed("recipe", settings.recipe),
        "precision": settings.precision,
        "seed": settings.seed,
    }


def replicate_step(space: Workspace, kind: str, index: int) -> Step:
    settings, data = space.settings, space.data
    design = Design(
        kind,
        index,
        settings.seed,
        base=settings.defense.base if kind == "paired" else None,
        share=settings.replicates.share if kind == "subsample" else None,
    )
    recorded = training_settings(space) | {"design": asdict(design)}
    label = f"{space.model_name} {kind} {index}"

    def make(path: Path, finish: Finish) -> None:
        network = space.build(design.init_seed)
        result = run_training(space, network, design, settings.recipe, path, label, recorded)
        write_model(path, network, finish(result))
        path.with_suffix(".ckpt").unlink(missing_ok=True)

    inputs = {"train": Given(data.train.digest), "test": Given(data.test.digest)}
    return Step(
        "replicate", label, settings.out, recorded, inputs, make, lambda: training_seconds(space, settings.recipe)
    )


def run_training(
    space: Workspace,
    network: nn.Module,
    design: Design,
    recipe: Recipe,
    path: Path,
    label: str,
    recorded: dict[str, Any],
) -> dict[str, Any]:
    """Train `network` in place for the step that writes `path`, going on from the `.ckpt` beside it."""
    from robustnets.training.fit import train_network

    settings = space.settings
    with (
        replicate_logger(settings.logger, settings.out, path.stem, recorded) as logger,
        progress_bar(label, show=space.show_progress) as advance,
    ):
        return train_network(
            network,
            space.data,
            recipe,
            design=design,
            device=space.device,
            precision=settings.precision,
            cuda_graph=not space.factory,
            checkpoint=path.with_suffix(".ckpt"),
            logger=logger,
            advance=advance,
        ).recorded


def training_seconds(space: Workspace, recipe: Recipe) -> float:
    return (recipe.epochs * len(space.data.train) * recipe.passes + len(space.data.test)) * space.seconds_per_image


def is_sound(source: Step | Given) -> bool:
    """False for a network that diverged, collapsed or stayed at chance."""
    return isinstance(source, Given) or stored_status(source.record.result) == "ok"


def require_sound(base: Step | Given) -> None:
    if isinstance(base, Step) and not is_sound(base):
        remedy = "choose another with defense.base, or change recipe.lr or recipe.epochs"
        raise InputError(
            f"the base, {base.label}, is unusable ({stored_status(base.record.result)}); "
            + (remedy if base.kind == "replicate" else "change defense.rate or defense.epochs")
        )
