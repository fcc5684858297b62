"""The settings of our architectures, checked without importing torch."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from robustnets.errors import InputError
from robustnets.quantities import Checked, Count, Number

SOURCE_MODELS = ("cnn", "vgg16", "inception_v3")
"""The three of the source, which take 32x32 images only."""
MODELS = (*SOURCE_MODELS, "preact_resnet18", "wide_resnet")
WIDE_RESNET = {"depth": 28, "widen": 10}

_FAMILIES = {
    "": "alexnet googlenet maxvit_t",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnet": "18 34 50 101 152",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_x": "0_5 1_0 1_5 2_0",
    "squeezenet": "1_0 1_1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 11_bn 13 13_bn 16_bn 19 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
}
TORCHVISION = tuple(family + size for family, sizes in _FAMILIES.items() for size in sizes.split())
"""Its classifiers, but for the two whose names are ours. They are listed, as asking torchvision takes seconds."""


class ModelSettings(Checked):
    name: str = "cnn"
    """cnn, vgg16, inception_v3, preact_resnet18, wide_resnet, or a classifier of torchvision's such as resnet18."""
    width: Annotated[Number, Field(gt=0, le=8)] = 1.0
    """Scales every layer's channels; 1.0 is the real size. Not for torchvision's."""
    depth: Annotated[Count, Field(ge=10, le=202)] | None = None
    """The depth of wide_resnet, 6n + 4; by default 28."""
    widen: Annotated[Count, Field(le=32)] | None = None
    """The widening factor of wide_resnet; by default 10."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name") == "wide_resnet":
            return values | {name: usual for name, usual in WIDE_RESNET.items() if values.get(name) is None}
        return values

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        require_model(self.name, MODELS)
        # Branches are concatenated, so their channels must scale without rounding.
        if self.name == "inception_v3" and (self.width * 16) % 1:
            raise ValueError(f"model.width={self.width}: inception_v3 takes multiples of 1/16, such as 0.25")
        if self.name in TORCHVISION and self.width != 1:
            raise ValueError(f"model.width={self.width:g}: {self.name} is torchvision's, and has one size only")
        if self.name != "wide_resnet" and (self.depth or self.widen):
            raise ValueError(f"model.depth and model.widen are for wide_resnet, not {self.name}")
        if self.depth:
            blocks_for(self.depth)
        return self


def require_model(name: str, ours: Sequence[str]) -> None:
    """Refuse a name that is neither among `ours` nor torchvision's."""
    if name not in (known := [*ours, *TORCHVISION]):
        close = ", ".join(difflib.get_close_matches(name, known))
        raise InputError(
            f"unknown model {name!r}{f' (did you mean {close}?)' if close else ''}; "
            f"choose from {', '.join(ours)}, or torchvision's classifiers"
        )


def blocks_for(depth: int) -> int:
    """The blocks in each stage of a wide ResNet."""
    blocks, rest = divmod(depth - 4, 6)
    if rest or blocks < 1:
        raise InputError(f"model.depth={depth}: a wide ResNet's depth is 6n + 4, such as 16, 28, 34 or 70")
    return blocks
