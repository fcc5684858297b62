"""The step that trains a replicate."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.data import seen
from robustnets.defense.files import write_model
from robustnets.errors import InputError
from robustnets.progress import progress_bar
from robustnets.storage.status import stored_status
from robustnets.study.steps import Finish, Step
from robustnets.study.workspace import Network, Workspace, given_images
from robustnets.training.designs import Design
from robustnets.training.logs import replicate_logger
from robustnets.training.recipes import Recipe
from robustnets.training.validation import in_words, validation_size

_VALIDATION_PASSES = 11  # for each image: the attack's ten steps, and scoring


def replicate_step(space: Workspace, kind: str, index: int) -> Step[nn.Module]:
    settings, data = space.settings, space.data
    design = Design(
        kind,
        index,
        settings.seed,
        base=settings.defense.base if kind == "paired" else None,
        share=settings.replicates.share if kind == "subsample" else None,
    )
    recorded = space.training_settings | {"design": asdict(design)}
    label = f"{space.model_name} {kind} {index}"

    def make(path: Path, finish: Finish) -> None:
        from robustnets.training.fit import train_network

        network = space.untrained(design.init_seed)
        recipe = space.recipe.model_copy(update={"start": None, "start_key": None})
        own: dict[str, Any] = {name: getattr(settings, name) for name in ("devices", "compile", "fused")}
        own |= {"cuda_graph": space.job.own_model is None, "keep_in": settings.out / "epochs" / path.stem}
        with training_options(space, path, label, recorded) as options:
            trained = train_network(network, data, recipe, design=design, settings=recorded, **own, **options)
            seen.note(network, trained.provenance)
            record = finish(trained.recorded)
            files = {name: str(file) for name, file in settings.recipe if isinstance(file, Path)}
            used = {"files": record.context["files"] | files, "compile": settings.compile, "fused": settings.fused}
            write_model(path, network, replace(record, context=record.context | used))

    return Step(
        kind="replicate",
        label=label,
        out=settings.out,
        settings=recorded,
        inputs={"train": given_images(data.train), "test": given_images(data.test)},
        make=make,
        read=space.load,
        seconds=lambda: training_seconds(space, settings.recipe),
    )


@contextmanager
def training_options(space: Workspace, path: Path, label: str, recorded: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The keywords of `train_network` for the block that writes `path`. It goes on from the `.ckpt` beside that."""
    settings, checkpoint = space.settings, path.with_suffix(".ckpt")

    def show(row: dict[str, float]) -> None:
        """A line that stays, which a cluster's log file gets too."""
        if space.job.progress and (validated := in_words(row)):
            print(f"{label}, epoch {row['epoch']}: train_loss {row['train_loss']:.3f}  {validated}", file=sys.stderr)

    with (
        replicate_logger(settings.logger, settings.out, path.stem, recorded) as logger,
        progress_bar(label, show=space.job.progress) as advance,
    ):
        yield {
            "device": space.device,
            "precision": settings.precision,
            "checkpoint": checkpoint,
            "logger": logger,
            "advance": advance,
            "on_epoch": show,
        }
    checkpoint.unlink(missing_ok=True)


def training_seconds(space: Workspace, recipe: Recipe) -> float:
    held_out = validation_size(recipe.validation, len(space.data.train))
    epoch = (len(space.data.train) - held_out) * recipe.passes + held_out * (_VALIDATION_PASSES if recipe.eps else 1)
    passes = recipe.epochs * epoch + len(space.data.test)
    return passes * space.training_pass_seconds


def sound_base(base: Network) -> nn.Module:
    """The network, unless its training failed."""
    if isinstance(base, Step) and not base.is_sound:
        remedy = "choose another with defense.base, or change recipe.lr or recipe.epochs"
        raise InputError(
            f"the base, {base.label}, is unusable ({stored_status(base.record.result)}); "
            + (remedy if base.kind == "replicate" else "change defense.rate or defense.epochs")
        )
    return base.load()
