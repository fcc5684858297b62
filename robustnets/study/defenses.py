"""The steps that build a defense from given settings."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robustnets.defense.committee import Committee
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.files import write_model
from robustnets.distribution.laws import load_laws
from robustnets.study.keys import keyed
from robustnets.study.replicates import require_sound
from robustnets.study.settings import DefenseSettings
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace
from robustnets.training.drawing import centred_on


def defense_step(space: Workspace, lineage: dict[str, Any], network: Step | Given, laws: Step | None) -> Step:
    def make(path: Path, finish: Finish) -> None:
        require_sound(network)
        write_model(path, build_defense(space, network, laws, space.defense), finish({}))

    return named_step(space, lineage, {"base": network} | ({"laws": laws} if laws else {}), make)


def committee_step(space: Workspace, lineage: dict[str, Any], networks: Sequence[Step | Given]) -> Step:
    def make(path: Path, finish: Finish) -> None:
        for network in networks:
            require_sound(network)
        write_model(path, Committee(space.load(network.path) for network in networks), finish({}))

    return named_step(space, lineage, {f"network {number}": one for number, one in enumerate(networks)}, make)


def named_step(
    space: Workspace, lineage: dict[str, Any], inputs: Mapping[str, Step | Given], make: Callable[[Path, Finish], None]
) -> Step:
    defense = space.defense
    recorded = lineage | {"defense": keyed("defense", defense)}
    label = f"{lineage['model']['name']} {defense.name} defense"
    return Step("defense", label, space.settings.out, recorded, inputs, make, lambda: 1)


def build_defense(
    space: Workspace, network: Step | Given, laws: Step | None, defense: DefenseSettings
) -> RandomEnsemble:
    base = space.load(network.path).requires_grad_(False)
    fitted = centred_on(base, load_laws(laws.path)) if laws else {}
    return RandomEnsemble(base, fitted, members=defense.members, combine=defense.combine, **dict(defense.variant))
