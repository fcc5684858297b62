"""What sets one replicate apart from another: its initialisation, its examples and their order."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustnets.errors import InputError
from robustnets.seeds import derive_seed
from robustnets.storage.records import read_record


@dataclass(frozen=True)
class Resample:
    rows: Tensor
    """Indices into the training set, with repeats."""
    out_of_bag: Tensor
    """The indices that `rows` lacks."""


@dataclass(frozen=True)
class Design:
    """Everything random about a replicate follows from these fields, whichever job trains it."""

    kind: str
    index: int
    seed: int

    @property
    def label(self) -> str:
        return f"{self.kind}-{self.index}"

    @property
    def init_seed(self) -> int:
        return derive_seed(self.seed, "init", self.kind, self.index)

    @property
    def order_seed(self) -> int:
        return derive_seed(self.seed, "order", self.kind, self.index)

    def resample(self, size: int) -> Resample:
        # RandomState, because NumPy promises that its stream never changes.
        stream = np.random.RandomState(derive_seed(self.seed, "resample", self.kind, self.index) % 2**32)
        rows = stream.randint(size, size=size, dtype=np.int64) if self.kind == "bootstrap" else np.arange(size)
        return Resample(torch.from_numpy(rows), torch.from_numpy(np.setdiff1d(np.arange(size), rows)))


def load_resample(file: str | os.PathLike[str]) -> Resample:
    """The training examples of a stored replicate, rebuilt from its record."""
    record, _ = read_record(Path(file))
    if record.kind != "replicate":
        raise InputError(f"{file} holds a {record.kind}, not a replicate")
    return Design(**record.settings["design"]).resample(record.result["train_images"])
