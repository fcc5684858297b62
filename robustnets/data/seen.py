"""What a network of ours was trained on, so that it is never judged on its own training images.

A network's record holds a fingerprint of each training image, and its classes' names. Loading it leaves these as a mark
on its modules, where they are found again inside any wrapper or defense.
"""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.data.dataset import FINGERPRINT_BYTES, Dataset, Split, fingerprints
from robustnets.data.legacy import OldTraining, split_as_before
from robustnets.data.settings import SIDE
from robustnets.errors import InputError
from robustnets.storage.records import Record

Provenance = dict[str, Any]
"""Plain data for a record's context: `training_images`, `classes`, and `old_trainings` for what stems from 0.2."""

_MARK = "robustnets_provenance"


@dataclass(frozen=True)
class _Folder:
    size: int
    classes: Sequence[str]
    labels: dict[bytes, int]
    """Of the test images, by fingerprint."""


# `evaluate` is given bare tensors, so the data sets that they may stem from are noted as they are loaded.
_folders: dict[Path, _Folder] = {}
_published: dict[str, Callable[[], Dataset]] = {}
_at_usual_shape: dict[bytes, bytes] = {}


def loaded_folder(root: Path, data: Dataset) -> None:
    labels = dict(zip(data.test.fingerprints, data.test.labels.tolist(), strict=True))
    _folders.pop(root, None)  # the latest comes last
    _folders[root] = _Folder(data.test.images.shape[-1], data.classes, labels)


def loaded_reshaped(images: Tensor, usual: Tensor) -> None:
    """Note that these are the same pictures, so that another `data.size` does not make them new ones."""
    _at_usual_shape.update(zip(fingerprints(images), fingerprints(usual), strict=True))


def loaded_published(name: str, load: Callable[[], Dataset]) -> None:
    _published[name] = load


def provenance(
    data: Dataset, rows: Tensor | None = None, earlier: nn.Module | None = None, extra: Split | None = None
) -> Provenance:
    """Of a network trained on `rows` of `data.train`, by default all, and on any `extra`; starting from `earlier`."""
    known = data.train.fingerprints
    trained = known if rows is None else [known[row] for row in rows.tolist()]
    trained = trained + ([] if extra is None else extra.fingerprints)
    usual = [_at_usual_shape[picture] for picture in trained if picture in _at_usual_shape]
    own = {"training_images": _packed(trained + usual), "classes": list(data.classes)}
    return _merged([own, *(_marks(earlier) if earlier is not None else [])])


def carried(model: nn.Module) -> Provenance:
    """Of all the networks of ours inside `model`, for the record of a file that holds it."""
    return _merged(_marks(model))


def mark(model: nn.Module, record: Record | None) -> None:
    """Note what the weights just loaded from `record` were trained on. With None, forget it."""
    context = record.context if record else {}
    found = {key: value for key, value in context.items() if key in ("training_images", "classes", "old_trainings")}
    if record and not found and (old := OldTraining.of(record)):
        found = {"old_trainings": [asdict(old)]}
    note(model, found)


def note(model: nn.Module, found: Provenance) -> None:
    for module in model.modules():  # on each, as a user may wrap only some of the layers
        vars(module)[_MARK] = found


def was_seen(model: nn.Module, images: Tensor) -> Tensor:
    """(N,): whether a network of ours inside `model` was trained on each image."""
    if not (marks := _marks(model)):
        return torch.zeros(len(images), dtype=torch.bool)
    pictures = fingerprints(images)
    trained = {picture for found in marks for picture in _unpacked(found.get("training_images", ""))}
    for old in _old_trainings(marks):
        trained |= _old_training_images(old, set(pictures), images.shape[-1])
    return torch.tensor([one in trained or _at_usual_shape.get(one) in trained for one in pictures], dtype=torch.bool)


def refuse_seen(model: nn.Module, images: Tensor, labels: Tensor | None = None) -> None:
    """Refuse training images; and with `labels`, a folder's images whose classes the network numbers otherwise."""
    if count := int(was_seen(model, images).sum()):
        cause = " (robustnets 0.2 split folders differently)" * bool(_folders and _old_trainings(_marks(model)))
        raise InputError(
            f"the network was trained on {count} of these {len(images)} images{cause}, so a verdict would flatter it. "
            "Judge it on other images, or train it again on the data as it is now"
        )
    if labels is None or not _folders or not (known := classes_of(model, images.shape[-1])):
        return
    labelled = list(zip(fingerprints(images), labels.tolist(), strict=True))
    for root, folder in reversed(_folders.items()):
        if all(folder.labels.get(picture) == label for picture, label in labelled):
            for label in sorted({label for _, label in labelled}):
                if (name := folder.classes[label]) in known and known.index(name) != label:
                    raise InputError(
                        f"{name} is class {label} in {root}, and class {known.index(name)} to the network. "
                        f"Load the folder with classes={known}"
                    )
            return


def classes_of(model: nn.Module, size: int = SIDE) -> list[str] | None:
    """The names of the classes that `model` scores, in order, if it is a network of ours that knows them."""
    marks = _marks(model)
    if known := next((found["classes"] for found in marks if "classes" in found), None):
        return list(known)
    for old in _old_trainings(marks):
        for data in _old_folders(old, size):
            if data.test.digest == old.test or old.trained_on(data.train[: old.train_images]):
                return list(data.classes)
    return None


def _old_training_images(old: OldTraining, pictures: set[bytes], size: int) -> set[bytes]:
    """Refuses if it cannot be told whether `pictures` are among them."""
    for data in _old_folders(old, size):
        if old.trained_on(train := data.train[: old.train_images]):
            return set(train.fingerprints)
        if data.test.digest == old.test and pictures <= set(data.test.fingerprints):
            return set()
    if old.is_published and all(root.name != old.name for root in _folders):
        return _published_training_images(_published[old.name], old.train_images) if old.name in _published else set()
    if old.name is None and not any(pictures & folder.labels.keys() for folder in _folders.values()):
        return set()  # only folders are split differently now
    raise InputError(
        f"robustnets 0.2 trained this network on {f'the folder {old.name}' if old.name else 'data'} that is not at "
        "hand as it was then, and kept no list of the images, so these may be among them. Restore that folder, or "
        "train it again. If you know that it never saw these, call robustnets.data.seen.mark(model, None) in Python"
    )


def _old_folders(old: OldTraining, size: int) -> Iterator[Dataset]:
    """Each folder that it may have been trained on, as 0.2 would split it."""
    sizes = {root: folder.size for root, folder in _folders.items() if not old.is_published or root.name == old.name}
    if old.root and not old.is_published:
        sizes.setdefault(Path(old.root), size)
    for root in reversed(sizes):
        with suppress(InputError, OSError):
            yield split_as_before(root, sizes[root])


@lru_cache(maxsize=2)
def _published_training_images(load: Callable[[], Dataset], count: int | None) -> set[bytes]:
    """But for the few that its test set holds too, on which every paper judges."""
    data = load()
    return set(data.train.fingerprints[:count]) - set(data.test.fingerprints)


def _marks(model: nn.Module) -> list[Provenance]:
    return list({id(found): found for module in model.modules() if (found := vars(module).get(_MARK))}.values())


def _old_trainings(marks: Sequence[Provenance]) -> list[OldTraining]:
    return [OldTraining(**old) for found in marks for old in found.get("old_trainings", [])]


def _merged(marks: Sequence[Provenance]) -> Provenance:
    merged = {
        "training_images": _packed(one for found in marks for one in _unpacked(found.get("training_images", ""))),
        "classes": next((found["classes"] for found in marks if "classes" in found), None),
        "old_trainings": list(map(asdict, _old_trainings(marks))),
    }
    return {key: value for key, value in merged.items() if value}


def _packed(pictures: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(pictures)))).decode()


def _unpacked(text: str) -> list[bytes]:
    try:
        joined = base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        raise InputError("the list of training images in this network's file is damaged; restore the file") from None
    return [joined[start : start + FINGERPRINT_BYTES] for start in range(0, len(joined), FINGERPRINT_BYTES)]
