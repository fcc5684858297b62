"""What a model is; and a description of one of ours that is enough to build it again."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field
from torch import nn

from robustnets.models.cnn import cnn
from robustnets.models.inception import inception_v3
from robustnets.models.settings import ModelSettings
from robustnets.models.stages import MEAN, STD
from robustnets.models.vgg import vgg16
from robustnets.quantities import Count, Number, Share
from robustnets.seeds import torch_seeded


class Model(Protocol):
    """A class or function that builds a new network, from floats in [0, 1] to (N, classes) logits.

    It draws the initial weights from torch's global generator, which is seeded for each replicate. Its arguments are
    given on the command line, or by `functools.partial`.
    """

    def __call__(self) -> nn.Module: ...


BUILDERS = {"cnn": cnn, "vgg16": vgg16, "inception_v3": inception_v3}
_MARK = "robustnets_architecture"


class _Limits(ModelSettings):
    classes: Annotated[Count, Field(le=100_000)]
    mean: Annotated[list[Share], Field(min_length=1, max_length=3)]
    std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(min_length=1, max_length=3)]


@dataclass(frozen=True)
class Architecture:
    """One of our models with its arguments, as a stored file names it."""

    name: str
    width: float = 1.0
    classes: int = 10
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD

    def __post_init__(self) -> None:
        _Limits.parse(asdict(self), "model")

    def build(self, seed: int = 0) -> nn.Module:
        """A new network, initialised from `seed`. The global generator is left as found."""
        with torch_seeded(seed, torch.device("cpu")):
            network = BUILDERS[self.name](self.width, self.classes, self.mean, self.std)
        setattr(network, _MARK, asdict(self))
        return network


def architecture_of(model: nn.Module) -> dict[str, Any] | None:
    """The fields of the `Architecture` that built `model`; None for a user's own."""
    return getattr(model, _MARK, None)
