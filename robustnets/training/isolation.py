"""Running Lightning inside someone else's process: on the devices asked for, whatever a cluster's variables say."""

import logging
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from robustnets.training.ranks import Rank


@contextmanager
def as_rank_zero() -> Iterator[None]:
    """Lightning takes a rank from RANK, SLURM_PROCID and the like, and logs nothing unless it is 0."""
    holder: Any = rank_zero_only
    rank, holder.rank = holder.rank, 0
    try:
        yield
    finally:
        holder.rank = rank


@contextmanager
def own_trainer(rank: Rank, saving: CheckpointIO, find_unused: bool, **options: Any) -> Iterator[lightning.Trainer]:
    """A quiet Trainer for this process. SIGTERM ends it with exit status 143, unless the caller handles that.

    `find_unused` is for a network with weights that a step may not reach, which DDP must then look for.
    """
    is_alone, kind = len(rank.devices) == 1, rank.device.type
    with ExitStack() as stack:
        stack.enter_context(as_rank_zero())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")
        for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        if threading.current_thread() is threading.main_thread():  # after one Ctrl-C, Lightning ignores the rest
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        trainer = lightning.Trainer(
            accelerator=kind,
            devices=[device.index or 0 for device in rank.devices] if kind == "cuda" else len(rank.devices),
            # `ResidentClassifier` shares batches and buffers out itself.
            strategy="auto" if is_alone else DDPStrategy(find_unused_parameters=find_unused, broadcast_buffers=False),
            use_distributed_sampler=False,
            plugins=[saving, _NoCluster(rank.number)],
            # Under Slurm, Lightning resumes from any hpc_ckpt_*.ckpt in this folder.
            default_root_dir=stack.enter_context(tempfile.TemporaryDirectory()),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or not is_alone:
            # Lightning would exit even so. submitit outlives SIGTERM, to requeue the job on the signal that follows.
            # With several ranks, Lightning's handler would wait for the others, which are not signalled.
            trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        try:
            yield trainer
        except SystemExit as stop:  # Lightning exits with 0 on SIGTERM, and with 1 on Ctrl-C
            if trainer.received_sigterm:
                raise SystemExit(128 + signal.SIGTERM) from None
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise


class _NoCluster(LightningEnvironment):
    """One machine, whose processes we have started ourselves."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        """Lightning's own deletes WORLD_SIZE from the caller's environment."""
