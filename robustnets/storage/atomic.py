"""Files that are whole or absent, whatever happens to the process."""

import glob
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


def write_atomic(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, then rename: a rename is atomic only within one file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the sole right to make `path`; the system takes it back if this process dies.

    With `wait=False`, raises `filelock.Timeout` if another process has it. On a file system without locks, as
    Lustre and NFS can be, nothing is held: two jobs may then do the same work, and each writes a whole file.
    """
    lock = path.parent / ".locks" / path.name
    lock.parent.mkdir(parents=True, exist_ok=True)
    if not _has_locks(lock.parent):
        yield
        return
    with FileLock(lock).acquire(blocking=wait):
        for leftover in path.parent.glob(f".{glob.escape(path.stem)}.*.partial"):
            leftover.unlink(missing_ok=True)
        yield


def _has_locks(folder: Path) -> bool:
    """Asked first, because filelock's versions variously wait for ever, fail, or leave a marker that outlives a job."""
    if sys.platform != "win32":
        import fcntl

        with (folder / ".probe").open("a+") as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return False
    return True
