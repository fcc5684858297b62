"""An inspection as one page."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from robustnets.reports import figures
from robustnets.reports.charts import Chart, Series
from robustnets.reports.inspection.measures import Row
from robustnets.reports.inspection.result import Checkpoint, Inspection
from robustnets.reports.page import Block, render

_POINTS = 60  # of a spectrum's curve
_FEW = 6  # checkpoints; the table of more is folded
_TITLES = {
    "norm": "Norm",
    "change": "Change since the first checkpoint",
    "dead_filters": "Dead filters",
    "kurtosis": "Kurtosis",
    "spectral_norm": "Spectral norm",
    "stable_rank": "Stable rank",
    "alpha": "Alpha",
}
_TERMS = {
    "law": "the family of distributions that fits the tensor's values best",
    "ks": "the Kolmogorov-Smirnov distance between the values and their law: 0 is a perfect fit",
    "kurtosis": "how heavy the tails are: 0 for a normal distribution, -1.2 for a uniform one",
    "norm": "the square root of the sum of the squared values",
    "change": "the norm of the difference from the first checkpoint, over the norm there",
    "dead filters": "filters, or rows, shorter than 0.001 of the layer's long ones",
    "duplicate filters": "filters within 1% of another, or a multiple of it",
    "spectral norm": "the largest singular value of the matrix with a row for each filter",
    "stable rank": "the squared norm over the squared spectral norm: how many directions the layer uses",
    "alpha": "the exponent of a power law fitted to the largest eigenvalues; training tends to lower it",
    "cosine": "of the angle between the two tensors: 1 if they point the same way",
    "distance": "the Wasserstein distance between the two sets of values, in standard deviations",
}


def page_of(found: Inspection) -> str:
    labels = [one.label for one in found.checkpoints]
    title = f"The course of {len(labels)} checkpoints" if len(labels) > 2 else " against ".join(labels)
    return render(title, "robustnets inspect", list(_blocks(found)))


def _blocks(found: Inspection) -> Iterator[Block]:
    run = found.checkpoints
    plotted = [one for one in run if one.laws]
    yield from (Block(text=line) for line in found.about)
    yield Block("What looks wrong", 2, "" if found.findings else "Nothing.", warnings=found.warnings)
    if len(run) > 2:
        yield Block("Checkpoints", 2, table=found.checkpoint_rows, folded=f"All {len(run)}" * (len(run) > _FEW))

    steps = _steps(run)
    by_name = [{row["tensor"]: row for row in one.rows} for one in run]
    gallery = {}
    for name in dict.fromkeys(name for rows in by_name for name in rows):
        laws = {one.label if run[1:] else "weights": one.laws[name] for one in plotted if name in one.laws}
        charts = [figures.histogram_chart(name, laws), figures.quantile_chart(name, laws)] if laws else []
        charts += _spectrum_chart(name, plotted)
        if len(run) > 2:
            charts += _course_charts(steps, [one.label for one in run], [rows.get(name, {}) for rows in by_name])
        if charts:
            gallery[name] = charts
    if charts := [chart for key in _TITLES for chart in _depth_chart(key, plotted)]:
        text = "Each point is a weight matrix or a convolution's kernel, in the order of the table below."
        yield Block("All layers", 2, text, charts=charts)
    text = "Its values with their law, and its spectrum." + " Then each measure, through the run." * (len(run) > 2)
    yield Block("One tensor", 2, text, gallery=gallery)

    table = found.shown_rows
    terms = {term: meaning for term, meaning in _TERMS.items() if any(row.get(term) is not None for row in table)}
    yield Block("Tensors", 2, "From the first checkpoint to the last." * (len(run) > 2), table=table, terms=terms)
    if found.filters:
        text = "Each is scaled to its largest weight; grey is zero."
        yield Block("The first layer's filters", 2, text, picture=found.filters)


def _steps(run: Sequence[Checkpoint]) -> tuple[str, list[int]]:
    """An axis's label and places: the number that rises in the checkpoints' names, or else 1, 2, 3."""
    for numbers in zip(*([int(text) for text in re.findall(r"\d{1,15}", one.label)] for one in run), strict=False):
        if all(before < after for before, after in pairwise(numbers)):
            return "number in the checkpoint's name", list(numbers)
    return "checkpoint, in order", list(range(1, len(run) + 1))


def _curve(name: str, points: Sequence[tuple[int, float | None, str]], colour: int = 0) -> list[Series]:
    """Of the places, values and notes that have a value."""
    known = [(x, float(f"{y:.5g}"), note) for x, y, note in points if y is not None]
    x, y, notes = zip(*known, strict=True) if known else ((), (), ())
    return [Series(name, x, y, "curve", colour, notes=notes)] if known else []


def _chart(key: str, x_label: str, series: list[Series]) -> list[Chart]:
    words = key.replace("_", " ")
    y_range = None if any(y for one in series for y in one.y) else (0, 1)
    return [Chart(_TITLES[key], x_label, words, series, y_range, caption=f"{words.capitalize()}: {_TERMS[words]}.")]


def _course_charts(steps: tuple[str, list[int]], labels: list[str], rows: list[Row]) -> Iterator[Chart]:
    notes = [f"{label}: {row.get('law')}" for label, row in zip(labels, rows, strict=True)]
    rows = [{"change": 0.0} | rows[0], *rows[1:]]
    for key in _TITLES:
        if series := _curve("", list(zip(steps[1], [row.get(key) for row in rows], notes, strict=True))):
            yield from _chart(key, steps[0], series)


def _depth_chart(key: str, plotted: Sequence[Checkpoint]) -> list[Chart]:
    series = []
    for colour, one in enumerate(plotted):
        layers = [row for row in one.rows if len(row["shape"]) > 1]
        points = [(place, row.get(key), row["tensor"]) for place, row in enumerate(layers, 1)]
        series += _curve(one.label if plotted[1:] else "", points, colour) if len(layers) > 1 else []
    return _chart(key, "layer", series) if any(y for one in series for y in one.y) else []


def _spectrum_chart(name: str, plotted: Sequence[Checkpoint]) -> list[Chart]:
    """The share of eigenvalues at or above each, on logarithmic axes, where a power law is a straight line."""
    series = []
    for colour, one in enumerate(plotted):
        if not (spectrum := one.spectra.get(name)):
            continue
        size = len(descending := spectrum.eigenvalues[::-1])
        ranks = np.unique(np.geomspace(1, 0.95 * size + 0.5, _POINTS).astype(int))
        ranks = ranks[descending[ranks - 1] > 1e-6 * descending[0]]
        x, y = ([float(f"{value:.4g}") for value in values] for values in (descending[ranks - 1], ranks / size))
        series.append(Series(one.label if plotted[1:] else "", x, y, "curve", colour))
        if spectrum.alpha and spectrum.xmin and one is plotted[-1]:
            tail = float((descending >= spectrum.xmin).sum())
            end = min(spectrum.lambda_max, spectrum.xmin * tail ** (1 / (spectrum.alpha - 1)))
            shares = [tail / size, tail / size * (end / spectrum.xmin) ** (1 - spectrum.alpha)]
            series.append(Series(f"alpha {spectrum.alpha:.3g}", [spectrum.xmin, end], shares, "guide"))
    caption = "Eigenvalues are squared singular values. A power law is a straight line here."
    axes = ("eigenvalue", "share at least as large")
    return [Chart("Spectrum", *axes, series, x_log=True, y_log=True, caption=caption)] if series else []
