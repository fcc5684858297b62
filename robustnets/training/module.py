"""The LightningModule that trains any classifier by a recipe."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.errors import InputError
from robustnets.hardware import eval_mode
from robustnets.outputs import logits_in
from robustnets.training.averaging import MovingAverage
from robustnets.training.batches import Batch, checked_batch
from robustnets.training.objectives.chosen import in_effect, objective_of
from robustnets.training.objectives.fast_fgsm import FastFGSM, has_collapsed
from robustnets.training.objectives.gaussian import Gaussian
from robustnets.training.objectives.validation import validation_attack
from robustnets.training.optimiser import optimiser_for
from robustnets.training.recipes import Recipe
from robustnets.training.starting import start_in_place

_NOT_THE_MODULES = ("epochs", "batch_size", "shift", "flip", "cutout", "validation", "keep")
_ONLY_OURS = ("extra_data", "keep_epochs")


class Classifier(lightning.LightningModule):
    """A network with a recipe's objective, optimiser and schedule, for any `lightning.Trainer`.

    Batches are `(images, labels)`, with images as floats in [0, 1] or as uint8. The schedule spans the Trainer's
    steps, and the DataLoader decides the batch size and augmentation. It logs `train_loss` and `train_accuracy`;
    `val_loss`, `val_accuracy` and, with `eps` or `sigma`, `val_robust_accuracy`; and the same for `test`.
    With `ema`, the moving average is what is validated and saved, and what the network holds after training.
    """

    def __init__(self, network: nn.Module, recipe: str | Recipe | Mapping[str, Any] = "sgd", **settings: Any) -> None:
        """`network` maps images to logits. `recipe` is a preset's name or a `Recipe`; keywords change its fields."""
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"the network must be a torch.nn.Module, not {network!r}")
        if unused := [name for name in _NOT_THE_MODULES if name in settings]:
            warnings.warn(f"{', '.join(unused)}: no effect, as your Trainer and DataLoader decide", stacklevel=2)
        self.network = network
        self.recipe = Recipe.of(recipe, **settings)
        self._take_up_recipe()
        self.average = MovingAverage(network, self.recipe.ema) if self.recipe.ema else None
        self.objective = objective_of(self.recipe)
        self.collapsed = False
        """Whether the guard of fast FGSM has seen catastrophic overfitting, so that its fallback has taken over."""
        self.attacks = True
        """False during the recipe's `clean_share` of the steps."""

    def _take_up_recipe(self) -> None:
        """Load its start, and save it as plain values, so that checkpoints load with `weights_only=True`."""
        recipe = self.recipe
        if ours := [name for name in _ONLY_OURS if getattr(recipe, name) is not None]:
            raise InputError(f"{ours[0]} is for train and train_network; here, your DataLoader and callbacks do that")
        if recipe.start:
            start_in_place(self.network, recipe.start, recipe.start_key)
        self.save_hyperparameters({"recipe": recipe.plain})

    def configure_callbacks(self) -> list[lightning.Callback]:
        return [self.average] if self.average else []

    def on_fit_start(self) -> None:
        """Lightning leaves modes as they are, and `load_model` gives a network that is wholly in eval mode."""
        if not any(module.training for module in self.network.modules()):
            self.network.train()

    def forward(self, images: Tensor) -> Tensor:
        """Logits, (N, classes)."""
        return logits_in(self.network(images))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.recipe.clean_share:
            self.attacks = self.recipe.attacks_at(self.global_step, self.trainer.estimated_stepping_batches)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        self._last_batch = images, labels, weights = checked_batch(batch)
        objective = in_effect(self.objective, self.recipe, attacks=self.attacks, collapsed=self.collapsed)
        network = self if self.recipe.objective is None else self.network  # a user's may need more than logits
        match objective(network, images, labels):
            case (Tensor() as losses, Tensor() as logits) if losses.shape == labels.shape and logits.ndim == 2:
                loss = (losses if weights is None else losses * weights).mean()
            case _:
                raise InputError(
                    "an objective returns (losses, logits), with one loss for each image: use reduction='none'"
                )
        self.log_step(loss.detach(), _accuracy(logits, labels), len(labels))
        return loss

    def log_step(self, loss: Tensor, accuracy: Tensor, size: int) -> None:
        """Log a training batch of `size` images."""
        scores = {"train_loss": loss, "train_accuracy": accuracy}
        self.log_dict(scores, on_step=True, on_epoch=True, prog_bar=True, batch_size=size, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        if hasattr(self, "_last_batch"):  # a run resumed at an epoch's very end has seen none
            self.log_dict(self.guard(self._last_batch), sync_dist=True)

    def guard(self, batch: Batch) -> dict[str, float]:
        """Test guarded fast FGSM for catastrophic overfitting, and return the scores. Other objectives have none."""
        if not (self.attacks and isinstance(self.objective, FastFGSM) and self.objective.fallback):
            return {}
        scores = self.objective.guard(self, batch.images, batch.labels)
        self.collapsed |= self.trainer.strategy.reduce_boolean_decision(has_collapsed(scores), all=False)
        return scores

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._score("val", batch)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._score("test", batch)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Logits, for a batch with or without labels."""
        images = batch[0] if isinstance(batch, list | tuple) else batch
        return self(checked_batch((images, torch.zeros(len(images), dtype=torch.long))).images)

    def _score(self, stage: str, batch: Any) -> None:
        images, labels, _ = checked_batch(batch)
        named = {f"{stage}_{name}": score for name, score in self.scores(images, labels).items()}
        self.log_dict(named, prog_bar=True, batch_size=len(labels), sync_dist=True)

    def scores(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """A batch's clean `loss` and `accuracy`; and `robust_accuracy`, if the recipe has a radius or noise."""
        logits = self(images)
        scores = {"loss": functional.cross_entropy(logits, labels), "accuracy": _accuracy(logits, labels)}
        if (attack := validation_attack(self.objective, self.recipe)) or self.recipe.sigma:
            # Lightning validates in inference mode, whose tensors take no gradient until they are copied.
            with torch.inference_mode(False), eval_mode(self.network):
                network = Gaussian(self.recipe.sigma).noisy(self, images) if self.recipe.sigma else self
                attacked = attack.perturb(network, images.clone(), labels.clone()) if attack else None
            withstood = (logits if network is self else network(images)).argmax(1) == labels
            if attacked is not None:
                withstood &= network(attacked).argmax(1) == labels
            scores["robust_accuracy"] = withstood.float().mean()
        return scores

    def configure_optimizers(self) -> Any:
        optimiser, steps = optimiser_for(self.network, self.recipe), self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            warnings.warn("the run has no known length, so the rate stays at its peak: set max_steps", stacklevel=2)
            return optimiser
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: self.recipe.rate_at((step + 0.5) / steps))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["collapsed"] = self.collapsed
        if self.average:
            self.average.write_into(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.collapsed = checkpoint.get("collapsed", False)


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()
