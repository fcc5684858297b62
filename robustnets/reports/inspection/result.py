"""What `inspect` gives back."""

import os
import statistics
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustnets.errors import InputError
from robustnets.reports.inspection.findings import Finding
from robustnets.reports.inspection.measures import Row
from robustnets.reports.inspection.spectrum import Spectrum
from robustnets.reports.tables import Table, cell_text
from robustnets.storage.atomic import write_atomic

if TYPE_CHECKING:
    import pandas

_COUNTS = ("not_finite", "dead_filters", "duplicate_filters")
_FOLLOWED = ("law", "norm", "dead_filters", "spectral_norm", "alpha")


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """What was measured of one checkpoint."""

    file: str
    label: str
    summary: list[str]
    record: dict[str, Any] | None
    """How it was made, if it is ours."""
    rows: list[Row]
    findings: list[Finding]
    laws: dict[str, Any]
    """As they are stored. Of a long run, only a few checkpoints keep these and their spectra."""
    spectra: dict[str, Spectrum]


@dataclass(frozen=True, repr=False)
class Inspection:
    """The measures of one checkpoint or several, and what looks wrong with them."""

    checkpoints: list[Checkpoint]
    """What was measured of each, in order."""
    about: list[str]
    """Lines that say what was read."""
    findings: list[Finding]
    """What looks wrong, the gravest first. `str` puts one into words."""
    difference: list[Row]
    """If there are exactly two checkpoints, how each tensor differs."""
    filters: str
    """A PNG in base64, or nothing."""

    @property
    def files(self) -> list[str]:
        """The checkpoints' paths in order; for a module, its class's name."""
        return [one.file for one in self.checkpoints]

    @property
    def warnings(self) -> list[str]:
        """The findings, in words."""
        return list(map(str, self.findings))

    @property
    def spectra(self) -> dict[str, Spectrum]:
        """Of the last checkpoint, by tensor."""
        return self.checkpoints[-1].spectra

    @property
    def rows(self) -> Table:
        """One for each tensor: its measures, or its difference between two checkpoints. Of more, those of `course`."""
        return self.checkpoints[0].rows if len(self.checkpoints) == 1 else self.difference or self._course_rows

    @property
    def table(self) -> "pandas.DataFrame":
        """`rows`, indexed by tensor; of three checkpoints or more, by checkpoint and tensor."""
        import pandas

        return self.course if len(self.checkpoints) > 2 else pandas.DataFrame(self.rows).set_index("tensor")

    @property
    def course(self) -> "pandas.DataFrame":
        """The measures of each tensor in each checkpoint, in order."""
        import pandas

        return pandas.DataFrame(self._course_rows).set_index(["checkpoint", "tensor"])

    @property
    def _course_rows(self) -> Table:
        return [{"checkpoint": one.label} | row for one in self.checkpoints for row in one.rows]

    @property
    def shown_rows(self) -> Table:
        """For people: shapes as text, and blanks for counts of zero. Of a run, each tensor from first to last."""
        rows = self.rows
        if len(self.checkpoints) > 2:
            firsts = {row["tensor"]: row for row in self.checkpoints[0].rows}
            rows = [
                {"tensor": row["tensor"], "shape": row["shape"], "change": row["change"]}
                | {key: _from_to(firsts.get(row["tensor"], {}).get(key), row[key]) for key in _FOLLOWED}
                for row in self.checkpoints[-1].rows
            ]
        return [{key.replace("_", " "): _shown(key, row[key]) for key in row if key != "dtype"} for row in rows]

    @property
    def checkpoint_rows(self) -> Table:
        """For people: a row for each checkpoint of a run."""
        table = []
        for one in self.checkpoints:
            norms = [row["norm"] for row in one.rows]
            alphas = [row["alpha"] for row in one.rows if row["alpha"]]
            table.append(
                {"checkpoint": one.label}
                | {"norm": None if None in norms else sum(norm * norm for norm in norms) ** 0.5}
                | {"median alpha": statistics.median(alphas) if alphas else None}
                | {key.replace("_", " "): sum(row[key] or 0 for row in one.rows) or None for key in _COUNTS}
            )
        return table

    @property
    def summary(self) -> list[str]:
        """What was read, then what looks wrong."""
        return [*self.about, *(self.warnings or ["Nothing looks wrong."])]

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "files": self.files,
            "summary": self.summary,
            "findings": [{"kind": one.kind, "text": str(one), "tensors": one.tensors} for one in self.findings],
            "records": [one.record for one in self.checkpoints],
            "tensors": self.rows,
        }

    def page(self) -> str:
        """The HTML of one page, which needs no network."""
        from robustnets.reports.inspection.page import page_of

        return page_of(self)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the page."""
        if Path(file).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"the page's name must end in .html, not {file}")
        write_atomic(Path(file).expanduser(), self.page().encode())

    def __repr__(self) -> str:
        return "\n".join([*self.summary, repr(self.table)])

    def _repr_html_(self) -> str:
        import pandas

        table = pandas.DataFrame(self.shown_rows).set_index("tensor") if self.checkpoints[2:] else self.table
        words = "".join(f"<p>{escape(line)}</p>" for line in self.summary)
        return words + table.to_html(float_format="{:.3g}".format, na_rep="")


def _from_to(first: object, last: object) -> object:
    ends = [cell_text(end) or "none" for end in (first, last)]
    return last if ends[0] == ends[1] else " to ".join(ends)


def _shown(key: str, value: Any) -> object:
    return "x".join(map(str, value)) if key == "shape" else value or None if key in _COUNTS else value
