"""Which of a user's folders are splits, and which are classes."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

from robustnets.errors import InputError

_PICTURES = re.compile(r"\.(a?png|jpe?g|jpe|jfif|jp2|jxl|bmp|gif|tiff?|tga|webp|p[pgbn]m|avif|hei[cf])", re.IGNORECASE)
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
_TRAIN = "train|training|trn"
_TESTS = ("test|testing|tst", "val|valid|validation|validate", "eval|evaluation|dev|hold.?out|held.?out")
"""In order of preference."""
_ANY_TEST = "|".join(_TESTS)
_SETTINGS = "set data.train_folder and data.test_folder (`.` stands for data.root itself)"

Listing = dict[str, list[Path]]
"""Each class's pictures."""


def find_splits(root: Path, train: str | None, test: str | None) -> tuple[Path | None, Path | None]:
    """The folders that hold the training and the test classes: those named, or else those of a usual name."""
    if train or test:
        for name in filter(None, (train, test)):
            if not (root / name).is_dir():
                raise InputError(f"{root} has no folder {name}; it has {_names(_folders(root))}")
        if train and test and (root / train).resolve() == (root / test).resolve():
            raise InputError("data.train_folder and data.test_folder are the same; set only one of them")
        return _unwrapped(root / train) if train else None, _unwrapped(root / test) if test else None

    root = _unwrapped(root)
    filled = [folder for folder in _folders(root) if _has_pictures(folder)]
    # A class may be called train, so only a folder of folders can be a split.
    inner = {folder: {one.name for one in _folders(_unwrapped(folder)) if _has_pictures(one)} for folder in filled}
    nested = [folder for folder in filled if inner[folder]]
    training = _called(_TRAIN, nested)
    testing = next(filter(None, (_called(words, nested) for words in _TESTS)), [])
    unknown = [folder for folder in filled if not _is_called(f"{_TRAIN}|{_ANY_TEST}", folder.name)]

    is_test = re.fullmatch(rf"([^\W_]+[\W_])?({_ANY_TEST})[\W_]?(set|data|images)?", root.name, re.IGNORECASE)
    if training or testing:
        # Beside one split, another folder may be the other; beside both, it is spare.
        clear = len({*training, *testing}) == bool(training) + bool(testing)
        if clear and (bool(training and testing) or not unknown):
            return _unwrapped(training[0]) if training else None, _unwrapped(testing[0]) if testing else None
    elif filled and not unknown:
        raise InputError(f"in {root}, {_names(filled)} must hold a folder of images for each class")
    elif len(filled) == len(nested) == 1 and not is_test:  # an archive's own folder
        return find_splits(filled[0], None, None)
    elif not any(len(inner[one] & inner[other]) > 1 for one, other in combinations(nested, 2)):
        return (None, root) if is_test else (root, None)
    found = f"{_names(filled)}, with {_names(Path(name) for name in set().union(*inner.values()))} inside"
    raise InputError(f"{root} has {found}, and it is unclear which are splits and which classes: {_SETTINGS}")


def list_classes(split: Path, other: Path | None = None) -> Listing:
    """An empty folder is a class too, so that emptying one moves no label. The `other` split may lie inside."""
    listing = {}
    for folder in _folders(split):
        if not (other and other != split and other.is_relative_to(folder) and not split.is_relative_to(other)):
            files = list(_files(folder))
            if (pictures := sorted(filter(_is_picture, files))) or not files:
                listing[unicodedata.normalize("NFC", folder.name)] = pictures
    return listing


def _is_called(words: str, name: str) -> bool:
    """As in seg_train, TrainingSet, train2017 and test-images."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(re.search(rf"(?<![a-z])({words})(s|set|data|dataset|images|imgs)?(?![a-z])", spaced))


def _called(words: str, folders: list[Path]) -> list[Path]:
    """Beside train, train_extra does not count."""
    exact = [folder for folder in folders if re.fullmatch(words, folder.name, re.IGNORECASE)]
    return exact or [folder for folder in folders if _is_called(words, folder.name)]


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives seg_train/seg_train."""
    inside = _folders(folder)
    return inside[0] if [one.name.lower() for one in inside] == [folder.name.lower()] else folder


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.iterdir() if not path.name.startswith(_CLUTTER) and path.is_dir())


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth, through links, but not round a loop of them."""
    if (real := folder.resolve()) not in above:
        for entry in list(os.scandir(folder)):
            if not entry.name.startswith(_CLUTTER):
                yield from _files(Path(entry), (*above, real)) if entry.is_dir() else [Path(entry)]


def _is_picture(file: Path) -> bool:
    return bool(_PICTURES.fullmatch(file.suffix))


def _has_pictures(folder: Path) -> bool:
    return any(map(_is_picture, _files(folder)))


def _names(folders: Iterable[Path]) -> str:
    names = sorted(f"{folder.name}/" for folder in folders)
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8) or "none"
