"""How a training ended, as its record says."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

from robustnets.errors import InputError
from robustnets.storage.records import Record

Status = Literal["ok", "diverged", "collapsed", "at chance"]

DIVERGED_LOSS = 100  # nats: on average, the right class's probability underflows in float32


def stored_status(result: Mapping[str, Any]) -> Status:
    """The status of a stored training."""
    # A record without a test loss was judged on finite weights alone, so its training loss must tell.
    last = {} if "test_loss" in result else (result.get("history") or [{}])[-1]
    return "diverged" if last.get("train_loss", 0) > DIVERGED_LOSS else result.get("status", "ok")


def warn_if_failed(record: Record | None, file: object) -> None:
    """For a file that may be looked at or judged however its training ended."""
    if record and (status := stored_status(record.result)) != "ok":
        warnings.warn(f"{file} holds a network whose training failed ({status})", stacklevel=3)


def refuse_if_failed(record: Record | None, file: object) -> None:
    """For a file on which something would be built. One that only stayed at chance is no worse than a new network."""
    if record and (status := stored_status(record.result)) in ("diverged", "collapsed"):
        raise InputError(f"{file} cannot be used, as its training {status}; leave it out")
