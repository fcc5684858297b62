"""A step is a file under `out`, named by what determines it. If the file is there, the step is done."""

import re
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import Timeout

from robustnets.errors import InputError
from robustnets.storage.atomic import locked
from robustnets.storage.records import FOLDERS, Record, read_header, read_record
from robustnets.storage.status import stored_status
from robustnets.study.keys import KEY_LENGTH, differences, key_of

Finish = Callable[[dict[str, Any]], Record]
"""Makes a step's record from its result."""
Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True)
class Given(Generic[Value]):
    """An input that no step makes: images, or a user's file."""

    digest: str
    load: Callable[[], Value]
    path: Path | None = None
    stored = True
    is_sound = True


@dataclass(eq=False, kw_only=True)
class Step(Generic[Value]):
    kind: str
    label: str
    out: Path
    settings: dict[str, Any]
    """Those that determine the result, as its record holds them."""
    inputs: Mapping[str, "Step[Any] | Given[Any]"]
    make: Callable[[Path, Finish], None]
    """Calls the library, and writes the file atomically."""
    read: Callable[[Path], Value]
    seconds: Callable[[], float]
    """A rough estimate of how long `make` takes."""
    with_images: bool = False
    """Whether a verdict's adversarial images must be beside it."""
    is_part: bool = False
    """Whether it is a part of a verdict, which is kept with its images only until the whole is written."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """Recorded with the result, but not keyed."""
    _record: Record | None = field(default=None, init=False)

    def load(self) -> Value:
        """The stored result, as a new object."""
        return self.read(self.path)

    @property
    def is_sound(self) -> bool:
        """False for a network that diverged, collapsed or stayed at chance."""
        return stored_status(self.record.result) == "ok"

    @property
    def ready(self) -> bool:
        return all(one.stored for one in self.inputs.values())

    @property
    def done(self) -> bool:
        return self.stored and (not self.with_images or self.path.with_suffix(".safetensors").exists())

    @property
    def stored(self) -> bool:
        return self._record is not None or (self.ready and self.path.exists())

    def reason(self, in_use: Container[Path]) -> str | None:
        """Why this step is computed although a similar result is stored, and is not `in_use` by another step."""
        if self.stored:
            return "its adversarial images were not kept, so the attacks run again"
        inputs = {name: one.digest if one.stored else None for name, one in self.inputs.items()}
        similar = self._file("?" * KEY_LENGTH)
        found = filter(None, (_readable(path) for path in similar.parent.glob(similar.name) if path not in in_use))
        own = self.context.get("checkpoint")  # a verdict on another of the user's files is not similar
        records = (record for record in found if record.context.get("checkpoint", own) == own)
        closest = min((differences(record, self.settings, inputs) for record in records), key=len, default=[])
        return "; ".join(closest) or None

    @property
    def path(self) -> Path:
        """Known only once the step is ready, as it depends on the content of the inputs."""
        return self._file(key_of(self.kind, self.settings, self._digests))

    def _file(self, key: str) -> Path:
        is_plain = self.kind in ("comparison", "variance", "bootstrap", "verdict") and not self.is_part
        folder, ending = "parts" if self.is_part else FOLDERS[self.kind], ".json" if is_plain else ".safetensors"
        return self.out / folder / f"{re.sub(r'[^A-Za-z0-9_]+', '-', self.label)[:80]}-{key}{ending}"

    @cached_property
    def identity(self) -> str:
        """The key as far as it is known before anything is made: an input's own identity stands for its content."""
        inputs = {name: one.identity if isinstance(one, Step) else one.digest for name, one in self.inputs.items()}
        return key_of(self.kind, self.settings, inputs)

    @property
    def record(self) -> Record:
        """Verified against its hash, so that a damaged file is never used."""
        if self._record is None:
            self._record = read_record(self.path)[0]
        return self._record

    @property
    def digest(self) -> str:
        return self.record.digest

    @property
    def _digests(self) -> dict[str, str]:
        return {name: one.digest for name, one in self.inputs.items()}

    def run(self, context: dict[str, Any], wait: bool) -> bool:
        """Make the file unless another job has; True if this one did."""
        with locked(self.path, wait=wait):
            if self.done:
                return False
            began = time.perf_counter()

            def finish(result: dict[str, Any]) -> Record:
                files = {name: str(one.path) for name, one in self.inputs.items() if one.path}
                when = {
                    "seconds": time.perf_counter() - began,
                    "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
                }
                return Record(
                    self.kind, result, self.settings, self._digests, {**context, **self.context, **when, "files": files}
                )

            self.make(self.path, finish)
            return True


def _readable(path: Path) -> Record | None:
    """A damaged result that this run does not need is no reason to stop."""
    try:
        return read_header(path)
    except InputError:
        return None


def with_inputs(goals: Iterable[Step[Any]]) -> list[Step[Any]]:
    """`goals` and all that they need, each once, inputs first."""
    ordered: dict[Step[Any], None] = {}

    def visit(step: Step[Any] | Given[Any]) -> None:
        if isinstance(step, Step) and step not in ordered:
            for one in step.inputs.values():
                visit(one)
            ordered[step] = None

    for goal in goals:
        visit(goal)
    return sorted(ordered, key=lambda step: step.kind != "replicate")


def run_steps(
    steps: list[Step[Any]], context: dict[str, Any], on_made: Callable[[Step[Any]], None], wait: bool = True
) -> None:
    """Do the missing steps. One that another job holds is passed over, and waited for only at the end."""
    for patient in (False, True) if wait else (False,):
        for step in steps:
            if step.ready and not step.done:
                try:
                    if step.run(context, patient):
                        on_made(step)
                except Timeout:
                    continue
