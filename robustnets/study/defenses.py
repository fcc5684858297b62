"""The steps that train a base further, and that build or tune a defense."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.bagged import Bagged
from robustnets.defense.files import write_model
from robustnets.distribution.laws import Laws
from robustnets.storage.records import REVISIONS
from robustnets.study.estimates import tuning_passes
from robustnets.study.keys import keyed
from robustnets.study.replicates import sound_base, training_options, training_seconds
from robustnets.study.settings import DefenseSettings
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Network, Workspace, given_images
from robustnets.tuning.retraining import defended, train_further
from robustnets.tuning.search import search
from robustnets.tuning.settings import TuningSettings


def retraining_step(
    space: Workspace, lineage: dict[str, Any], base: Network, laws: Step[Laws] | None, defense: TuningSettings
) -> Step[nn.Module]:
    settings, data = space.settings, space.data
    data.require_training()
    recipe, draws = defense.recipe_from(space.recipe), defense.training_draws
    training = {
        "recipe": keyed("retraining.recipe", recipe),
        "draws": keyed("retraining.draws", draws),
        "is_control": defense.only_trains_longer,
        "precision": settings.precision,
        "seed": settings.seed,
    }
    # Data that may not be mirrored is not flipped; only a replicate's lineage says so already.
    recorded = lineage | {"retraining": training | ({} if "data" in lineage else {"flip": data.mirror})}
    how = ["with draws"] * draws.changes + [f"against {recipe.adversary}"] * bool(recipe.attack_steps)
    label = " ".join([lineage["model"]["name"], "retrained", *how])

    def make(path: Path, finish: Finish) -> None:
        network = sound_base(base)
        with training_options(space, path, label, recorded) as options:
            found = train_further(network, data, _loaded(laws), defense, space.recipe, settings.seed, **options)
            write_model(path, found.network, finish(found.recorded))

    return Step(
        kind="retrained",
        label=label,
        out=settings.out,
        settings=recorded,
        inputs={"base": base, "train": given_images(data.train), "test": given_images(data.test)} | _named(laws),
        make=make,
        read=space.load,
        seconds=lambda: training_seconds(space, recipe),
    )


def ensemble_step(
    space: Workspace, lineage: dict[str, Any], defense: DefenseSettings, base: Network, laws: Step[Laws] | None
) -> Step[nn.Module]:
    def make(path: Path, finish: Finish) -> None:
        write_model(path, defended(sound_base(base), _loaded(laws), defense), finish({}))

    return _defense_step(space, lineage, defense, {"base": base} | _named(laws), make)


def committee_step(
    space: Workspace, lineage: dict[str, Any], defense: DefenseSettings, networks: Sequence[Network]
) -> Step[nn.Module]:
    def make(path: Path, finish: Finish) -> None:
        write_model(path, Bagged(map(sound_base, networks)), finish({}))

    inputs = {f"network {number}": network for number, network in enumerate(networks)}
    return _defense_step(space, lineage, defense, inputs, make)


def tuning_step(
    space: Workspace,
    lineage: dict[str, Any],
    defense: DefenseSettings,
    networks: Sequence[tuple[TuningSettings, Network]],
    laws: Step[Laws] | None,
) -> Step[nn.Module]:
    """`networks` has the control's settings and network first, and then each candidate's."""
    (undefended, control), *candidates = networks
    tuning = space.data.for_tuning

    def network_for(wanted: TuningSettings) -> nn.Module | None:
        network = next(network for settings, network in networks if settings == wanted)
        return sound_base(network) if network is control or network.is_sound else None

    def make(path: Path, finish: Finish) -> None:
        found = search(defense, undefended, network_for, space.data, _loaded(laws), space.job.progress)
        write_model(path, found.defended, finish(found.recorded))

    def seconds() -> float:
        return len(candidates) * tuning_passes(defense, len(tuning)) * space.attack_pass_seconds

    # The candidates and the attack are part of the key, so that a better search is never answered from an older one.
    inputs: dict[str, Step[Any] | Given[Any]] = {"control": control, "images": given_images(tuning), **_named(laws)}
    inputs["attack's revision"] = Given(str(REVISIONS["verdict"]), lambda: None)
    inputs |= {f"candidate {settings.described | settings.training}": network for settings, network in candidates}
    return _defense_step(space, lineage, defense, inputs, make, seconds)


def _defense_step(
    space: Workspace,
    lineage: dict[str, Any],
    defense: DefenseSettings,
    inputs: Mapping[str, Step[Any] | Given[Any]],
    make: Callable[[Path, Finish], None],
    seconds: Callable[[], float] = lambda: 1,
) -> Step[nn.Module]:
    return Step(
        kind="defense",
        label=f"{lineage['model']['name']} {defense.name} defense",
        out=space.settings.out,
        settings=lineage | {"defense": keyed("defense", defense)},
        inputs=inputs,
        make=make,
        read=space.load,
        seconds=seconds,
    )


def _named(laws: Step[Laws] | None) -> dict[str, Step[Any] | Given[Any]]:
    return {"laws": laws} if laws else {}


def _loaded(laws: Step[Laws] | None) -> Laws:
    return laws.load() if laws else Laws({})
