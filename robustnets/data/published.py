"""Published data sets: from Parquet shards, from a torchvision folder, or downloaded."""

import os
import socket
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from robustnets.data import seen
from robustnets.data.cache import cache_folder, decoded
from robustnets.data.dataset import Dataset, Split
from robustnets.data.parquet import find_shards, read_shards
from robustnets.data.pixels import to_pixels
from robustnets.data.settings import ImageSettings
from robustnets.errors import InputError, first_line

_PARTS = ("train", "test")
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


def load_published(source: Published, asked: ImageSettings) -> Dataset:
    """Read `source` from its root, or else `ROBUSTNETS_DATA`; with neither, download it into the cache once."""
    if given := asked.root or os.environ.get("ROBUSTNETS_DATA"):
        root = Path(given).expanduser().absolute()
    else:
        root = cache_folder()
        if not (root / source.folder).is_dir() or _unfinished(source, root).exists():
            _download(source, root)
    if not root.is_dir():
        raise InputError(f"data.root: no such folder: {root}")

    files, read = _find(source, root, asked)

    def decode() -> dict[str, Tensor]:
        splits = {part: read(part) for part in _PARTS}
        return {f"{part}.{name}": getattr(splits[part], name) for part in _PARTS for name in ("images", "labels")}

    held = decoded(f"{source.name}-{asked.channels}x{asked.size}", files, decode)
    train, test = (Split(held[f"{part}.images"], held[f"{part}.labels"]) for part in _PARTS)
    if (len(train), len(test)) != source.sizes:
        raise InputError(
            f"{root} is truncated or is not {source.name}: it has {len(train)} training and {len(test)} test "
            f"images, not {source.sizes[0]} and {source.sizes[1]}"
        )
    if any(split.labels.unique().tolist() != list(range(len(source.classes))) for split in (train, test)):
        raise InputError(
            f"{root} is not {source.name}: its labels are not 0 to {len(source.classes) - 1}. Check data= and data.root"
        )
    seen.loaded_published(source.name, partial(load_published, source, ImageSettings(root=root)))
    return Dataset(source.name, train, test, source.classes, source.mirror)


def _find(source: Published, root: Path, asked: ImageSettings) -> tuple[list[Path], Callable[[str], Split]]:
    """The files, and a function that reads a split from them.

    A folder is known by what it holds: where case is ignored, the Hub's mnist/ answers to torchvision's MNIST/.
    """
    for folder in (root / source.folder, root):
        files = sorted(file for file in folder.rglob("*") if file.is_file()) if folder.name == source.folder else []
        if files and not any(file.suffix == ".parquet" for file in files):
            return files, partial(_read_torchvision, source, folder.parent, asked)
    home = root / source.name if find_shards(root / source.name, "train") else root
    shards = {part: find_shards(home, part) for part in _PARTS}
    if not all(shards.values()):
        raise InputError(f"no {source.name} in {root}: it needs train*.parquet and test*.parquet, or {source.folder}/")
    files = [*shards["train"], *shards["test"]]
    return files, lambda part: read_shards(shards[part], source.label_column, asked.size, asked.channels)


def _read_torchvision(source: Published, root: Path, asked: ImageSettings, part: str) -> Split:
    from torchvision import datasets

    try:
        held = getattr(datasets, source.torchvision_class)(root, train=part == "train")
    except RuntimeError:
        raise InputError(
            f"{root / source.folder} is incomplete or damaged: torchvision cannot read it. Replace it with a fresh copy"
        ) from None
    return Split(to_pixels(map(Image.fromarray, np.asarray(held.data)), asked.size, asked.channels), held.targets)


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
