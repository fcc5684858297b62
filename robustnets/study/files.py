"""Judging several checkpoints in one command: each as if it were the only one, and all checked before any work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.files import load_model
from robustnets.errors import InputError
from robustnets.reports.phrases import listing
from robustnets.study.job import Job
from robustnets.study.settings import NormalizeSettings
from robustnets.study.steps import Step
from robustnets.study.workspace import Workspace, shared_dataset

_ADVICE = (
    "Narrow checkpoint= to the other files. If the files are of several classes, name them all, as in "
    "model._target_=my_nets.Small,my_nets.Large"
)


def for_each_file(job: Job, steps_of: Callable[[Workspace], Iterable[Step[Any]]]) -> list[Step[Any]]:
    """A file that cannot be judged is named, with the others that cannot."""
    if callable(job.own_data):
        job = replace(job, own_data=cache(job.own_data))
        job.own_data()  # type: ignore[misc, operator]
    elif job.own_data is None:
        shared_dataset(job.settings.data)  # a fault of the data, or of the model's code, is no file's
    for own in _for_each_model(job) if job.own_model else ():
        Workspace(own).build(0)
    steps: list[Step[Any]] = []
    faults: dict[Path, str] = {}
    for file in map(Path, job.settings.checkpoint):
        try:
            steps += steps_of(_workspace_for(job, file))
        except InputError as error:
            faults[file] = str(error) if str(file) in str(error) else f"{file}: {error}"
    if faults:
        first, *others = faults
        listed = ", ".join(map(str, others[:3])) + f" and {len(others) - 3} more" * (len(others) > 3)
        further = f" These cannot be judged either: {listed}" * bool(others)
        advice = f"\n{_ADVICE}" * (len(faults) < len(job.settings.checkpoint))
        raise InputError(f"{faults[first]}\nNothing was attacked.{further}{advice}")
    return steps


def _for_each_model(job: Job) -> list[Job]:
    return [replace(job, own_model=model, other_models=()) for model in (job.own_model, *job.other_models)]


def _workspace_for(job: Job, file: Path) -> Workspace:
    """With the user's model that the file fits. A file that fits none may be one of ours, which rebuilds itself."""
    job = replace(job, settings=job.settings.model_copy(update={"checkpoint": [file]}))
    fitting, misfits = {}, []
    for space in map(Workspace, _for_each_model(job)):
        try:
            fitting[space] = space.checkpoints[0].load()
        except InputError as error:
            misfits.append(str(error))
    if len(fitting) > 1:
        raise InputError(
            f"it fits {listing(space.model_name for space in fitting)} alike, and they may answer differently. Run the "
            "command once for each class with its own files, and then gather the verdicts with: robustnets table"
        )
    if not fitting:
        settings = job.settings.model_copy(update={"normalize": NormalizeSettings()})
        ours = Workspace(replace(job, settings=settings, own_model=None, other_models=()))
        try:
            fitting[ours] = load_model(file, key=settings.checkpoint_key)
        except InputError:
            raise InputError("\n".join(dict.fromkeys(misfits))) from None
    ((space, network),) = fitting.items()
    _require_numbers(network)
    return space


def _require_numbers(network: nn.Module) -> None:
    for name, weight in network.named_parameters():
        if weight.isnan().any():
            raise InputError(f"{name} holds NaN, as after a training that diverged; leave this file out")
