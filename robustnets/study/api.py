"""The verbs, for Python. Each takes the command line's words, and shares its files under `out`."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from robustnets.composition import preset_names
from robustnets.data.dataset import Dataset, DataSource
from robustnets.distribution.comparison import Comparison
from robustnets.distribution.laws import Laws
from robustnets.errors import InputError
from robustnets.evaluation import request
from robustnets.evaluation.verdict import Verdict
from robustnets.models.architecture import Model
from robustnets.quantities import takes
from robustnets.reports import terminal
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.paper.table import PaperTable, paper_tables
from robustnets.storage.status import stored_status
from robustnets.study import tables
from robustnets.study.job import job_from_keywords
from robustnets.study.running import Plan, reasons
from robustnets.study.settings import BUILT_IN, Settings
from robustnets.study.workspace import shared_dataset
from robustnets.training.recipes import Recipe
from robustnets.uncertainty.bootstrap import Bootstrap

Group = str | Mapping[str, Any]
"""A preset's name; or settings, among which `name` may choose a preset."""
AnyModel = Group | Model | nn.Module | None
Networks = str | os.PathLike[str] | nn.Module | Sequence[str | os.PathLike[str] | nn.Module]
AnyData = Group | Dataset | DataSource | None


@dataclass(frozen=True)
class Fitted:
    """What `fit` made or reused."""

    laws: dict[str, Laws]
    """By what they were fitted to, such as `bootstrap`; a weight or filter law's name also has its scope."""
    comparisons: dict[tuple[str, str], Comparison]
    """By the two groups that were compared."""
    bootstraps: dict[str, Bootstrap]
    """By the kind of replicate, as `robustnets.bootstrap` gives it. Its units are lined up when first needed."""


@takes(Settings)
def plan(verb: str, model: AnyModel = None, data: AnyData = None, *, progress: bool = True, **settings: Any) -> Plan:
    """What a verb would reuse and compute, as `dry_run=true` prints it. Its `run()` does that.

    Args:
        verb: train, fit, defend, evaluate, table, study or report.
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
    words: dict[str, Any] = {"recipe": recipe, "replicates.kinds" if listed else "replicates": replicates}
    short = {"replicates.count": count, "model.width": None if callable(model) else width}
    words |= {name: value for name, value in short.items() if value is not None}
    for name, value in settings.items():
        is_shared = name.partition(".")[0] in (*Settings.model_fields, "experiment", "progress")
        words[name if is_shared else f"recipe.{name}"] = value
    steps = _done("train", model, data, words).steps
    for step in steps:
        if not step.is_sound:
            warnings.warn(
                f"{step.label} is left out ({stored_status(step.record.result)}): {step.path}. Its training failed; "
                "try a lower lr or more epochs",
                stacklevel=2,
            )
    return [step.path for step in steps if step.is_sound]


@takes(Settings)
def fit(model: AnyModel = None, data: AnyData = None, **settings: Any) -> Fitted:
    """Fit laws and compare the kinds of replicate, as `robustnets fit` does. The arguments are those of `plan`."""
    fitted = Fitted({}, {}, {})
    for step in _done("fit", model, data, settings).steps:
        if step.kind == "laws":
            law = step.settings["law"]
            fitted.laws[f"{law['source']} {law['scope']}".removesuffix(" layer")] = step.load()
        elif step.kind == "comparison":
            fitted.comparisons[tuple(step.settings["groups"])] = step.load()
        elif step.kind == "bootstrap" and "rows" in step.record.result:
            fitted.bootstraps[step.settings["group"]] = step.load()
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
    planned = plan("evaluate", model, data, **settings)
    if tables.is_several([planned.job]):
        raise InputError("judge gives one verdict; for several files or radii, call robustnets.table")
    last = _run(planned).steps[-1]
    return last.load() if last.is_part else last.load().verdict


@takes(TableSettings)
@takes(Settings)
def table(
    checkpoint: Networks | Mapping[str, Networks] | None = None,
    model: AnyModel | list[Model | nn.Module] = None,
    data: AnyData = None,
    *,
    eps: Any = None,
    norm: str | Sequence[str] | None = None,
    images: int | Literal["all"] | None = None,
    **settings: Any,
) -> PaperTable:
    """Judge each network at each eps, as `robustnets table` does, write the files in `out/paper`, and return the table.

    It takes the keywords of `plan`, and these short forms.

    Args:
        checkpoint: a glob, a folder or a list of files; or a dictionary from a row's name to its files or to its
            trained modules, of which several are its seeds. By default, the verdicts that are stored under `out`.
        model: your own network, or a function that builds it, into which the files are loaded. Given a list of
            them, each file gets the one that it fits.
        eps: a radius or a list, as in `["2/255", "8/255", "l2:0.5"]`. Text heads its column as it is written.
        norm: that of the radii that name none; or one for each radius.
        images: how many test images are attacked, or `all`.
        settings: also those of the table, such as `baseline="standard"`.
    """
    short = {"attack.eps": eps, "attack.norm": norm, "attack.images": images}
    words = {name: value for name, value in short.items() if value is not None}
    words |= {f"table.{name}" if name in TableSettings.model_fields else name: one for name, one in settings.items()}
    builder = _builder(model)
    plans: list[tuple[str | None, Plan]] = []
    for name, given in checkpoint.items() if isinstance(checkpoint, Mapping) else [(None, checkpoint)]:
        each = [given] if isinstance(given, nn.Module) else request.listed(given)
        if not each:
            raise InputError(f"{name or 'checkpoint'} is an empty list; name at least one file or module")
        files = [one for one in each if not isinstance(one, nn.Module)]
        plans += [(name, plan("table", one, data, **words)) for one in each if isinstance(one, nn.Module)]
        if files:
            plans.append((name, plan("table", builder, data, checkpoint=files if files[1:] else files[0], **words)))
    if not plans:
        raise InputError("checkpoint is an empty dictionary; name at least one file or module")
    entries = [replace(entry, name=name and str(name)) for name, one in plans for entry in tables.entries_of(one)]
    job = plans[0][1].job
    if job.settings.attack.part is not None:
        raise InputError("a table needs all the parts of each verdict; leave attack.part out")
    made = paper_tables(entries, job.settings.table)
    for _, one in plans:
        _run(one)
    saved = tables.save(made, job)
    for other in saved[1:]:
        warnings.warn(f"verdicts on other images are in a table of their own: {other[0]}", stacklevel=2)
    return made[0]


@takes(Settings)
def run_study(model: AnyModel = None, data: AnyData = None, **settings: Any) -> Path:
    """Do all the steps, as `robustnets study` does, and return the report. The arguments are those of `plan`."""
    return _done("study", model, data, settings).job.settings.out / "report.html"


def report(out: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
    """Gather all that is finished under `out`, as `robustnets report` does, and return the report."""
    return (
        _done("report", None, None, settings | ({} if out is None else {"out": out})).job.settings.out / "report.html"
    )


def _builder(model: Any) -> Any:
    if isinstance(model, list):
        return list(map(_builder, model))
    return _copier(model) if isinstance(model, nn.Module) else model


def _copier(network: nn.Module) -> Model:
    def build() -> nn.Module:
        return copy.deepcopy(network)

    build.__name__ = type(network).__name__
    return build


def _done(verb: str, model: AnyModel, data: AnyData, settings: Mapping[str, Any]) -> Plan:
    return _run(plan(verb, model, data, **settings))


def _run(planned: Plan) -> Plan:
    for line in reasons(planned.steps) if planned.job.progress else []:
        terminal.say(line)
    planned.run()
    return planned
