"""Opening a checkpoint by what it is, whatever its name; and naming the files that we do not read."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors
import safetensors.torch
import torch

from robustnets.errors import InputError, first_line
from robustnets.storage.locating import INDEX_ENDING, checkpoints_at, natural_key
from robustnets.storage.mapped import map_safetensors, map_torch_file
from robustnets.storage.pickles import translated, with_pickles
from robustnets.storage.records import Record, read_header, read_record

_CONVERT = "convert it to a PyTorch state dict"
_DAMAGED = "damaged or is not a checkpoint"
_HEAD = 512  # bytes: enough for every signature below
_OTHER_ENDINGS = (".onnx", ".gguf", ".h5", ".keras", ".msgpack", ".tflite", ".npz", ".pt2")
# Keyed by a pattern for the file's first bytes.
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    rb"\S*/annex/objects/": "a git-annex pointer, not the weights; fetch them with `git annex get`",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"BZh\d": "compressed with bzip2; unpack it first",
    rb"\xfd7zXZ": "compressed with xz; unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; unpack it first",
    rb"7z\xbc\xaf|Rar!": "a 7z or RAR archive; unpack it first",
    rb"[^\x80].{256}ustar": "a tar archive; unpack it first",
    rb"\x89HDF": f"an HDF5 file, as Keras writes; {_CONVERT}",
    rb"\x93NUMPY": f"one NumPy array; {_CONVERT}",
    rb"GGUF": f"a GGUF file; {_CONVERT}",
    rb"lmgg|fmgg|tjgg": f"a GGML file, as whisper.cpp reads; {_CONVERT}",
    rb".{4}ET\d\d": f"an ExecuTorch program; {_CONVERT}",
    rb".{4}ORTM": f"an ONNX Runtime model; {_CONVERT}",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_CONVERT}",
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": f"an ONNX model; {_CONVERT}",
    rb"[\x81-\x8f][\xa1-\xbf][A-Za-z_]": f"a MessagePack file, as Flax writes; {_CONVERT}",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, not the weights; the download may have failed",
    rb'\s*[{[]\s*["{[]': "a JSON file, not a checkpoint",
    rb"\x80[\x02-\x05](?!.{0,9}\x8a\x0a\x6c\xfc\x9c)": (  # torch.save's older format opens with a magic number
        "a plain pickle, not a torch.save file, and loading it could run code. If you trust it, load it yourself "
        "and torch.save its state dict"
    ),
}
# Keyed by a pattern for one of the names in a zip file. The first match counts, and None is torch.save's.
_ZIP_FILES = {
    r"[^/]*/constants\.pkl": "a TorchScript archive, which holds code. If you trust it, open it with torch.jit.load",
    r"(.*/)?(archive_format|serialized_exported_program\.json)": (
        "a torch.export program, which holds code. If you trust it, open it with torch.export.load(file).module()"
    ),
    r".*/\.data/extern_modules": "a torch.package archive, which holds code. If you trust it, save its state dict",
    r"[^/]*/data\.pkl": None,
    r"model\.weights\.h5": f"a Keras model; {_CONVERT}",
    r".*\.npy": f"a NumPy .npz archive; {_CONVERT}",
    r".*": "a zip archive of other files; unpack it first",
}


def open_checkpoint(path: Path, mapped: bool = False) -> tuple[Record | None, object]:
    """The record, if the file is ours, and all that it holds. `path` may be a folder with one checkpoint in it.

    With `mapped`, the tensors stay in the file where they can, and must not be written to.
    """
    files = checkpoints_at(path)
    if len(files) > 1:
        raise InputError(f"{path} holds {len(files)} checkpoints, such as {files[0].name}; name one")
    if (path / ".metadata").is_file() and not files:
        raise InputError(f"{path} is a distributed checkpoint; join it with torch's dcp_to_torch_save")
    if not files and path.is_dir():  # opening a file of another format names it
        files = sorted(file for file in [*path.glob("*"), *path.glob("*/*")] if file.suffix.lower() in _OTHER_ENDINGS)
    if not files or not files[0].is_file():
        raise InputError(f"no checkpoint in the folder {path}" if path.is_dir() else f"no such checkpoint: {path}")
    return (None, _shards(files[0], mapped)) if files[0].name.endswith(INDEX_ENDING) else _open_file(files[0], mapped)


def _shards(index: Path, mapped: bool) -> dict[str, Any]:
    try:
        homes = json.loads(index.read_bytes())["weight_map"]
        shards = {name: index.parent / name for name in homes.values()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{index} is no index of shards: it has no weight_map") from None
    held: dict[str, Any] = {}
    for name, shard in shards.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not shard.is_file():
            raise InputError(f"{index} lists the shard {name}, which is not in its folder")
        content = _open_file(shard, mapped)[1]
        held |= content if isinstance(content, Mapping) else {}
    if absent := [name for name in homes if name not in held]:
        raise InputError(f"{index} lists {absent[0]}, which {homes[absent[0]]} does not hold")
    return _in_natural_order(held)


def _open_file(path: Path, mapped: bool) -> tuple[Record | None, object]:
    with path.open("rb") as file:
        head = file.read(_HEAD)
        if head[4:9] == b"\0\0\0\0{":  # the header's length, then its JSON
            return _open_safetensors(path, file, mapped)
        if what := _other_kind(path, head):
            raise InputError(f"{path} is {what}")
        return None, _open_torch_file(path, file, mapped)


def _other_kind(path: Path, head: bytes) -> str | None:
    if not head.startswith(b"PK"):
        return next((what for start, what in _OTHER_FILES.items() if re.match(start, head, re.DOTALL)), None)
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return _DAMAGED
    return next((what for one, what in _ZIP_FILES.items() if any(re.fullmatch(one, name) for name in names)), _DAMAGED)


def _open_torch_file(path: Path, file: IO[bytes], mapped: bool) -> object:
    try:
        pickles, changed = translated(file)
        after_pickles = file.tell()
    except pickle.UnpicklingError as error:
        raise needs_trust(path, f"is {error}") from None
    except Exception:  # a broken pickle can raise nearly anything
        raise InputError(f"{path} is {_DAMAGED}") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # of torch's own deprecated storage and tensor types
            if mapped and (content := map_torch_file(file, pickles)) is not None:
                return content
            file.seek(after_pickles if changed else 0)
            file = with_pickles(file, pickles) if changed else file
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if "EOF" in str(error) or "PytorchStreamReader" in str(error):
            raise InputError(f"{path} is damaged: part of it is missing") from None
        raise needs_trust(path, f"is no plain checkpoint ({first_line(error.__context__ or error)[:100]})") from None


def needs_trust(path: object, cause: str) -> InputError:
    return InputError(
        f"{path} {cause}, and loading it in full could run code. If you trust it, convert it:\n"
        "  load it with torch.load(file, weights_only=False), and torch.save only its state dict"
    )


def _open_safetensors(path: Path, file: IO[bytes], mapped: bool) -> tuple[Record | None, object]:
    try:
        with safetensors.safe_open(path, "pt"):  # which checks the header
            tensors = (mapped and map_safetensors(file)) or safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        if "InvalidHeaderDeserialization" in str(error) or "unknown variant" in str(error):
            raise InputError(f"this version of safetensors cannot read the header of {path}; try a later one") from None
        raise InputError(f"{path} is damaged ({first_line(error)})") from None
    return read_record(path) if read_header(path) else (None, _in_natural_order(tensors))


def _in_natural_order(state: dict[str, Any]) -> dict[str, Any]:
    """Safetensors files and shards have lost the layers' order; at least put `layer2` before `layer10`."""
    return dict(sorted(state.items(), key=lambda item: natural_key(str(item[0]))))
