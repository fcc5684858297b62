"""A job's plan: what it will reuse and compute, and doing that."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from robustnets.hardware import describe, keep_freed_memory
from robustnets.reports import terminal
from robustnets.reports.results import Result, read_results
from robustnets.reports.writing import write_report
from robustnets.study.job import OBJECTS, Job
from robustnets.study.plan import steps_for
from robustnets.study.steps import Step, run_steps
from robustnets.study.workers import train_in_parallel, worker_devices
from robustnets.study.workspace import Workspace

_NOUNS = {"laws": "set{} of laws", "retrained": "retrained network{}", "part": "part{} of a verdict"}


class Plan:
    """The steps of one verb, checked and not yet run. As text, it says what is reused, what is computed, and why."""

    def __init__(self, job: Job) -> None:
        self.job, self._space = job, Workspace(job)
        self.steps = steps_for(self._space)

    def __repr__(self) -> str:
        return plan_text(self.steps)

    @property
    def seconds(self) -> float:
        """A rough estimate of the time that `run` takes."""
        return sum(step.seconds() for step in self.steps if not step.done)

    def run(self, announce: bool = False) -> list[Result]:
        """Do the missing steps, and return every step's result; for `report`, all that is finished under `out`.

        With `announce`, print a line for each step as it is made.
        """
        verb, settings = self.job.verb, self.job.settings
        if self.steps:
            settings.out.mkdir(parents=True, exist_ok=True)
        missing = any(step.kind == "replicate" and not step.done for step in self.steps)
        if missing and len(worker_devices(settings)) > 1:
            train_in_parallel(self.job, partial(_train, announce, True), partial(_train, announce, False))
        self._run(self.steps, announce)
        results = [Result(step.path, step.record) for step in self.steps if not step.is_part]
        if verb in ("study", "report"):
            everything = read_results(settings.out)
            shown: dict[str, Any] = {"examples": settings.attack.examples, "table": settings.table}
            write_report(everything, settings.out, for_paper=verb == "report", **shown)
            results = results or everything
        if settings.logger.name == "wandb" and verb != "train" and results:
            from robustnets.reports.tracking import log_results

            config = settings.model_dump(mode="json", exclude=OBJECTS)
            log_results(settings.logger, settings.out, verb, results, config)
        return results

    def _run(self, steps: list[Step[Any]], announce: bool, wait: bool = True) -> None:
        settings = self.job.settings
        root = settings.data.root and str(settings.data.root.absolute())
        context = describe(self._space.device) | {"logger": settings.logger.name, "data_root": root}
        run_steps(steps, context, lambda step: terminal.announce(step.label, step.record) if announce else None, wait)


def plan_text(steps: Iterable[Step[Any]]) -> str:
    steps, lines = list(steps), []
    for heading, done in (("Reuse", True), ("Compute", False)):
        # Reading a record verifies it, so a damaged file is named before any work.
        kinds = Counter(
            "part" if step.is_part else step.kind for step in steps if step.done == done and (not done or step.record)
        )
        counts = [f"{count} {_NOUNS.get(kind, kind + '{}').format('s' * (count > 1))}" for kind, count in kinds.items()]
        lines.append(f"{heading}: {', '.join(counts) or 'nothing'}")
    return "\n".join([*lines, *reasons(steps)])


def reasons(steps: Sequence[Step[Any]]) -> list[str]:
    """A line for each reason why a step is computed although a similar result is stored."""
    alike: dict[str, list[Step[Any]]] = {}
    in_use = {step.path for step in steps if step.stored}
    for step in steps:
        if not step.done and (reason := step.reason(in_use)):
            alike.setdefault(reason, []).append(step)
    return [
        f"  The stored {step.label} {f'and {len(others)} more are' if others else 'is'} not reused: {reason}"
        for reason, (step, *others) in alike.items()
    ]


def _train(announce: bool, is_first: bool, job: Job) -> None:
    """One worker's part. The first shows its progress, and stays until every replicate is there."""
    if not is_first:
        keep_freed_memory()
    plan = Plan(replace(job, progress=job.progress and is_first))
    plan._run([step for step in plan.steps if step.kind == "replicate"], announce, wait=is_first)
