"""How weights change with the model: their spread relative to the initialisation, their tails and their family."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from robustnets.reports.studies import Study
from robustnets.reports.tables import Table, family_counts

MEASURES = {"growth": "spread over initial spread", "kurtosis": "excess kurtosis"}


@dataclass(frozen=True)
class Mean:
    """A mean over replicates, with a 97.5% interval so that two of them hold together at 95%."""

    value: float
    reach: float

    def __str__(self) -> str:
        return f"{self.value:.2f}" + (f" ± {self.reach:.2f}" if math.isfinite(self.reach) else "")


def by_layer(study: Study, measure: str) -> list[list[float]]:
    """For each bootstrap replicate (or each of another kind, if there is none), `measure` of each weight tensor."""
    sound = {kind: [one for one in group if one.held["status"] == "ok"] for kind, group in study.kinds.items()}
    chosen = sound.get("bootstrap") or max(sound.values(), key=len)
    return [
        [
            layer["kurtosis"] if measure == "kurtosis" else layer["std"] / (layer["initial_std"] or math.inf)
            for layer in result.held["layers"].values()
        ]
        for result in chosen
    ]


def typical(study: Study, measure: str) -> Mean:
    """The median layer's value, averaged over replicates."""
    values = [statistics.median(layers) for layers in by_layer(study, measure)]
    if len(values) < 2:
        return Mean(values[0], math.inf)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Mean(statistics.mean(values), float(special.stdtrit(len(values) - 1, 0.9875)) * error)


def trained(studies: Sequence[Study]) -> list[Study]:
    return [study for study in studies if study.sound_replicates and study.sound_replicates[0].held["layers"]]


def growth_table(studies: Sequence[Study]) -> Table:
    rows = []
    for study in trained(studies):
        held = study.sound_replicates[0].held
        laws = next(iter(study.laws.values()), None)
        kernels = [laws.held["laws"][name] for name in held["layers"] if name in laws.held["laws"]] if laws else []
        rows.append(
            {"model": study.title, "parameters": held["parameters"], "depth": len(held["layers"])}
            | {title: typical(study, measure) for measure, title in MEASURES.items()}
            | {"families of weight tensors": family_counts(kernels) or None}
        )
    return rows
