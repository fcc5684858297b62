"""Decode a data set once."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from robustnets.data.dataset import Split
from robustnets.errors import InputError
from robustnets.storage.records import REVISIONS, Record, content_hash, read_record, write_record


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("ROBUSTNETS_CACHE") or Path(home) / "robustnets")


def decoded(name: str, files: Sequence[Path], decode: Callable[[], tuple[Split, Split]]) -> tuple[Split, Split]:
    """The training and test splits that `decode` makes of `files`, from the cache while those are unchanged."""
    stamps = [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    path = cache_folder() / f"{name}-{content_hash([REVISIONS['dataset'], stamps])[:16]}.safetensors"
    with suppress(InputError):  # an absent or damaged cache is decoded again
        _, held = read_record(path)
        return Split(held["train.images"], held["train.labels"]), Split(held["test.images"], held["test.labels"])
    train, test = decode()
    tensors = {
        "train.images": train.images,
        "train.labels": train.labels,
        "test.images": test.images,
        "test.labels": test.labels,
    }
    with suppress(OSError):  # a read-only home costs only time
        write_record(path, Record("dataset", {"name": name}), tensors)
    return train, test
