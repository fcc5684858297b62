"""`Classifier` as our own training runs it: on data that lives on the device, resumable to the bit."""

import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustnets.hardware import mixed
from robustnets.progress import Advance
from robustnets.seeds import derive_seed
from robustnets.training.batches import Batches
from robustnets.training.convergence import LawCourse
from robustnets.training.module import Classifier
from robustnets.training.objectives.fast_fgsm import has_collapsed
from robustnets.training.optimiser import Optimiser
from robustnets.training.recipes import Recipe
from robustnets.training.replay import Replayed

_GPU_SECONDS_BETWEEN_SAVES = 30  # a save takes about as long as a GPU's epoch


class ResidentClassifier(Classifier):
    """Cuts each batch, runs `Classifier.training_step` on it and updates the weights, in one function: `learn`.

    That function never waits for the device. So with `cuda_graph` a GPU records it once and replays it, which is
    right only for a network whose forward pass is the same kernels every time. Lightning's batch is a step's number.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        batches: Batches,
        *,
        precision: str = "fp32",
        cuda_graph: bool = False,
        checkpoint: Path | None = None,
        advance: Advance | None = None,
    ) -> None:
        super().__init__(network, recipe)
        self.automatic_optimization = False
        self.batches = batches
        self.history: list[dict[str, float]] = []
        self._precision, self._advance = precision, advance
        self._checkpoint, self._saved = checkpoint, time.monotonic()
        # The scaler of fp16 waits for the GPU, and a user's objective may decide things in Python.
        self._records = cuda_graph and precision != "fp16" and recipe.objective is None
        self._scaler = torch.amp.GradScaler(batches.device.type, enabled=precision == "fp16")
        self._laws = LawCourse(network)
        self._totals = torch.zeros(2, device=batches.device)
        self._learners: dict[bool, Callable[[Tensor, Tensor], None]] = {}

    def _save_recipe(self) -> None:
        """Our records hold it, and `save_hyperparameters` would keep each network alive until a collection."""

    def train_dataloader(self) -> range:
        return range(self.batches.steps)

    def configure_optimizers(self) -> Optimiser:
        self.optimiser = Optimiser(self.network, self.recipe)
        return self.optimiser

    def training_step(self, batch: int, batch_idx: int = 0) -> None:  # type: ignore[override]
        if batch == 0:
            self._start_epoch()
        if self._advance:
            self._advance(self._done[batch], f"epoch {len(self.history) + 1}/{self.recipe.epochs}")
        self._learners[self.collapsed](self._plan[batch], self._rates[batch])

    def learn(self, picks: Tensor, rate: Tensor) -> None:
        """One step on the images that `picks` names, at `rate` times the peak learning rate."""
        batch = self.batches[picks]
        with mixed(self._precision, self.batches.device):
            loss = super().training_step(batch)
        self.optimiser.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimiser, rate=rate)
        self._scaler.update()

    def log_step(self, loss: Tensor, accuracy: Tensor, size: int) -> None:
        self._totals += torch.stack([loss, accuracy])

    def _start_epoch(self) -> None:
        epoch, steps = len(self.history), self.batches.steps
        # For dropout, draws and the objective. Seeding each epoch anew is what lets a resumed run repeat them.
        seed = derive_seed(self.batches.seed, "layers", epoch)
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self._totals.zero_()
        self._laws.mark()
        self._plan = self.batches.plan(epoch)
        self._done = [(epoch + (step + 0.5) / steps) / self.recipe.epochs for step in range(steps)]
        self._rates = torch.tensor(list(map(self.recipe.schedule, self._done)), device=self.device)
        if self.collapsed not in self._learners:  # after a collapse the step is another, and is recorded anew
            records = self._records and self.on_gpu
            self._learners[self.collapsed] = Replayed(self.learn, self.device) if records else self.learn

    def on_train_epoch_end(self) -> None:
        loss, accuracy = (self._totals / self.batches.steps).tolist()
        with mixed(self._precision, self.device):
            guarded = self.guard(self.batches[self._plan[-1]])
        row = {"epoch": len(self.history) + 1, "train_loss": loss, "train_accuracy": accuracy}
        self.history.append(row | guarded | self._laws.measure())
        self._log_epoch(self.history[-1])
        is_due = not self.on_gpu or time.monotonic() - self._saved > _GPU_SECONDS_BETWEEN_SAVES
        if not math.isfinite(loss):
            self.trainer.should_stop = True
        elif self._checkpoint and is_due:
            self.trainer.save_checkpoint(self._checkpoint, weights_only=False)
            self._saved = time.monotonic()

    def _log_epoch(self, row: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(row, step=int(row["epoch"]))
            self.logger.save()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"history": self.history, "MixedPrecision": self._scaler.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        self.collapsed = any(map(has_collapsed, self.history))
        # Only the velocities are state. The groups follow from the recipe, whichever version saved them.
        groups = Optimiser(self.network, self.recipe).state_dict()["param_groups"]
        checkpoint["optimizer_states"][0]["param_groups"] = groups
        if scaler := checkpoint.get("MixedPrecision"):
            self._scaler.load_state_dict(scaler)
        for row in self.history:  # a resumed run's log is whole
            self._log_epoch(row)
