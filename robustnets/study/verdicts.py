"""The step that attacks a model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from robustnets.attacks.table import ATTACKS
from robustnets.data import seen
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.evaluate import evaluate, score
from robustnets.evaluation.verdict import Verdict
from robustnets.reports.results import Result
from robustnets.storage.atomic import write_atomic
from robustnets.storage.records import read_header, read_record, write_record
from robustnets.study.keys import keyed
from robustnets.study.replicates import sound_base
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Network, Workspace, given_images


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    clean: Estimate
    """Accuracy on more images than were attacked."""


def verdict_step(
    space: Workspace,
    lineage: dict[str, Any],
    subject: Network,
    surrogate: Network | None,
    base: Step[Judged] | None = None,
) -> Step[Judged]:
    """`base` is the undefended network's verdict, which the report pairs with this one."""
    attack = space.settings.attack
    available = space.data.to_judge(attack.images, tuned=_was_tuned(space))
    attacked, unattacked = available[: attack.images], available[: max(attack.clean_images, attack.images)]
    if space.settings.checkpoint:
        seen.refuse_seen(space.checkpoints[0].load(), unattacked.images, unattacked.labels)

    def make(path: Path, finish: Finish) -> None:
        model = sound_base(subject).train(attack.keep_mode)
        for module in model.modules():  # dropout is what keep_mode is for; batch statistics would spoil the model
            if getattr(module, "track_running_stats", False):
                module.eval()
        other = surrogate.load() if surrogate and surrogate.is_sound else None
        options: dict[str, Any] = {"keep_mode": attack.keep_mode, "batch_size": attack.batch_size}
        # A saved defense is the only file that brings its base along.
        alone = isinstance(subject, Given) and base is None
        verdict = evaluate(
            model,
            attacked.images,
            attacked.labels,
            surrogate=other,
            judge_base=alone,
            progress=space.job.progress,
            **attack.request,
            **options,
        )
        if verdict.undefended:  # its base was scored on the attacked images alone, and the two are paired
            clean = verdict.clean
        else:
            clean = score(model, unattacked.images, unattacked.labels, attack.seed, draws=2, **options)
        result: dict[str, Any] = {
            "verdict": verdict.to_stored(),
            "clean": asdict(clean),
            "images": {"split": "test", "first": 0, "count": len(attacked)},
        }
        if isinstance(subject, Step) and (rows := subject.record.result.get("tuning")):
            result["chosen"] = next(row["settings"] for row in rows if row["chosen"])
        if base:
            result["undefended"] = {key: base.record.result[key] for key in ("verdict", "clean")}
            result["base_defense"] = base.settings["defense"]
        elif verdict.undefended:
            result["undefended"] = {
                "verdict": verdict.undefended.to_stored(),
                "clean": asdict(verdict.undefended.clean),
            }
        if attack.save and verdict.adversarial is not None:
            tensors = {
                "adversarial": verdict.adversarial.cpu(),
                "labels": attacked.labels.clone(),
                "rows": torch.arange(len(attacked)),
            }
            notes = {"seed": str(verdict.seed), "draws": str(verdict.draws), "robust": repr(verdict.robust.value)}
            write_atomic(path.with_suffix(".safetensors"), safetensors.torch.save(tensors, notes))
        if not path.exists():  # a verdict that only lacked its images stays as it was
            write_record(path, finish(result))

    def seconds() -> float:
        request = attack
        defended = lineage["defense"]["name"] != "none"
        members = lineage["defense"].get("members", 1)
        passes = 0.0  # forward and backward, for an image; a query is about a third of one
        for name in request.names:
            if name in ATTACKS and ATTACKS[name].kind == "query":
                passes += ("query" in request.threats) * request.queries * members / 6
            else:
                sources = len(set(request.threats) - {"query"})
                passes += sources * members * (1.5 * request.steps + 10 * defended)
        each = space.pass_seconds(subject.load()) / members if isinstance(subject, Given) else space.seconds_per_image
        return each * (passes * len(attacked) * (1 + len(request.curve)) + members * len(unattacked) / 2)

    recorded = (
        {"data": {"name": space.data.name}} | lineage | {"attack": keyed("attack", attack, ("surrogate", "save"))}
    )
    inputs = {"model": subject, "images": given_images(unattacked), "surrogate": surrogate, "undefended": base}
    name = lineage["defense"]["name"].replace("none", "checkpoint" if "checkpoint" in lineage else "undefended")
    label = f"{lineage['model']['name']} {name} verdict"
    present = {name: source for name, source in inputs.items() if source}
    return Step(
        kind="verdict",
        label=label,
        out=space.settings.out,
        settings=recorded,
        inputs=present,
        make=make,
        read=_read,
        seconds=seconds,
        with_images=attack.save,
    )


def _read(path: Path) -> Judged:
    result = Result(path, read_record(path)[0])
    return Judged(result.verdict, Estimate(**result.held["clean"]))


def _was_tuned(space: Workspace) -> bool:
    """Whether a search on the tuning images chose what is judged."""
    path = space.checkpoints[0].path if space.settings.checkpoint else None
    record = read_header(path) if path and path.suffix == ".safetensors" else None
    return space.settings.defense.name == "tuned" or bool(record and "tuning" in record.result)
