"""Results for the terminal."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from robustnets.reports import bootstrap, tables
from robustnets.reports.claims import claims
from robustnets.reports.defenses import tuning_table
from robustnets.reports.findings import of_the_source
from robustnets.reports.naming import describe_base, describe_defense
from robustnets.reports.paper.entries import file_of
from robustnets.reports.paper.table import PaperTable
from robustnets.reports.replicates import shortness
from robustnets.reports.results import Result, of_kind, validation_of
from robustnets.reports.studies import Study, studies_of
from robustnets.reports.wording import with_file_names
from robustnets.storage.records import Record

_LONG = 40  # rows; longer tables are left to the report
_PLAIN_SIGNS = str.maketrans({"ℓ": "L", "∞": "inf", "₂": "2", "−": "-", "±": "+-", "†": "*", "‡": "**"})
_ACCURACIES = {
    "test_accuracy": "test",
    "oob_accuracy": "out of bag",
    "val_accuracy": "validation",
    "val_robust_accuracy": "robust validation",
}


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(_printable(text), style), soft_wrap=True)


def show(table: tables.Table) -> None:
    if not table:
        return
    columns = tables.columns_of(table)
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        drawn.add_column(Text(_printable(column)), overflow="fold")
    for row in table:
        drawn.add_row(*(Text(_printable(tables.cell_text(row.get(column)))) for column in columns))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(drawn)


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )


def announce(label: str, record: Record) -> None:
    """One line for a step that has just been made."""
    held: dict[str, Any] = record.result | validation_of(record.result)
    context = record.context
    details = [f"{name} {held[key]:.1%}" for key, name in _ACCURACIES.items() if key in held]
    if epoch := held.get("best_epoch"):
        details.append(f"epoch {epoch} kept")
    if verdict := held.get("verdict"):
        if file := context.get("checkpoint"):
            details.append(file.removeprefix(f"{Path.cwd()}{os.sep}"))
        details += [f"{verdict['norm']} {context['eps']}", f"robust {verdict['robust']['value']:.1%}"]
    if held.get("status", "ok") != "ok":
        details.append(f"{held['status']}, so it is left out")
    say(f"  {label}: {', '.join([*details, duration(record.context['seconds'])])}")


def summarise(results: Sequence[Result], verb: str) -> None:
    studies = with_file_names(studies_of(results))
    whole = verb in ("study", "report")
    if (verb == "train" or whole) and of_kind(results, "replicate"):
        say()
        show(tables.accuracy_table(studies))
        for warning in shortness(studies):
            say(warning, "yellow")
    for study in studies:
        for row in tables.replicate_table(study):
            if not row["status"].startswith("ok"):
                say(f"{study.title}: {row['replicate']} is left out ({row['status']}).", "yellow")
        if verb == "fit" or whole:
            _laws(study, in_full=verb == "fit")
            _bootstraps(study, in_full=verb == "fit")
        for result in of_kind(study.results, "defense") if verb != "report" else []:
            if table := tuning_table(result):
                say("\nOn the tuning images:")
                show(table)
        for result in study.headline_verdicts if verb != "report" else []:
            _verdict(study, result)
    # Verdicts on a user's files follow as the paper's table.
    if verb == "report" and (without_files := [study for study in studies if not any(map(file_of, study.verdicts))]):
        say()
        show(tables.sweep_table(without_files))
        say()
        for number, claim in enumerate(claims(ours) if (ours := of_the_source(studies)) else [], 1):
            say(f"Claim {number}, {claim.conclusion}: {claim.text}\n  {claim.finding}")
    kind = {"train": "replicate", "fit": "laws", "defend": "defense"}.get(verb, "verdict")
    say()
    for result in of_kind(results, kind)[-1 if verb == "evaluate" else -_LONG :] if not whole else []:
        say(f"Saved: {result.path}")
        if kind == "verdict" and (images := result.path.with_suffix(".safetensors")).exists():
            say(f"Saved: {images}")


def show_paper(table: PaperTable, files: Sequence[Path]) -> None:
    """Each interval stands below its figure, so that six columns fit a terminal."""
    for title, lines in table.parts().items():
        headings = [title, *(column.heading for column in table.columns)]
        rows = [[name, *("\n".join(filter(None, cell)) for cell in cells)] for name, cells in lines]
        say()
        show([dict(zip(headings, row, strict=True)) for row in rows])
    say("\n".join(["", table.caption, *table.notes]))
    for warning in table.warnings:
        say(warning, "yellow")
    say(f"\nSaved in {files[0].parent}: {', '.join(file.name for file in files)}")


def _laws(study: Study, in_full: bool) -> None:
    for result in of_kind(study.results, "laws") if in_full else study.laws.values():
        laws = list(result.held["laws"].values())
        scope, source = result.settings["law.scope"], result.settings["law.source"]
        say(f"\n{study.title}, {scope} laws of {source} weights{result.older}: {tables.family_counts(laws)}")
        if in_full and len(laws) <= _LONG:
            show(
                [{key: value for key, value in row.items() if key != "parameters"} for row in tables.law_table(result)]
            )
    for result in study.comparisons:
        say(f"\n{tables.comparison_line(result)}")
        if in_full and len(result.held["rows"]) <= _LONG:
            show(tables.comparison_table(result))
    for result in of_kind(study.results, "variance")[-1:] if in_full else []:
        say("\nThe share of the variation due to each:")
        show(tables.variance_table(result))


def _bootstraps(study: Study, in_full: bool) -> None:
    for result in bootstrap.bootstraps_of(study):
        if "rows" in result.held:
            say(f"\n{bootstrap.alignment_line(result)}")
            if in_full and len(result.held["rows"]) <= _LONG:
                show(bootstrap.weight_table(result))
        for warning in bootstrap.warnings_of(result):
            say(warning, "yellow")
        if in_full and "predictions" in result.held:
            say(f"\n{bootstrap.prediction_line(result)}")
            show(bootstrap.bagging_table(result))


def _verdict(study: Study, result: Result) -> None:
    verdict = result.verdict
    say(f"\n{study.title}: {describe_defense(result)}", "bold")
    cost = f"{verdict.queries:,} queries and {verdict.gradients:,} gradients in {duration(verdict.seconds)}"
    say(f"{verdict.title}; {cost}.{describe_base(result)}\n")
    attacks = [
        row
        for row in tables.attack_table(verdict)
        if row["threat"] in ("whitebox", "query") or len(verdict.attacks) < 8
    ]
    for table in (
        [{key: row[key] for key in row if key not in ("seconds", "calls an image")} for row in attacks],
        tables.extras_table(verdict),
    ):
        if table:
            show(table)
            say()
    show(tables.threat_table(verdict))
    if change := result.clean_change:
        say(
            f"\nOn {len(change.per_image):,} clean images, the defense changes accuracy by {change.in_points()} points."
        )
    for whose, judged in (("", verdict), (" for the base", verdict.undefended)):
        for warning in judged.warnings if judged else []:
            say(f"Check failed{whose}: {warning}", "yellow")


def _printable(text: str) -> str:
    """Names come from users' files, and must not carry terminal escapes."""
    text = "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
    try:
        text.encode(encoding := Console().encoding)
    except UnicodeEncodeError:  # a log file in an older encoding
        return text.translate(_PLAIN_SIGNS).encode(encoding, "replace").decode(encoding)
    return text
