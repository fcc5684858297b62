"""The error for faults that the user can mend."""

from collections.abc import Collection


class InputError(ValueError):
    """A wrong setting, file or argument. Its message is complete without a traceback."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def require_count(what: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}")


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return str(error).strip().split("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or on the CPU, where torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)
