"""Writing the report, and its tables and figures as files of their own."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from robustnets.reports.contents import report_blocks, report_page
from robustnets.reports.markup import csv_text, latex_row, latex_text
from robustnets.reports.page import Block
from robustnets.reports.paper.blocks import paper_blocks
from robustnets.reports.paper.entries import stored_entries
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.paper.table import ENDINGS, numbered, paper_tables
from robustnets.reports.results import Result
from robustnets.reports.studies import grouped, studies_of
from robustnets.reports.tables import Table, as_numbers, cell_text, columns_of
from robustnets.storage.atomic import locked, write_atomic
from robustnets.storage.records import content_hash

PAPER = "paper"
"""The name of the paper's table among the report's."""
_AS_IT_COMES = TableSettings()


def write_report(
    results: Sequence[Result],
    out: Path,
    *,
    for_paper: bool = False,
    examples: bool = True,
    table: TableSettings = _AS_IT_COMES,
) -> Path:
    """`out/report.html`, and `out/tables`. With `for_paper`, also `out/figures`, which takes longer.

    Without `examples`, the page shows no image of the data set.
    Tables and figures that are no longer part of the report move to `earlier` in their folder.
    """
    studies = studies_of(results)
    papers = paper_tables(stored_entries(results), table)
    blocks = list(report_blocks(studies, list(paper_blocks(papers)), examples))
    page = out / "report.html"
    with locked(page):
        write_atomic(page, report_page(studies, blocks).encode())
        current = [file for stem, one in numbered(papers, out / "tables" / PAPER).items() for file in one.save(stem)]
        for name, alike in grouped((block for block in blocks if block.name), _file_name).items():
            for number, block in enumerate(alike, 1):  # titles may differ only in what a file's name cannot hold
                current += _export(block, name + f"-{number}" * (len(alike) > 1), out, for_paper)
        tables = [file for file in out.glob("tables/*.tex") if file.with_suffix(".csv").exists()]  # ours are pairs
        ours = {file.with_name(file.stem + ending) for file in tables for ending in _endings(file.stem)}
        set_aside({*filter(Path.exists, ours), *out.glob("figures/*.pdf")} - {*current})
    return page


def set_aside(files: Iterable[Path]) -> None:
    """Move outdated files to `earlier` in their folder, as a user may have edited them."""
    for file in files:
        (file.parent / "earlier").mkdir(exist_ok=True)
        file.replace(file.parent / "earlier" / file.name)


def to_csv(table: Table) -> str:
    rows = as_numbers(table)
    columns = columns_of(rows)
    return csv_text([columns, *(map(row.get, columns) for row in rows)])


def to_latex(table: Table) -> str:
    """A `booktabs` tabular."""
    columns = columns_of(table)
    lines = [columns, *([cell_text(row.get(column)).strip() for column in columns] for row in table)]
    head, *body = (latex_row(list(map(latex_text, line))) for line in lines)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def _endings(name: str) -> Sequence[str]:
    return ENDINGS if name.partition("-")[0] == PAPER else (".tex", ".csv")


def _file_name(block: Block) -> str:
    name = re.sub(r"\W+", "-", block.name.lower()).strip("-")
    return name if len(name.encode()) < 150 else f"{name[:50]}-{content_hash(name)[:8]}"


def _export(block: Block, name: str, out: Path, for_paper: bool) -> Iterator[Path]:
    """Writes the block's files, and gives their names: those of its figures even if they are not written now."""
    for ending, spell in (("csv", to_csv), ("tex", to_latex)) if block.table else ():
        write_atomic(path := out / "tables" / f"{name}.{ending}", spell(block.table).encode())
        yield path
    charts = block.charts or next(iter(block.gallery.values()), ())
    for number, chart in enumerate(charts, 1):
        path = out / "figures" / f"{name}{f'-{number}' * (len(charts) > 1)}.pdf"
        if for_paper:
            write_atomic(path, chart.to_file("pdf"))
        yield path
