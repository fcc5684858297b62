"""A description of a network that is enough to build it again."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from robustnets.errors import InputError, require_choice
from robustnets.models.inception import inception_v3
from robustnets.models.layers import Normalize
from robustnets.models.plain import cnn, vgg16
from robustnets.seeds import torch_seeded

BUILDERS = {"cnn": cnn, "vgg16": vgg16, "inception_v3": inception_v3}
_MARK = "robustnets_architecture"


@dataclass(frozen=True)
class Architecture:
    name: str
    width: float = 1.0
    """Scales every layer's channels; 1.0 is the real size."""
    classes: int = 10
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)

    def __post_init__(self) -> None:
        require_choice("model", self.name, BUILDERS)
        # Branches are concatenated, so their channels must scale without rounding.
        if self.name == "inception_v3" and (self.width * 16) % 1:
            raise InputError(f"model.width={self.width}: inception_v3 takes multiples of 1/16, such as 0.25")

    def build(self, seed: int = 0) -> nn.Module:
        """A new network, initialised from `seed`. The global generator is left as found."""
        with torch_seeded(seed, torch.device("cpu")):
            model = BUILDERS[self.name](self.width, self.classes, Normalize(self.mean, self.std))
        setattr(model, _MARK, asdict(self))
        return model


def architecture_of(model: nn.Module) -> dict[str, Any] | None:
    """The fields of the `Architecture` that built `model`; None for a user's own."""
    return getattr(model, _MARK, None)
