"""Defenses beside each other."""

from collections.abc import Sequence

from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.request import THREATS
from robustnets.quantities import format_eps
from robustnets.reports.charts import Chart, Series
from robustnets.reports.naming import describe_defense, describe_draws, short_name
from robustnets.reports.results import Result
from robustnets.reports.tables import Difference, Percent, Table


def tuning_table(defense: Result) -> Table:
    return [
        {
            "candidate": describe_draws(row["settings"]),
            "clean, points": f"{100 * row['clean_change']:+.1f}",
            "whitebox": "may exceed the budget" if row["robust"] is None else Percent(row["robust"]),
            "chosen": "yes" if row["chosen"] else None,
        }
        for row in defense.held.get("tuning", [])
    ]


def defense_table(verdicts: Sequence[Result]) -> Table:
    """Each defense's gains on its own base."""
    threats = dict.fromkeys(f"{threat}, points" for threat in reversed(THREATS))
    return [
        {"defense": short_name(result), "eps": format_eps(result.verdict.eps)}
        | {"clean, points": Difference(change), **threats}
        | {
            f"{threat}, points": Difference(gain)
            for threat, gain in result.verdict.difference().items()
            if threat in result.verdict.threats
        }
        | {"what": describe_defense(result)}
        for result in sorted(verdicts, key=lambda result: result.verdict.eps)
        if (change := result.clean_change)
    ]


def frontier_charts(verdicts: Sequence[Result]) -> list[Chart]:
    """Clean against robust accuracy for each threat and ball, where there are defenses to compare."""
    cases: dict[tuple[str, float, str], dict[str, list[Result]]] = {}
    for result in verdicts:
        verdict = result.verdict
        for threat in (threat for threat, found in verdict.threats.items() if isinstance(found, Estimate)):
            cases.setdefault((verdict.norm, verdict.eps, threat), {}).setdefault(short_name(result), []).append(result)
    names = list(dict.fromkeys(map(short_name, verdicts)))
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
