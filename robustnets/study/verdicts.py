"""The step that attacks a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from robustnets.attacks.table import ATTACKS
from robustnets.errors import InputError
from robustnets.evaluation.evaluate import evaluate, score
from robustnets.evaluation.request import make_request
from robustnets.storage.atomic import write_atomic
from robustnets.storage.records import write_record
from robustnets.study.keys import keyed
from robustnets.study.replicates import is_sound, require_sound
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace


def verdict_step(
    space: Workspace,
    lineage: dict[str, Any],
    subject: Step | Given,
    surrogate: Step | Given | None,
    base: Step | None = None,
) -> Step:
    """`base` is the undefended network's verdict, which the report pairs with this one."""
    attack, available = space.settings.attack, space.data.for_verdicts
    if attack.images > len(available):
        raise InputError(
            f"attack.images={attack.images}: verdicts use half of {space.data.name}'s test set, {len(available)} images"
        )
    attacked, unattacked = available[: attack.images], available[: max(attack.clean_images, attack.images)]

    def make(path: Path, finish: Finish) -> None:
        require_sound(subject)
        model = space.load(subject.path).train(attack.keep_mode)
        for module in model.modules():  # dropout is what keep_mode is for; batch statistics would spoil the model
            if getattr(module, "track_running_stats", False):
                module.eval()
        other = space.load(surrogate.path) if surrogate and is_sound(surrogate) else None
        options: dict[str, Any] = {"keep_mode": attack.keep_mode, "batch_size": attack.batch_size}
        # A saved defense is the only file that brings its base along.
        alone = isinstance(subject, Given) and base is None
        verdict = evaluate(
            model,
            attacked.images,
            attacked.labels,
            surrogate=other,
            judge_base=alone,
            progress=space.show_progress,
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
        request = make_request(**attack.request)
        defended = lineage["defense"]["name"] != "none"
        members = lineage["defense"].get("members", 1)
        passes = 0.0  # forward and backward, for an image; a query is about a third of one
        for name in request.attacks:
            if ATTACKS[name].kind == "query":
                passes += ("query" in request.threats) * request.queries * members / 6
            else:
                sources = len(set(request.threats) - {"query"})
                passes += sources * members * (1.5 * request.steps + 10 * defended)
        each = (
            space.pass_seconds(space.load(subject.path)) / members
            if isinstance(subject, Given)
            else space.seconds_per_image
        )
        return each * (passes * len(attacked) * (1 + len(request.curve)) + members * len(unattacked) / 2)

    recorded = (
        {"data": {"name": space.data.name}} | lineage | {"attack": keyed("attack", attack, ("surrogate", "save"))}
    )
    inputs = {"model": subject, "images": Given(unattacked.digest), "surrogate": surrogate, "undefended": base}
    name = lineage["defense"]["name"].replace("none", "checkpoint" if "checkpoint" in lineage else "undefended")
    label = f"{lineage['model']['name']} {name} verdict"
    present = {name: source for name, source in inputs.items() if source}
    return Step("verdict", label, space.settings.out, recorded, present, make, seconds, with_images=attack.save)
