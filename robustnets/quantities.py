"""Checked settings, and numbers as people type them."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from robustnets.errors import InputError


def parse_number(value: object, what: str = "the value") -> float:
    """A finite float from a number or from text such as `8/255`."""
    try:
        if isinstance(value, str):
            top, slash, bottom = value.partition("/")
            return float(Fraction(float(top)) / Fraction(float(bottom) if slash else 1))
        if not isinstance(value, bool):
            return float(Fraction(float(value)))  # type: ignore[arg-type]
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        pass
    raise InputError(f"{what} must be a number or a fraction such as 8/255, not {value!r}")


def parse_eps(value: object, norm: str) -> float:
    """An attack's radius, for images in [0, 1]."""
    eps = parse_number(value, "eps")
    if eps < 0:
        raise InputError(f"eps must be at least 0, not {eps:g}")
    if norm == "linf" and eps > 1:
        raise InputError(f"an L-infinity eps is at most 1, as images are in [0, 1]; did you mean {eps:g}/255?")
    return eps


def format_eps(eps: float) -> str:
    """As people write it: 0.031 and 0.5 as they are, and grey levels as 8/255 or 0.5/255."""
    levels = eps * 255
    is_levels = round(eps, 6) != eps and levels > 1e-3 and abs(levels - round(levels, 3)) < 1e-9
    return f"{levels:g}/255" if is_levels else f"{eps:.6g}"


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


Number = Annotated[float, BeforeValidator(parse_number)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_no_bool), Field(ge=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Checked(BaseModel):
    """A frozen group of settings that refuses unknown keys and values out of range.

    A field is a setting's one declaration: its type gives the bounds, its value the default, and the docstring
    under it the help.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True, validate_default=True
    )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Each setting's default as it is declared; those of a group within this one, under its name."""
        declared = {name: field.default for name, field in cls.model_fields.items()}
        return {name: value.defaults() if isinstance(value, Checked) else value for name, value in declared.items()}

    @classmethod
    def parse(cls, values: Mapping[str, Any], group: str = "") -> Self:
        """Raises `InputError` with one line that names the first wrong setting and what it takes."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = error.errors()
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        fault = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
        path = [part for part in fault["loc"] if isinstance(part, str)]
        name = ".".join(filter(None, [group, *path]))
        if fault["type"] == "extra_forbidden":
            owner: Any = cls
            for part in path[:-1]:
                annotation = owner.model_fields[part].annotation
                owner = (get_args(annotation) or [annotation])[0]
            raise InputError(unknown_key(name, list(owner.model_fields)))
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if isinstance(fault["input"], Mapping):
            raise InputError(f"{name}: {cause}" if fault["type"] == "missing" else cause)
        shown = f"{fault['input']:g}" if isinstance(fault["input"], float) else fault["input"]
        raise InputError(f"{name}={shown}: {cause}")


Function = TypeVar("Function", bound=Callable[..., Any])


def takes(settings: type[Checked]) -> Callable[[Function], Function]:
    """For a function whose `**keywords` are these settings: show them in its signature and its docstring."""

    def documented(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        defaults = {name: None if isinstance(value, dict) else value for name, value in settings.defaults().items()}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name not in signature.parameters
        ]
        helps = [
            f"    {name}: {' '.join((field.description or 'A preset, or its settings.').split())}"
            for name, field in settings.model_fields.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Settings:", *helps])
        return function

    return documented


def unknown_key(name: str, keys: list[str]) -> str:
    close = difflib.get_close_matches(name.rpartition(".")[2], keys, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"unknown setting {name}{hint}; choose from {', '.join(keys)}"
