"""A data set in memory."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from robustnets.errors import InputError, first_line
from robustnets.storage.records import content_hash

FINGERPRINT_BYTES = 6
"""Enough that CIFAR-10's 50,000 by 10,000 pairs hold a false match once in half a million such data sets."""


def fingerprints(images: Tensor) -> list[bytes]:
    """A hash of each image's pixels. Floats in [0, 1] have the hash of the nearest uint8 image."""
    pixels = images if images.dtype == torch.uint8 else (images.detach().float() * 255).round().to(torch.uint8)
    rows = pixels.cpu().contiguous().flatten(1).numpy()
    return [hashlib.sha256(row).digest()[:FINGERPRINT_BYTES] for row in rows]


@dataclass(frozen=True, eq=False, init=False)
class Split:
    """Images and their labels, from tensors, arrays or lists. Floats in [0, 1] are rounded to uint8."""

    images: Tensor
    """uint8, (N, channels, height, width)."""
    labels: Tensor
    """int64, (N,): class numbers from 0."""

    def __init__(self, images: Any, labels: Any) -> None:
        images, labels = _as_tensor(images, "images"), _as_tensor(labels, "labels")
        if images.ndim != 4 or images.shape[3] <= 4 < images.shape[1]:
            advice = {3: "; add the channel with images[:, None]", 4: "; use images.permute(0, 3, 1, 2)"}
            found = f"{tuple(images.shape)}{advice.get(images.ndim, '')}"
            raise InputError(f"images must have the shape (N, channels, height, width), not {found}")
        if labels.shape not in ((len(images),), (len(images), 1)):
            raise InputError(f"{len(images)} images need as many labels, not labels of shape {tuple(labels.shape)}")
        if ((labels != labels.long()) | (labels < 0)).any():
            raise InputError("labels must be class numbers from 0")
        if images.dtype != torch.uint8:
            white = 1 if images.is_floating_point() else 255
            if not ((images >= 0) & (images <= white + 1e-6)).all():
                span = f"[{images.min().item():.4g}, {images.max().item():.4g}]"
                raise InputError(f"images must be uint8, or floats in [0, 1] with no normalisation; these span {span}")
            images = (images.float() * (255 / white)).round().to(torch.uint8)
        vars(self).update(images=images.contiguous(), labels=labels.long().flatten())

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
    def fingerprints(self) -> list[bytes]:
        return fingerprints(self.images)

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
    """A training split and a test split. Either may be empty, as when a folder holds only test images."""

    name: str
    """What results and reports call it."""
    train: Split
    """The images that networks are trained on."""
    test: Split
    """The images that are attacked, and on which defenses are tuned."""
    classes: Sequence[str] = ()
    """Each label's name; by default its number."""
    mirror: bool = True
    """Whether a mirrored image keeps its class, so that training may flip it."""
    tuning_from: int | None = field(default=None, kw_only=True, repr=False)
    """The first test image that is for tuning; by default the middle one."""
    alphabetical: bool = field(default=False, kw_only=True, repr=False)
    """Whether the labels only number the names that were found, and so shift when a class comes or goes."""
    native: "Callable[[], Dataset] | None" = field(default=None, kw_only=True, repr=False)
    """Loads it at the shape in which it was published, where that is another."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.train, Split) and isinstance(self.test, Split)):
            raise InputError("a data set is Dataset(name, train, test), each split being Split(images, labels)")
        if (ours := tuple(self.train.images.shape[1:])) != (theirs := tuple(self.test.images.shape[1:])):
            raise InputError(f"{self.name} has training images of shape {ours}, and test images of shape {theirs}")
        needed = int(torch.cat([self.train.labels, self.test.labels, torch.zeros(1)]).max()) + 1
        classes = tuple(map(str, self.classes if len(self.classes) else range(needed)))
        if len(set(classes)) < max(needed, len(classes), 2):
            raise InputError(
                f"{self.name} needs two classes or more, and a different name for each label up to {needed - 1}; "
                f"it has {len(set(classes))}"
            )
        vars(self).update(classes=classes)

    def with_train_images(self, count: int | None) -> "Dataset":
        """As training sees it: the first `count` training images, without any picture that the test set holds too."""
        if count is not None and count > len(self.train):
            raise InputError(
                f"data.train_images={count}: {self.name} has {len(self.train)} training images; ask for at most that "
                "many"
            )
        train = self.train if count is None else self.train[:count]
        tested = set(self.test.fingerprints)
        repeated = torch.tensor([picture in tested for picture in train.fingerprints], dtype=torch.bool)
        if repeated.any():
            message = (
                f"{self.name}: {int(repeated.sum())} training images are in the test set too, and are left out of "
                "training, as they would flatter the test accuracy"
            )
            warnings.warn(message, stacklevel=2)
            train = train[~repeated]
        return self if train is self.train else replace(self, train=train)

    def require_training(self) -> None:
        if len(self.train) < 2 or len(self.test) < 2:
            raise InputError(
                f"{self.name} has {len(self.train)} training images that are not in its test set, and {len(self.test)} "
                "test images: too few to train on. For a folder, data.train_folder says where the training images are"
            )

    @property
    def for_verdicts(self) -> Split:
        """The first half of the test set; or all of it, if there are no training images."""
        if not len(self.train):
            return self.test
        return self.test[: len(self.test) // 2 if self.tuning_from is None else self.tuning_from]

    @property
    def for_tuning(self) -> Split:
        """The rest of the test set, which no verdict on a tuned defense uses."""
        if not len(rest := self.test[len(self.for_verdicts) :]):
            raise InputError(f"{self.name} has no images to tune on: that needs training images, and more test images")
        return rest

    def to_judge(self, count: int, tuned: bool) -> Split:
        """The test images that a verdict takes its first `count` from. What was not `tuned` may be judged on all."""
        available = self.for_verdicts if tuned or count <= len(self.for_verdicts) else self.test
        if count > len(available):
            which = "test images that tuning does not use" if tuned else "test images"
            raise InputError(
                f"attack.images={count}: {self.name} has {len(available)} {which}; ask for at most that many, or for "
                "all"
            )
        return available


class DataSource(Protocol):
    """A function that loads a data set. Its arguments are given on the command line, or by `functools.partial`."""

    def __call__(self) -> Dataset: ...


def _as_tensor(values: Any, what: str) -> Tensor:
    try:
        return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers in one tensor, array or list: {first_line(error)}") from None
