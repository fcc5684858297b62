"""What a verb does with checked settings."""

import sys
from collections import Counter
from functools import lru_cache, partial
from pathlib import Path

import hydra.utils
from hydra.errors import InstantiationException
from torch import nn

from robustnets.cli.workers import train_in_parallel, worker_devices
from robustnets.data.loading import load_dataset
from robustnets.errors import InputError, first_line
from robustnets.hardware import describe, keep_freed_memory
from robustnets.reports import terminal
from robustnets.reports.results import Result, read_results
from robustnets.reports.writing import write_report
from robustnets.study.factory import Factory
from robustnets.study.plan import Plan
from robustnets.study.settings import CustomModel, Settings
from robustnets.study.steps import Step, run_steps
from robustnets.study.workspace import Workspace

_NOUNS = {"laws": "set{} of laws", "retrained": "retrained network{}"}
_load_dataset = lru_cache(maxsize=1)(load_dataset)  # the jobs of a sweep share it


def run(verb: str, settings: Settings) -> None:
    if settings.dry_run:
        return
    keep_freed_memory()
    results = []
    if verb != "report":
        space = _workspace(settings)
        steps = Plan(space).steps(verb)
        _print_plan(steps)
        settings.out.mkdir(parents=True, exist_ok=True)
        if len(worker_devices(settings)) > 1 and any(step.kind == "replicate" and not step.done for step in steps):
            train_in_parallel(settings, partial(_train, verb))
        _run(space, steps)
        results = [Result(step.path, step.record) for step in steps]
        terminal.summarise(results, verb)
    if verb in ("study", "report"):
        everything = read_results(settings.out)
        if verb == "report":
            terminal.summarise(everything, verb)
        terminal.say(f"Report: {write_report(everything, settings.out, for_paper=verb == 'report')}")
    if settings.logger.name == "wandb" and verb != "train":
        from robustnets.reports.tracking import log_results

        log_results(settings.logger, settings.out, verb, results or everything, settings.model_dump(mode="json"))


def _run(space: Workspace, steps: list[Step], wait: bool = True) -> None:
    root = space.settings.data.root
    context = describe(space.device) | {"logger": space.settings.logger.name, "data_root": root and str(root)}
    run_steps(steps, context, lambda step: terminal.announce(step.label, step.record), wait)


def _train(verb: str, settings: Settings, is_first: bool) -> None:
    """One worker's part. The first shows its progress, and stays until every replicate is there."""
    keep_freed_memory()
    space = _workspace(settings)
    space.show_progress = is_first
    _run(space, [step for step in Plan(space).steps(verb) if step.kind == "replicate"], wait=is_first)


def preview(verb: str, jobs: list[Settings]) -> None:
    """Plan every job, which refuses a wrong one; and for a dry run, print the plan with its time."""
    if verb == "report":
        return
    keep_freed_memory()
    shared: dict[str, Step] = {}
    for settings in jobs:
        shared |= {
            step.identity: step for step in Plan(_workspace(settings)).steps(verb) if step.identity not in shared
        }
    if any(settings.dry_run for settings in jobs):
        steps = list(shared.values())
        _print_plan(steps)
        terminal.say(f"Estimated time: {terminal.duration(sum(step.seconds() for step in steps if not step.done))}")


def _print_plan(steps: list[Step]) -> None:
    for heading, done in (("Reuse", True), ("Compute", False)):
        kinds = Counter(step.kind for step in steps if step.done == done and (not done or step.record))
        counts = [f"{count} {_NOUNS.get(kind, kind + '{}').format('s' * (count > 1))}" for kind, count in kinds.items()]
        terminal.say(f"{heading}: {', '.join(counts) or 'nothing'}")
    alike: dict[str, list[Step]] = {}
    for step in steps:
        if not step.done and (reason := step.reason):
            alike.setdefault(reason, []).append(step)
    for reason, (step, *others) in alike.items():
        terminal.say(f"  {step.label}{f' and {len(others)} more' * bool(others)}: one is stored, but {reason}")


def _workspace(settings: Settings) -> Workspace:
    data = settings.data
    load = partial(_load_dataset, data.name, data.root, size=data.size, mirror=data.mirror)
    return Workspace(settings, load, _factory(settings.custom) if settings.custom else None)


def _factory(custom: CustomModel) -> Factory:
    if (here := str(Path.cwd())) not in sys.path:  # as under `python script.py`, a user's modules are found here
        sys.path.append(here)
    try:
        target = hydra.utils.get_object(custom.target)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"model._target_={custom.target} cannot be imported: {first_line(error.__cause__ or error)}"
        ) from None

    def build() -> nn.Module:
        try:
            return hydra.utils.instantiate(custom.model_dump(by_alias=True), _convert_="all")
        except InstantiationException as error:
            raise InputError(f"{custom.target} failed: {first_line(error.__cause__ or error)}") from None

    return Factory(build, target, custom.model_extra or {})
