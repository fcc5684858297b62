"""Decode a data set once."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from robustnets.errors import InputError
from robustnets.storage.records import REVISIONS, Record, content_hash, read_record, write_record


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("ROBUSTNETS_CACHE") or Path(home) / "robustnets")


def decoded(name: str, files: Sequence[Path], decode: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """What `decode` makes of `files`, from the cache while those are unchanged.

    It must follow from `name` and the files' contents in this order, and not from what they are called.
    """
    stamps = [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    path = cache_folder() / f"{name}-{content_hash([REVISIONS['dataset'], stamps])[:16]}.safetensors"
    with suppress(InputError):  # an absent or damaged cache is decoded again
        return read_record(path)[1]
    tensors = decode()
    with suppress(OSError):  # a read-only home costs only time
        write_record(path, Record("dataset", {"name": name}), tensors)
    return tensors
