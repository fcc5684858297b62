"""The steps that fit laws, compare groups of replicates, and summarise a bootstrap."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.distribution.comparison import Comparison, compare, split_variance
from robustnets.distribution.fitting import fit_laws
from robustnets.distribution.laws import Laws, load_laws
from robustnets.errors import InputError
from robustnets.storage.checkpoints import Weights, key_if_held, read_checkpoint
from robustnets.storage.records import read_record, write_record
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Network, Workspace
from robustnets.training.designs import Design
from robustnets.uncertainty.bootstrap import Bootstrap
from robustnets.uncertainty.summary import MOST_IMAGES, summarise_predictions, summarise_weights

_SECONDS_A_NETWORK = 0.25  # for the estimate of time


def laws_step(
    space: Workspace,
    lineage: dict[str, Any],
    source: str,
    replicates: Sequence[Network],
    scope: str,
    reference: Network | None,
) -> Step[Laws]:
    family = space.settings.law.family if scope == space.settings.law.scope else "auto"

    def make(path: Path, finish: Finish) -> None:
        sound = _sound(space, replicates, source)
        laws = fit_laws(
            sound,
            scope,
            family,
            _weights(space, reference) if reference else None,
            model=_own(space) if scope != "layer" else None,
        )
        described, tensors = laws.to_stored()
        write_record(path, finish({"laws": described, "replicates": len(sound)}), tensors)

    return Step(
        kind="laws",
        label=f"{lineage['model']['name']} {source} {scope} laws",
        out=space.settings.out,
        settings=lineage | {"law": {"scope": scope, "family": family, "source": source, "count": len(replicates)}},
        inputs=_numbered(source, replicates) | ({"reference": reference} if reference else {}),
        make=make,
        read=load_laws,
        seconds=lambda: 1 + len(replicates) * _SECONDS_A_NETWORK,
    )


def comparison_step(
    space: Workspace, lineage: dict[str, Any], groups: Mapping[str, Sequence[Network]]
) -> Step[Comparison]:
    (name_a, group_a), (name_b, group_b) = groups.items()

    def make(path: Path, finish: Finish) -> None:
        write_record(path, finish(asdict(compare(_sound(space, group_a, name_a), _sound(space, group_b, name_b)))))

    return Step(
        kind="comparison",
        label=f"{lineage['model']['name']} {name_a} against {name_b}",
        out=space.settings.out,
        settings=lineage | {"groups": [name_a, name_b]},
        inputs=_numbered(name_a, group_a) | _numbered(name_b, group_b),
        make=make,
        read=lambda path: Comparison(**read_record(path)[0].result),
        seconds=lambda: (len(group_a) + len(group_b)) * _SECONDS_A_NETWORK,
    )


def variance_step(
    space: Workspace, lineage: dict[str, Any], crossed: Sequence[Step[nn.Module]]
) -> Step[list[dict[str, Any]]]:
    """For a crossed design: how much of the variation is the resample's, and how much the seed's."""

    def make(path: Path, finish: Finish) -> None:
        cells = {Design("crossed", index, 0).cell: step for index, step in enumerate(crossed)}
        side = range(math.isqrt(len(crossed)))
        grid = [[cells[resample, seed] for seed in side] for resample in side]
        whole = [[step.path for step in row] for row in grid if all(step.is_sound for step in row)]
        if len(whole) < 2:
            raise InputError("too many crossed replicates failed to split the variance; try a lower recipe.lr")
        write_record(path, finish({"sizes": [len(whole), len(side)], "rows": split_variance(whole)}))

    return Step(
        kind="variance",
        label=f"{lineage['model']['name']} resample against seed",
        out=space.settings.out,
        settings=lineage,
        inputs=_numbered("crossed", crossed),
        make=make,
        read=lambda path: read_record(path)[0].result["rows"],
        seconds=lambda: len(crossed) * _SECONDS_A_NETWORK,
    )


def bootstrap_step(
    space: Workspace, lineage: dict[str, Any], group: str, replicates: Sequence[Network], seeds: Sequence[Network] = ()
) -> Step[Bootstrap]:
    """Each weight across a group; and each prediction, unless they are a user's files, which come without data."""
    has_data = not space.settings.checkpoint

    def bootstrap() -> Bootstrap:
        files, further = ([one.path for one in held if one.is_sound and one.path] for held in (replicates, seeds))
        shape = space.data.test.images.shape[1:] if has_data else None
        return Bootstrap(files, model=_own(space), seeds=further, shape=shape, key=space.settings.checkpoint_key)

    def make(path: Path, finish: Finish) -> None:
        held: dict[str, Any] = {"replicates": sum(one.is_sound for one in replicates), "notes": []}
        try:
            held |= summarise_weights(found := bootstrap())
            if has_data:
                has_bags = any("oob_accuracy" in one.record.result for one in replicates if isinstance(one, Step))
                held["predictions"] = summarise_predictions(found, space.data, has_bags, space.device)
        except InputError as error:  # such as too few sound replicates, which the study's other steps can bear
            held["notes"].append(f"Left unfinished: {error}.")
        write_record(path, finish(held))

    def seconds() -> float:
        passes = min(MOST_IMAGES, len(space.data.test)) * space.training_pass_seconds / 2 if has_data else 0
        return (len(replicates) + len(seeds)) * (_SECONDS_A_NETWORK + passes)

    return Step(
        kind="bootstrap",
        label=f"{lineage['model']['name']} {group} intervals",
        out=space.settings.out,
        settings=lineage | {"group": group},
        inputs=_numbered(group, replicates) | _numbered("seed", seeds),
        make=make,
        read=lambda _: bootstrap(),
        seconds=seconds,
    )


def _own(space: Workspace) -> nn.Module | None:
    return None if space.job.own_model is None else space.build(0)


def _numbered(name: str, networks: Sequence[Network]) -> dict[str, Network]:
    return {f"{name} {number}": network for number, network in enumerate(networks)}


def _weights(space: Workspace, network: Network) -> Weights:
    """A user's file goes through their network where there is one, which gives its tensors that one's names."""
    if network.path is None or (isinstance(network, Given) and space.job.own_model is not None):
        return network.load()
    key = key_if_held(network.path, space.settings.checkpoint_key)
    return network.path if key is None else read_checkpoint(network.path, key)[1]


def _sound(space: Workspace, networks: Sequence[Network], name: str) -> list[Weights]:
    if sound := [_weights(space, network) for network in networks if network.is_sound]:
        return sound
    raise InputError(
        f"every {name} replicate diverged or stayed at chance; try a lower recipe.lr or more recipe.epochs"
    )
