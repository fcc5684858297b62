"""The settings of our architectures, checked without importing torch."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from robustnets.errors import require_choice
from robustnets.quantities import Checked, Number

MODELS = ("cnn", "vgg16", "inception_v3")


class ModelSettings(Checked):
    name: str = "cnn"
    """cnn, vgg16 or inception_v3."""
    width: Annotated[Number, Field(gt=0, le=8)] = 1.0
    """Scales every layer's channels; 1.0 is the real size."""

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        require_choice("model", self.name, MODELS)
        # Branches are concatenated, so their channels must scale without rounding.
        if self.name == "inception_v3" and (self.width * 16) % 1:
            raise ValueError(f"model.width={self.width}: inception_v3 takes multiples of 1/16, such as 0.25")
        return self
