"""What a model is; and a description of one of ours that is enough to build it again."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field
from torch import nn
from torch.overrides import TorchFunctionMode

from robustnets.errors import InputError, first_line
from robustnets.hardware import eval_mode
from robustnets.models.cnn import cnn
from robustnets.models.inception import inception_v3
from robustnets.models.preact_resnet import preact_resnet18
from robustnets.models.settings import SOURCE_MODELS, TORCHVISION, WIDE_RESNET, ModelSettings
from robustnets.models.stages import MEAN, STD
from robustnets.models.stock import stock_classifier
from robustnets.models.vgg import vgg16
from robustnets.models.wide_resnet import wide_resnet
from robustnets.quantities import Count, Number, Share
from robustnets.seeds import torch_seeded


class Model(Protocol):
    """A class or function that builds a new network, from floats in [0, 1] to (N, classes) logits.

    It draws the initial weights from torch's global generator, which is seeded for each replicate. Its arguments are
    given on the command line, or by `functools.partial`.
    """

    def __call__(self) -> nn.Module: ...


BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "vgg16": vgg16,
    "inception_v3": inception_v3,
    "preact_resnet18": preact_resnet18,
    "wide_resnet": wide_resnet,
}
_SOURCE_SHAPE = (3, 32, 32)
_MARK = "robustnets_architecture"


class _Limits(ModelSettings):
    classes: Annotated[Count, Field(le=100_000)]
    mean: Annotated[list[Share], Field(min_length=1, max_length=3)]
    std: Annotated[list[Annotated[Number, Field(gt=0)]], Field(min_length=1, max_length=3)]


@dataclass(frozen=True)
class Architecture:
    """One of our models, or of torchvision's, with its arguments, as a stored file names it."""

    name: str
    width: float = 1.0
    classes: int = 10
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD
    depth: int | None = None
    widen: int | None = None

    def __post_init__(self) -> None:
        _Limits.parse(asdict(self), "model")

    def build(self, seed: int = 0) -> nn.Module:
        """A new network, initialised from `seed`. The global generator is left as found."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        with torch_seeded(seed, torch.device("cpu")):
            if self.name in TORCHVISION:
                network = stock_classifier(self.name, self.classes, self.mean, self.std)
            else:
                sizes = {name: fields[name] for name in WIDE_RESNET if name in fields}
                network = BUILDERS[self.name](self.width, self.classes, self.mean, self.std, **sizes)
        setattr(network, _MARK, fields)
        return network

    def build_for(self, shape: Sequence[int], seed: int) -> nn.Module:
        """As `build`, unless the network cannot take images of `shape`, (channels, height, width)."""
        if self.name in SOURCE_MODELS:
            if tuple(shape) != _SOURCE_SHAPE:
                raise InputError(
                    f"{self.name} takes 3x32x32 images; others need preact_resnet18, or your own model._target_"
                )
            return self.build(seed)
        network = self.build(seed)
        try:
            with torch.no_grad(), eval_mode(network):
                network(torch.zeros(1, *shape))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.name} cannot take images of {'x'.join(map(str, shape))} ({first_line(error)}). Choose "
                "another model, or a folder of images with another data.size or data.channels"
            ) from None
        return network

    def outline(self) -> nn.Module:
        """The network with parameters that have shapes and no values, and so take no memory."""
        with _WithoutValues():
            return self.build()


class _WithoutValues(TorchFunctionMode):
    """Layers make their weights by `torch.empty`. A wholly meta build would fail RegNet, which computes its widths."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def architecture_of(model: nn.Module) -> dict[str, Any] | None:
    """The fields of the `Architecture` that built `model`; None for a user's own."""
    return getattr(model, _MARK, None)
