"""A verb on the terminal: its plan, the library's run of it, and a summary."""

from pathlib import Path
from typing import Any

from robustnets.hardware import keep_freed_memory
from robustnets.reports import terminal
from robustnets.study.job import Job
from robustnets.study.running import Plan, plan_text
from robustnets.study.steps import Step


def run(job: Job) -> None:
    if job.settings.dry_run:
        return
    keep_freed_memory()
    plan = Plan(job)
    if plan.steps:
        terminal.say(str(plan))
    terminal.summarise(plan.run(announce=True), job.verb)
    if job.verb in ("study", "report"):
        terminal.say(f"Report: {job.settings.out / 'report.html'}")


def preview(jobs: list[Job]) -> None:
    """Plan every job, which refuses a wrong one; and for a dry run, print the plan with its time."""
    keep_freed_memory()
    shared: dict[tuple[Path, str], Step[Any]] = {}
    for job in jobs:
        for step in Plan(job).steps:
            shared.setdefault((step.out, step.identity), step)
    if shared and any(job.settings.dry_run for job in jobs):
        seconds = sum(step.seconds() for step in shared.values() if not step.done)
        terminal.say(f"{plan_text(shared.values())}\nEstimated time: {terminal.duration(seconds)}")
