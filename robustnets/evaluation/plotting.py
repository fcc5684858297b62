"""A verdict as a figure."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.verdict import Verdict

_BLUE, _GREY = "#0072B2", "#BBBBBB"
_MOST_TICKS = 20


class NotebookFigure(Figure):
    """It shows in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot(verdict: Verdict) -> Figure:
    count = 1 + bool(verdict.labels) + bool(verdict.curve)
    figure = NotebookFigure(figsize=(4.4 * count, 3.4), layout="constrained")
    figure.suptitle(verdict.title + " (unreliable)" * bool(verdict.unreliable))
    panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
    panels[0].set(ylim=(0, 100), ylabel="accuracy, %")

    axes, shown = panels.pop(0), verdict.estimates | verdict.extras
    axes.bar(list(shown), color=[_GREY] + [_BLUE] * (len(shown) - 1), **_with_intervals("height", list(shown.values())))
    axes.tick_params("x", labelrotation=30)
    if verdict.labels:
        axes, classes = panels.pop(0), verdict.by_class
        for column, colour in (("clean", _GREY), ("robust", _BLUE)):
            axes.bar(classes.index, 100 * classes[column], color=colour, label=column)
        axes.set(xlabel="class", **{"xticks": classes.index} if len(classes) <= _MOST_TICKS else {})
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    if verdict.curve:
        scale, label = (255, "eps, in 255ths") if verdict.norm == "linf" else (1, "eps")
        radii, found = zip(*verdict.curve, strict=True)
        panels[0].errorbar([scale * eps for eps in radii], fmt="o-", color=_BLUE, **_with_intervals("y", found))
        panels[0].set(xlabel=label)
    return figure


def _with_intervals(name: str, found: Sequence[Estimate]) -> dict[str, Any]:
    down, up = [100 * (one.value - one.low) for one in found], [100 * (one.high - one.value) for one in found]
    return {name: [100 * one.value for one in found], "yerr": [down, up]}
