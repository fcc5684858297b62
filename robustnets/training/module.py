"""The Lightning module that trains any classifier by a recipe."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.hardware import eval_mode, mixed
from robustnets.progress import Advance
from robustnets.seeds import derive_seed
from robustnets.training.adversary import has_collapsed, perturbed
from robustnets.training.batches import Batches
from robustnets.training.optimiser import Optimiser
from robustnets.training.recipes import Recipe
from robustnets.training.replay import Replayed

_GUARD_STEPS = 10


class Classifier(lightning.LightningModule):
    """Its one "batch" is a whole epoch, as Lightning's hooks take longer than a small step does.

    With `replay`, a GPU records the step once and repeats it, which is right only for a network whose forward
    pass is the same kernels every time.
    """

    def __init__(
        self,
        network: nn.Module,
        batches: Batches,
        recipe: Recipe,
        seed: int,
        advance: Advance,
        precision: str,
        replay: bool,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = network
        self.batches, self.recipe, self.seed, self.advance = batches, recipe, seed, advance
        self.history: list[dict[str, float]] = []
        self._precision, self._replay = precision, replay and precision != "fp16"  # the scaler waits for the GPU
        self._scaler = torch.amp.GradScaler(batches.device.type, enabled=precision == "fp16")
        self._totals = torch.zeros(2, device=batches.device)
        self._learners: dict[int, Callable[[Tensor, Tensor], None]] = {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = Optimiser(self.network, self.recipe)
        return self.optimiser

    def training_step(self, *_: Any) -> None:
        epoch, steps = self.current_epoch, self.batches.steps
        torch.manual_seed(derive_seed(self.seed, "layers", epoch))  # dropout, draws and the adversary
        self._totals.zero_()
        done = [(epoch + (step + 0.5) / steps) / self.recipe.epochs for step in range(steps)]
        rates = torch.tensor(list(map(self.recipe.schedule, done)), device=self.device)
        learn = self._learner()
        for share, picks, rate in zip(done, self.batches.plan(epoch), rates, strict=True):
            self.advance(share, f"epoch {epoch + 1}/{self.recipe.epochs}")
            learn(picks, rate)
            if self.trainer.received_sigterm:
                raise SystemExit
        loss, accuracy = (self._totals / steps).tolist()
        guarded = self._guard(picks) if self.recipe.guard and self.recipe.adversary == "fgsm" else {}
        self.history.append({"epoch": epoch + 1, "train_loss": loss, "train_accuracy": accuracy} | guarded)
        self._log(self.history[-1])
        if not math.isfinite(loss):
            self.trainer.should_stop = True

    def learn(self, picks: Tensor, rate: Tensor, attack_steps: int) -> None:
        """One step, which never waits for the device."""
        images, labels, weights = self.batches[picks]
        with mixed(self._precision, self.device):
            if attack_steps:
                images = perturbed(self.network, images, labels, self.recipe.eps, attack_steps)
            logits = self.network(images)
            smoothing = self.recipe.label_smoothing
            losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        loss = (losses if weights is None else losses * weights).mean()
        self._totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])
        self.optimiser.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self.optimiser, rate=rate)
        self._scaler.update()

    def _learner(self) -> Callable[[Tensor, Tensor], None]:
        """After a collapse, PGD takes over from FGSM."""
        steps = self.recipe.pgd_steps if any(map(has_collapsed, self.history)) else self.recipe.attack_steps
        if steps not in self._learners:
            learn = partial(self.learn, attack_steps=steps)
            self._learners[steps] = Replayed(learn, self.device) if self._replay and self.on_gpu else learn
        return self._learners[steps]

    def _guard(self, picks: Tensor) -> dict[str, float]:
        """One batch's accuracy under the training attack, and under one that a collapse does not fool."""
        images, labels, _ = self.batches[picks]
        scores = {}
        with eval_mode(self.network), mixed(self._precision, self.device):
            for name, steps in (("fgsm_accuracy", 1), ("pgd_accuracy", _GUARD_STEPS)):
                logits = self.network(perturbed(self.network, images, labels, self.recipe.eps, steps))
                scores[name] = (logits.argmax(1) == labels).float().mean().item()
        return scores

    def _log(self, row: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(row, step=int(row["epoch"]))
            self.logger.save()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"history": self.history, "MixedPrecision": self._scaler.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        if scaler := checkpoint.get("MixedPrecision"):
            self._scaler.load_state_dict(scaler)
        for row in self.history:  # a resumed run's log is whole
            self._log(row)
