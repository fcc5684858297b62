"""Several processes that take replicates from one plan: one for each GPU, or each with a share of the cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from robustnets.errors import InputError
from robustnets.study.job import Job
from robustnets.study.settings import Settings


def worker_devices(settings: Settings) -> list[str]:
    """The device of each worker."""
    if settings.devices > 1:  # they all work on one replicate
        return [settings.device]
    gpus = torch.cuda.device_count() if settings.device in ("auto", "cuda") else 0
    count = settings.replicates.workers or max(gpus, 1)
    return [f"cuda:{worker % gpus}" if gpus else settings.device for worker in range(count)]


def train_in_parallel(job: Job, train: Callable[[Job], None], help_train: Callable[[Job], None]) -> None:
    """Call `train` in this process and `help_train` in others. Locks keep them off each other's replicates."""
    own, *others = (job.on_device(device) for device in worker_devices(job.settings))
    # The share does not depend on how much is left to do, as the number of threads changes a result's last bits.
    threads = torch.get_num_threads()
    share = max(1, threads // (1 + len(others)))
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=_work, args=(help_train, theirs, share), daemon=True) for theirs in others]
    torch.set_num_threads(share)
    try:
        for worker in workers:
            worker.start()
        train(own)
        for worker in workers:
            worker.join()
    finally:
        torch.set_num_threads(threads)
        for worker in workers:
            if worker.is_alive():
                worker.kill()


def _work(train: Callable[[Job], None], job: Job, threads: int) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent says that it was interrupted
    torch.set_num_threads(threads)
    with suppress(InputError, OSError):  # the parent takes over the replicate, and reports what stops it
        train(job)
