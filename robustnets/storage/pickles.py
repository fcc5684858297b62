"""Opening a `torch.save` file that holds Python objects, without importing or calling any of them.

`torch.load(weights_only=True)` refuses a whole file for one object that it does not know, such as a config among the
hyperparameters, and reads only pickle protocol 2. So the pickle's instructions are first translated to protocol 2,
with an `Inert` in place of each such object. The translation runs nothing, and torch's own guard stays on.
"""

import io
import pickle
import pickletools
import re
import struct
import zipfile
from typing import IO, Any

import numpy as np
import torch

_KNOWN = re.compile(
    r"collections OrderedDict|_codecs encode|torch (Size|device|\w+Storage)|torch\.storage UntypedStorage"
    r"|torch\.serialization _get_layout"
    r"|torch\._utils _rebuild_(tensor(_v\d)?|parameter\w*|qtensor|(sparse|meta|nested|device)_tensor\w*)"
)
_CONSTANTS = re.compile(r".*(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_RENAMED = {"EMPTY_SET": pickle.EMPTY_LIST, "ADDITEMS": pickle.APPENDS, "FROZENSET": pickle.TUPLE}
# Each instruction that calls or fills an object: what packs its operands into one value, and what they are.
_FILLING = {
    "REDUCE": (b"", "arguments"),
    "NEWOBJ": (b"", "arguments"),
    "NEWOBJ_EX": (pickle.TUPLE2, "arguments"),
    "BUILD": (b"", "state"),
    "APPEND": (pickle.TUPLE1, "arguments"),
    "APPENDS": (pickle.TUPLE, "arguments"),
    "SETITEM": (pickle.TUPLE2, "items"),
    "SETITEMS": (pickle.TUPLE, "items"),
}
_LONGEST_NAME = 200  # characters; a longer string is no module's or class's name
_LEGACY_PICKLES = 5  # before the tensors' bytes: magic number, version, system, content, storage keys
_MARK, _INERT = object(), object()


class Inert:
    """Stands in for a pickled object, and keeps the plain data from which that would have been made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.given: dict[str, list[Any]] = {"arguments": [], "state": [], "items": []}

    def __setstate__(self, step: tuple[Any, str]) -> None:
        operands, role = step
        self.given[role] += operands if isinstance(operands, tuple) else [operands]

    def content(self) -> object:
        """A tensor, for a tensor subclass or a NumPy array of floats; otherwise a dict of the object's data."""
        arguments, state, items = self.given.values()
        if self.name == "torch._tensor _rebuild_from_type_v2":
            rebuild, _, parts, _ = arguments
            if isinstance(rebuild, Inert):
                raise ValueError("it is a distributed, jagged or other special tensor")
            return rebuild(*parts)  # one of torch's own, as `_KNOWN` lets no other function through
        if re.fullmatch(r"numpy\S* _reconstruct", self.name) and len(state) == 5:
            return _array(state[4], state[2], state[1], "F" if state[3] else "C")
        if re.fullmatch(r"numpy\S* _frombuffer", self.name):
            return _array(*arguments[:4])
        data: dict[Any, Any] = dict(enumerate(arguments))
        for number, part in enumerate(state):
            data |= part if isinstance(part, dict) else {f"state{number}": part}
        return data | dict(zip(items[::2], items[1::2], strict=True))


def _array(raw: bytes | str, dtype: Inert, shape: tuple[int, ...], order: Any) -> torch.Tensor | None:
    code = dtype.given["arguments"][0]
    if code not in ("f2", "f4", "f8"):
        return None
    values = np.frombuffer(raw.encode("latin-1") if isinstance(raw, str) else raw, dtype.given["state"][1] + code)
    return torch.from_numpy(values.reshape(shape, order="F" if order == "F" else "C").astype(code))


def translated(file: IO[bytes]) -> tuple[list[bytes], bool]:
    """The file's pickles, translated: a zip archive's one, or the older format's five. And whether torch needs that."""
    torch.serialization.add_safe_globals([Inert])
    file.seek(0)
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        pickles, changes = zip(*(_translated(file) for _ in range(_LEGACY_PICKLES)), strict=True)
        return list(pickles), any(changes)
    with zipfile.ZipFile(file) as archive:
        entry: Any = archive.getinfo(_pickle_name(archive))
        entry.CRC = entry.CRC or None  # torch can be told to write no checksums
        content, changed = _translated(io.BytesIO(archive.read(entry)))
    return [content], changed


def with_pickles(file: IO[bytes], pickles: list[bytes]) -> IO[bytes]:
    """A copy of the file in which `pickles`, just read from it and translated, replace its own."""
    if len(pickles) == _LEGACY_PICKLES:
        file = io.BytesIO(b"".join([*pickles, file.read()]))
    else:
        file.seek(0)
        with zipfile.ZipFile(file := io.BytesIO(file.read()), "a") as archive:
            archive.filelist.remove(archive.NameToInfo.pop(name := _pickle_name(archive)))
            archive.writestr(name, pickles[0])
    file.seek(0)
    return file


def _pickle_name(archive: zipfile.ZipFile) -> str:
    return next(name for name in archive.namelist() if name.endswith("/data.pkl"))


def _translated(stream: IO[bytes]) -> tuple[bytes, bool]:
    """One pickle in protocol 2, with `Inert` for every unknown object; and whether torch needs that change."""
    written: list[bytes] = [pickle.PROTO + b"\x02"]
    # For each value on the unpickler's stack: what we know of it, and the instructions that make it afresh, if any.
    stack: list[tuple[object, bytes]] = []
    memo: dict[int, tuple[object, bytes]] = {}
    protocol, has_objects = 0, False
    for opcode, argument, _ in pickletools.genops(stream):
        name, value = opcode.name, argument
        if name in ("PROTO", "FRAME", "READONLY_BUFFER"):
            protocol = protocol if name != "PROTO" or value is None else value
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[index := len(memo) if value is None else int(value)] = stack[-1]
            if not stack[-1][1]:
                written.append(pickle.LONG_BINPUT + struct.pack("<I", index + 1))  # `_constant` uses slot 0
        elif name.endswith("GET") and value is not None:
            stack.append(memo[int(value)])
            written.append(stack[-1][1] or pickle.LONG_BINGET + struct.pack("<I", int(value) + 1))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            if name == "STACK_GLOBAL":
                value = f"{stack[-2][0]} {stack[-1][0]}"
                del stack[-2:], written[-2:]
            stack.append(_global(str(value)[: 2 * _LONGEST_NAME]))
            written.append(stack[-1][1])
            has_objects |= stack[-1][0] is _INERT
        elif _CONSTANTS.fullmatch(name):
            written.append(_constant(value))
            stack.append((value, written[-1]) if isinstance(value, str) and len(value) < _LONGEST_NAME else (None, b""))
        else:
            operands = _operands(stack, opcode)
            if name == "BINPERSID" and operands[0] == "module":
                raise pickle.UnpicklingError("a whole pickled module in the format from before torch 1.6")
            if name in _FILLING and operands[0] is _INERT:
                pack, role = _FILLING[name]
                written.append(pack + _constant(role) + pickle.TUPLE2 + pickle.BUILD)
                stack.append((_INERT, b""))
            else:
                written.append(_RENAMED.get(name, opcode.code.encode("latin-1")))
                # A tuple is known by its first item, which says what a persistent id stands for.
                first = operands[1] if name == "TUPLE" and operands[1:] and isinstance(operands[1], str) else None
                stack += [(_MARK if name == "MARK" else first, b"")] * len(opcode.stack_after)
    return b"".join(written), has_objects or protocol != 2


def _operands(stack: list[tuple[object, bytes]], opcode: pickletools.OpcodeInfo) -> list[object]:
    """Take from the stack what an instruction consumes."""
    taken: list[object] = []
    count = len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        count = opcode.stack_before.index(pickletools.markobject)
        while not taken or taken[-1] is not _MARK:
            taken.append(stack.pop()[0])
    taken += [stack.pop()[0] for _ in range(count)]
    return taken[::-1]


def _global(name: str) -> tuple[object, bytes]:
    module, _, attribute = name.partition(" ")
    is_type = module == "torch" and isinstance(vars(torch).get(attribute), torch.dtype | torch.qscheme)
    if is_type or _KNOWN.fullmatch(name):
        return None, pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
    return _INERT, pickle.GLOBAL + f"{__name__}\nInert\n".encode() + _constant(name) + pickle.TUPLE1 + pickle.REDUCE


def _constant(value: object) -> bytes:
    """Protocol 2 has no bytes, so they become text."""
    return pickle.dumps(value.decode("latin-1") if isinstance(value, bytes | bytearray) else value, 2)[2:-1]
