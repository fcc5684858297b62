"""The Lightning module that trains any classifier by a recipe."""

import math
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.progress import Advance
from robustnets.seeds import derive_seed
from robustnets.training.batches import Batches
from robustnets.training.optimiser import Optimiser
from robustnets.training.recipes import Recipe


class Classifier(lightning.LightningModule):
    """Its "batch" is a step number: the data is already on the device."""

    def __init__(self, network: nn.Module, batches: Batches, recipe: Recipe, seed: int, advance: Advance) -> None:
        super().__init__()
        self.network = network
        self.batches, self.recipe, self.seed, self.advance = batches, recipe, seed, advance
        self.history: list[dict[str, float]] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = Optimiser(self.network, self.recipe)
        return self.optimiser

    def on_train_epoch_start(self) -> None:
        self.batches.start_epoch(self.current_epoch)
        torch.manual_seed(derive_seed(self.seed, "layers", self.current_epoch))  # dropout, and the adversary
        self._totals = torch.zeros(2, device=self.device)

    def training_step(self, step: int, _: int) -> Tensor:
        done = (self.current_epoch + (step + 0.5) / self.batches.steps) / self.recipe.epochs
        self.optimiser.set_rate(self.recipe.schedule(done))
        self.advance(done, f"epoch {self.current_epoch + 1}/{self.recipe.epochs}")

        images, labels, weights = self.batches[step]
        if self.recipe.adversary == "fgsm":
            images = self._fast_fgsm(images, labels)
        logits = self.network(images)
        losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=self.recipe.label_smoothing)
        loss = (losses if weights is None else losses * weights).mean()
        self._totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])
        return loss

    def _fast_fgsm(self, images: Tensor, labels: Tensor) -> Tensor:
        """One step of 1.25 eps from a random start (Wong, Rice and Kolter, 2020)."""
        eps = self.recipe.eps
        start = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp_(0, 1).requires_grad_()
        loss = functional.cross_entropy(self.network(start), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, start)
        return (start.detach() + 1.25 * eps * gradient.sign()).clamp_(images - eps, images + eps).clamp_(0, 1)

    def on_train_epoch_end(self) -> None:
        loss, accuracy = (self._totals / self.batches.steps).tolist()
        self.history.append({"epoch": self.current_epoch + 1, "train_loss": loss, "train_accuracy": accuracy})
        self._log(self.history[-1])
        if not math.isfinite(loss):
            self.trainer.should_stop = True

    def _log(self, row: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(row, step=int(row["epoch"]))
            self.logger.save()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        for row in self.history:  # a resumed run's log is whole
            self._log(row)
