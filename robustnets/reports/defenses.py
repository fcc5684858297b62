"""Defenses beside each other."""

from collections.abc import Sequence
from itertools import product

from robustnets.evaluation.request import THREATS
from robustnets.quantities import format_eps
from robustnets.reports.charts import Chart, Series
from robustnets.reports.naming import describe_defense, describe_draws, remarks, short_name
from robustnets.reports.results import Result
from robustnets.reports.studies import grouped, told_apart
from robustnets.reports.tables import Difference, Percent, Table
from robustnets.reports.wording import in_words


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
    labels = {
        result: {"defense": short_name(result), "eps": _ball(result), "what": describe_defense(result)}
        for result in sorted(verdicts, key=lambda result: result.verdict.eps)
        if result.clean_change
    }
    rows = []
    for result, row in told_apart(labels).items():
        what, gains = row.pop("what"), result.verdict.difference() | {"clean": result.clean_change}
        for name in ("clean", "robust", *reversed(THREATS)):
            row[f"{name}, points"] = Difference(gain) if (gain := gains.get(name)) else None
        rows.append(row | {"notes": "; ".join(remarks(result.verdict)) or None, "what": what})
    return rows


def frontier_charts(verdicts: Sequence[Result]) -> dict[str, list[Chart]]:
    """For each ball, clean against robust accuracy and each threat's, where there are defenses to compare."""
    names = list(dict.fromkeys(map(short_name, verdicts)))
    cases = grouped(
        sorted(verdicts, key=lambda one: one.verdict.eps), lambda one: (_ball(one), one.verdict.images_digest)
    )
    charts: dict[str, list[Chart]] = {}
    for ((ball, _), case), threat in product(cases.items(), ["robust", *sorted(THREATS)]):
        if len(ran := [result for result in case if threat in result.verdict.estimates]) > 2:
            series = [
                _points(name, group, threat, names.index(name)) for name, group in grouped(ran, short_name).items()
            ]
            title = f"{in_words(threat).capitalize()}, eps {ball}, {len(ran[0].verdict.clean.per_image)} images"
            y_label = f"{in_words(threat)} accuracy at {ball}, %"
            charts.setdefault(ball, []).append(Chart(title, "clean accuracy, %", y_label, series))
    return charts


def _ball(result: Result) -> str:
    return format_eps(result.verdict.eps) + " (l2)" * (result.verdict.norm == "l2")


def _points(name: str, results: Sequence[Result], threat: str, colour: int) -> Series:
    found = [result.verdict.estimates[threat] for result in results]
    clean = [round(100 * result.held["clean"]["value"], 2) for result in results]
    return Series.of_estimates(name, clean, found, "points", colour, list(map(describe_defense, results)))
