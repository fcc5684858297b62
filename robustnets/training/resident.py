"""`Classifier` as our own training runs it: on data that lives on the device, resumable to the bit."""

import copy
import math
import random
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustnets.hardware import eval_mode, mixed, rows_per_call
from robustnets.progress import Advance
from robustnets.seeds import all_seeded, derive_seed
from robustnets.training.batches import Batches
from robustnets.training.compiling import compiled_logits
from robustnets.training.convergence import LawCourse
from robustnets.training.module import Classifier
from robustnets.training.objectives.fast_fgsm import has_collapsed
from robustnets.training.optimiser import Optimiser, optimiser_for
from robustnets.training.recipes import Recipe
from robustnets.training.replay import Replayed
from robustnets.training.validation import best_epoch, in_words

_GPU_SECONDS_BETWEEN_SAVES = 30  # a save takes about as long as a GPU's epoch


class ResidentClassifier(Classifier):
    """Cuts each batch, runs `Classifier.training_step` on it and updates the weights, in one function: `learn`.

    That function never waits for the device. So with `cuda_graph` a GPU records it once and replays it, which is
    right only for a network whose forward pass is the same kernels every time. Lightning's batch is a step's number.
    Under DDP each rank takes its part of every batch, and rank 0 alone validates, reports and saves.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        batches: Batches,
        *,
        precision: str = "fp32",
        cuda_graph: bool = False,
        compile: bool = False,
        fused: bool = False,
        checkpoint: Path | None = None,
        advance: Advance | None = None,
        on_epoch: Callable[[dict[str, float]], None] | None = None,
    ) -> None:
        """`on_epoch` gets each new row of `history`, while the network holds the weights that the row describes."""
        super().__init__(network, recipe)
        self.automatic_optimization = False
        self.batches = batches
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Any] | None = None
        """The state dict of the best epoch so far, if the recipe keeps that."""
        self._precision, self._advance, self._on_epoch = precision, advance, on_epoch
        self._compiles, self._fused, self._is_learning = compile, fused, False
        self._checkpoint, self._saved = checkpoint, time.monotonic()
        # The scaler of fp16 waits for the GPU, and a user's objective may decide things in Python.
        self._records = cuda_graph and precision != "fp16" and recipe.objective is None
        self._scaler = torch.amp.GradScaler(batches.device.type, enabled=precision == "fp16")
        self._laws = LawCourse(network)
        self._totals = torch.zeros(2, device=batches.device)
        self._learners: dict[tuple[bool, bool], Callable[[Tensor, Tensor], None]] = {}

    def _take_up_recipe(self) -> None:
        """`train_network` has. Besides, `save_hyperparameters` would keep each network alive until a collection."""

    def forward(self, images: Tensor) -> Tensor:
        # Validation's batches have other sizes, each of which would be compiled anew.
        if self._compiles and self._is_learning:
            return compiled_logits(self.network, images)
        return super().forward(images)

    def train_dataloader(self) -> range:
        return range(self.batches.steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = optimiser_for(self.network, self.recipe, self._fused)
        return self.optimiser

    def training_step(self, batch: int, batch_idx: int = 0) -> None:  # type: ignore[override]
        if batch == 0:
            self._start_epoch()
        if self._advance:
            self._advance(self._done[batch], self._note)
        if not isinstance(self.optimiser, Optimiser):  # which alone takes its rate as a tensor
            for group in self.optimiser.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * self.recipe.rate_at(self._done[batch])
        step, steps = len(self.history) * self.batches.steps + batch, self.recipe.epochs * self.batches.steps
        self.attacks = self.recipe.attacks_at(step, steps)
        if (stage := (self.attacks, self.collapsed)) not in self._learners:  # another step is recorded anew
            records = self._records and self.on_gpu and isinstance(self.optimiser, Optimiser) and not self._is_shared
            self._learners[stage] = Replayed(self.learn, self.device) if records else self.learn
        self._learners[stage](self._plan[batch], self._rates[batch])

    def learn(self, picks: Tensor, rate: Tensor) -> None:
        """One step on the images that `picks` names, at `rate` times the peak learning rate."""
        batch = self.batches[picks]
        self._is_learning = True
        with mixed(self._precision, self.batches.device):
            loss = self._scaler.scale(super().training_step(batch))
        self._is_learning = False
        self.optimiser.zero_grad()
        if self._is_shared:
            self.manual_backward(loss)  # through which DDP averages the ranks' gradients
        else:
            loss.backward()
        self._scaler.step(self.optimiser, **{"rate": rate} if isinstance(self.optimiser, Optimiser) else {})
        self._scaler.update()

    @property
    def _is_shared(self) -> bool:
        return self._trainer is not None and self.trainer.world_size > 1

    def log_step(self, loss: Tensor, accuracy: Tensor, size: int) -> None:
        self._totals += torch.stack([loss, accuracy])

    def _start_epoch(self) -> None:
        epoch, steps = len(self.history), self.batches.steps
        rank, ranks = self.global_rank, self.trainer.world_size
        # For dropout, draws and the objective. Seeding each epoch anew is what lets a resumed run repeat them.
        seed = derive_seed(self.batches.seed, "layers", epoch, *[rank] * bool(rank))
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self._totals.zero_()
        self._laws.mark()
        self._plan = self.batches.plan(epoch)[..., rank::ranks]
        self._note = f"epoch {epoch + 1}/{self.recipe.epochs}  {in_words(self.history[-1]) if epoch else ''}".strip()
        self._done = [(epoch + (step + 0.5) / steps) / self.recipe.epochs for step in range(steps)]
        self._rates = torch.tensor(list(map(self.recipe.rate_at, self._done)), device=self.device)

    def on_train_epoch_end(self) -> None:
        strategy = self.trainer.strategy
        loss, accuracy = (strategy.reduce(self._totals) / self.batches.steps).tolist()
        if self._is_shared:  # only rank 0's are saved, and a resumed run must go on as an unbroken one does
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)
        with mixed(self._precision, self.device):
            guarded = self.guard(self.batches[self._plan[-1]])
        row = {"epoch": len(self.history) + 1, "train_loss": loss, "train_accuracy": accuracy}
        if self.trainer.is_global_zero:
            self._record(row | guarded | self._laws.measure())
        is_due = not self.on_gpu or time.monotonic() - self._saved > _GPU_SECONDS_BETWEEN_SAVES
        self.history, is_due = strategy.broadcast((self.history, is_due))
        self.collapsed = any(map(has_collapsed, self.history))
        if not math.isfinite(loss):
            self.trainer.should_stop = True
        elif self._checkpoint and is_due:
            self.trainer.save_checkpoint(self._checkpoint, weights_only=False)
            self._saved = time.monotonic()

    def _record(self, row: dict[str, float]) -> None:
        """Validate the weights that would be stored, and keep them if they are the best so far."""
        validation = self.batches.validation
        with self.average.applied() if self.average else nullcontext():
            self.history.append(row := row | self._validate())
            keeps_best = len(validation) and self.recipe.keep == "best"
            if keeps_best and best_epoch(self.history, validation.labels) == len(self.history):
                self.best = copy.deepcopy(self.network.state_dict())
            self._log_epoch(row)
            if self._on_epoch:
                self._on_epoch(row)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Every epoch meets the same random starts and draws, so that epochs differ by their weights alone."""
        split, totals = self.batches.validation, dict[str, float]()
        if not len(split):
            return {}
        images, labels = split.images.to(self.device), split.labels.to(self.device)
        size = rows_per_call(images)
        with eval_mode(self.network), all_seeded(0, self.device), mixed(self._precision, self.device):
            for some, their_labels in zip(images.split(size), labels.split(size), strict=True):
                floats = some.to(torch.float32, memory_format=self.batches.layout) / 255
                for name, score in self.scores(floats, their_labels).items():
                    total = score.item() * len(some)  # as a count of images, equal accuracies are exactly equal
                    totals[name] = totals.get(name, 0) + (total if name == "loss" else round(total))
        return {f"val_{name}": total / len(split) for name, total in totals.items()}

    def _log_epoch(self, row: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(row, step=int(row["epoch"]))
            self.logger.save()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint |= {"history": self.history, "best": self.best, "MixedPrecision": self._scaler.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history, self.best = checkpoint["history"], checkpoint.get("best")
        self.collapsed = any(map(has_collapsed, self.history))
        # Of ours, only the velocities are state. The groups follow from the recipe, whichever version saved them.
        if isinstance(fresh := optimiser_for(self.network, self.recipe), Optimiser):
            checkpoint["optimizer_states"][0]["param_groups"] = fresh.state_dict()["param_groups"]
        if scaler := checkpoint.get("MixedPrecision"):
            self._scaler.load_state_dict(scaler)
        for row in self.history:  # a resumed run's log is whole
            self._log_epoch(row)
