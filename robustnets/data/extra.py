"""Further training images, such as generated ones (Gowal et al., 2021: https://arxiv.org/abs/2110.09468)."""

import warnings
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import torch

from robustnets.data.dataset import Dataset, Split
from robustnets.data.layout import find_splits, list_classes
from robustnets.data.pixels import read_pictures
from robustnets.errors import InputError, first_line

MOST_IMAGES = 10_000_000
"""A network's file lists its training images in a header, and safetensors allows that 100 MB."""

_IMAGE_NAMES = ("image", "images", "x", "data", "x_train", "arr_0")
_LABEL_NAMES = ("label", "labels", "y", "target", "targets", "extrapolated_targets", "y_train", "arr_1")


def extra_images(source: Path | Split, data: Dataset) -> Split:
    """The images of an .npz file, a folder or a `Split`, to train on beside `data`; but none of its test images."""
    shape = tuple(data.train.images.shape[1:])
    try:
        if isinstance(source, Path):
            extra = _from_folder(source, data) if source.is_dir() else _from_npz(source, shape)
        else:
            extra = source if isinstance(source, Split) else Split(source.images, source.labels)
        if not 0 < len(extra) <= MOST_IMAGES:
            raise InputError(f"it holds {len(extra):,} images, and must hold from 1 to {MOST_IMAGES:,}")
        if (theirs := tuple(extra.images.shape[1:])) != shape:
            raise InputError(f"its images have the shape {theirs}, and {data.name}'s {shape}")
        if (highest := int(extra.labels.max())) >= len(data.classes):
            raise InputError(f"it has the label {highest}, and {data.name}'s are 0 to {len(data.classes) - 1}")
    except InputError as error:
        raise InputError(f"recipe.extra_data={source}: {error}") from None
    return without(extra, set(data.test.fingerprints), "test")


def without(extra: Split, pictures: Collection[bytes], which: str) -> Split:
    """`extra` without the images that have these fingerprints, which are those of the split called `which`."""
    repeated = torch.tensor([picture in pictures for picture in extra.fingerprints], dtype=torch.bool)
    if repeated.all():
        raise InputError(f"recipe.extra_data holds only {which} images, which must not be trained on")
    if not repeated.any():
        return extra
    warnings.warn(f"{int(repeated.sum())} extra images are {which} images too, and are left out", stacklevel=2)
    return extra[~repeated]


def _from_npz(file: Path, shape: tuple[int, ...]) -> Split:
    if not is_zipfile(file):
        raise InputError("it is no .npz file, or is cut short; save it with numpy.savez(file, image=..., label=...)")
    try:
        with np.load(file, allow_pickle=False) as arrays:
            images, labels = (_named(arrays, names) for names in (_IMAGE_NAMES, _LABEL_NAMES))
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(first_line(error)) from None
    images = images[:, None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[1:] != shape and images.shape[3] <= 4:  # published with the channels last
        images = images.transpose(0, 3, 1, 2)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    return Split(images, labels.astype(np.int64) if labels.dtype.kind == "u" else labels)


def _named(arrays: Any, names: tuple[str, ...]) -> Any:
    found = [name for name in arrays.files if name.lower() in names]
    if len(found) != 1:
        raise InputError(f"it needs one array called {' or '.join(names[:3])}, and has {', '.join(arrays.files[:8])}")
    return np.asarray(arrays[found[0]])


def _from_folder(root: Path, data: Dataset) -> Split:
    """A folder for each class, called by the class's name or else by its label."""
    labels = {str(label): label for label in range(len(data.classes))}
    labels = ({} if any(map(str.isdecimal, data.classes)) else labels) | {
        name: label for label, name in enumerate(data.classes)
    }
    listing = list_classes(root)
    if not listing.keys() & labels.keys() and (inner := find_splits(root, None, None)[0]):
        listing = list_classes(inner)
    if not any(listing.values()):
        raise InputError("it needs a folder of images for each class")
    if strangers := [name for name, files in listing.items() if files and name not in labels]:
        raise InputError(f"it has the class {strangers[0]}, and {data.name} has {', '.join(data.classes[:12])}")
    labelled = [(file, labels[name]) for name, files in listing.items() for file in files]
    channels, size, _ = data.train.images.shape[1:]
    found = Split(read_pictures([file for file, _ in labelled], size, channels), [label for _, label in labelled])
    # In an order that the pixels decide, so that renaming a file changes nothing.
    return found[torch.tensor(sorted(range(len(found)), key=found.fingerprints.__getitem__))]
