"""The settings of the data, checked without importing torch."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from robustnets.errors import require_choice
from robustnets.quantities import Checked, Count, Number

SIDE = 32
"""The height and width that our architectures take."""
DATA_SETS = ("cifar10", "cifar100", "mnist", "digits", "folder")


def _as_root(value: object) -> Path | None:
    if value is None or value == "":
        return None
    return Path(os.fspath(value) if isinstance(value, os.PathLike) else str(value)).expanduser()


def _as_name(value: object) -> object:
    """The command line reads a folder called 2024 as a number."""
    return str(value) if isinstance(value, int | os.PathLike) else value


Name = Annotated[str, BeforeValidator(_as_name)]


class ImageSettings(Checked):
    """Where a data set is, and the shape that its images are given."""

    root: Annotated[Path | None, BeforeValidator(_as_root)] = None
    """The folder that holds it. A published data set is otherwise looked for in ROBUSTNETS_DATA, or else downloaded."""
    size: Annotated[Count, Field(le=1024)] = SIDE
    """Each image is cut to its central square and scaled to this many pixels a side. Our architectures take 32."""
    channels: Literal[1, 3] = 3
    """3 for colour, 1 for grey. Our architectures take 3."""


class FolderSettings(ImageSettings):
    """How to read a user's folder of images."""

    mirror: bool = True
    """Whether a mirrored image keeps its class, so that training may flip it. Digits never do."""
    train_folder: Name | None = None
    """For a folder: the one under root that holds the training classes, or `.` for root. By default found by name."""
    test_folder: Name | None = None
    """For a folder: the one under root that holds the test classes, or `.` for root. By default found by name."""
    classes: Annotated[tuple[Name, ...], Field(min_length=2)] | None = None
    """For a folder: the classes in the order of their labels. By default their numbers, or else alphabetical."""
    white: Annotated[Number, Field(gt=0)] | None = None
    """For a folder: the value of white in images of more than 8 bits, such as 4095 for 12-bit data."""


class DataSettings(FolderSettings):
    name: str = "cifar10"
    """cifar10, cifar100, mnist, digits (which comes with scikit-learn), or folder for your own images."""
    train_images: Annotated[Count, Field(ge=2)] | None = None
    """Train on only this many of the training images."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        require_choice("data set", self.name, DATA_SETS)
        for setting in ("train_folder", "test_folder", "classes", "white"):
            if self.name != "folder" and getattr(self, setting) is not None:
                raise ValueError(f"data.{setting} is for data=folder")
        return self
