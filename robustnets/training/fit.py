"""Running one training, and measuring what came of it."""

import logging
import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from robustnets.data.dataset import Dataset, Split
from robustnets.hardware import layout_for, pick_precision
from robustnets.progress import Advance
from robustnets.seeds import all_seeded
from robustnets.training.adversary import has_collapsed
from robustnets.training.batches import Batches
from robustnets.training.designs import Design
from robustnets.training.module import Classifier
from robustnets.training.recipes import Recipe
from robustnets.training.resuming import VerifiedCheckpoints

_GPU_SECONDS_BETWEEN_SAVES = 30  # a save takes about as long as a GPU's epoch


def fit(
    network: nn.Module,
    data: Dataset,
    design: Design,
    recipe: Recipe,
    *,
    device: torch.device,
    precision: str,
    replay: bool,
    checkpoint: Path,
    logger: Logger,
    advance: Advance,
) -> dict[str, Any]:
    """Train `network` in place, going on from `checkpoint` if it is there. Returns its accuracies and curve."""
    resample = design.resample(len(data.train))
    network.to(device)
    layout = layout_for(network, data.train.images[:2].to(device) / 255)
    batches = Batches(data.train, resample, recipe, data.mirror, design.order_seed, device, layout)
    module = Classifier(network, batches, recipe, design.order_seed, advance, pick_precision(precision, device), replay)
    module.train()
    if layout == torch.channels_last:
        module.to(memory_format=layout)
    with _contained(), all_seeded(design.order_seed, device), torch.inference_mode(False), torch.enable_grad():
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            max_epochs=recipe.epochs,
            logger=logger,
            callbacks=[_EveryEpoch(checkpoint)],
            # One process trains one replicate, whatever a cluster's variables say.
            plugins=[VerifiedCheckpoints(), LightningEnvironment()],
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, range(1), ckpt_path=checkpoint if checkpoint.exists() else None)
        except SystemExit:  # Lightning exits with 0 on SIGTERM, and with 1 on Ctrl-C
            if trainer.received_sigterm:
                raise SystemExit(128 + signal.SIGTERM) from None
            raise KeyboardInterrupt from None
    history = module.history
    # The trainer and the module hold each other, and a collection to part them takes longer than a small training.
    for cyclic in (trainer.optimizers[0], module, batches):
        vars(cyclic).clear()

    network.to(device).eval().zero_grad()
    scores = {"test_accuracy": accuracy(network, data.test, device, layout)}
    if len(resample.out_of_bag):
        scores["oob_accuracy"] = accuracy(network, data.train[resample.out_of_bag], device, layout)
    logger.log_metrics(scores, step=len(history))
    status = "collapsed" if has_collapsed(history[-1]) else _status(network, scores["test_accuracy"], data.test)
    return {**scores, "status": status, "train_images": len(data.train), "history": history}


@torch.no_grad()
def accuracy(network: nn.Module, split: Split, device: torch.device, layout: torch.memory_format) -> float:
    size = 1024 if device.type == "cuda" else 128
    predicted = [
        network(images.to(device, torch.float32, memory_format=layout) / 255).argmax(1)
        for images in split.images.split(size)
    ]
    return (torch.cat(predicted).cpu() == split.labels).double().mean().item()


def _status(network: nn.Module, test_accuracy: float, test: Split) -> str:
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        return "diverged"
    chance = test.labels.bincount().max().item() / len(test)
    return "ok" if test_accuracy > chance + 3 * math.sqrt(chance * (1 - chance) / len(test)) else "at chance"


class _EveryEpoch(ModelCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, save_top_k=0)
        self._path, self._saved = path, time.monotonic()

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        due = pl_module.device.type != "cuda" or time.monotonic() - self._saved > _GPU_SECONDS_BETWEEN_SAVES
        if due and not trainer.should_stop:
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved = time.monotonic()


@contextmanager
def _contained() -> Iterator[None]:
    """Keep Lightning's tips and banners off the terminal, and its signal handlers out of the caller's way."""
    logs = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [log.level for log in logs]
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            for log in logs:
                log.setLevel(logging.ERROR)
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
