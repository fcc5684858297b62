"""The step that trains a replicate."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.files import write_model
from robustnets.progress import progress_bar
from robustnets.storage.checkpoints import read_network
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace
from robustnets.training.designs import Design
from robustnets.training.logs import replicate_logger


def training_settings(space: Workspace) -> dict[str, Any]:
    """What all replicates of a study have in common."""
    settings = space.settings
    return {
        "data": {"name": space.data.name, "train_images": len(space.data.train), "mirror": space.data.mirror},
        "model": space.model_settings,
        "recipe": settings.recipe.model_dump(),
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
    keyed = training_settings(space) | {"design": asdict(design)}
    label = f"{space.model_name} {kind} {index}"

    def make(path: Path, finish: Finish) -> None:
        from robustnets.training.fit import fit

        network = space.build(design.init_seed)
        initial = _moments(network)
        checkpoint = path.with_suffix(".ckpt")
        with (
            replicate_logger(settings.logger, settings.out, path.stem, keyed) as logger,
            progress_bar(label, show=space.show_progress) as advance,
        ):
            result = fit(
                network,
                data,
                design,
                settings.recipe,
                device=space.device,
                precision=settings.precision,
                checkpoint=checkpoint,
                logger=logger,
                advance=advance,
            )
        layers = {name: moments | {"initial_std": initial[name]["std"]} for name, moments in _moments(network).items()}
        size = sum(parameter.numel() for parameter in network.parameters())
        write_model(
            path, network, finish(result | {"init_seed": design.init_seed, "parameters": size, "layers": layers})
        )
        checkpoint.unlink(missing_ok=True)

    def seconds() -> float:
        passes = settings.recipe.epochs * len(data.train) * settings.recipe.passes + len(data.test)
        return passes * space.seconds_per_image

    inputs = {"train": Given(data.train.digest), "test": Given(data.test.digest)}
    return Step("replicate", label, settings.out, keyed, inputs, make, seconds)


def is_sound(source: Step | Given) -> bool:
    """False for a replicate that diverged or stayed at chance."""
    return isinstance(source, Given) or source.record.result["status"] == "ok"


def _moments(network: nn.Module) -> dict[str, dict[str, float]]:
    """Each weight matrix's or kernel's standard deviation and excess kurtosis."""
    moments = {}
    for name, tensor in read_network(network).parameters.items():
        if tensor.ndim > 1:
            centred = tensor.float() - tensor.float().mean()
            std = centred.square().mean().sqrt()
            moments[name] = {"std": std.item(), "kurtosis": (centred / std.clamp(min=1e-30)).pow(4).mean().item() - 3}
    return moments
