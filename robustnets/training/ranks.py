"""One training on several devices of one machine, under Lightning's DDP.

The caller's process is rank 0, and so keeps the log, the progress bar and the files. Lightning's own launchers would
run the caller's whole program again for each further rank, or need it importable; ours are sent only their work.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import torch

from robustnets.errors import InputError, first_line

_SECONDS_TO_EXIT = 2  # between a rank's closing its connection and its end


@dataclass(frozen=True)
class Rank:
    """One process's place in a training."""

    number: int
    devices: tuple[torch.device, ...]
    """Of all the ranks."""

    @property
    def device(self) -> torch.device:
        return self.devices[self.number]


def devices_for(first: torch.device, count: int, batch_size: int) -> tuple[torch.device, ...]:
    """`count` GPUs from `first` on, or the CPU so many times. What cannot share a batch is refused."""
    if count == 1:
        return (first,)
    if batch_size % count or batch_size < 2 * count:
        raise InputError(
            f"devices={count} share each batch equally, with 2 images or more each: set recipe.batch_size to a "
            f"multiple of {count} that the training images can fill, not {batch_size}"
        )
    if first.type != "cuda":
        return (first,) * count
    if (end := (first.index or 0) + count) > torch.cuda.device_count():
        raise InputError(f"devices={count} from {first} on: torch sees {torch.cuda.device_count()} GPUs")
    return tuple(torch.device("cuda", index) for index in range(end - count, end))


@contextmanager
def other_ranks(work: Callable[[Rank], object], devices: tuple[torch.device, ...]) -> Iterator[None]:
    """During the block, which is rank 0, each further rank runs `work` in a process that ends with this one."""
    if len(devices) == 1:
        yield
        return
    if torch.distributed.is_initialized():
        raise InputError("devices starts its own processes; under torchrun, use robustnets.Classifier in your Trainer")
    try:
        sent = cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"for several devices, the network and recipe must be picklable: {first_line(error)}"
        ) from None
    with ExitStack() as stack:
        folder, threads = Path(stack.enter_context(tempfile.TemporaryDirectory())), torch.get_num_threads()
        loopback = socket.if_nameindex()[0][1]  # so that no rank listens to the network
        shared = {"OMP_NUM_THREADS": str(share := max(1, threads // len(devices)))}
        stack.enter_context(
            patch.dict(os.environ, shared | {f"{one}_SOCKET_IFNAME": loopback for one in ("GLOO", "NCCL")})
        )
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(share)
        others = [stack.enter_context(_Other(Rank(number, devices), folder)) for number in range(1, len(devices))]
        for other in others:
            other.send(sent)
        with _joined(Rank(0, devices), folder):
            try:
                yield
            except RuntimeError:  # as when the connection to a rank breaks
                for other in others:
                    other.explain_failure()
                raise
        for other in others:
            other.wait()


class _Other(subprocess.Popen[bytes]):
    """The process of a further rank."""

    def __init__(self, rank: Rank, folder: Path) -> None:
        self._rank, self._folder, self._errors = rank, folder, folder / f"errors-{rank.number}"
        with self._errors.open("wb") as errors:
            super().__init__(
                [sys.executable, "-c", f"from {__name__} import _serve; _serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for rank 0
            )

    def send(self, work: bytes) -> None:
        """Returns once the rank has understood it. Otherwise rank 0 would wait for one that never joins."""
        assert self.stdin and self.stdout
        with suppress(BrokenPipeError):
            pickle.dump((self._rank, self._folder, work), self.stdin)
            self.stdin.flush()
        if not self.stdout.read(1):
            self.wait()
            self.explain_failure()

    def explain_failure(self) -> None:
        """Raise what ended this rank, if it has ended."""
        with suppress(subprocess.TimeoutExpired):
            status = self.wait(_SECONDS_TO_EXIT)
            cause = self._errors.read_text(errors="replace").strip().rpartition("\n")[2] if status > 0 else "killed"
            raise ChildProcessError(f"rank {self._rank.number} of the training stopped: {cause}") from None

    def __exit__(self, *raised: object) -> None:
        self.kill()
        with suppress(BrokenPipeError):
            super().__exit__(None, None, None)


@contextmanager
def _joined(rank: Rank, folder: Path) -> Iterator[None]:
    """The ranks meet through a file, which needs no free port. Lightning takes up the group that it finds."""
    backend = "nccl" if rank.device.type == "cuda" else "gloo"
    meeting = (folder / "meeting").as_uri()
    torch.distributed.init_process_group(backend, meeting, rank=rank.number, world_size=len(rank.devices))
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def _serve() -> None:
    """The program of a further rank."""

    def end_with_rank_zero() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    ready = os.dup(sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    rank, folder, sent = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_rank_zero, daemon=True).start()
    work = pickle.loads(sent)
    os.write(ready, b"1")
    with _joined(rank, folder):
        work(rank)
