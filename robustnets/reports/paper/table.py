"""A paper's table, and its spellings: LaTeX, Markdown, CSV and a DataFrame."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.reports.markup import csv_text, latex_row, latex_text, markdown_text
from robustnets.reports.paper.cells import CLEAN, FAILED, UNRELIABLE, Cell, Column, cells_of, columns_of, problems_of
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.methods import Methods, images_of, methods_of
from robustnets.reports.paper.paths import relative
from robustnets.reports.paper.rows import Row, baseline_of, notes_on, rows_of
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.phrases import listing, span
from robustnets.reports.studies import grouped
from robustnets.storage.atomic import write_atomic

if TYPE_CHECKING:
    import pandas

ENDINGS = (".tex", ".md", ".csv", "-methods.tex", "-methods.md", ".bib")
_MARKS = {FAILED: "A check failed.", UNRELIABLE: "Unreliable: the true accuracy may be far lower."}
_MISSING = "n/a"
_SHRUNK_TO_FIT = [
    r"\providecommand{\resizebox}[3]{#3}% With graphicx, a table that is too wide is shrunk",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
]

Line = tuple[str, list[tuple[str, str]]]
"""A row's name; and for each column its figure and its interval, as text."""


@dataclass(frozen=True, repr=False, eq=False)
class PaperTable:
    """A row for each model, and a column for clean accuracy and for each eps."""

    rows: list[Row]
    """Each has a `name`, and the `files` that it averages."""
    baseline: str | None
    """The name of the row that differences are taken from."""
    settings: TableSettings
    """The settings under `table` that it was made with."""
    number: int = 1
    """Verdicts on other images go into further tables, from 2."""

    @cached_property
    def cells(self) -> dict[str, dict[Column, Cell]]:
        """By a row's name and a column: the accuracy, its spread over seeds, and the verdicts behind it."""
        return {row.name: cells_of(row, self._column_of) for row in self.rows}

    @cached_property
    def columns(self) -> list[Column]:
        """Clean accuracy, and then each radius. A column's `key` is its name in the CSV."""
        return list(dict.fromkeys([CLEAN, *self._column_of.values()]))

    @cached_property
    def differences(self) -> dict[str, dict[Column, Estimate]]:
        """Each other row less the baseline, paired by image."""
        if self.baseline is None:
            return {}
        base = self.cells[self.baseline]
        return {
            name: {
                column: paired_difference(cell.accuracy, base[column].accuracy)
                for column, cell in cells.items()
                if column in base
            }
            for name, cells in self.cells.items()
            if name != self.baseline
        }

    @property
    def has_files(self) -> bool:
        """Whether a user's checkpoints are in it."""
        return any(row.files for row in self.rows)

    @property
    def methods(self) -> Methods:
        """The paragraph for a methods section. It prints as text, and has `to_latex`, `to_markdown` and `to_bibtex`."""
        cells = [(column, own[column]) for column in self.columns[1:] for own in self.cells.values() if column in own]
        return methods_of(cells, self.baseline if self.differences else None, self.settings.intervals)

    @property
    def caption(self) -> str:
        """Which images were used, and what the signs in the table mean."""
        cells = [cell for own in self.cells.values() for cell in own.values()]
        seeds = [len(cell.entries) for cell in cells if cell.spread is not None]
        sentences = [f"Accuracy (%) on {images_of(list(self._column_of))}, clean and under attack at each radius."]
        sentences += [f"Mean ± standard deviation over {span(seeds)} seeds."] * bool(seeds)
        sentences += ["Brackets are 95% intervals over images."] * self.settings.intervals
        sentences += [f"{mark} {words}" for mark, words in _MARKS.items() if any(cell.mark == mark for cell in cells)]
        return " ".join(sentences)

    @property
    def notes(self) -> list[str]:
        """Which files are behind a row."""
        return notes_on(self.rows, self.settings)

    @property
    def warnings(self) -> list[str]:
        """Each failed check, with the cells that it marks."""
        where: dict[tuple[str, str], list[str]] = {}
        for row, column in itertools.product(self.rows, self.columns[1:]):
            for entry in cell.entries if (cell := self.cells[row.name].get(column)) else ():
                whose = self._paths[entry.file] if entry.file and len(row.seeds) > 1 else row.name
                for problem in problems_of(entry):
                    mark = UNRELIABLE if problem == entry.result.verdict.unreliable else FAILED
                    where.setdefault((f"{mark} {whose}", problem), []).append(column.key)
        return [f"{whose} at {listing(keys)}: {problem}" for (whose, problem), keys in where.items()]

    @property
    def frame(self) -> "pandas.DataFrame":
        """The CSV's columns, with the rows' names as the index. Accuracies are in [0, 1]."""
        import pandas

        return pandas.DataFrame(self._numbers()).set_index("model")

    def parts(self) -> dict[str, list[Line]]:
        """The accuracies; then, under their heading, the differences."""
        parts = {"Model": [(row.name, [self._accuracy(row, one) for one in self.columns]) for row in self.rows]}
        if self.differences:
            lines = [(name, [self._difference(name, one) for one in self.columns]) for name in self.differences]
            parts[f"Difference from {self.baseline}"] = lines
        return parts

    def _in_text(self) -> list[list[str]]:
        """The headings, then each line, with an interval beside its figure."""
        lines: list[list[str]] = []
        for heading, own in self.parts().items():
            lines.append([heading, *("" if lines else column.heading for column in self.columns)])
            lines += [[name, *(" ".join(filter(None, cell)) for cell in cells)] for name, cells in own]
        return lines

    def to_latex(self) -> str:
        """A `table` with its caption. It needs the package `booktabs`, and with `graphicx` it shrinks to fit."""
        body = list(self._latex_head())
        for place, (heading, lines) in enumerate(self.parts().items()):
            title = rf"\multicolumn{{{len(self.columns) + 1}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"
            body += [r"\midrule", title] if place else [r"\midrule"]
            for name, cells in lines:
                body.append(latex_row([latex_text(name), *(latex_text(figure) for figure, _ in cells)]))
                if self.settings.intervals:  # below their figures, so that six columns fit a page
                    body[-1] += "[-2pt]"
                    body.append(latex_row(["", *(rf"{{\scriptsize {latex_text(ends)}}}" for _, ends in cells)]))
        label = f"tab:{self.settings.file}" + f":{self.number}" * (self.number > 1)
        opening = [r"% Needs \usepackage{booktabs}", r"\begin{table}[t]", r"\centering", r"\small"]
        opening += [rf"\caption{{{latex_text(self.caption)}}}", rf"\label{{{label}}}", r"\medskip"]
        opening += [r"\setlength{\tabcolsep}{4pt}", *_SHRUNK_TO_FIT]
        tabular = [rf"\begin{{tabular}}{{l{'c' * len(self.columns)}}}", r"\toprule", *body, r"\bottomrule"]
        return "\n".join([*opening, *tabular, r"\end{tabular}%", "}", r"\end{table}", ""])

    def to_markdown(self) -> str:
        """The table, its caption, and each failed check in full."""
        head, *body = ([markdown_text(cell) for cell in line] for line in self._in_text())
        body = [line if any(line[1:]) else [f"*{line[0]}*", *line[1:]] for line in body]
        table = [f"| {' | '.join(line)} |" for line in (head, ["---", *["---:"] * len(self.columns)], *body)]
        return "\n\n".join(["\n".join(table), *map(markdown_text, [self.caption, *self.warnings])]) + "\n"

    def to_csv(self) -> str:
        """A row for each model. Accuracies are in [0, 1] and not rounded."""
        rows = self._numbers()
        return csv_text([rows[0], *(row.values() for row in rows)])

    def save(self, stem: str | Path) -> list[Path]:
        """Write `stem.tex`, `.md` and `.csv`; the paragraph as `stem-methods.tex` and `.md`; and `stem.bib`."""
        methods, files = self.methods, files_of(stem)
        texts = [self.to_latex(), self.to_markdown(), self.to_csv()]
        texts += [methods.to_latex(), methods.to_markdown(), methods.to_bibtex()]
        for file, text in zip(files, texts, strict=True):
            write_atomic(file, text.encode(errors="replace"))
        return files

    def __repr__(self) -> str:
        lines = self._in_text()
        widths = [max(len(line[place]) for line in lines if any(line[1:])) for place in range(len(lines[0]))]
        drawn = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*drawn, "", self.caption, *self.notes, *self.warnings])

    def _repr_markdown_(self) -> str:
        return "\n".join([self.to_markdown(), *(f"{markdown_text(note)}\n" for note in self.notes)])

    @cached_property
    def _column_of(self) -> dict[Entry, Column]:
        return columns_of([entry for row in self.rows for entry in row.entries])

    @cached_property
    def _paths(self) -> dict[str, str]:
        return relative([file for row in self.rows for file in row.files])

    def _difference_spread(self, name: str, column: Column) -> float | None:
        """The standard deviation of the difference between a seed of this row and an unrelated one of the baseline."""
        if self.baseline is None or column not in self.differences.get(name, {}):
            return None
        spreads = [own for row in (name, self.baseline) if (own := self.cells[row][column].spread) is not None]
        return math.hypot(*spreads) if spreads else None

    def _figure(self, value: float, spread: float | None, sign: str = "") -> str:
        return self._percent(value, sign) + ("" if spread is None else f" ± {self._percent(spread)}")

    def _accuracy(self, row: Row, column: Column) -> tuple[str, str]:
        if (cell := self.cells[row.name].get(column)) is None:
            return _MISSING, ""
        lacking = f" ({len(cell.entries)} of {len(row.seeds)} seeds)" * (len(cell.entries) < len(row.seeds))
        return self._figure(cell.accuracy.value, cell.spread) + cell.mark + lacking, self._interval(cell.accuracy)

    def _difference(self, name: str, column: Column) -> tuple[str, str]:
        if (found := self.differences[name].get(column)) is None or self.baseline is None:
            return _MISSING, ""
        mark = max(self.cells[name][column].mark, self.cells[self.baseline][column].mark, key=["", *_MARKS].index)
        return self._figure(found.value, self._difference_spread(name, column), "+") + mark, self._interval(found, "+")

    def _interval(self, found: Estimate, sign: str = "") -> str:
        return f"[{self._percent(found.low, sign)}, {self._percent(found.high, sign)}]" * self.settings.intervals

    def _percent(self, share: float, sign: str = "") -> str:
        return f"{100 * share:{sign}z.{self.settings.decimals}f}".replace("-", "−")

    def _latex_head(self) -> Iterator[str]:
        """Each norm above its radii."""
        groups = [(group, len(list(own))) for group, own in itertools.groupby(one.group for one in self.columns[1:])]
        yield latex_row(["", "", *(rf"\multicolumn{{{size}}}{{c}}{{{latex_text(group)}}}" for group, size in groups)])
        ends = itertools.pairwise(itertools.accumulate((size for _, size in groups), initial=2))
        yield " ".join(rf"\cmidrule(lr){{{before + 1}-{last}}}" for before, last in ends)
        yield latex_row(["Model", "Clean", *(latex_text(column.eps) for column in self.columns[1:])])

    def _numbers(self) -> list[dict[str, Any]]:
        paths, rows = self._paths, []
        for row in self.rows:
            numbers: dict[str, Any] = {"model": row.name, "seeds": len(row.seeds)}
            problems = []
            for column in self.columns:
                cell, key = self.cells[row.name].get(column), column.key
                numbers |= _ends(key, cell.accuracy if cell else None) | {f"{key} sd": cell and cell.spread}
                if self.differences:
                    numbers |= _ends(f"{key} difference", self.differences.get(row.name, {}).get(column))
                    numbers[f"{key} difference sd"] = self._difference_spread(row.name, column)
                if cell and cell.mark:
                    problems.append(f"{key}: {'check failed' if cell.mark == FAILED else 'unreliable'}")
                if cell and len(cell.entries) < len(row.seeds):
                    problems.append(f"{key}: {len(cell.entries)} of {len(row.seeds)} seeds")
            numbers["images"] = len(self.cells[row.name][CLEAN].accuracy.per_image)
            rows.append(numbers | {"notes": "; ".join(problems), "files": "; ".join(map(paths.__getitem__, row.files))})
        return rows


def paper_tables(entries: Sequence[Entry], settings: TableSettings) -> list[PaperTable]:
    """A table for each set of images, the latest entry's first. It reads no verdict until it is shown."""
    rows = rows_of(entries, settings)
    baseline, tables = baseline_of(rows, settings), []
    for number, images in enumerate(grouped(reversed(entries), lambda entry: entry.images), 1):
        own = [replace(row, entries=[one for one in row.entries if one.images == images]) for row in rows]
        own = [row for row in own if row.entries]
        tables.append(PaperTable(own, baseline if baseline in [row.name for row in own] else None, settings, number))
    return tables


def files_of(stem: str | Path) -> list[Path]:
    return [Path(f"{stem}{ending}").expanduser() for ending in ENDINGS]


def numbered(tables: Sequence[PaperTable], stem: Path) -> dict[str, PaperTable]:
    """By the stem of their files, which has a number after the first."""
    return {f"{stem}-{table.number}" if table.number > 1 else str(stem): table for table in tables}


def further_files(stem: Path) -> list[Path]:
    """Of the numbered tables that were saved under `stem`. Their label tells them from one that a user numbered."""
    label = re.compile(rf"\\label\{{tab:{re.escape(stem.name)}[:}}]")
    found = [
        file for file in stem.parent.glob(f"{stem.name}-[0-9]*.tex") if label.search(file.read_text("utf-8", "replace"))
    ]
    return [file for one in found for file in files_of(one.with_suffix("")) if file.exists()]


def _ends(key: str, found: Estimate | None) -> dict[str, float | None]:
    values = (found.value, found.low, found.high) if found else (None, None, None)
    return dict(zip((key, f"{key} low", f"{key} high"), values, strict=True))
