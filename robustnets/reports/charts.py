"""A chart as plain data, and its two renderings: interactive for the page, and a file for a paper."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal, Self

from robustnets.evaluation.estimates import Estimate

# Okabe and Ito's palette, which survives colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#6B6B6B", "#B8A900")


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    style: Literal["line", "points", "curve", "bars", "histogram", "guide"] = "points"
    """A `curve` is a line through marked points; a `guide` is a dashed line of reference."""
    colour: int = 0
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    notes: Sequence[str] | None = None
    """Shown when the pointer is on a point."""

    @classmethod
    def of_estimates(
        cls, name: str, x: Sequence[Any], found: Sequence[Estimate], style: Any, colour: int, notes: Sequence[str] = ()
    ) -> Self:
        """In per cent, with intervals."""
        y, low, high = ([round(100 * getattr(one, part), 2) for one in found] for part in ("value", "low", "high"))
        return cls(name, x, y, style, colour, low, high, notes)

    @property
    def marker(self) -> tuple[str, str]:
        """In Plotly and in Matplotlib. It changes when the colours start again."""
        return (("circle", "o"), ("square", "s"), ("triangle-up", "^"))[self.colour // len(COLOURS) % 3]

    @property
    def hex(self) -> str:
        return "#6B6B6B" if self.style == "guide" else COLOURS[self.colour % len(COLOURS)]

    @property
    def errors(self) -> list[list[float]] | None:
        """How far each interval reaches down, and up."""
        if self.low is None or self.high is None:
            return None
        return [
            [max(y - low, 0) for y, low in zip(self.y, self.low, strict=True)],
            [max(high - y, 0) for y, high in zip(self.y, self.high, strict=True)],
        ]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    y_range: tuple[float, float] | None = None

    def for_plotly(self) -> dict[str, Any]:
        y_axis: dict[str, Any] = {"title": {"text": escape(self.y_label)}, "range": self.y_range}
        return {
            "data": list(map(_trace, self.series)),
            "xaxis": {"title": {"text": escape(self.x_label)}},
            "yaxis": y_axis,
        }

    def to_file(self, ending: str) -> bytes:
        """One column wide, with fonts that journals accept. The title is left to the caption."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        style = {
            "font.size": 8,
            "pdf.fonttype": 42,
            "svg.hashsalt": "0",
            "text.parse_math": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
        with rc_context(style):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.2, 2.8), layout="constrained")
            axes = figure.subplots()
            bars = [series for series in self.series if series.style == "bars"]
            for series in self.series:
                options: dict[str, Any] = {"color": series.hex, "label": series.name or None}
                if series.style == "bars":
                    width, names = 0.8 / len(bars), list(dict.fromkeys(str(x) for one in bars for x in one.x))
                    places = [names.index(str(x)) - 0.4 + width * (bars.index(series) + 0.5) for x in series.x]
                    axes.bar(places, series.y, width, yerr=series.errors, error_kw={"linewidth": 0.8}, **options)
                    axes.set_xticks(range(len(names)), names)
                elif series.style == "histogram":
                    axes.fill_between(series.x, series.y, step="mid", alpha=0.3, linewidth=0, **options)
                else:
                    form = {"line": "-", "points": "o", "curve": "o-", "guide": "--"}[series.style]
                    form = form.replace("o", series.marker[1])
                    axes.errorbar(
                        series.x,
                        series.y,
                        series.errors,
                        fmt=form,
                        markersize=3,
                        linewidth=1,
                        elinewidth=0.6,
                        **options,
                    )
            axes.set(xlabel=self.x_label, ylabel=self.y_label, ylim=self.y_range)
            if any(series.name for series in self.series):
                wide = max(len(series.name) for series in self.series) > 24
                figure.legend(loc="outside upper center", ncols=1 if wide else 2, frameon=False, fontsize=7)
            buffer = io.BytesIO()
            figure.savefig(buffer, format=ending, dpi=200)
        return buffer.getvalue()


def _trace(series: Series) -> dict[str, Any]:
    # Plotly reads tags in its text, and names come from users' files.
    trace: dict[str, Any] = {
        "name": escape(series.name),
        "showlegend": bool(series.name),
        "x": list(series.x),
        "y": list(series.y),
        "marker": {"color": series.hex, "size": 6},
    }
    if series.style in ("bars", "histogram"):
        trace |= {"type": "bar"}
        if series.style == "histogram":
            width = float(series.x[1]) - float(series.x[0])
            trace |= {"opacity": 0.35, "width": width, "offset": -width / 2}
    else:
        mode = {"points": "markers", "curve": "lines+markers"}.get(series.style, "lines")
        trace |= {
            "mode": mode,
            "marker": trace["marker"] | {"symbol": series.marker[0]},
            "line": {"color": series.hex, "width": 1.8, "dash": "dash" if series.style == "guide" else "solid"},
        }
    if errors := series.errors:
        colour = "#333" if series.style == "bars" else series.hex
        trace["error_y"] = {
            "arrayminus": errors[0],
            "array": errors[1],
            "thickness": 1,
            "width": 2 * (len(series.x) < 40),
            "color": colour,
        }
    if series.notes:
        trace["hovertext"] = list(map(escape, series.notes))
    return trace
