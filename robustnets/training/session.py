"""One run of Lightning's Trainer on resident data, on one device or as one rank of several."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from robustnets.data.dataset import Split
from robustnets.models.architecture import BUILDERS, architecture_of
from robustnets.seeds import all_seeded
from robustnets.training.batches import Batches
from robustnets.training.designs import Resample
from robustnets.training.isolation import own_trainer
from robustnets.training.ranks import Rank
from robustnets.training.recipes import Recipe
from robustnets.training.resident import ResidentClassifier
from robustnets.training.resuming import VerifiedCheckpoints

_MAY_DIFFER = ("name", "epochs", "keep_epochs")


@dataclass(frozen=True)
class Session:
    """All that a rank needs to know."""

    network: nn.Module
    recipe: Recipe
    train: Split
    extra: Split | None
    resample: Resample
    mirror: bool
    seed: int
    layout: torch.memory_format
    checkpoint: Path | None
    options: dict[str, Any]
    """Of `ResidentClassifier`, on every rank."""

    def run(
        self, rank: Rank, logger: Logger | None = None, **watching: Any
    ) -> tuple[list[dict[str, float]], dict[str, Any] | None]:
        """Train the network, and return the history and the best epoch's state dict, if it was kept.

        `watching` are the `advance` and `on_epoch` of rank 0.
        """
        device, saved = rank.device, self.checkpoint
        batches = Batches(
            self.train, self.resample, self.recipe, self.mirror, self.seed, device, self.layout, self.extra
        )
        network = self.network.to(device).train()
        module = ResidentClassifier(network, self.recipe, batches, checkpoint=saved, **self.options | watching)
        if self.layout == torch.channels_last:
            module.to(memory_format=self.layout)
        is_ours = self.recipe.objective is None and (architecture_of(network) or {}).get("name") in BUILDERS
        saving = VerifiedCheckpoints(self._identity() if saved else {})
        with (
            own_trainer(rank, saving, not is_ours, max_epochs=self.recipe.epochs, logger=logger or False) as trainer,
            all_seeded(self.seed, device),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            trainer.fit(module, ckpt_path=saved if saved and saved.exists() else None)
        history, best = module.history, module.best
        # The trainer and the module hold each other, and a collection to part them takes longer than a small training.
        for cyclic in filter(None, (trainer.optimizers[0], module.average, module, batches)):
            vars(cyclic).clear()
        return history, best

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this training to be gone on from. It may have had fewer epochs."""
        recipe = {f"recipe.{name}": value for name, value in self.recipe.plain.items() if name not in _MAY_DIFFER}
        return recipe | {
            "network": [list(parameter.shape) for parameter in self.network.parameters()],
            "data": self.train.digest,
            "design": self.seed,
            "recipe.start": self.recipe.start and self.recipe.start.name,
            "recipe.extra_data": None if self.extra is None else self.extra.digest,
        }
