"""The weights of chosen epochs, each in a file that `load_model` and `inspect` read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from robustnets.defense.files import write_model
from robustnets.storage.records import Record
from robustnets.training.recipes import Recipe


@dataclass(frozen=True)
class KeptEpochs:
    """Writes `folder`/epoch-NN.safetensors, with numbers of one length so that the files sort in order."""

    folder: Path
    network: nn.Module
    recipe: Recipe
    record: Record
    """What all the files have in common."""

    def offer(self, row: dict[str, Any]) -> None:
        """Write the network as it is now, if the recipe keeps the epoch of this row of the history."""
        kept, epoch = self.recipe.keep_epochs, row["epoch"]
        if kept == "all" or (isinstance(kept, list) and epoch in kept):
            file = self.folder / f"epoch-{epoch:0{len(str(self.recipe.epochs))}}.safetensors"
            shared = self.record
            write_model(
                file, self.network, Record(shared.kind, shared.result | row, shared.settings, {}, shared.context)
            )
