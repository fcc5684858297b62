"""Published data sets: from Parquet shards, from a torchvision folder, or downloaded."""

import socket
import tarfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from robustnets.data.cache import cache_folder, decoded
from robustnets.data.dataset import Dataset, Split
from robustnets.data.parquet import find_shards, read_shards
from robustnets.data.pixels import to_pixels
from robustnets.errors import InputError, first_line

_PATIENCE = 15  # seconds of silence from the download's server


@dataclass(frozen=True)
class Published:
    name: str
    torchvision_class: str
    folder: str
    """What torchvision calls its folder."""
    sizes: tuple[int, int]
    classes: tuple[str, ...]
    label_column: str = "label"
    mirror: bool = True


CIFAR10 = Published(
    "cifar10",
    "CIFAR10",
    "cifar-10-batches-py",
    (50_000, 10_000),
    ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
)
CIFAR100 = Published(
    "cifar100", "CIFAR100", "cifar-100-python", (50_000, 10_000), tuple(map(str, range(100))), "fine_label"
)
MNIST = Published("mnist", "MNIST", "MNIST", (60_000, 10_000), tuple("0123456789"), mirror=False)


def load_published(source: Published, root: Path | None) -> Dataset:
    """Read `source` from `root`; with no root, from the cache, downloading it the first time."""
    if root is None:
        root = cache_folder()
        if not (root / source.folder).is_dir() or _unfinished(source, root).exists():
            _download(source, root)
    if not root.is_dir():
        raise InputError(f"data.root: no such folder: {root}")
    if root.name == source.folder and not (root / source.folder).is_dir() and not find_shards(root, "train"):
        root = root.parent

    if (root / source.folder).is_dir():
        files = sorted(file for file in (root / source.folder).rglob("*") if file.is_file())
        train, test = decoded(source.name, files, lambda: _read_torchvision(source, root))
    else:
        shards = find_shards(root, "train"), find_shards(root, "test")
        if not all(shards):
            raise InputError(
                f"no {source.name} in {root}: it needs train*.parquet and test*.parquet, or {source.folder}/"
            )
        train, test = decoded(
            source.name,
            [*shards[0], *shards[1]],
            lambda: (read_shards(shards[0], source.label_column), read_shards(shards[1], source.label_column)),
        )

    if (len(train), len(test)) != source.sizes:
        raise InputError(
            f"{root} is truncated or is not {source.name}: it has {len(train)} training and {len(test)} test "
            f"images, not {source.sizes[0]} and {source.sizes[1]}"
        )
    if any(split.labels.unique().tolist() != list(range(len(source.classes))) for split in (train, test)):
        raise InputError(f"{root} is not {source.name}: its labels are not 0 to {len(source.classes) - 1}")
    return Dataset(source.name, train, test, source.classes, source.mirror)


def _read_torchvision(source: Published, root: Path) -> tuple[Split, Split]:
    from torchvision import datasets

    def read(train: bool) -> Split:
        try:
            held = getattr(datasets, source.torchvision_class)(root, train=train)
        except RuntimeError:
            raise InputError(f"{root / source.folder} is incomplete or damaged; delete or replace it") from None
        images = np.stack([to_pixels(Image.fromarray(image)) for image in np.asarray(held.data)])
        return Split(torch.from_numpy(images).contiguous(), torch.as_tensor(held.targets))

    return read(True), read(False)


def _unfinished(source: Published, root: Path) -> Path:
    return root / f".{source.name}.downloading"


def _download(source: Published, root: Path) -> None:
    from torchvision import datasets

    root.mkdir(parents=True, exist_ok=True)
    _unfinished(source, root).touch()
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE)
    try:
        getattr(datasets, source.torchvision_class)(root, download=True)
        _unfinished(source, root).unlink(missing_ok=True)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise InputError(
            f"could not download {source.name} ({first_line(error)[:100]}).\n"
            f"Point data.root or ROBUSTNETS_DATA at a copy: Parquet files, or torchvision's {source.folder}/"
        ) from None
    finally:
        socket.setdefaulttimeout(patience)
