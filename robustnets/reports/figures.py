"""The report's charts."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from robustnets.distribution.comparison import MARGIN
from robustnets.evaluation.estimates import Estimate
from robustnets.reports.charts import Chart, Series
from robustnets.reports.growth import MEASURES, by_layer, trained
from robustnets.reports.naming import is_trusted, short_name
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, shown, swept, told_apart
from robustnets.reports.wording import NORMS, in_words


def histogram_chart(tensor: str, laws: Mapping[str, dict[str, Any]]) -> Chart:
    """One tensor's weights and their law, for each source in `laws`."""
    series = []
    for colour, (source, law) in enumerate(laws.items()):
        if plot := law["evidence"].get("plot"):
            edges, fitted = plot["edges"], plot["law_density"]
            series.append(Series(source, _middles(edges), plot["density"], "histogram", colour))
            fine = np.linspace(edges[0], edges[-1], len(fitted) + 1).tolist()
            series.append(Series(law["family"].replace("_", " "), _middles(fine), fitted, "line", colour))
    return Chart(tensor + " is constant" * (not series), "value", "density", series)


def quantile_chart(tensor: str, laws: Mapping[str, dict[str, Any]]) -> Chart:
    plots = {source: law["evidence"]["plot"] for source, law in laws.items() if "plot" in law["evidence"]}
    series = [
        Series(source, plot["law_quantiles"], plot["quantiles"], "points", colour)
        for colour, (source, plot) in enumerate(plots.items())
    ]
    quantiles = [value for plot in plots.values() for value in plot["quantiles"]]
    ends = [min(quantiles), max(quantiles)] if quantiles else []
    return Chart(
        f"{tensor}: Q-Q plot",
        "quantile of the law",
        "quantile of the weights",
        [Series("", ends, ends, "guide"), *series],
    )


def comparison_chart(comparison: Result) -> Chart:
    """Kernels and matrices apart from the vectors, whose few values make their distances noisy."""
    rows, (first, second) = comparison.held["rows"], comparison.settings["groups"]
    measure = "excess" if rows[0]["excess"] is not None else "between"
    series = [Series("margin of equivalence", [1, len(rows)], [MARGIN, MARGIN], "guide")] if measure == "excess" else []
    for colour, (name, is_vector) in enumerate((("kernels and matrices", False), ("biases and scales", True))):
        chosen = {place: row for place, row in enumerate(rows, 1) if (row["dimensions"] < 2) == is_vector}
        low, high, values, names = ([row[key] for row in chosen.values()] for key in ("low", "high", measure, "tensor"))
        bounded = None not in low and (not is_vector or len(rows) < 60)
        series.append(
            Series(
                name, list(chosen), values, "points", colour, low if bounded else None, high if bounded else None, names
            )
        )
    y_label = "excess distance, in spreads" if measure == "excess" else "distance, in spreads"
    return Chart(f"{first.capitalize()} against {second}", "tensor, in the network's order", y_label, series)


def sweep_charts(studies: Sequence[Study]) -> list[Chart]:
    """One for each norm, as their radii are on different scales."""
    of_each = {
        norm: [replace(one, results=[r for r in one.verdicts if r.verdict.norm == norm]) for one in studies]
        for norm in NORMS
    }
    return [chart for norm, own in of_each.items() if (chart := _sweep_chart(own, norm))]


def _sweep_chart(studies: Sequence[Study], norm: str) -> Chart | None:
    """Robust accuracy along the first numeric setting that varies, with a line for each value of the others."""
    points = [(study, result) for study in studies for result in study.headline_verdicts if is_trusted(result)]
    keys = [key for key in swept(studies) if key != "defense.name"]
    if len({short_name(result) for _, result in points}) > 1:  # different defenses are no line
        return None
    labels = {result: {key: result.settings.get(key) for key in keys} | {"": study.title} for study, result in points}
    if not points or told_apart(labels) != labels:  # nor are verdicts that differ in more than their settings
        return None
    numeric = [key for key in keys if all(type(result.settings.get(key)) in (int, float) for _, result in points)]
    if not numeric:
        return None
    along, words = numeric[0], in_words(numeric[0])
    scale = 255 if (along, norm) == ("attack.eps", "linf") else 1
    lines: dict[str, list[tuple[float, Estimate]]] = {}
    for study, result in points:
        apart = [f"{in_words(key)} {shown(key, result.settings.get(key))}" for key in keys if key != along]
        name = ", ".join([study.title] * (len({study for study, _ in points}) > 1) + apart)
        lines.setdefault(name, []).append((scale * result.settings[along], result.verdict.robust))
        if along == "defense.fraction" and result.verdict.undefended and all(x for x, _ in lines[name]):
            lines[name].append((0, result.verdict.undefended.robust))
    series = []
    for colour, (name, line) in enumerate(lines.items()):
        line.sort(key=lambda point: point[0])
        series.append(Series.of_estimates(name, [x for x, _ in line], [found for _, found in line], "curve", colour))
    x_label = f"{NORMS[norm]} " * (along == "attack.eps") + words + ", in 255ths" * (scale > 1)
    return Chart(f"Robust accuracy in {NORMS[norm]} against {words}", x_label, "robust accuracy, %", series)


def growth_chart(studies: Sequence[Study], measure: str) -> Chart:
    series = []
    for colour, study in enumerate(trained(studies)):
        means = [statistics.mean(layer) for layer in zip(*by_layer(study, measure), strict=True)]
        depths = np.linspace(0, 1, len(means)).tolist()
        series.append(
            Series(
                study.title,
                depths,
                means,
                "curve" if len(means) < 30 else "points",
                colour,
                notes=list(study.sound_replicates[0].held["layers"]),
            )
        )
    return Chart(
        f"{MEASURES[measure].capitalize()}, by depth",
        "depth, from the first layer to the last",
        MEASURES[measure],
        series,
    )


def _middles(edges: Sequence[float]) -> list[float]:
    return [float(f"{(left + right) / 2:.6g}") for left, right in pairwise(edges)]
