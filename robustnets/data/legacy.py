"""What can be proven about the training images of a network from robustnets 0.2.

Its record holds only a hash of each whole split. If a folder, split as 0.2 split it, has one of those hashes, then it
is that split.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from robustnets.data.dataset import Dataset, Split
from robustnets.data.layout import Listing, list_classes
from robustnets.data.pixels import read_pictures
from robustnets.storage.records import Record

_PUBLISHED = {"digits": "1514ca708592", "cifar10": "", "cifar100": "", "mnist": ""}
"""How each test split's hash begins, as a user's folder may have the same name. Copies of some differ in order."""


@dataclass(frozen=True)
class OldTraining:
    """All that a record of 0.2 says about its data. A defense's has no hashes, and may have no name."""

    name: str | None = None
    root: str | None = None
    train_images: int | None = None
    train: str | None = None
    test: str | None = None
    moments: list[list[float]] | None = None
    """The training split's channel means and deviations, which our architectures keep to four decimals."""

    @classmethod
    def of(cls, record: Record) -> Self | None:
        data, built = record.settings.get("data", {}), record.result.get("architecture")
        if not data and not built:  # a defense around a user's own checkpoint
            return None
        moments = [list(built["mean"]), list(built["std"])] if built else None
        hashes = record.inputs.get("train"), record.inputs.get("test")
        return cls(data.get("name"), record.context.get("data_root"), data.get("train_images"), *hashes, moments)

    @property
    def is_published(self) -> bool:
        return self.name in _PUBLISHED and (not self.test or self.test.startswith(_PUBLISHED[self.name]))

    def trained_on(self, train: Split) -> bool:
        if self.train:
            return train.digest == self.train
        return bool(len(train)) and list(train.channel_moments) == self.moments


def split_as_before(root: Path, size: int) -> Dataset:
    """The folder as 0.2 read it: classes in alphabetical order, and a fifth of each held out after a shuffle."""
    parts = {folder.name.lower(): folder for folder in root.iterdir() if folder.is_dir()}
    tests = [parts[name] for name in ("test", "val", "valid", "validation") if name in parts and "train" in parts]
    train = list_classes(parts.get("train", root))
    classes = sorted(name for name, files in train.items() if files)

    def read(listing: Listing) -> Split:
        labelled = [(file, label) for label, name in enumerate(classes) for file in listing.get(name, [])]
        split = Split(read_pictures([file for file, _ in labelled], size, 3), [label for _, label in labelled])
        return split[torch.from_numpy(np.random.RandomState(0).permutation(len(split)))]

    whole = read(train)
    if tests:
        return Dataset(root.name, whole, read(list_classes(tests[0])), classes)
    is_test = torch.zeros(len(whole), dtype=torch.bool)
    for label in whole.labels.unique():
        rows = (whole.labels == label).nonzero()[:, 0]
        is_test[rows[: round(0.2 * len(rows))]] = True
    return Dataset(root.name, whole[~is_test], whole[is_test], classes)
