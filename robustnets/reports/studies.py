"""Sorting results into studies, and naming them by what sets them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from robustnets.quantities import format_eps
from robustnets.reports.results import Result, of_kind

_LINEAGE = ("data", "model", "recipe", "precision", "seed", "checkpoint")


@dataclass(frozen=True)
class Study:
    """The results that stem from one model, trained one way on one data set."""

    title: str
    results: list[Result]

    @property
    def replicates(self) -> list[Result]:
        found = of_kind(self.results, "replicate")
        return sorted(found, key=lambda result: (result.settings["design.kind"], result.settings["design.index"]))

    @property
    def sound_replicates(self) -> list[Result]:
        return [result for result in self.replicates if result.held["status"] == "ok"]

    @property
    def laws(self) -> dict[str, Result]:
        """For each source, the layer laws fitted to the most replicates."""
        found = [result for result in of_kind(self.results, "laws") if result.settings["law.scope"] == "layer"]
        best = sorted(found, key=lambda result: (result.settings["law.family"] == "auto", result.held["replicates"]))
        return dict(sorted({result.settings["law.source"]: result for result in best}.items()))

    @property
    def comparisons(self) -> list[Result]:
        """For each pair of groups, the comparison of the most replicates."""
        found = sorted(of_kind(self.results, "comparison"), key=lambda result: sum(result.held["sizes"]))
        return list({tuple(result.settings["groups"]): result for result in found}.values())

    @property
    def verdicts(self) -> list[Result]:
        return of_kind(self.results, "verdict")

    @property
    def headline_verdicts(self) -> list[Result]:
        """Each defense's, which holds its base's too; and those of networks that no defense was built on."""
        paired = {result.record.inputs.get("undefended") for result in self.verdicts}
        return [result for result in self.verdicts if result.record.digest not in paired]


def studies_of(results: Sequence[Result]) -> list[Study]:
    """From the smallest model to the largest."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(repr(sorted(_lineage(result).items())), []).append(result)
    ordered = sorted(groups.values(), key=lambda group: max(result.held.get("parameters", 0) for result in group))
    lineages = [_lineage(group[0]) for group in ordered]
    titles = []
    for lineage in lineages:
        alike = [other for other in lineages if _name(other) == _name(lineage)]
        apart = [
            key for key, value in lineage.items() if value is not None and any(one.get(key) != value for one in alike)
        ]
        titles.append(", ".join([_name(lineage), *(f"{key}={shown(key, lineage[key])}" for key in apart)]))
    return [Study(title, group) for title, group in zip(titles, ordered, strict=True)]


def swept(studies: Sequence[Study]) -> list[str]:
    """The settings of defenses and attacks that differ between the verdicts of any one study."""
    keys = []
    for study in studies:
        settings = [_own_settings(result) for result in study.verdicts]
        defended = [one for one in settings if one["defense.name"] != "none"]
        for key in dict.fromkeys(key for one in settings for key in one):
            # A defense's setting that is off is not stored.
            off = key.startswith("defense.") and 0 < sum(key in one for one in defended) < len(defended)
            if off or len({repr(one[key]) for one in settings if key in one}) > 1:
                keys.append(key)
    return list(dict.fromkeys(keys))


def _own_settings(result: Result) -> dict[str, Any]:
    """Those of a defense and its attack, without the ones of training."""
    return {key: value for key, value in result.settings.items() if key.partition(".")[0] not in _LINEAGE}


def shown(key: str, value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(shown(key, item) for item in value)}]"
    if isinstance(value, float):
        return format_eps(value) if key.endswith(("eps", "curve")) else f"{value:g}"
    return "" if value is None else str(value)


def _lineage(result: Result) -> dict[str, Any]:
    # A user's checkpoint has one study, whichever data it is judged on.
    groups = set(_LINEAGE) - {"data"} if "checkpoint" in result.settings else _LINEAGE
    return {key: value for key, value in result.settings.items() if key.partition(".")[0] in groups}


def _name(lineage: dict[str, Any]) -> str:
    width = lineage.get("model.width", 1)
    details = [f"width {width:g}"] * (width != 1) + [lineage.get("data.name"), lineage.get("recipe.name")]
    details.append(lineage.get("checkpoint") and f"checkpoint {lineage['checkpoint']}")
    return f"{lineage['model.name']} ({', '.join(filter(None, details))})"
