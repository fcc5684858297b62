"""Data sets by name."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from robustnets.data.dataset import SIDE, Dataset, Split
from robustnets.data.folder import load_folder
from robustnets.data.pixels import to_pixels
from robustnets.data.published import CIFAR10, CIFAR100, MNIST, load_published
from robustnets.errors import InputError, require_choice

_PUBLISHED = {source.name: source for source in (CIFAR10, CIFAR100, MNIST)}


def load_dataset(
    name: str = "cifar10", root: str | os.PathLike[str] | None = None, *, size: int = SIDE, mirror: bool = True
) -> Dataset:
    """The data set `name`, from `root` or else `ROBUSTNETS_DATA`. With neither, it is downloaded.

    `digits` comes with scikit-learn and needs no root. `folder` is your own images, a folder for each class,
    scaled to `size`; `mirror` says whether training may flip them.
    """
    require_choice("data set", name, [*_PUBLISHED, "digits", "folder"])
    if name == "digits":
        return _load_digits()
    if name == "folder":
        if not root:
            raise InputError("a folder of images needs its root")
        return load_folder(Path(root).expanduser().absolute(), size, mirror)
    root = root or os.environ.get("ROBUSTNETS_DATA")
    return load_published(_PUBLISHED[name], Path(root).expanduser().absolute() if root else None)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    images = np.stack([to_pixels(Image.fromarray(image)) for image in grey])
    whole = Split(torch.from_numpy(images).contiguous(), torch.from_numpy(digits.target).long())
    # The source is ordered by writer, so it is shuffled before it is split.
    whole = whole[torch.from_numpy(np.random.RandomState(0).permutation(len(whole)))]
    return Dataset("digits", whole[600:], whole[:600], tuple("0123456789"), mirror=False)
