"""The steps that fit laws and compare groups of replicates."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from robustnets.distribution.comparison import compare, split_variance
from robustnets.distribution.fitting import fit_laws
from robustnets.errors import InputError
from robustnets.storage.checkpoints import Weights
from robustnets.storage.records import write_record
from robustnets.study.replicates import is_sound
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace
from robustnets.training.designs import Design

Sources = Sequence[Step | Given]


def laws_step(
    space: Workspace,
    lineage: dict[str, Any],
    source: str,
    replicates: Sources,
    scope: str,
    reference: Step | Given | None,
) -> Step:
    family = space.settings.law.family if scope == space.settings.law.scope else "auto"

    def make(path: Path, finish: Finish) -> None:
        sound = _sound(space, replicates, source)
        laws = fit_laws(sound, scope, family, _weights(space, reference) if reference else None)
        described, tensors = laws.to_stored()
        write_record(path, finish({"laws": described, "replicates": len(sound)}), tensors)

    keyed = lineage | {"law": {"scope": scope, "family": family, "source": source, "count": len(replicates)}}
    inputs = _numbered(source, replicates) | ({"reference": reference} if reference else {})
    label = f"{lineage['model']['name']} {source} {scope} laws"
    return Step("laws", label, space.settings.out, keyed, inputs, make, lambda: 1 + len(replicates) / 4)


def comparison_step(space: Workspace, lineage: dict[str, Any], groups: dict[str, Sources]) -> Step:
    (name_a, group_a), (name_b, group_b) = groups.items()

    def make(path: Path, finish: Finish) -> None:
        write_record(path, finish(asdict(compare(_sound(space, group_a, name_a), _sound(space, group_b, name_b)))))

    keyed = lineage | {"groups": [name_a, name_b]}
    label = f"{lineage['model']['name']} {name_a} against {name_b}"
    inputs = _numbered(name_a, group_a) | _numbered(name_b, group_b)
    return Step("comparison", label, space.settings.out, keyed, inputs, make, lambda: len(inputs) / 4)


def variance_step(space: Workspace, lineage: dict[str, Any], crossed: Sequence[Step]) -> Step:
    """For a crossed design: how much of the variation is the resample's, and how much the seed's."""

    def make(path: Path, finish: Finish) -> None:
        cells = {Design("crossed", index, 0).cell: step for index, step in enumerate(crossed)}
        side = range(math.isqrt(len(crossed)))
        grid = [[cells[resample, seed] for seed in side] for resample in side]
        whole = [[step.path for step in row] for row in grid if all(map(is_sound, row))]
        if len(whole) < 2:
            raise InputError("too many crossed replicates failed to split the variance; try a lower recipe.lr")
        write_record(path, finish({"sizes": [len(whole), len(side)], "rows": split_variance(whole)}))

    label = f"{lineage['model']['name']} resample against seed"
    return Step(
        "variance", label, space.settings.out, lineage, _numbered("crossed", crossed), make, lambda: len(crossed) / 4
    )


def _numbered(name: str, sources: Sources) -> dict[str, Step | Given]:
    return {f"{name} {number}": source for number, source in enumerate(sources)}


def _weights(space: Workspace, source: Step | Given) -> Weights:
    """A user's file goes through their network where there is one, which gives its tensors that one's names."""
    if isinstance(source, Given) and space.factory:
        return space.load(source.path)
    assert source.path
    return source.path


def _sound(space: Workspace, sources: Sources, name: str) -> list[Weights]:
    if sound := [_weights(space, source) for source in sources if is_sound(source)]:
        return sound
    raise InputError(
        f"every {name} replicate diverged or stayed at chance; try a lower recipe.lr or more recipe.epochs"
    )
