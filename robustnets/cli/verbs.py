"""A verb on the terminal: its plan, the library's run of it, and a summary."""

from pathlib import Path
from typing import Any

from robustnets.hardware import keep_freed_memory
from robustnets.reports import terminal
from robustnets.reports.paper.entries import stored_entries
from robustnets.reports.paper.table import PaperTable, files_of, numbered, paper_tables
from robustnets.reports.studies import grouped
from robustnets.reports.writing import PAPER
from robustnets.study import tables
from robustnets.study.job import Job
from robustnets.study.running import Plan, plan_text
from robustnets.study.steps import Step


def run(job: Job, in_a_table: bool = False) -> None:
    """One job. If it is `in_a_table` of a sweep, that table follows the last job."""
    if job.settings.dry_run:
        return
    keep_freed_memory()
    plan = Plan(job)
    own_tables = tables.tables_of([plan]) if tables.ends_in_a_table([job]) and not in_a_table else []
    if plan.steps:
        terminal.say(str(plan))
    results = plan.run(announce=True)
    if own_tables:
        tabulate(own_tables, job)
    elif not tables.ends_in_a_table([job]):
        terminal.summarise(results, job.verb)
    if job.verb == "report":
        written = paper_tables(stored_entries(results), job.settings.table)
        for stem, table in numbered(written, job.settings.out / "tables" / PAPER).items():
            if table.has_files:
                terminal.show_paper(table, files_of(stem))
    if job.verb in ("study", "report"):
        terminal.say(f"Report: {job.settings.out / 'report.html'}")


def tabulate(made: list[PaperTable], job: Job) -> None:
    for table, files in zip(made, tables.save(made, job), strict=True):
        terminal.show_paper(table, files)


def preview(jobs: list[Job]) -> list[tuple[list[PaperTable], Job]]:
    """Plan every job, which refuses a wrong one; and for a dry run, print the plan with its time.

    Returns the tables that the jobs will fill, with a job that says where they go.
    """
    keep_freed_memory()
    shared: dict[tuple[Path, str], Step[Any]] = {}
    plans = list(map(Plan, jobs))
    for step in (step for plan in plans for step in plan.steps):
        shared.setdefault((step.out, step.identity), step)
    by_file = grouped(plans, lambda plan: (plan.job.settings.out, plan.job.settings.table.file)).values()
    planned = [(tables.tables_of(own), own[0].job) for own in by_file if tables.ends_in_a_table(jobs)]
    if shared and any(job.settings.dry_run for job in jobs):
        seconds = sum(step.seconds() for step in shared.values() if not step.done)
        terminal.say(f"{plan_text(shared.values())}\nEstimated time: {terminal.duration(seconds)}")
    for table in (table for made, _ in planned for table in made if jobs[0].settings.dry_run):
        terminal.say("\n".join([f"Rows: {'; '.join(row.name for row in table.rows)}", *table.notes]))
        terminal.say(f"Columns: {'; '.join(column.key for column in table.columns)}")
    return planned
