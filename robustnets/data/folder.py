"""A user's own images, in a folder for each class."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from robustnets.data.cache import decoded
from robustnets.data.dataset import Dataset, Split
from robustnets.data.pixels import to_pixels
from robustnets.errors import InputError, first_line

_PICTURES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
}
_TEST_FOLDERS = ("test", "val", "valid", "validation")
_TEST_SHARE = 0.2

Listing = dict[str, list[Path]]


def load_folder(root: Path, size: int, mirror: bool) -> Dataset:
    """`root/train/CLASS` and `root/test/CLASS`; or `root/CLASS`, of which a fifth is then held out."""
    if not root.is_dir():
        raise InputError(f"data.root: no such folder: {root}")
    parts = {folder.name.lower(): folder for folder in root.iterdir() if folder.is_dir()}
    train = _list_classes(parts.get("train", root))
    held_out = next((parts[name] for name in _TEST_FOLDERS if name in parts and "train" in parts), None)
    test = _list_classes(held_out) if held_out else None
    if len(train) < 2:
        raise InputError(f"{parts.get('train', root)} needs a folder of images for each of two classes or more")
    if test is not None and (strangers := sorted(test.keys() - train.keys()) or not test):
        found = "has no folder of images for any class" if not test else f"has {strangers}, which train lacks"
        raise InputError(f"{held_out} {found}")
    classes = tuple(sorted(train))

    def decode() -> tuple[Split, Split]:
        whole = _read(train, classes, size)
        return (whole, _read(test, classes, size)) if test else _hold_out(whole, root)

    files = [file for listing in (train, test or {}) for files in listing.values() for file in files]
    return Dataset(root.name, *decoded(f"folder{size}", files, decode), classes, mirror)


def _list_classes(root: Path) -> Listing:
    listing = {}
    for folder in root.iterdir():
        files = [
            file
            for file in sorted(folder.rglob("*"))
            if file.suffix.lower() in _PICTURES
            and file.is_file()
            and not any(part.startswith((".", "__MACOSX", "@eaDir")) for part in file.relative_to(root).parts)
        ]
        if files:
            listing[unicodedata.normalize("NFC", folder.name)] = files
    return listing


def _read(listing: Listing, classes: tuple[str, ...], size: int) -> Split:
    """Shuffled, so that any run of rows holds every class."""
    labelled = [(file, label) for label, name in enumerate(classes) for file in listing.get(name, [])]
    labelled = [labelled[row] for row in np.random.RandomState(0).permutation(len(labelled))]
    images = np.empty((len(labelled), 3, size, size), dtype=np.uint8)
    for row, (file, _) in enumerate(labelled):
        try:
            with Image.open(file) as picture:
                picture.draft(None, (2 * size, 2 * size))  # a large JPEG decodes far faster at a fraction of its size
                images[row] = to_pixels(ImageOps.exif_transpose(picture), size)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{file} cannot be read as an image ({first_line(error)[:60]}); convert or remove it"
            ) from None
    return Split(torch.from_numpy(images), torch.tensor([label for _, label in labelled]))


def _hold_out(whole: Split, root: Path) -> tuple[Split, Split]:
    is_test = torch.zeros(len(whole), dtype=torch.bool)
    for label in whole.labels.unique():
        rows = (whole.labels == label).nonzero()[:, 0]
        is_test[rows[: round(_TEST_SHARE * len(rows))]] = True
    if is_test.sum() < 2:
        raise InputError(f"{root} has too few images to hold some out for testing")
    return whole[~is_test], whole[is_test]
