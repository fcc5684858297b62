"""The step that attacks a model. A large verdict is stored in parts, so that it resumes and can be shared out."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from robustnets.data import seen
from robustnets.data.dataset import Split
from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.evaluate import evaluate, score
from robustnets.evaluation.parts import parts_of
from robustnets.evaluation.request import THREATS
from robustnets.evaluation.verdict import Verdict, load_verdict
from robustnets.reports.results import Result
from robustnets.storage.atomic import write_atomic
from robustnets.storage.records import read_header, read_record, write_record
from robustnets.study.estimates import verdict_passes
from robustnets.study.keys import keyed
from robustnets.study.replicates import sound_base
from robustnets.study.settings import AttackSettings
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Network, Workspace, given_images

_CLEAN_DRAWS = 2  # for each image: with thousands of images, the draws add little variance


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    clean: Estimate
    """Accuracy on more images than were attacked."""

    @property
    def recorded(self) -> dict[str, Any]:
        return {"verdict": self.verdict.to_stored(), "clean": asdict(self.clean)}


def verdict_step(
    space: Workspace,
    attack: AttackSettings,
    lineage: dict[str, Any],
    subject: Network,
    surrogate: Network | None,
    base: Step[Judged] | None = None,
) -> tuple[Step[Judged], list[Step[Verdict]]]:
    """The verdict, and its parts. `base` is the undefended network's verdict, which the report pairs with this one."""
    images = len(space.data.test) if attack.images == "all" else attack.images
    attack = attack.model_copy(update={"images": images})  # `all` and its number are one verdict
    available = space.data.to_judge(images, tuned=_was_tuned(space))
    attacked, unattacked = available[:images], available[: max(attack.clean_images, images)]
    count = len(parts_of(attacked.images))
    if (attack.part or 0) >= count:
        raise InputError(f"attack.part={attack.part}: {len(attacked)} images make the parts 0 to {count - 1}")
    if space.settings.checkpoint:
        seen.refuse_seen(space.checkpoints[0].load(), unattacked.images, unattacked.labels)

    def judged(part: int) -> Verdict:
        return evaluate(
            _in_mode(sound_base(subject), attack.keep_mode),
            attacked.images,
            attacked.labels,
            surrogate=surrogate.load() if surrogate and surrogate.is_sound else None,
            judge_base=isinstance(subject, Given) and base is None,  # a saved defense brings its base along
            part=part,
            progress=space.job.progress,
            **attack.request,
        )

    def make(path: Path, finish: Finish) -> None:
        for part in parts:
            part.run({}, wait=True)
        verdict = Verdict.joined([part.load() for part in parts]) if parts else judged(0)
        if attack.save:
            _save_images(path.with_suffix(".safetensors"), verdict, attacked)
        if not path.exists():  # a verdict that only lacked its images stays as it was
            result = result_of(verdict)
            for held in () if attack.examples else (result, result.get("undefended", result)):
                held["verdict"]["examples"] = []
            write_record(path, finish(result))
        for part in parts:
            part.path.unlink(missing_ok=True)

    def result_of(verdict: Verdict) -> dict[str, Any]:
        result: dict[str, Any] = {"images": {"split": "test", "first": 0, "count": len(attacked)}}
        result["classes"] = list(space.data.classes)
        if isinstance(subject, Step) and (rows := subject.record.result.get("tuning")):
            result["chosen"] = next(row["settings"] for row in rows if row["chosen"])
        if verdict.undefended:  # its base was scored on the attacked images alone, and the two are paired
            result["undefended"] = Judged(verdict.undefended, verdict.undefended.clean).recorded
            return result | Judged(verdict, verdict.clean).recorded
        if base:
            result |= {"undefended": base.load().recorded, "base_defense": base.settings["defense"]}
        options = attack.model_dump(include={"seed", "keep_mode", "batch_size", "use_predict"})
        model = _in_mode(subject.load(), attack.keep_mode)
        clean = score(model, unattacked.images, unattacked.labels, draws=_CLEAN_DRAWS, **options)
        return result | Judged(verdict, clean).recorded

    def seconds() -> float:
        passes = verdict_passes(attack, lineage["defense"].get("members", 1), len(attacked), len(unattacked))
        return passes * space.attack_pass_seconds

    asked = keyed("attack", attack, without=("surrogate", "save", "part", "examples")) | {"eps": attack.radius}
    inputs = {"model": subject, "images": given_images(unattacked)} | ({"surrogate": surrogate} if surrogate else {})
    name = lineage["defense"]["name"].replace("none", "checkpoint" if "checkpoint" in lineage else "undefended")
    whole = Step(
        kind="verdict",
        label=f"{lineage['model']['name']} {name} verdict",
        out=space.settings.out,
        settings={"data": {"name": space.data.name}} | lineage | {"attack": asked},
        inputs={**inputs, **({"undefended": base} if base else {})},
        make=make,
        read=_read,
        seconds=seconds,
        with_images=attack.save,
        context={"eps": attack.balls[0][1], "test_images": len(space.data.test)} | _user_file(space),
    )

    def part_step(part: int) -> Step[Verdict]:
        def make(path: Path, finish: Finish) -> None:
            verdict = judged(part)
            assert verdict.adversarial is not None
            result = {"verdict": verdict.to_stored()}
            result |= {"undefended": {"verdict": verdict.undefended.to_stored()}} if verdict.undefended else {}
            write_record(path, finish(result), {"adversarial": verdict.adversarial})

        changes: dict[str, Any] = {"label": f"{whole.label} part {part}", "settings": whole.settings | {"part": part}}
        changes |= {"inputs": inputs, "make": make, "read": load_verdict, "seconds": lambda: seconds() / count}
        return replace(whole, **changes, with_images=False, is_part=True)  # type: ignore[return-value]

    parts = [part_step(part) for part in range(count)] if count > 1 else []
    return whole, parts


def under_every_threat(verdicts: Sequence[Step[Judged]]) -> list[Step[Judged]]:
    """A base's verdict and its defense's as `study` stores them, to be looked up and never made."""
    wider: list[Step[Judged]] = []
    for step in verdicts:
        settings = step.settings | {"attack": step.settings["attack"] | {"threats": list(THREATS)}}
        inputs = {**step.inputs, "undefended": wider[0]} if wider else step.inputs
        wider.append(replace(step, settings=settings, inputs=inputs))
    return wider


def _user_file(space: Workspace) -> dict[str, str]:
    """With links kept, as a link's name is the one that the user gave."""
    path = space.checkpoints[0].path if space.settings.checkpoint else None
    return {"checkpoint": os.path.abspath(path)} if path else {}  # noqa: PTH100


def _in_mode(model: nn.Module, keep_mode: bool) -> nn.Module:
    """A file holds no mode. Dropout is what `keep_mode` is for, and batch statistics would spoil the model."""
    for module in model.modules() if keep_mode else ():
        module.train(not getattr(module, "track_running_stats", False))
    return model


def _save_images(path: Path, verdict: Verdict, attacked: Split) -> None:
    assert verdict.adversarial is not None
    images, rows = verdict.adversarial.cpu().contiguous(), torch.arange(len(attacked))
    notes = {"seed": str(verdict.seed), "draws": str(verdict.draws), "robust": repr(verdict.robust.value)}
    tensors = {"adversarial": images, "labels": attacked.labels.clone(), "rows": rows}
    write_atomic(path, safetensors.torch.save(tensors, notes))


def _read(path: Path) -> Judged:
    result = Result(path, read_record(path)[0])
    return Judged(result.verdict, Estimate(**result.held["clean"]))


def _was_tuned(space: Workspace) -> bool:
    """Whether a search on the tuning images chose what is judged."""
    path = space.checkpoints[0].path if space.settings.checkpoint else None
    record = read_header(path) if path and path.suffix == ".safetensors" else None
    return space.settings.defense.name == "tuned" or bool(record and "tuning" in record.result)
