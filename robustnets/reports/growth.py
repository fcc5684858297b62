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
    """A mean over replicates, or a difference of two, with half the width of its interval."""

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
    """The median layer's value, averaged over replicates, with its 95% interval."""
    values = _medians(study, measure)
    return Mean(statistics.mean(values), _reach([values], 0.95))


def change(small: Study, large: Study, measure: str, level: float) -> Mean:
    """`typical` of `large` less that of `small`, with Welch's interval at that level of confidence."""
    before, after = _medians(small, measure), _medians(large, measure)
    return Mean(statistics.mean(after) - statistics.mean(before), _reach([before, after], level))


def _medians(study: Study, measure: str) -> list[float]:
    return [statistics.median(layers) for layers in by_layer(study, measure)]


def _reach(groups: Sequence[Sequence[float]], level: float) -> float:
    """Half the width of the interval of a sum or difference of the groups' means (Welch and Satterthwaite)."""
    if min(map(len, groups)) < 2:
        return math.inf
    parts = [statistics.variance(group) / len(group) for group in groups]
    if not any(parts):
        return 0.0
    freedom = sum(parts) ** 2 / sum(part**2 / (len(group) - 1) for part, group in zip(parts, groups, strict=True))
    return float(special.stdtrit(freedom, (1 + level) / 2)) * math.sqrt(sum(parts))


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
