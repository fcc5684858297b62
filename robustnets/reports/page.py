"""A self-contained HTML page made of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from robustnets.reports.charts import Chart
from robustnets.reports.claims import Claim
from robustnets.reports.tables import Table, cell_text, columns_of


@dataclass(frozen=True)
class Block:
    """Shown in the order of its fields."""

    heading: str = ""
    level: int = 3
    text: str = ""
    claims: Sequence[Claim] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    gallery: dict[str, Sequence[Chart]] = field(default_factory=dict)
    """Sets of charts, one shown at a time, chosen by name."""
    picture: str = ""
    """A PNG, in base64."""
    table: Table = field(default_factory=list)
    folded: str = ""
    """If set, the table is hidden behind these words."""
    name: str = ""
    """If set, the table and the charts are also exported under this name."""


def render(title: str, subtitle: str, blocks: Sequence[Block]) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    charts: dict[str, Any] = {}
    for number, block in enumerate(blocks):
        sets = list(block.gallery.values()) or [block.charts]
        if any(sets):
            charts[f"b{number}"] = [
                [{"title": chart.title} | chart.for_plotly() for chart in chosen] for chosen in sets
            ]
    templates = Environment(
        loader=PackageLoader("robustnets.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html.jinja").render(
        title=title,
        subtitle=subtitle,
        blocks=blocks,
        charts=charts,
        plotly=get_plotlyjs(),
        columns_of=columns_of,
        cell_text=cell_text,
    )
