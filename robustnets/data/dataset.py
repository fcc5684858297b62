"""A data set in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from robustnets.errors import InputError
from robustnets.storage.records import content_hash

SIDE = 32
"""The height and width that our architectures take."""


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor
    """uint8, (N, 3, height, width)."""
    labels: Tensor
    """int64, (N,)."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def __repr__(self) -> str:
        return f"Split({len(self)} images)"

    @cached_property
    def digest(self) -> str:
        return content_hash(None, {"images": self.images, "labels": self.labels})

    @cached_property
    def channel_moments(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, on the scale of [0, 1]."""
        counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in self.images.unbind(1)])
        shares = counts.double() / counts.sum(1, keepdim=True)
        levels = torch.arange(256, dtype=torch.float64) / 255
        mean = shares @ levels
        std = (shares @ levels**2 - mean**2).clamp(min=1 / 255**2).sqrt()
        return mean.round(decimals=4).tolist(), std.round(decimals=4).tolist()


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    train: Split
    test: Split
    classes: tuple[str, ...]
    mirror: bool = True
    """Whether a mirrored image keeps its class, so that training may flip it."""

    def with_train_images(self, count: int | None) -> "Dataset":
        """With only the first `count` training images."""
        if count is not None and count > len(self.train):
            raise InputError(f"data.train_images={count}: {self.name} has {len(self.train)}")
        return self if count is None else replace(self, train=self.train[:count])

    @property
    def for_verdicts(self) -> Split:
        """The first half of the test set."""
        return self.test[: len(self.test) // 2]

    @property
    def for_tuning(self) -> Split:
        """The second half of the test set, which no verdict of the study uses."""
        return self.test[len(self.test) // 2 :]
