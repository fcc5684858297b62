"""The verbs, for Python. Each takes the command line's words, and shares its files under `out`."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.composition import preset_names
from robustnets.data.dataset import Dataset, DataSource
from robustnets.distribution.comparison import Comparison
from robustnets.distribution.laws import Laws
from robustnets.errors import InputError
from robustnets.evaluation.verdict import Verdict
from robustnets.models.architecture import Model
from robustnets.quantities import takes
from robustnets.reports import terminal
from robustnets.study.job import dotted, job_from_keywords
from robustnets.study.running import Plan, reasons
from robustnets.study.settings import BUILT_IN, Settings
from robustnets.study.workspace import shared_dataset
from robustnets.training.outcome import stored_status
from robustnets.training.recipes import Recipe

Group = str | Mapping[str, Any]
"""A preset's name; or settings, among which `name` may choose a preset."""
AnyModel = Group | Model | nn.Module | None
AnyData = Group | Dataset | DataSource | None


@dataclass(frozen=True)
class Fitted:
    laws: dict[str, Laws]
    """By what they were fitted to, such as `bootstrap`; a weight or filter law's name also has its scope."""
    comparisons: dict[tuple[str, str], Comparison]
    """By the two groups that were compared."""


@takes(Settings)
def plan(verb: str, model: AnyModel = None, data: AnyData = None, *, progress: bool = True, **settings: Any) -> Plan:
    """What a verb would reuse and compute, as `dry_run=true` prints it. Its `run()` does that.

    Args:
        verb: train, fit, defend, evaluate, study or report.
        model: the name of one of ours, or a function that builds your own network; or, in place of `checkpoint`, a
            trained network.
        data: the name of one of ours, a `Dataset`, or a function that returns one.
        progress: show progress bars, and say why a step is computed although a similar result is stored.
        settings: the command line's. A group takes a preset's name, as in `attack="strong"`; or its settings, as in
            `attack={"eps": "2/255"}`; or both, as in `attack={"name": "strong", "eps": "2/255"}`.
    """
    if settings.get("dry_run"):
        raise InputError(f"in Python, a dry run is robustnets.plan({verb!r}, ...) without dry_run")
    if isinstance(model, nn.Module) and verb not in ("train", "study"):
        model, settings = _copier(model), {"checkpoint": BUILT_IN} | settings
    shared_dataset.cache_clear()
    job = job_from_keywords(verb, {"model": model, "data": data} | settings, progress)
    # Further processes would import the caller's script again, so they are started only when asked for.
    replicates = job.settings.replicates.model_copy(update={"workers": job.settings.replicates.workers or 1})
    return Plan(replace(job, settings=job.settings.model_copy(update={"replicates": replicates})))


@takes(Recipe)
@takes(Settings)
def train(
    model: AnyModel = None,
    data: AnyData = None,
    *,
    replicates: Group | Sequence[str] | None = None,
    count: int | None = None,
    width: float | None = None,
    recipe: Group | Recipe | None = None,
    **settings: Any,
) -> list[Path]:
    """Train replicates, as `robustnets train` does, and return their files, kind by kind.

    Those already under `out` are reused. One that diverged or stayed at chance is named in a warning and left out.
    It takes the keywords of `plan`, and these short forms.

    Args:
        replicates: `both` for bootstrap and seed; or one kind, or a list of kinds.
        count: replicates of each kind.
        width: scales the channels of our architectures.
        settings: also those of the recipe, such as `epochs=10`.
    """
    listed = isinstance(replicates, Sequence) and replicates not in preset_names("replicates")
    words = dict(dotted({"recipe": recipe, "replicates.kinds" if listed else "replicates": replicates}))
    short = {"replicates.count": count, "model.width": None if callable(model) else width}
    words |= {name: value for name, value in short.items() if value is not None}
    for name, value in settings.items():
        is_shared = name.partition(".")[0] in (*Settings.model_fields, "experiment", "progress")
        words[name if is_shared else f"recipe.{name}"] = value
    steps = _done("train", model, data, words).steps
    for step in steps:
        if not step.is_sound:
            warnings.warn(f"{step.label} is left out ({stored_status(step.record.result)}): {step.path}", stacklevel=2)
    return [step.path for step in steps if step.is_sound]


@takes(Settings)
def fit(model: AnyModel = None, data: AnyData = None, **settings: Any) -> Fitted:
    """Fit laws and compare the kinds of replicate, as `robustnets fit` does. The arguments are those of `plan`."""
    fitted = Fitted({}, {})
    for step in _done("fit", model, data, settings).steps:
        if step.kind == "laws":
            law = step.settings["law"]
            fitted.laws[f"{law['source']} {law['scope']}".removesuffix(" layer")] = step.load()
        elif step.kind == "comparison":
            fitted.comparisons[tuple(step.settings["groups"])] = step.load()
    return fitted


@takes(Settings)
def defend(model: AnyModel = None, data: AnyData = None, **settings: Any) -> nn.Module:
    """Build or tune a defense and save it, as `robustnets defend` does. The arguments are those of `plan`."""
    return _done("defend", model, data, settings).steps[-1].load()


@takes(Settings)
def judge(model: AnyModel = None, data: AnyData = None, **settings: Any) -> Verdict:
    """The verdict of `robustnets evaluate`, which is stored and reused. The arguments are those of `plan`.

    For a defense, its base's verdict is `undefended`.
    """
    last = _done("evaluate", model, data, settings).steps[-1]
    return last.load() if last.is_part else last.load().verdict


@takes(Settings)
def run_study(model: AnyModel = None, data: AnyData = None, **settings: Any) -> Path:
    """Do all the steps, as `robustnets study` does, and return the report. The arguments are those of `plan`."""
    return _done("study", model, data, settings).job.settings.out / "report.html"


def report(out: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
    """Gather all that is finished under `out`, as `robustnets report` does, and return the report."""
    return (
        _done("report", None, None, settings | ({} if out is None else {"out": out})).job.settings.out / "report.html"
    )


def _copier(network: nn.Module) -> Model:
    def build() -> nn.Module:
        return copy.deepcopy(network)

    build.__name__ = type(network).__name__
    return build


def _done(verb: str, model: AnyModel, data: AnyData, settings: Mapping[str, Any]) -> Plan:
    planned = plan(verb, model, data, **settings)
    for line in reasons(planned.steps) if planned.job.progress else []:
        terminal.say(line)
    planned.run()
    return planned
