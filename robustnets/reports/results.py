"""Everything that is finished under `out`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.verdict import Verdict
from robustnets.reports.locations import read_locations
from robustnets.storage.records import FOLDERS, Record, read_header, read_record
from robustnets.storage.status import stored_status

# Weights are verified when they are used; reading them all here would take gigabytes.
_READERS = {".json": lambda path: read_record(path)[0], ".safetensors": read_header}


@dataclass(frozen=True, eq=False)
class Result:
    path: Path
    record: Record

    @property
    def kind(self) -> str:
        return self.record.kind

    @cached_property
    def held(self) -> dict[str, Any]:
        stored = self.record.result
        return stored | {"status": stored_status(stored)} if "status" in stored else stored

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted name."""
        return dict(flattened(self.record.settings))

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The start of each input's content hash, such as `test hash` for the test images and their labels."""
        return {f"{role} hash": digest[:8] for role, digest in self.record.inputs.items()}

    @property
    def older(self) -> str:
        """Words to add wherever it is shown, if a newer revision of the code would make it differently."""
        return f", older revision {self.record.revision}" * self.record.outdated

    @cached_property
    def verdict(self) -> Verdict:
        stored = self.held["verdict"]
        base = self.held.get("undefended")
        return Verdict.from_stored(stored | {"undefended": base and Verdict.from_stored(base["verdict"])})

    @property
    def clean_change(self) -> Estimate | None:
        """A defense's clean accuracy less its base's, on more images than were attacked."""
        if "undefended" not in self.held:
            return None
        return paired_difference(Estimate(**self.held["clean"]), Estimate(**self.held["undefended"]["clean"]))


def read_results(out: str | os.PathLike[str]) -> list[Result]:
    """In the order in which they were finished."""
    root = Path(out).expanduser()
    results, locations = [], read_locations(root)
    for folder in dict.fromkeys(FOLDERS.values()):
        for path in sorted((root / folder).glob("[!.]*")):
            record = _READERS[path.suffix](path) if path.suffix in _READERS else None
            if record:
                record.context.pop("training_images", None)  # most of a record, and no report needs it
                if files := locations.get(path.name):
                    record.context.update(checkpoint=files[0], copies=files[1:])
                results.append(Result(path, record))
    if not results:
        raise InputError(f"nothing is finished under {root}; point out= at a study's folder")
    return sorted(results, key=lambda result: result.record.context.get("finished", ""))


def of_kind(results: Iterable[Result], kind: str) -> list[Result]:
    return [result for result in results if result.kind == kind]


def validation_of(held: Mapping[str, Any]) -> dict[str, float]:
    """The validation accuracies of the epoch that a training kept; none if it had no validation."""
    epoch = held["history"][held["best_epoch"] - 1] if held.get("best_epoch") else {}
    return {key: epoch[key] for key in ("val_accuracy", "val_robust_accuracy") if key in epoch}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
