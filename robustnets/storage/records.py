"""Our stored format: a JSON record, alone or in the header of a safetensors file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from robustnets.errors import InputError, first_line
from robustnets.storage.atomic import write_atomic

FORMAT = 1
REVISIONS = {
    "dataset": 1,
    "replicate": 1,
    "retrained": 1,
    "laws": 2,
    "comparison": 2,
    "variance": 1,
    "bootstrap": 2,
    "defense": 1,
    "verdict": 4,
}
"""Raise a kind's revision when the same settings would give another result. Nothing older is then reused."""
FOLDERS = {
    "replicate": "replicates",
    "retrained": "retrained",
    "laws": "laws",
    "comparison": "comparisons",
    "variance": "comparisons",
    "bootstrap": "bootstraps",
    "defense": "defenses",
    "verdict": "verdicts",
}
"""Where each kind lives under `out`."""

_HEADER = "robustnets"
_TORCH_FILES = (b"PK\x03\x04", b"\x80")  # how a zip archive and a pickle begin


@dataclass(frozen=True)
class Record:
    """What a file holds and how it was made."""

    kind: str
    result: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that determine the result."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Content hashes of what it was made from."""
    context: dict[str, Any] = field(default_factory=dict)
    """Recorded but never keyed: paths, hardware, versions, time."""
    revision: int = 0
    order: list[str] = field(default_factory=list)
    """The tensors' names in the network's order, which safetensors does not keep."""
    digest: str = ""
    """Content hash of the result and the tensors, set on writing and verified on reading."""

    @property
    def outdated(self) -> bool:
        return self.revision < REVISIONS.get(self.kind, 0)


def content_hash(plain: object, tensors: Mapping[str, Tensor] | None = None) -> str:
    """SHA-256 of JSON-like data and of named tensors' types, shapes and bytes."""
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode())
    for name, tensor in sorted((tensors or {}).items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of(record: Record | None, tensors: Mapping[str, Tensor]) -> str:
    """Of a checkpoint as it was read: one of ours, with its record, or a user's."""
    return record.digest if record else content_hash(None, tensors)


def checkpoint_name(digests: Sequence[str], key: str | None) -> str:
    """What a result's settings call the user's files behind it, and the network that `key` chose in them."""
    name = content_hash(list(digests))[:8]
    return name if key is None else f"{name} {key}"


def write_record(path: Path, record: Record, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Write a `.json` record, or any other name as safetensors."""
    path = path.expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it that ends in .safetensors")
    if tensors and path.suffix == ".json":
        raise InputError(f"{path}: JSON cannot hold tensors; use a name that ends in .safetensors")
    # Copies, because safetensors refuses tied weights and other memory formats.
    own = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in (tensors or {}).items()
    }
    digest = content_hash(record.result, own)
    stamp = {"format": FORMAT, "revision": REVISIONS[record.kind], "digest": digest, "order": list(own)}
    if path.suffix == ".json":
        content = json.dumps(asdict(record) | stamp, indent=1).encode()
    else:
        content = safetensors.torch.save(own, {_HEADER: json.dumps(asdict(record) | stamp)})
    write_atomic(path, content)


def read_header(path: Path) -> Record | None:
    """The record alone, unverified; None for a file that is not ours."""
    path = path.expanduser()
    with path.open("rb") as file:
        if file.read(4).startswith(_TORCH_FILES) and not file.read(5).endswith(b"{"):
            return None
    try:
        if path.suffix == ".json":
            fields = json.loads(path.read_bytes())
            if not (isinstance(fields, dict) and {"format", "kind"} <= fields.keys()):
                return None
        else:
            with safetensors.safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_HEADER)
            if text is None:
                return None
            fields = json.loads(text)
        if (found := fields.pop("format")) <= FORMAT:
            return Record(**fields)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path, first_line(error)) from None
    raise InputError(f"{path} has format {found}, and this robustnets reads up to {FORMAT}: upgrade it")


def read_record(path: Path) -> tuple[Record, dict[str, Tensor]]:
    """The record and its tensors, checked against their content hash."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    record = read_header(path)
    if record is None:
        raise InputError(f"{path} was not written by robustnets")
    tensors = {} if path.suffix == ".json" else safetensors.torch.load_file(path)
    if content_hash(record.result, tensors) != record.digest or set(record.order) != set(tensors):
        raise _damaged(path, "its content does not match its hash")
    return record, {name: tensors[name] for name in record.order}


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}); restore it, or delete it to have it made again")
