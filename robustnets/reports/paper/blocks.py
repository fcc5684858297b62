"""The paper's table as a part of the report."""

from collections.abc import Iterator, Sequence

from robustnets.reports.cells import Cell
from robustnets.reports.page import Block
from robustnets.reports.paper.table import PaperTable


def paper_blocks(tables: Sequence[PaperTable]) -> Iterator[Block]:
    """Only where a user's own files were judged: a study's verdicts have a table already."""
    shown = [table for table in tables if table.has_files]
    if shown:
        text = "It is also saved beside this page, in tables/paper.tex, .md and .csv."
        yield Block("The table for a paper", 2, text)
    for table in shown:
        yield Block("On other images" * (table is not shown[0]), text=table.caption)
        headings = ["Model", *(column.heading for column in table.columns)]
        for title, lines in table.parts().items():
            rows = [[name, *(Cell(*cell, style="number") for cell in cells)] for name, cells in lines]
            yield Block(
                text=f"{title}, in points:" * (title not in headings),  # a phone shows no heading for the names
                table=[dict(zip(headings, row, strict=True)) for row in rows],
                headings={heading: heading for heading in headings},
            )
        yield from (Block(text=note) for note in table.notes)
        yield Block(code=table.to_latex(), folded="Its LaTeX")
        yield Block("For the methods section", text=str(table.methods))
