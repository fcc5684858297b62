"""Several processes that take replicates from one plan: one for each GPU, or each with a share of the cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable

import torch

from robustnets.cli.main import plain_failures
from robustnets.study.settings import Settings


def worker_devices(settings: Settings) -> list[str]:
    """The device of each worker."""
    gpus = torch.cuda.device_count() if settings.device in ("auto", "cuda") else 0
    count = settings.replicates.workers or max(gpus, 1)
    return [f"cuda:{worker % gpus}" if gpus else settings.device for worker in range(count)]


def train_in_parallel(settings: Settings, train: Callable[[Settings, bool], None]) -> None:
    """Call `train(settings, is_first)` in this process and in others. Locks keep them off each other's replicates."""
    own, *others = (settings.model_copy(update={"device": device}) for device in worker_devices(settings))
    # The share does not depend on how much is left to do, as the number of threads changes a result's last bits.
    threads = torch.get_num_threads()
    share = max(1, threads // (1 + len(others)))
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=_work, args=(train, theirs, share), daemon=True) for theirs in others]
    torch.set_num_threads(share)
    try:
        for worker in workers:
            worker.start()
        train(own, True)
        for worker in workers:
            worker.join()
    finally:
        torch.set_num_threads(threads)
        for worker in workers:
            if worker.is_alive():
                worker.kill()


def _work(train: Callable[[Settings, bool], None], settings: Settings, threads: int) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent says that it was interrupted
    torch.set_num_threads(threads)
    with plain_failures():
        train(settings, False)
