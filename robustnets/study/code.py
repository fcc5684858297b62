"""Everything that a user's object is made of, wherever it is written.

The walk follows attributes, classes and their parents, closures, default arguments, the globals and modules that a
function names, and the files and environment variables that its text names. It reads the bytecode that is loaded, as
a notebook has no source and an edited file may not have been imported again. It stops at installed libraries.
"""

import dis
import hashlib
import importlib
import importlib.util
import os
import pickle
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from robustnets.storage.records import content_hash

Place = tuple[object, ...]
"""The way from the object to one of its parts."""
Parts = Mapping[Any, object]

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_UNKEYED = {"torch", "robustnets", *sys.stdlib_module_names}  # their versions are recorded, as for our own models
_BY_NAME = {"getattr", "globals", "vars", "eval", "__dict__"}  # code that uses these may reach any name
_NUMBERS = (bool, int, float, complex, type(None))


def parts_of(root: object) -> dict[Place, str]:
    """A short text for every part of `root`. The same object gives the same texts in another process."""
    texts: dict[Place, str] = {}
    seen: dict[int, tuple[Place, object]] = {}  # holding each object keeps its id from being used again
    waiting: deque[tuple[Place, object]] = deque([((), root)])
    while waiting:
        place, value = waiting.popleft()
        if id(value) in seen:
            texts[place] = f"as {seen[id(value)][0]}"
            continue
        texts[place], parts = _opened(value)
        if parts and not isinstance(value, tuple):  # whether equal tuples are one object is the compiler's choice
            seen[id(value)] = place, value
        waiting.extend(((*place, name), part) for name, part in parts.items())
    return texts


def _opened(value: Any) -> tuple[str, Parts]:
    """What `value` is in itself, and its parts."""
    kind = type(value)
    if kind in _NUMBERS or (kind in (list, tuple) and all(type(item) in _NUMBERS for item in value)):
        return repr(value), {}
    if kind is str or isinstance(value, Path):
        return _file_hash(value) or repr(str(value)), {}
    if kind is bytes:
        return hashlib.sha256(value).hexdigest(), {}
    if kind in (list, tuple):
        return f"{kind.__name__} of {len(value)}", dict(enumerate(value))
    if kind in (dict, MappingProxyType):
        return f"dict of {len(value)}", dict(enumerate(value.items()))
    if kind in (set, frozenset):  # their order changes from process to process
        return repr(sorted(repr(parts_of(item)) for item in value)), {}
    if isinstance(value, Tensor):
        return _tensor_hash(value), {}
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return hashlib.sha256(pickle.dumps(value)).hexdigest(), {}  # whole, as drawing moves only some of its state
    if kind is FunctionType:
        return _function(value)
    if kind is CodeType:
        return _code(value, None)
    if kind in (MethodType, staticmethod, classmethod):
        return kind.__name__, {"function": value.__func__, "self": getattr(value, "__self__", None)}
    if kind is property:
        return "property", {"get": value.fget, "set": value.fset}
    if isinstance(value, ModuleType):
        return _library(value.__name__) or "module", {} if _library(value.__name__) else _own_names(vars(value))
    if isinstance(value, type):
        if library := _library(value.__module__):
            return f"{library} {value.__qualname__}", {}
        return f"class {value.__qualname__}", {"parents": value.__bases__, **_own_names(vars(value))}
    return "object", {"class": kind, **_state(value)}


def _state(value: Any) -> Parts:
    if isinstance(value, nn.Module):
        # Hooks are filed under a running number, and torch's empty registers come and go with its versions.
        return {
            name: list(part.values()) if "_hooks" in name and isinstance(part, dict) else part
            for name, part in vars(value).items()
            if name != "training" and not (name[0] == "_" and isinstance(part, dict | set | None) and not part)
        }
    if value is os.environ:  # `_function` takes the variables that are read
        return {}
    held = getattr(value, "__dict__", {})
    # A cached property is there or not as it happens to have been used.
    attributes = {
        name: held[name] for name in held if not isinstance(getattr(type(value), name, None), cached_property)
    }
    with suppress(Exception):  # what pickle would keep covers slots, containers and compiled types; not all allow it
        pickled = value.__reduce_ex__(4)
        kept = [list(part) if isinstance(part, Iterator) else part for part in pickled]
        kept = [attributes if isinstance(part, dict) and part.keys() == held.keys() else part for part in kept]
        hides = isinstance(pickled, str) or not _library(type(value).__module__)
        return {"pickled": kept} | (attributes if hides else {})
    return attributes


def _function(function: FunctionType) -> tuple[str, Parts]:
    code, home = function.__code__, function.__globals__
    closure = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            closure[name] = cell.cell_contents
    if library := _library(home.get("__name__")):  # it may wrap a user's function
        wrapped = getattr(function, "__wrapped__", None)
        return f"{library} {function.__qualname__}", {"wrapped": wrapped} if wrapped else closure

    codes = list(_nested(code))
    names = {name for one in codes for name in one.co_names}
    texts = sorted({text for one in codes for text in one.co_consts if isinstance(text, str)})
    steps = [list(dis.get_instructions(one)) for one in codes]
    loaded = {step.argval for one in steps for step in one if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = _own_names(home) if loaded & {"globals", "eval"} else {name: home[name] for name in loaded & home.keys()}
    used |= {name: module for one in steps for name, module in _imported(one, home)}
    used |= {name: cell for name, cell in closure.items() if name not in used}
    text, parts = _code(code, function.__doc__)
    folder = Path(code.co_filename).parent
    return text, {
        **parts,
        "defaults": (function.__defaults__, function.__kwdefaults__),
        "attributes": vars(function) or None,
        "files beside it": [_file_hash(folder / text) for text in texts],
        "environment": [os.environ.get(text) for text in texts] if names & {"environ", "getenv"} else None,
        **{("name", name): _narrowed(used[name], names) for name in sorted(used) if name != "__file__"},
    }


def _code(code: CodeType, docstring: str | None) -> tuple[str, Parts]:
    """Without its place in the file and its docstring, so that a comment changes nothing."""
    constants = [None if docstring and value is docstring else value for value in code.co_consts]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((code.co_code, code.co_exceptiontable, code.co_names, arguments)), {"constants": constants}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imported(steps: list[dis.Instruction], home: Mapping[str, Any]) -> Iterator[tuple[str, ModuleType]]:
    """The user's modules that are imported inside a function."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):  # an optional one
                name = importlib.util.resolve_name("." * level.argval + step.argval, home.get("__package__"))
                if not _library(name):
                    yield f"import {name}", __import__(name, fromlist=names.argval)


def _narrowed(value: object, names: set[str], within: tuple[object, ...] = ()) -> object:
    """Of a user's module, only the attributes that a function names."""
    if not isinstance(value, ModuleType) or _library(value.__name__) or names & _BY_NAME or value in within:
        return value
    named = sorted(names & vars(value).keys())
    return {name: _narrowed(vars(value)[name], names, (*within, value)) for name in named} or value


def _own_names(namespace: Mapping[str, object]) -> dict[str, object]:
    """Without Python's bookkeeping, such as `__doc__`; `__call__` and other methods stay."""
    methods = (FunctionType, staticmethod, classmethod)
    return {name: part for name, part in namespace.items() if name[:2] != "__" or isinstance(part, methods)}


@cache
def _library(module: str | None) -> str | None:
    """A text for an installed module that changes when it is upgraded; None for the user's own."""
    package = (module or "__main__").partition(".")[0]
    if package == "__main__":
        return None
    if package in ("torch", "robustnets"):
        return package
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # made in memory
        return None
    origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    if not origin or not (origin in ("built-in", "frozen") or origin.startswith(_INSTALLED)):
        return None
    if package in _UNKEYED:
        return module
    source = getattr(sys.modules.get(module or ""), "__file__", None)
    return f"{module} {getattr(sys.modules.get(package), '__version__', '')} {source and _file_hash(source)}"


def _file_hash(name: str | Path) -> str | None:
    """Of the content, if `name` is a file's: where a file lies is not part of a key."""
    path = os.path.expanduser(name) if "\0" not in str(name) else ""  # noqa: PTH111 (these take any text)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return None
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _tensor_hash(tensor: Tensor) -> str:
    """To float32's precision, below which processors differ."""
    learns = isinstance(tensor, nn.Parameter) and tensor.requires_grad
    try:
        values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        return content_hash([str(tensor.dtype), learns], {"": values.float() if values.is_floating_point() else values})
    except (RuntimeError, ValueError):  # lazy, meta and traced tensors
        return "no values"
