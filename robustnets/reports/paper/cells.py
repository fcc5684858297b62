"""The table's columns, and the figure in each cell."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.rows import Row, differences_in_words
from robustnets.reports.studies import grouped

NORMS = {"linf": "ℓ∞", "l2": "ℓ₂"}
FAILED, UNRELIABLE = "†", "‡"


@dataclass(frozen=True)
class Column:
    norm: str = ""
    """Empty for clean accuracy."""
    eps: str = ""
    attack: str = ""
    """What sets its attack apart, if the table has several."""

    @property
    def key(self) -> str:
        return " ".join(filter(None, [self.norm, self.eps, self.attack])) or "clean"

    @property
    def group(self) -> str:
        """What it shares with its neighbours."""
        return ", ".join(filter(None, [NORMS.get(self.norm), self.attack]))

    @property
    def heading(self) -> str:
        return f"{self.group} {self.eps}" if self.norm else "Clean"


CLEAN = Column()


@dataclass(frozen=True)
class Cell:
    accuracy: Estimate
    """The mean over seeds. Its interval covers the images and the draws, for these networks."""
    spread: float | None
    """The seeds' sample standard deviation."""
    entries: list[Entry]
    """One for each seed."""
    mark: str = ""


def columns_of(entries: Sequence[Entry]) -> dict[Entry, Column]:
    """Each entry's column, with the columns in order: by attack, L-infinity before L2, and by radius."""
    attacks = list(grouped(entries, lambda entry: repr(sorted(entry.attack.items()))).values())
    columns: dict[Entry, Column] = {}
    for own, words in zip(attacks, differences_in_words([own[0].attack for own in attacks]), strict=True):
        balls = grouped(own, lambda entry: entry.ball)
        for norm, eps in sorted(balls, key=lambda ball: (ball[0] != "linf", ball[1])):
            columns |= dict.fromkeys(balls[norm, eps], Column(norm, balls[norm, eps][-1].eps, ", ".join(words)))
    return columns


def cells_of(row: Row, columns: dict[Entry, Column]) -> dict[Column, Cell]:
    """Of two verdicts on one network in one column, the later counts."""
    latest = [own[-1] for own in row.seeds.values()]
    cells = {CLEAN: _cell([entry.result.verdict.clean for entry in latest], latest)}
    for column, alike in grouped(row.entries, columns.__getitem__).items():
        own = list({entry.network: entry for entry in alike}.values())
        mark = FAILED * any(map(problems_of, own))
        mark = UNRELIABLE if any(entry.result.verdict.unreliable for entry in own) else mark
        cells[column] = _cell([entry.result.verdict.robust for entry in own], own, mark)
    return cells


def problems_of(entry: Entry) -> list[str]:
    verdict = entry.result.verdict
    older = ["An older revision of the evaluator gave this verdict; run it again."] * entry.result.record.outdated
    return list(dict.fromkeys(filter(None, [*older, *verdict.warnings, verdict.unreliable])))


def _cell(seeds: Sequence[Estimate], entries: list[Entry], mark: str = "") -> Cell:
    if len(seeds) == 1:
        return Cell(seeds[0], None, entries, mark)
    # The seeds' draws may be correlated, so their standard errors are averaged, and not their variances.
    shared = statistics.fmean(math.sqrt(seed.shared_variance) for seed in seeds) ** 2
    mean = estimate_accuracy(np.mean([seed.per_image for seed in seeds], axis=0), shared)
    return Cell(mean, statistics.stdev(seed.value for seed in seeds), entries, mark)
