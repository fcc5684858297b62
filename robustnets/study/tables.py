"""From the plans of one command to its table for a paper."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from robustnets.errors import InputError
from robustnets.reports.locations import add_locations, read_locations
from robustnets.reports.paper.entries import Entry, file_of, stored_entries
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.paper.table import PaperTable, further_files, numbered, paper_tables
from robustnets.reports.results import Result, flattened, read_results
from robustnets.reports.studies import grouped
from robustnets.reports.writing import set_aside
from robustnets.study.job import Job
from robustnets.study.running import Plan
from robustnets.study.settings import AttackSettings
from robustnets.study.steps import Step

FOLDER = "paper"


def ends_in_a_table(jobs: Sequence[Job]) -> bool:
    """`table` does; and so does `evaluate`, on several files or radii, or when a setting of the table is given."""
    verb, settings = jobs[0].verb, jobs[0].settings
    if verb not in ("table", "evaluate") or any(job.settings.attack.part is not None for job in jobs):
        return False
    return verb == "table" or is_several(jobs) or settings.table != TableSettings()


def is_several(jobs: Sequence[Job]) -> bool:
    """Whether they name several radii, or ask for several verdicts on a user's files."""
    settings = jobs[0].settings
    files = len(settings.checkpoint) if isinstance(settings.checkpoint, list) else 1
    return files * len(jobs) > 1 or len(settings.attack.balls) > 1


def entries_of(plan: Plan) -> Iterator[Entry]:
    """A plan's verdicts, under today's paths and spelling, even if they were stored under others."""
    settings = plan.job.settings
    if plan.job.verb == "table" and not settings.checkpoint:
        yield from _stored(plan.job)
    data = repr([settings.data.model_dump(exclude={"train_images"}), plan.job.targets.get("data")])
    for step in plan.steps:
        if step.kind == "verdict" and not step.is_part:
            images = data, step.settings["attack"]["images"]
            file, eps = step.context.get("checkpoint"), step.context["eps"]
            yield Entry(dict(flattened(step.settings)), file, eps, images, partial(_result, step))


def tables_of(plans: Sequence[Plan]) -> list[PaperTable]:
    """Before the plans run, this refuses a wrong name or baseline. Afterwards, the tables can be shown."""
    return paper_tables([entry for plan in plans for entry in entries_of(plan)], plans[0].job.settings.table)


def save(tables: Sequence[PaperTable], job: Job) -> list[list[Path]]:
    """Returns each table's files."""
    stem = job.settings.out / FOLDER / job.settings.table.file
    _note_locations([entry for table in tables for row in table.rows for entry in row.entries], job.settings.out)
    saved = [table.save(own) for own, table in numbered(tables, stem).items()]
    set_aside(set(further_files(stem)).difference(*saved))
    return saved


def _note_locations(entries: Sequence[Entry], out: Path) -> None:
    """For each verdict that served under a new path, all its paths in this table."""
    known, new = read_locations(out), {}
    for name, own in grouped(entries, lambda entry: entry.result.path.name).items():
        files = list(dict.fromkeys(entry.file for entry in own if entry.file))
        if set(files).difference(known.get(name) or {file_of(own[0].result)}):
            new[name] = files
    if new:
        add_locations(out, new)


def _stored(job: Job) -> list[Entry]:
    out = job.settings.out
    advice = "name the files to judge, as in: robustnets table checkpoint='ckpts/*.pt' attack.eps=[2/255,8/255]"
    if job.settings.attack != AttackSettings() or job.own_model:
        raise InputError(f"without checkpoint, table only gathers the verdicts under out and attacks nothing; {advice}")
    if not any(out.glob("verdicts/*.json")):
        raise InputError(f"there is no verdict under {out} to make a table of; {advice}")
    return stored_entries(read_results(out))


def _result(step: Step[Any]) -> Result:
    return Result(step.path, step.record)
