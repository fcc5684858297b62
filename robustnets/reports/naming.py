"""A defense, and what qualifies its verdict, in words."""

from collections.abc import Mapping
from typing import Any

from robustnets.evaluation.verdict import Verdict
from robustnets.reports.results import Result

_OTHER_DRAWS = ("weight_noise", "input_noise", "shift", "mirror", "source", "sources")


def unreliability(verdict: Verdict) -> str | None:
    """Why its headline, or its gain on the base, cannot be trusted."""
    base = verdict.undefended.unreliable if verdict.undefended else None
    return "; ".join(filter(None, [verdict.unreliable, base and f"for the base, {base}"])) or None


def is_trusted(result: Result) -> bool:
    """Whether it may enter a claim, or a chart of several verdicts, where it could not be marked."""
    return not (result.record.outdated or (result.kind == "verdict" and unreliability(result.verdict)))


def remarks(verdict: Verdict) -> list[str]:
    """What must be read with its headline."""
    found = [
        (why := unreliability(verdict)) and f"unreliable: {why}",
        (points := round(100 * (verdict.remaining or 0), 1)) and f"a longer attack may take {points} points more",
        verdict.approximation and f"gradients: {verdict.approximation}",
    ]
    return [remark for remark in found if remark]


def served(result: Result) -> dict[str, Any]:
    """The settings of a verdict's defense; of a tuned one, those that were chosen."""
    asked = result.record.settings["defense"]
    if "chosen" not in result.held:
        return asked
    return {key: asked[key] for key in ("name", "source") if key in asked} | result.held["chosen"]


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
    voting = "voting " * (defense.get("combine") == "vote")
    return f"{defense['members']} {voting}member{'s' * (defense['members'] > 1)}, {describe_draws(defense, source)}"


def describe_base(result: Result) -> str:
    """A sentence, if the base beside this defense is more than the network that was named."""
    if not (training := _training(result.held.get("base_defense", {}))):
        return ""
    return f" The base also had {training[0]}, without draws."


def short_name(result: Result) -> str:
    defense = result.record.settings["defense"]
    if defense["name"] == "none":
        return f"{defense['adversary']} alone" if defense.get("adversary") else "undefended"
    name = f"tuned: {defense['search']}" if "search" in defense else defense["name"]
    return " + ".join([name, *(source["name"] for source in _given_sources(defense))])


def describe_draws(defense: Mapping[str, Any], source: str = "") -> str:
    layers = defense.get("layers", 1)
    where = "the first convolution" if layers == 1 else f"the first {layers} convolutions"
    if isinstance(layers, list):
        where = f"convolution{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
    parts = {
        "fraction": f"{100 * defense.get('fraction', 0):.3g}% of {where} redrawn{source}",
        "biases": "biases too",
        "rescale": "responses rescaled",
        "weight_noise": f"noise of {defense.get('weight_noise', 0):.3g} on {where}",
        "input_noise": f"input noise of {255 * defense.get('input_noise', 0):.3g}/255",
        "shift": f"shifts up to {defense.get('shift')}",
        "mirror": "mirroring",
    }
    drawn = [text for name, text in parts.items() if defense.get(name)]
    drawn += map(_call, _given_sources(defense))
    return ", ".join([*(drawn or ["no draws"]), *_training(defense)])


def _given_sources(defense: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Sources of randomness that were given as objects: by a study's settings, or in a saved defense."""
    given = defense.get("source") or defense.get("sources") or []
    return [given] if isinstance(given, Mapping) else list(given)


def _call(described: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in (described.get("arguments") or {}).items())
    return f"{described['name']}({arguments})"


def _training(defense: Mapping[str, Any]) -> list[str]:
    if not (epochs := defense.get("epochs")):
        return []
    adversary = defense.get("adversary") or "none"
    against = f" against {adversary.upper()} at {255 * defense.get('eps', 2 / 255):.3g}/255" * (adversary != "none")
    return [f"{epochs} more epoch{'s' * (epochs > 1)}{against}"]
