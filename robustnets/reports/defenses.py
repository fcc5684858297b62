"""Defenses in words, and beside each other."""

from collections.abc import Mapping, Sequence
from typing import Any

from robustnets.evaluation.estimates import Estimate
from robustnets.quantities import format_eps
from robustnets.reports.charts import Chart, Series
from robustnets.reports.results import Result
from robustnets.reports.tables import Difference, Percent, Table

_OTHER_DRAWS = ("weight_noise", "input_noise", "shift", "mirror")


def served(result: Result) -> dict[str, Any]:
    """The settings of a verdict's defense; of a tuned one, those that were chosen."""
    asked = result.record.settings["defense"]
    return {"name": asked["name"]} | result.held["chosen"] if "chosen" in result.held else asked


def redraws_only(result: Result) -> bool:
    """Whether redrawn weights are all that is random in it, as in the source's defense."""
    defense = served(result)
    return bool(defense.get("fraction")) and not any(map(defense.get, _OTHER_DRAWS))


def describe_defense(result: Result) -> str:
    settings, defense = result.settings, served(result)
    if defense["name"] == "none":
        return ", ".join(["the checkpoint" if "checkpoint" in settings else "undefended", *_training(defense)])
    if defense["name"] == "replicates":
        return ", ".join([f"the mean of {defense['members']} seed replicates", *_training(defense)])
    source = f" from {settings['law.source']} {settings['law.scope']} laws" if "law.scope" in settings else ""
    voting = "voting " * (defense["combine"] == "vote")
    return f"{defense['members']} {voting}member{'s' * (defense['members'] > 1)}, {_changes(defense, source)}"


def describe_base(result: Result) -> str:
    """A sentence, if the base beside this defense is more than the network that was named."""
    if not (training := _training(result.held.get("base_defense", {}))):
        return ""
    return f" The base also had {training[0]}, without draws."


def tuning_table(defense: Result) -> Table:
    return [
        {
            "candidate": _changes(row["settings"]),
            "clean, points": f"{100 * row['clean_change']:+.1f}",
            "whitebox": "over budget" if row["robust"] is None else Percent(row["robust"]),
            "chosen": "yes" if row["chosen"] else None,
        }
        for row in defense.held.get("tuning", [])
    ]


def defense_table(verdicts: Sequence[Result]) -> Table:
    """Each defense's gains on its own base."""
    return [
        {"defense": _short_name(result), "what": describe_defense(result), "eps": format_eps(result.verdict.eps)}
        | {"clean, points": Difference(change)}
        | {
            f"{threat}, points": Difference(gain)
            for threat, gain in result.verdict.difference().items()
            if threat in result.verdict.threats
        }
        for result in sorted(verdicts, key=lambda result: result.verdict.eps)
        if (change := result.clean_change)
    ]


def frontier_charts(verdicts: Sequence[Result]) -> list[Chart]:
    """Clean against robust accuracy for each threat and ball, where there are defenses to compare."""
    cases: dict[tuple[str, float, str], dict[str, list[Result]]] = {}
    for result in verdicts:
        verdict = result.verdict
        for threat in (threat for threat, found in verdict.threats.items() if isinstance(found, Estimate)):
            cases.setdefault((verdict.norm, verdict.eps, threat), {}).setdefault(_short_name(result), []).append(result)
    names = list(dict.fromkeys(map(_short_name, verdicts)))
    return [
        Chart(
            f"{threat.capitalize()}, {norm} eps {format_eps(eps)}",
            "clean accuracy, %",
            f"{threat} accuracy at {format_eps(eps)}, %",
            [_points(name, results, threat, names.index(name)) for name, results in case.items()],
        )
        for (norm, eps, threat), case in sorted(cases.items())
        if sum(map(len, case.values())) > 2
    ]


def _points(name: str, results: Sequence[Result], threat: str, colour: int) -> Series:
    found = [result.verdict.estimates[threat] for result in results]
    clean = [round(100 * result.held["clean"]["value"], 2) for result in results]
    return Series.of_estimates(name, clean, found, "points", colour, list(map(describe_defense, results)))


def _short_name(result: Result) -> str:
    defense = result.record.settings["defense"]
    if defense["name"] == "none":
        return f"{defense['adversary']} alone" if defense.get("adversary") else "undefended"
    return f"tuned: {defense['search']}" if "search" in defense else defense["name"]


def _changes(defense: Mapping[str, Any], source: str = "") -> str:
    layers = defense["layers"]
    where = "the first convolution" if layers == 1 else f"the first {layers} convolutions"
    if isinstance(layers, list):
        where = f"convolution{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
    parts = {
        "fraction": f"{100 * defense['fraction']:.3g}% of {where} redrawn{source}",
        "biases": "biases too",
        "rescale": "responses rescaled",
        "weight_noise": f"noise of {defense.get('weight_noise', 0):.3g} on {where}",
        "input_noise": f"input noise of {255 * defense.get('input_noise', 0):.3g}/255",
        "shift": f"shifts up to {defense.get('shift')}",
        "mirror": "mirroring",
    }
    drawn = [text for name, text in parts.items() if defense.get(name)]
    return ", ".join([*(drawn or ["no draws"]), *_training(defense)])


def _training(defense: Mapping[str, Any]) -> list[str]:
    if not (epochs := defense.get("epochs")):
        return []
    adversary = defense.get("adversary") or "none"
    against = f" against {adversary.upper()} at {255 * defense.get('eps', 2 / 255):.3g}/255" * (adversary != "none")
    return [f"{epochs} more epoch{'s' * (epochs > 1)}{against}"]
