"""Where the checkpoints behind stored verdicts are now.

A verdict is keyed by weights, and records the one path that it was made under. A later table may use it for a file
that was moved, or for several with equal weights, such as best.pt and last.pt. Those paths are kept beside the
table, so that a report shows the rows that the table did.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from robustnets.errors import InputError
from robustnets.storage.atomic import locked, write_atomic

_FILE = "paper/checkpoints.json"


class _Stored(BaseModel):
    format: Literal[1] = 1
    paths: dict[str, Annotated[list[str], Field(min_length=1)]]


def read_locations(out: Path) -> dict[str, list[str]]:
    """By the name of a verdict's file. Most verdicts have no entry, as their own record is right."""
    file = out / _FILE
    try:
        return _Stored.model_validate(json.loads(file.read_bytes())).paths if file.exists() else {}
    except ValueError:
        raise InputError(
            f"{file} is damaged. Delete it: it holds only paths, which the next table notes again"
        ) from None


def add_locations(out: Path, paths: Mapping[str, list[str]]) -> None:
    with locked(file := out / _FILE):
        stored = _Stored(paths={**read_locations(out), **paths})
        write_atomic(file, json.dumps(stored.model_dump(), indent=1).encode())
