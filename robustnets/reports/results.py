"""Everything that is finished under `out`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.verdict import Verdict
from robustnets.storage.records import FOLDERS, Record, read_header, read_record

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class Result:
    path: Path
    record: Record

    @property
    def kind(self) -> str:
        return self.record.kind

    @property
    def held(self) -> dict[str, Any]:
        return self.record.result

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted name."""
        return dict(flattened(self.record.settings))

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
    results = []
    for folder in dict.fromkeys(FOLDERS.values()):
        for path in sorted((root / folder).glob("[!.]*")):
            # Weights are verified when they are used; reading them all here would take gigabytes.
            record = (
                read_record(path)[0]
                if path.suffix == ".json"
                else read_header(path)
                if path.suffix == ".safetensors"
                else None
            )
            if record:
                results.append(Result(path, record))
    if not results:
        raise InputError(f"nothing is finished under {root}; point out= at a study's folder")
    return sorted(results, key=lambda result: result.record.context.get("finished", ""))


def of_kind(results: Iterable[Result], kind: str) -> list[Result]:
    return [result for result in results if result.kind == kind]


def load_results(out: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A row for each finished replicate, set of laws, comparison, defense and verdict; `kind` says which.

    The columns are each one's headline figures, then its settings by their dotted names.
    """
    import pandas

    rows = [
        {"kind": result.kind, "file": str(result.path), "outdated": result.record.outdated}
        | _headline(result)
        | {"seconds": result.record.context.get("seconds")}
        | result.settings
        for result in read_results(out)
    ]
    return pandas.DataFrame(rows)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _headline(result: Result) -> dict[str, Any]:
    if result.kind != "verdict":
        return {
            key: result.held[key]
            for key in ("status", "test_accuracy", "oob_accuracy", "p_value", "conclusion")
            if key in result.held
        }
    verdict = result.verdict
    gains = {f"{name}_gain": gain for name, gain in verdict.difference().items()} if verdict.undefended else {}
    row: dict[str, Any] = {}
    for name, found in (verdict.estimates | gains).items():
        row |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
    return row | {"warnings": " ".join(verdict.warnings)}
