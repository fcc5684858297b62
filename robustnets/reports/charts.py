"""A chart as plain data, and its two renderings: interactive for the page, and a file for a paper."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal, Self

from robustnets.evaluation.estimates import Estimate

# Okabe and Ito's palette, which survives colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#6B6B6B", "#B8A900")
GREY = 6
_MOST_NAMES = 16  # in a legend on the page; beyond them, the pointer names a line
_FEW_STEPS = 10  # an axis of so few whole numbers has a tick at each


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    style: Literal["line", "points", "curve", "bars", "histogram", "guide", "mark", "ring"] = "points"
    """A `curve` is a line through marked points; a `guide` is a dashed line of reference; a `mark` is a large point;
    a `ring` circles a point of another series."""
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
        return {"guide": COLOURS[GREY], "ring": "#111111"}.get(self.style, COLOURS[self.colour % len(COLOURS)])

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
    x_log: bool = False
    y_log: bool = False
    caption: str = ""
    """Shown under it on the page."""

    def for_plotly(self) -> dict[str, Any]:
        x_axis: dict[str, Any] = {"title": {"text": _inert(self.x_label), "standoff": 8}}
        y_axis: dict[str, Any] = {"title": {"text": _inert(self.y_label), "standoff": 8}}
        places = [x for series in self.series for x in series.x]
        if self.x_log:
            x_axis |= {"type": "log", "dtick": 1}
        elif any(isinstance(x, str) for x in places):
            x_axis |= {"type": "category", "dtick": 1 if len(set(places)) <= 2 * _FEW_STEPS else None}
        elif places and all(isinstance(x, int) and abs(x) <= _FEW_STEPS for x in places):
            x_axis |= {"dtick": 1}
        if self.y_log:
            y_axis |= {"type": "log"}
        elif self.y_range:  # with room for a point at either end
            room = (self.y_range[1] - self.y_range[0]) / 30
            y_axis |= {"range": [self.y_range[0] - room, self.y_range[1] + room]}
        traces, caption = list(map(_trace, self.series)), self.caption
        if sum(trace["showlegend"] for trace in traces) > _MOST_NAMES:
            traces = [trace | {"showlegend": False} for trace in traces]
            caption += " Point at a line for its name."
        return {"title": self.title, "caption": caption, "data": traces, "xaxis": x_axis, "yaxis": y_axis}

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
                    slanted: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 50 else {}
                    axes.set_xticks(range(len(names)), names, **slanted)
                elif series.style == "histogram":
                    axes.fill_between(series.x, series.y, step="mid", alpha=0.3, linewidth=0, **options)
                else:
                    form = {"line": "-", "curve": "o-", "guide": "--"}.get(series.style, "o")
                    options |= {"markerfacecolor": "none"} if series.style == "ring" else {}
                    form = form.replace("o", series.marker[1])
                    axes.errorbar(
                        series.x,
                        series.y,
                        series.errors,
                        fmt=form,
                        markersize={"mark": 5, "ring": 7}.get(series.style, 3),
                        linewidth=1,
                        elinewidth=0.6,
                        **options,
                    )
            axes.set(xlabel=self.x_label, ylabel=self.y_label, ylim=self.y_range)
            axes.set(**{f"{axis}scale": "log" for axis, log in (("x", self.x_log), ("y", self.y_log)) if log})
            if 0 < sum(bool(series.name) for series in self.series) <= _MOST_NAMES:
                wide = max(len(series.name) for series in self.series) > 24
                figure.legend(loc="outside upper center", ncols=1 if wide else 2, frameon=False, fontsize=7)
            buffer = io.BytesIO()
            figure.savefig(buffer, format=ending, dpi=200)
        return buffer.getvalue()


def _inert(text: str) -> str:
    """Plotly reads tags in its text, and names come from users' files."""
    return escape(text, quote=False)


def _trace(series: Series) -> dict[str, Any]:
    trace: dict[str, Any] = {
        "name": _inert(series.name),
        "showlegend": bool(series.name),
        "x": [_inert(x) if isinstance(x, str) else x for x in series.x],
        "y": list(series.y),
        "marker": {"color": series.hex, "size": {"mark": 10, "ring": 13}.get(series.style, 6)},
    }
    if series.style in ("bars", "histogram"):
        trace |= {"type": "bar"}
        trace["marker"]["opacity"] = 0.8  # so that the intervals show
        if series.style == "histogram":
            width = float(series.x[1]) - float(series.x[0])
            trace |= {"opacity": 0.35, "width": width, "offset": -width / 2}
    else:
        mode = {"line": "lines", "guide": "lines", "curve": "lines+markers"}.get(series.style, "markers")
        trace |= {
            "mode": mode,
            "marker": trace["marker"] | {"symbol": series.marker[0] + "-open" * (series.style == "ring")},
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
        trace["hovertext"] = list(map(_inert, series.notes))
    return trace
