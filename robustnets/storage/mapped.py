"""Tensors that stay in their file, so that a checkpoint of any size can be read a piece at a time.

A mapped file's pages count as the process's memory once they are touched, and neither torch nor safetensors offers to
give them back. So we map the file ourselves, and `copied` releases the pages behind it.
"""

import io
import json
import math
import mmap
import re
import struct
import sys
import warnings
import weakref
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage
from torch._weights_only_unpickler import Unpickler

_SPAN = 2**26  # bytes of a file that are touched before its pages are released
_ZIP_HEADER = struct.Struct("<26xHH")  # before an entry's bytes; it ends with the lengths of two fields that follow it
_COUNT = 8  # bytes, of the length before a safetensors header and before each storage of torch's older format
_NEEDS_TORCH_LOAD = re.compile(rb"_rebuild_(sparse|nested|device)")  # which checks or places these afterwards
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy on the CPU, which leaves none of a mapped file in memory."""
    copy = torch.empty(tensor.shape, dtype=dtype)
    spans = [size * stride * tensor.itemsize for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    pieces = [(copy, tensor)]
    if max(spans, default=0) > _SPAN:  # even a few columns lie all over the file
        widest, count = spans.index(max(spans)), math.ceil(max(spans) / _SPAN)
        pieces = list(zip(copy.chunk(count, widest), tensor.chunk(count, widest), strict=True))
    for target, piece in pieces:
        target.copy_(piece)
        for mapping in list(_mappings) if sys.platform != "win32" else []:
            mapping.madvise(mmap.MADV_DONTNEED)
    return copy


def map_safetensors(file: IO[bytes]) -> dict[str, Tensor] | None:
    """The tensors of a file whose header safetensors has checked; None if one has a rarer type."""
    file.seek(0)
    start = _COUNT + int.from_bytes(file.read(_COUNT), "little")
    header = json.loads(file.read(start - _COUNT))
    header.pop("__metadata__", None)
    if sys.byteorder != "little" or any(entry["dtype"] not in _SAFETENSORS_TYPES for entry in header.values()):
        return None
    whole, tensors = _mapped(file), {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        empty = torch.empty(0, dtype=_SAFETENSORS_TYPES[entry["dtype"]])
        tensors[name] = empty.set_(_part(whole, start + begin, end - begin)).view(entry["shape"])
    return tensors


def map_torch_file(file: IO[bytes], pickles: list[bytes]) -> object | None:
    """What `torch.load(weights_only=True)` would give, by its own unpickler; None if the file cannot be mapped.

    `pickles` have just been read from `file`, and translated.
    """
    if sys.byteorder != "little" or any(map(_NEEDS_TORCH_LOAD.search, pickles)):
        return None
    if len(pickles) == 1:
        content, starts = pickles[0], _zip_starts(file)
    else:
        content, starts = pickles[-2], _legacy_starts(pickles[-2], pickles[-1], file.tell())
    if starts is None:
        return None
    whole = _mapped(file)
    return _unpickled(content, lambda key, size: _part(whole, starts[key], size))


def _zip_starts(file: IO[bytes]) -> dict[str, int] | None:
    """Where each storage begins, unless the archive was compressed or written on a big-endian machine."""
    starts = {}
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            file.seek(entry.header_offset)
            start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            file.seek(start)
            if entry.compress_type or (entry.filename.endswith("/byteorder") and file.read(3) == b"big"):
                return None
            starts[entry.filename.partition("/data/")[2]] = start
    return starts


def _legacy_starts(content: bytes, keys: bytes, start: int) -> dict[str, int]:
    """The storages follow the pickles in the order of `keys`, and only `content` knows their sizes."""
    sizes, starts = {}, {}

    def untouched(key: str, size: int) -> UntypedStorage:
        sizes[key] = size
        return UntypedStorage(size)

    _unpickled(content, untouched)
    for key in _unpickled(keys, untouched):
        starts[key] = start + _COUNT
        start += _COUNT + sizes[key]
    return starts


def _unpickled(pickle: bytes, storage_of: Callable[[str, int], UntypedStorage]) -> Any:
    class Reader(Unpickler):
        def persistent_load(self, saved: tuple[Any, ...]) -> torch.TypedStorage:
            _, kind, key, _, count, *view = saved
            dtype = torch.uint8 if kind is UntypedStorage else kind.dtype
            storage = storage_of(key, count * dtype.itemsize)
            if any(view):  # before torch 0.4, a storage could be a part of another
                storage = _part(storage, view[0][1] * dtype.itemsize, view[0][2] * dtype.itemsize)
            return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

    return Reader(io.BytesIO(pickle), encoding="utf-8").load()


def _mapped(file: IO[bytes]) -> UntypedStorage:
    _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with warnings.catch_warnings(action="ignore"):  # that it cannot be written to
        return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def _part(whole: UntypedStorage, start: int, size: int) -> UntypedStorage:
    if size < 0 or start + size > whole.nbytes():
        raise EOFError("EOF inside a tensor")
    return whole[start : start + size] if size else UntypedStorage(0)
