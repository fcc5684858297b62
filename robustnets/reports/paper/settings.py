"""How a paper's table is named and shown. None of it changes a verdict. Nothing here imports torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from robustnets.data.settings import Name
from robustnets.quantities import Checked, Whole

# Up to the next comma or colon; or, within quotes, any text.
_TEXT = r"""\s*('(?:\\'|[^'])*'|"[^"]*"|[^{}]*?)\s*"""
_ITEM = re.compile(_TEXT.format(",") + "(?:,|$)")
_PAIR = re.compile(_TEXT.format(",:") + ":" + _ITEM.pattern)


def _names(value: Any) -> Any:
    """Names hold spaces, brackets and accents, which Hydra's grammar refuses; so the command line passes one text."""
    if isinstance(value, str):
        text = value.strip()
        inside = text[1:-1] if text[:1] + text[-1:] in ("{}", "[]") else text
        if text.startswith("[") or ":" not in inside:
            value = list(map(_unquoted, filter(None, _ITEM.findall(inside))))
        elif _PAIR.sub("", inside).strip():
            raise ValueError("write '{row: name, row: name}', with quotes around a name that has a comma")
        else:
            value = {_unquoted(row): _unquoted(name) for row, name in _PAIR.findall(inside)}
    if isinstance(value, Mapping):
        return {str(row): str(name) for row, name in value.items()}
    return list(map(str, value)) if isinstance(value, list | tuple) else value


def _unquoted(text: str) -> str:
    return text[1:-1].replace("\\'", "'") if text[:1] + text[-1:] in ("''", '""') else text


def _seeds(value: object) -> str:
    word = {True: "auto", False: "none", None: "none"}[value] if isinstance(value, bool | None) else str(value)
    if not word.isalpha():
        raise ValueError("choose from auto, none and number, or give the word before a seed's number, such as fold")
    return word.lower()


def _file(value: object) -> str:
    if not re.fullmatch(r"\w[\w-]{0,99}", str(value)):
        raise ValueError("it takes a name without a folder or an ending, such as main; out= sets the folder")
    return str(value)


class TableSettings(Checked):
    names: Annotated[dict[str, str] | list[str] | None, BeforeValidator(_names)] = None
    """Names for the rows of a paper's table: `{row: name}`, or a list in their order. One name makes one row."""
    baseline: Name | None = None
    """The row from which the others' paired differences are given: its name, or one of its files."""
    seeds: Annotated[str, BeforeValidator(_seeds)] = "auto"
    """Which number in a path is a seed: `auto`, `none`, `number` for the last that differs, or the word before it."""
    intervals: bool = True
    """Print each figure's 95% interval."""
    decimals: Annotated[Whole, Field(le=4)] = 1
    """Decimal places of its percentages."""
    file: Annotated[str, BeforeValidator(_file)] = "table"
    """The name of its files in `out/paper`, for a paper with several tables."""
