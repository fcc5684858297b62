"""Sorting results into studies, and naming them by what sets them apart."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, TypeVar

from robustnets.quantities import format_eps
from robustnets.reports.results import Result, of_kind

_LINEAGE = ("data", "model", "normalize", "recipe", "precision", "devices", "seed", "checkpoint")

Facts = Mapping[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Study:
    """The results that stem from one model, trained one way on one data set by one revision of the code."""

    title: str
    results: list[Result]
    origin: Facts = field(default_factory=dict)
    """The settings and hashes that they share."""

    @property
    def replicates(self) -> list[Result]:
        found = of_kind(self.results, "replicate")
        return sorted(found, key=lambda result: (result.settings["design.kind"], result.settings["design.index"]))

    @property
    def sound_replicates(self) -> list[Result]:
        return [result for result in self.replicates if result.held["status"] == "ok"]

    @property
    def kinds(self) -> dict[str, list[Result]]:
        """The replicates that may be averaged. Subsamples of two shares, for one, are two kinds."""
        named: dict[Result, str] = {}
        for kind, group in grouped(self.replicates, lambda result: result.settings["design.kind"]).items():
            designs = [{k: v for k, v in result.record.settings["design"].items() if k != "index"} for result in group]
            keys = differing(designs)
            named |= {
                result: ", ".join([kind, *_spelt(design, keys)]) for result, design in zip(group, designs, strict=True)
            }
        return grouped(named, named.__getitem__)

    @property
    def laws(self) -> dict[str, Result]:
        """For each source, the newest revision's layer laws that were fitted to the most replicates."""
        found = [result for result in of_kind(self.results, "laws") if result.settings["law.scope"] == "layer"]
        found.sort(key=lambda one: (one.record.revision, one.settings["law.family"] == "auto", one.held["replicates"]))
        return dict(sorted({result.settings["law.source"]: result for result in found}.items()))

    @property
    def comparisons(self) -> list[Result]:
        """For each pair of groups, the newest revision's comparison of the most replicates."""
        found = of_kind(self.results, "comparison")
        found.sort(key=lambda result: (result.record.revision, sum(result.held["sizes"])))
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
    origins = _origins(results)
    groups = list(grouped(results, lambda result: repr(sorted(origins[result].items()))).values())
    groups.sort(key=lambda group: max(result.held.get("parameters", 0) for result in group))
    alike = grouped((origins[group[0]] for group in groups), _name)
    studies = []
    for group in groups:
        name = _name(origin := origins[group[0]])
        studies.append(Study(", ".join([name, *_spelt(origin, differing(alike[name]))]), group, origin))
    return studies


def swept(studies: Sequence[Study]) -> list[str]:
    """The settings of defenses and attacks that differ between the verdicts of any one study."""
    keys = []
    for study in studies:
        for group in grouped(study.verdicts, lambda result: result.record.revision).values():
            defended = [result.settings for result in group if result.settings["defense.name"] != "none"]
            keys += [key for key in differing(defended) if key.partition(".")[0] not in _LINEAGE]
            everyone = [result.settings for result in group]
            keys += [key for key in differing(everyone) if key.startswith("attack.")]
        # Across revisions and beside a base, a setting that is not stored is no difference.
        keys += [
            key
            for key in differing([result.settings for result in study.verdicts])
            if len({repr(result.settings[key]) for result in study.verdicts if key in result.settings}) > 1
        ]
    return list(dict.fromkeys(keys))


def told_apart(labels: Mapping[Result, Facts]) -> dict[Result, dict[str, Any]]:
    """These labels, with as much more as it takes for no two to be alike: settings, then hashes, then files."""
    told = {result: dict(label) for result, label in labels.items()}
    further: list[Callable[[Result], Facts]] = [
        lambda result: result.settings,
        lambda result: result.hashes,
        lambda result: {"file": result.path.name},
    ]
    for facts in further:
        alike = grouped(told, lambda result: repr(told[result])).values()
        keys = [key for group in alike for key in differing(list(map(facts, group)))]
        for result, label in told.items():
            label |= {key: shown(key, facts(result).get(key)) for key in keys}
    return told


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def differing(facts: Sequence[Facts]) -> list[str]:
    keys = dict.fromkeys(key for one in facts for key in one)
    return [key for key in keys if len({repr(one.get(key)) for one in facts}) > 1]


def shown(key: str, value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(shown(key, item) for item in value)}]"
    if isinstance(value, float):
        return format_eps(value) if key.endswith(("eps", "curve")) else f"{value:.12g}"
    return "" if value is None else str(value)


def _origins(results: Sequence[Result]) -> dict[Result, Facts]:
    """A replicate's origin is its settings and its data's hashes. What was made from it has the same."""
    by_digest = grouped(results, lambda result: result.record.digest)
    origins: dict[Result, Facts] = {}

    def replicate_behind(result: Result, depth: int = 0) -> Result | None:
        if result.kind == "replicate":
            return result
        # The longest chain is a verdict, its defense, the retrained network, its laws and their replicate.
        for role, digest in result.record.inputs.items() if depth < 5 and "checkpoint" not in result.settings else ():
            name = PureWindowsPath(result.record.context.get("files", {}).get(role, "")).name  # either slash
            for source in sorted(by_digest.get(digest, []), key=lambda one: one.path.name != name):
                if role != "surrogate" and (found := replicate_behind(source, depth + 1)):
                    return found
        return None

    for result in results:
        if source := replicate_behind(result):
            settings = {key: value for key, value in source.settings.items() if not key.startswith("design.")}
            origins[result] = settings | source.hashes | {"revision": source.record.outdated and source.record.revision}

    # A user's checkpoint has a study for each set of images that it is judged on, which its defenses and laws join.
    inherited: dict[str, Facts] = {}
    for result in reversed(results):
        if result not in origins:
            lineage = {key: value for key, value in result.settings.items() if key.partition(".")[0] in _LINEAGE}
            if result.kind == "verdict":
                origins[result] = lineage | {"images hash": result.hashes.get("images hash")}
            else:
                origins[result] = inherited.get(result.record.digest, lineage)
            inherited |= dict.fromkeys(result.record.inputs.values(), origins[result])
    return origins


def _spelt(facts: Facts, keys: Sequence[str]) -> list[str]:
    return [f"{key}={shown(key, facts[key])}" for key in keys if facts.get(key) is not None and key != "revision"]


def _name(origin: Facts) -> str:
    width = origin.get("model.width", 1)
    details = [f"width {shown('width', width)}"] * (width != 1) + [origin.get("data.name")]
    if depth := origin.get("model.depth"):
        details.insert(0, f"{depth}-{origin['model.widen']}")
    details.append(origin.get("recipe.objective.name") or origin.get("recipe.name"))
    details.append(origin.get("checkpoint") and f"checkpoint {origin['checkpoint']}")
    details.append(origin.get("revision") and f"older revision {origin['revision']}")
    return f"{origin.get('model.name', 'model')} ({', '.join(filter(None, details))})"
