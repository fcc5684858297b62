"""Laws, verdicts and the report, in wandb."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustnets.reports import tables
from robustnets.reports.naming import unreliability
from robustnets.reports.page import without_examples
from robustnets.reports.results import Result
from robustnets.reports.studies import studies_of
from robustnets.training.logs import LoggerSettings, wandb_run


def log_results(
    settings: LoggerSettings, out: Path, verb: str, results: Sequence[Result], config: dict[str, Any]
) -> None:
    """One run for the verb, in the same group as the study's replicates."""
    import wandb

    studies = studies_of(results)
    shown = {"accuracy": tables.accuracy_table(studies), "verdicts": tables.sweep_table(studies)}
    shown["laws"] = [
        {"model": study.title, "source": source} | row
        for study in studies
        for source, laws in study.laws.items()
        for row in tables.law_table(laws)
    ]
    shown["comparisons"] = [
        {"model": study.title} | row
        for study in studies
        for result in study.comparisons
        for row in tables.comparison_table(result)
    ]
    with wandb_run(settings, out, verb, f"{verb} {studies[-1].title}", config) as run:
        for name, table in shown.items():
            if rows := tables.as_numbers(table):
                columns = tables.columns_of(rows)
                run.log(
                    {
                        name: wandb.Table(
                            list(columns),
                            [[row.get(column) for column in columns] for row in rows],
                            allow_mixed_types=True,
                        )
                    }
                )
        for result in studies[-1].headline_verdicts[-1:]:
            verdict = result.verdict
            run.summary.update({name: found.value for name, found in (verdict.estimates | verdict.extras).items()})
            run.summary.update({"unreliable": unreliability(verdict)})
        if verb in ("study", "report"):
            page = without_examples((out / "report.html").read_text("utf-8"))
            run.log({"report": wandb.Html(page, inject=False)})
