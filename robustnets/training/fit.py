"""Running one training, and measuring what came of it."""

import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch import nn

from robustnets.data.dataset import Dataset
from robustnets.hardware import layout_for, pick_precision
from robustnets.progress import Advance
from robustnets.seeds import all_seeded
from robustnets.training.adversary import has_collapsed
from robustnets.training.batches import Batches
from robustnets.training.designs import Design
from robustnets.training.isolation import lone_trainer
from robustnets.training.module import Classifier
from robustnets.training.outcome import accuracy, logits_of, status_of
from robustnets.training.recipes import Recipe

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
    with (
        lone_trainer(device, max_epochs=recipe.epochs, logger=logger, callbacks=[_EveryEpoch(checkpoint)]) as trainer,
        all_seeded(design.order_seed, device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        trainer.fit(module, range(1), ckpt_path=checkpoint if checkpoint.exists() else None)
    history = module.history
    # The trainer and the module hold each other, and a collection to part them takes longer than a small training.
    for cyclic in (trainer.optimizers[0], module, batches):
        vars(cyclic).clear()

    network.to(device).eval().zero_grad()
    logits, labels = logits_of(network, data.test, device, layout), data.test.labels
    scores = {
        "test_accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "test_loss": nn.functional.cross_entropy(logits, labels).item(),
    }
    if len(resample.out_of_bag):
        scores["oob_accuracy"] = accuracy(network, data.train[resample.out_of_bag], device, layout)
    logger.log_metrics(scores, step=len(history))
    status = "collapsed" if has_collapsed(history[-1]) else status_of(network, logits, labels)
    return {**scores, "status": status, "train_images": len(data.train), "history": history}


class _EveryEpoch(ModelCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, save_top_k=0)
        self._path, self._saved = path, time.monotonic()

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        due = pl_module.device.type != "cuda" or time.monotonic() - self._saved > _GPU_SECONDS_BETWEEN_SAVES
        if due and not trainer.should_stop:
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved = time.monotonic()
