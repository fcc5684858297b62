"""A user's own images, in a folder for each class."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robustnets.data import seen
from robustnets.data.dataset import Dataset, Split, fingerprints
from robustnets.data.layout import Listing, find_splits, list_classes
from robustnets.data.pixels import read_pictures
from robustnets.data.settings import SIDE, FolderSettings
from robustnets.errors import InputError
from robustnets.quantities import takes

_HELD_OUT = 5  # one image in so many, where there is no test folder
_MOST_NUMBERED = 1000  # ImageNet's classes; a larger number is a name, such as a year


@takes(FolderSettings)
def image_folder(root: Any = None, **settings: Any) -> Dataset:
    """`root/train/CLASS` and `root/test/CLASS`, or either alone; or `root/CLASS`.

    With no test folder, about a fifth of the images are held out. A picture's own pixels decide that, and which half of
    the test set it is in, so it stays there whatever is added, removed or renamed.
    """
    asked = FolderSettings.parse({"root": root, **settings}, "data")
    if asked.root is None:
        raise InputError("data.root must be set to the folder of images")
    if not (root := asked.root.absolute()).is_dir():
        raise InputError(f"data.root: no such folder: {root}")
    train_folder, test_folder = find_splits(root, asked.train_folder, asked.test_folder)
    train = list_classes(train_folder, test_folder) if train_folder else {}
    test = list_classes(test_folder, train_folder) if test_folder else {}
    for folder, listing in ((train_folder, train), (test_folder, test)):
        if folder and not any(listing.values()):
            raise InputError(f"{folder} needs a folder of images for each class, as in cat/1.jpg and dog/1.jpg")

    found = train or test
    labels = _chosen_labels(asked.classes, found, root) if asked.classes else _numbered_labels(found)
    alphabetical = not labels
    labels = labels or {name: label for label, name in enumerate(sorted(found))}
    if not asked.classes and (strangers := sorted(name for name in test if test[name] and name not in found)):
        raise InputError(
            f"{test_folder} has {strangers}, which {train_folder} lacks, so no network could learn them. Add their "
            "training images, or name the classes to keep in data.classes=[...]"
        )
    names = {label: name for name, label in labels.items()}
    classes = [names.get(label, str(label)) for label in range(max(names) + 1)]
    if len(classes) < 2:
        raise InputError(f"{train_folder or test_folder} needs a folder of images for each of two classes or more")

    (training, lots), (testing, test_lots) = (_read(listing, labels, asked) for listing in (train, test))
    if not test:
        held_out = lots % _HELD_OUT == 0
        training, testing, test_lots = training[~held_out], training[held_out], lots[held_out]
    tuning_from = int((test_lots < 2**31).sum())
    data = Dataset(
        root.name, training, testing, classes, asked.mirror, tuning_from=tuning_from, alphabetical=alphabetical
    )
    seen.loaded_folder(root, data)
    return data


def _numbered_labels(found: Listing) -> dict[str, int]:
    """Folders that are all called by a number have that label, whichever others are missing."""
    labels = {name: int(name) for name in found if name.isdecimal() and int(name) <= _MOST_NUMBERED}
    all_numbered = all(name in labels for name, files in found.items() if files)
    return labels if all_numbered and len(set(labels.values())) == len(labels) else {}


def _chosen_labels(classes: Sequence[str], found: Listing, root: Path) -> dict[str, int]:
    """Folders that are not named are left out, and a class may lack its folder; but both at once is a misspelling."""
    labels = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    if len(labels) < len(classes):
        raise InputError("data.classes names a class twice")
    unnamed = [name for name, files in found.items() if files and name not in labels]
    if unnamed and (absent := [name for name in labels if name not in found]):
        raise InputError(
            f"data.classes names {absent[0]}, which {root} lacks, and not {unnamed[0]}, which it has; check the "
            "spelling"
        )
    return labels


def _read(listing: Listing, labels: dict[str, int], asked: FolderSettings) -> tuple[Split, Tensor]:
    """The images in the order of their lots, which shuffles them, and the lots: 32 bits of each picture's hash."""
    labelled = [(file, labels[name]) for name, files in listing.items() if name in labels for file in files]
    files = [file for file, _ in labelled]
    images = read_pictures(files, asked.size, asked.channels, asked.white)
    # Always hashed at one shape, so that data.size moves no picture either.
    hashed = images
    if images.shape[1:] != (3, SIDE, SIDE):
        seen.loaded_reshaped(images, hashed := read_pictures(files, SIDE, 3, asked.white))
    lots = torch.tensor([int.from_bytes(picture[:4]) for picture in fingerprints(hashed)], dtype=torch.int64)
    lots, order = lots.sort(stable=True)
    return Split(images, [label for _, label in labelled])[order], lots
