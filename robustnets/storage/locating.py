"""Which checkpoints a path, a folder or a glob names. A sharded checkpoint counts once, as its index file."""

import glob
import re
from pathlib import Path

from robustnets.errors import InputError

INDEX_ENDING = ".index.json"
"""Of the file in which Hugging Face lists a checkpoint's shards."""

_ENDINGS = (".safetensors", ".ckpt", ".pt", ".pth", ".th", ".bin", ".tar", INDEX_ENDING)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")
_UNTRAINED = re.compile(r"(?i)init|start|untrained")
_DIGITS = 20  # more than a count of steps or a time stamp has
_HUGGING_FACE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# What Hugging Face's Trainer and Accelerate save beside the weights.
_TRAINER_FILES = re.compile(r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args)(_\d+)?\.\w+")


def find_checkpoints(patterns: object) -> list[Path]:
    """The checkpoints that a path, a folder, a glob or a list of these names."""
    found: list[Path] = []
    for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
        if pattern is None or not str(pattern):
            raise InputError("it must be a path")
        path = Path(str(pattern)).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for match in matches for file in checkpoints_at(match)]
        files = files or [file for match in matches for file in _checkpoints_below(match)]
        if not files:
            raise InputError(f"no checkpoint at {path}")
        found += files
    return list(dict.fromkeys(found))


def _checkpoints_below(folder: Path) -> list[Path]:
    """A folder with no checkpoint of its own stands for its subfolders, as in ckpts/pgd/seed0/best.pt."""
    below = glob.glob(f"{glob.escape(str(folder))}/**/", recursive=True)  # noqa: PTH207  it skips hidden folders
    return [file for one in sorted(map(Path, below)) for file in checkpoints_at(one)]


def checkpoints_of_run(pattern: Path) -> list[Path]:
    """Those in a folder, or else in its subfolders, or those that a glob matches; in the order of training.

    Whatever names none is returned as it is, so that opening it says why.
    """
    if pattern.is_dir():
        files = checkpoints_at(pattern)
        for depth in ("*/", "*/*/"):  # as in checkpoint-500/ and version_0/checkpoints/
            files = files or [file for one in pattern.glob(depth) if one.name[0] != "." for file in checkpoints_at(one)]
    elif pattern.exists():
        return [pattern]
    else:
        matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        files = list({file for match in matches for file in checkpoints_at(match)})
        files = [file for file in files if file.name.lower().endswith(_ENDINGS)] or files

    def stage(file: Path) -> int:  # a name with no number, such as best or last, goes after those with one
        return 1 if re.search(r"\d", file.stem) else 0 if _UNTRAINED.search(file.stem) else 2

    files.sort(key=lambda file: (natural_key(str(file.parent)), stage(file), natural_key(file.name)))
    return files or [pattern]


def in_natural_order(files: list[Path]) -> list[Path]:
    """Files whose names differ only in their numbers, put in the order of those. Other files keep their places."""
    alike: dict[str, list[Path]] = {}
    for file in sorted(files, key=lambda file: natural_key(str(file)), reverse=True):
        alike.setdefault(re.sub(r"\d+", "0", str(file)), []).append(file)
    return [alike[re.sub(r"\d+", "0", str(file))].pop() for file in files]


def natural_key(name: str) -> str:
    """Sorts `epoch2` before `epoch10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(_DIGITS), name)


def checkpoints_at(path: Path) -> list[Path]:
    """Those in a folder; or a file itself; or, for a shard, its index."""
    if not path.is_dir():
        index = path.with_name(_SHARD_NUMBER.sub("", path.name) + INDEX_ENDING)
        return [index if _SHARD_NUMBER.search(path.name) and index.is_file() else path]
    listed = [file for file in path.iterdir() if file.name.lower().endswith(_ENDINGS) and file.name[0] != "."]
    files = sorted({whole for file in listed if not file.is_dir() for whole in checkpoints_at(file)})
    # A Hugging Face folder often has the same weights in both formats.
    formats = [file for file in files if file.name.removesuffix(INDEX_ENDING) in _HUGGING_FACE_WEIGHTS]
    return [file for file in files if file not in formats[1:] and not (formats and _TRAINER_FILES.fullmatch(file.name))]
