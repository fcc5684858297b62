"""A self-contained HTML page made of blocks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from robustnets.reports.cells import cell_of, heading_of
from robustnets.reports.charts import Chart
from robustnets.reports.checklist import Item
from robustnets.reports.claims import Claim
from robustnets.reports.tables import Table, columns_of


@dataclass(frozen=True)
class Picture:
    png: str
    """In base64."""
    title: str
    caption: str = ""
    tone: Literal["", "good", "bad"] = ""


@dataclass(frozen=True)
class Block:
    """A part of a page. A section is a function that yields blocks, and all their text is escaped."""

    heading: str = ""
    level: int = 3
    """Of the heading. Those of level 2 are listed in the page's contents."""
    text: str = ""
    claims: Sequence[Claim] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    gallery: Mapping[str, Sequence[Chart]] = field(default_factory=dict)
    """Sets of charts, one shown at a time, chosen by name. It takes the place of `charts` on the page."""
    picture: str = ""
    """A PNG, in base64."""
    table: Table = field(default_factory=list)
    folded: str = ""
    """If set, the table and the code are hidden behind these words."""
    name: str = ""
    """If set, the table and the charts are also exported under this name."""
    choose: str = "Tensor"
    """The label of the gallery's menu."""
    shown: Table = field(default_factory=list)
    """If set, the page shows it in place of the table that is exported."""
    headings: Mapping[str, str] = field(default_factory=dict)
    """The page's words for columns, by their keys."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """Definitions, shown under the table."""
    code: str = ""
    """Text to copy, shown as it is."""
    findings: Sequence[str] = ()
    """Sentences in large type."""
    strips: Sequence[tuple[str, Sequence[Picture]]] = ()
    """Pictures side by side, each set under a title."""
    checks: Sequence[Item] = ()
    panel: Literal["", "open", "closed"] = ""
    """If set, a click on the heading shows or hides all that is under it. Hidden charts are not drawn."""
    aside: str = ""
    """Words beside a panel's heading, which stay when it is closed."""
    anchor: str = ""
    """What a cell that links to the heading calls it."""


@dataclass(frozen=True)
class _Part:
    """A block, and those that are under its heading."""

    block: Block
    number: int
    parts: list["_Part"] = field(default_factory=list)


def render(title: str, subtitle: str, blocks: Sequence[Block]) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    charts: dict[str, Any] = {}
    for number, block in enumerate(blocks):
        sets = list(block.gallery.values()) or [block.charts]
        if any(sets):
            charts[f"b{number}"] = [[chart.for_plotly() for chart in chosen] for chosen in sets]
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
        parts=_nested(blocks),
        charts=charts,
        plotly=get_plotlyjs() if charts else "",
        columns_of=columns_of,
        cell_of=cell_of,
        heading_of=heading_of,
    )


def without_examples(page: str) -> str:
    """For a copy that leaves the machine, as the images may be private. Escaped text cannot imitate the comments."""
    return re.sub("<!-- examples -->.*?<!-- end -->", "<p>Images are left out of this copy.</p>", page, flags=re.DOTALL)


def _nested(blocks: Sequence[Block]) -> list[_Part]:
    above = [_Part(Block(level=0), -1)]
    for number, block in enumerate(blocks):
        while block.heading and above[-1].block.level >= block.level:
            above.pop()
        above[-1].parts.append(part := _Part(block, number))
        above += [part] * bool(block.heading)
    return above[0].parts
