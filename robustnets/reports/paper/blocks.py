"""The paper's table as a part of the report."""

from collections.abc import Iterator, Sequence

from robustnets.reports.cells import Cell
from robustnets.reports.page import Block
from robustnets.reports.paper.table import PaperTable


def paper_blocks(tables: Sequence[PaperTable]) -> Iterator[Block]:
    """Only where a user's own files were judged: a study's verdicts have a table already."""
    shown = [table for table in tables if table.has_files]
    if shown:
        text = "The folder tables, beside this page, has it as LaTeX, Markdown and CSV, with the paragraph's BibTeX."
        yield Block("The table for a paper", 2, text)
    for table in shown:
        yield Block(text=" ".join([table.caption, *table.notes]))
        for title, lines in table.parts().items():
            headings = [title, *(column.heading for column in table.columns)]
            rows = [[name, *(Cell(*cell, style="number") for cell in cells)] for name, cells in lines]
            as_they_are = {heading: heading for heading in headings}
            yield Block(table=[dict(zip(headings, row, strict=True)) for row in rows], headings=as_they_are)
        yield Block(code=table.to_latex(), folded="Its LaTeX")
        yield Block("For the methods section", text=str(table.methods))
