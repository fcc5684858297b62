"""What sets one replicate apart from another: its initialisation, its examples and their order."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustnets.errors import InputError
from robustnets.seeds import derive_seed
from robustnets.storage.records import read_record


@dataclass(frozen=True)
class Resample:
    """The training images that one replicate learnt from."""

    rows: Tensor
    """Indices into the training set, with any repeats."""
    out_of_bag: Tensor
    """The indices that `rows` lacks, but for those of `validation`."""
    weights: Tensor | None = None
    """Each training example's weight in the loss, with a mean of 1."""
    validation: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    """The indices that were held out for validation before the others were resampled."""


@dataclass(frozen=True)
class Design:
    """Everything random about a replicate follows from these fields, whichever job trains it."""

    kind: str
    index: int
    seed: int
    base: int | None = None
    """For `paired`: the seed replicate whose initialisation it shares."""
    share: float | None = None
    """For `subsample`: the share of the examples that it keeps."""

    @property
    def cell(self) -> tuple[int, int]:
        """For `crossed`: its resample and its seed. The first n * n indices fill an n by n grid."""
        edge = math.isqrt(self.index)
        along = self.index - edge * edge
        return (along, edge) if along < edge else (edge, along - edge)

    @property
    def init_seed(self) -> int:
        if self.kind == "paired":
            return derive_seed(self.seed, "init", "seed", self.base)
        return self._seed_of("init")

    @property
    def order_seed(self) -> int:
        return self._seed_of("order")

    def resample(self, size: int, validation: Sequence[int] = ()) -> Resample:
        """Of `size` training examples, without those held out for `validation`."""
        held_out = torch.tensor(validation, dtype=torch.long)
        kept = torch.from_numpy(np.setdiff1d(np.arange(size), held_out))
        drawn = self._resample(len(kept))
        weights = None if drawn.weights is None else torch.zeros(size).index_copy_(0, kept, drawn.weights)
        return Resample(kept[drawn.rows], kept[drawn.out_of_bag], weights, held_out)

    def _resample(self, size: int) -> Resample:
        # RandomState, because NumPy promises that its stream never changes.
        stream = np.random.RandomState(self._seed_of("resample") % 2**32)
        rows, weights = np.arange(size), None
        if self.kind in ("bootstrap", "paired", "crossed"):
            rows = stream.randint(size, size=size, dtype=np.int64)
        elif self.share is not None:
            rows = stream.permutation(size)[: max(1, round(self.share * size))]
        elif self.kind == "bayesian":
            weights = torch.from_numpy(stream.dirichlet(np.ones(size)) * size).float()
        return Resample(torch.from_numpy(rows), torch.from_numpy(np.setdiff1d(np.arange(size), rows)), weights)

    def _seed_of(self, purpose: str) -> int:
        index = self.cell[purpose != "resample"] if self.kind == "crossed" else self.index
        return derive_seed(self.seed, purpose, self.kind, index)


def load_resample(file: str | os.PathLike[str]) -> Resample:
    """The training examples of a stored replicate, rebuilt from its record."""
    record, _ = read_record(Path(file))
    if record.kind != "replicate":
        raise InputError(f"{file} holds a {record.kind}, not a replicate")
    held = record.result
    return Design(**record.settings["design"]).resample(held["train_images"], held.get("validation_rows", ()))
