"""What some of a recipe's settings take, checked without importing torch."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PlainValidator

from robustnets.quantities import parse_number
from robustnets.storage.locating import find_checkpoints

OptimiserName = Literal["sgd", "adam", "adamw", "muon"]
_MUON_LR = 0.04  # that of our longer recipes
# torch's own rates for Adam, which diverges at SGD's; and no warm-up in the schedules that the papers run without one.
_IMPLIED: dict[tuple[str, str], dict[str, float]] = {
    ("optimizer", "adam"): {"lr": 0.001},
    ("optimizer", "adamw"): {"lr": 0.001, "weight_decay": 0.01},
    ("schedule", "step"): {"warmup": 0.0},
    ("schedule", "piecewise"): {"warmup": 0.0},
    ("schedule", "constant"): {"warmup": 0.0},
}


def with_implied(values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """A recipe's settings, with those that follow from a choice that was `given`, unless they were given too."""
    values = dict(values)
    for (setting, choice), implied in _IMPLIED.items():
        if setting in given and str(values.get(setting)).lower() == choice:
            values |= {name: value for name, value in implied.items() if name not in given}
    if str(values.get("optimizer")).lower() == "muon" and not values.get("muon_lr"):
        values["muon_lr"] = _MUON_LR
    if "optimizer" in given and "lr" not in given and (rate := _own_rate(values.get("optimizer"))):
        values["lr"] = rate
    if "keep" in given and "validation" not in given and values.get("keep") == "best":
        values["validation"] = values.get("validation") or "auto"
    return values


def _own_rate(optimiser: object) -> float | None:
    """The `lr` that a user's optimiser has by default. The presets' rates are for SGD, and suit no other."""
    if not callable(optimiser) or getattr(getattr(optimiser, "func", optimiser), "__name__", "") == "SGD":
        return None
    rate = getattr(inspect.signature(optimiser).parameters.get("lr"), "default", None)
    return rate if isinstance(rate, float) else None


def _optimiser(value: object) -> object:
    if isinstance(value, str) and value.lower() in get_args(OptimiserName):
        return value.lower()
    if value is None or callable(value):
        return value
    raise ValueError(f"choose from {', '.join(get_args(OptimiserName))}, or give a class such as torch.optim.RMSprop")


def _validation(value: object) -> object:
    if value is True or value == "auto":
        return "auto"
    amount = parse_number(value or 0, "unless it is auto, it")
    if amount < 0 or (amount > 1 and amount % 1) or amount == 1:
        raise ValueError("it is auto, a share of the training images below 1, or a number of them above 1")
    return amount


def _start(value: object) -> Path | None:
    if value is None:
        return None
    first, *others = find_checkpoints(value)
    if others:
        raise ValueError(f"it names {1 + len(others)} checkpoints; name one")
    return first


def _extra_data(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        if not (value and (path := Path(value).expanduser()).exists()):
            raise ValueError("there is no such file or folder")
        return path
    if value is None or (hasattr(value, "images") and hasattr(value, "labels")):
        return value
    raise ValueError("it is an .npz file, a folder of images, or a robustnets.Split")


def _ascending(values: Any) -> object:
    if values is None or (isinstance(values, str) and values == "all"):
        return values
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return sorted({parse_number(value, "each") for value in listed}) or None


def _epochs(values: Any) -> object:
    epochs = _ascending(values)
    if isinstance(epochs, list) and any(epoch < 0 or epoch % 1 for epoch in epochs):
        raise ValueError("it is all, or a list of whole numbers from 0")
    return epochs


ChosenOptimiser = Annotated[OptimiserName | Callable[..., Any] | None, BeforeValidator(_optimiser)]
Schedule = Annotated[
    Literal["linear", "cosine", "step", "constant"],
    BeforeValidator(lambda name: "step" if name == "piecewise" else name),
]
Ascending = BeforeValidator(_ascending)
Validation = Annotated[float | str, BeforeValidator(_validation)]
Start = Annotated[Path | None, BeforeValidator(_start)]
ExtraData = Annotated[Any, PlainValidator(_extra_data)]
Epochs = Annotated[list[int] | str | None, BeforeValidator(_epochs)]
