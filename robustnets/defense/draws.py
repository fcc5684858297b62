"""Running a network with drawn weights, without writing to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustnets.defense.convolution import per_image_convolution
from robustnets.distribution.laws import Law
from robustnets.errors import InputError
from robustnets.storage.checkpoints import plain_name

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass(frozen=True)
class Drawing:
    """Which weights of a network are redrawn, and from what."""

    laws: Mapping[str, Law]
    layers: int
    fraction: float

    def weights(self, name: str, weight: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """`count` copies of `weight`, each with its own choice of weights replaced."""
        if name not in self.laws:
            raise InputError(f"there is no law for {name}; fit the laws to replicates of this architecture")
        law = self.laws[name]
        units = weight.numel() // law.unit
        chosen = _choose(units, max(1, round(self.fraction * units)) if self.fraction else 0, count, generator)
        values = law.draw(chosen, generator).to(weight)
        copies = weight.reshape(1, units, law.unit).repeat(count, 1, 1)
        copies.scatter_(1, chosen.to(weight.device).unsqueeze(2).expand_as(values), values)
        return copies.view(count, *weight.shape)


class Drawn(TorchFunctionMode):
    """Inside this block, the first convolutions that `network` runs get drawn weights.

    It sees the calls themselves, so the order is the forward pass's, and it holds for one thread only.
    """

    def __init__(
        self, network: nn.Module, drawing: Drawing, generator: torch.Generator, per_image: bool = True
    ) -> None:
        super().__init__()
        self._network, self._drawing, self._generator, self._per_image = (network, drawing, generator, per_image)
        self.drawn: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _convolve(
        self,
        func: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if id(weight) not in self._names:
            if len(self.drawn) == self._drawing.layers:
                return func(input, weight, bias, *args, **kwargs)
            if (name := self._name_of(weight)) is None:
                return func(input, weight, bias, *args, **kwargs)
            self._names[id(weight)] = name
            self.drawn[name] = self._drawing.weights(
                name, weight, len(input) if self._per_image else 1, self._generator
            )
        weights = self.drawn[self._names[id(weight)]]
        if len(weights) == 1:
            return func(input, weights[0], bias, *args, **kwargs)
        outputs = per_image_convolution(func, input, weights, *args, **kwargs)
        return outputs if bias is None else outputs + bias.to(outputs.dtype).view(-1, *[1] * (outputs.ndim - 2))

    def _name_of(self, weight: Tensor) -> str | None:
        """None for a fixed filter kept in a buffer, such as a blur."""
        for name, parameter in self._network.named_parameters():
            if parameter is weight:
                return plain_name(name)
        if any(buffer is weight for buffer in self._network.buffers()):
            return None
        raise InputError(
            f"convolution {len(self.drawn) + 1} computes its weights (as weight_norm does), so they have no law; "
            "remove that parametrisation, and fit the laws again"
        )

    def __exit__(self, error_type: Any, *rest: Any) -> None:
        super().__exit__(error_type, *rest)
        if error_type is None and len(self.drawn) < self._drawing.layers:
            raise InputError(f"layers={self._drawing.layers}, but the forward pass runs {len(self.drawn)} convolutions")


def _choose(units: int, chosen: int, count: int, generator: torch.Generator) -> Tensor:
    """(count, chosen) indices below `units`, distinct within each row."""
    if chosen == units:
        return torch.arange(units, device=generator.device).expand(count, -1)
    keys = torch.rand(count, units, generator=generator, device=generator.device)
    return keys.topk(chosen, sorted=False).indices
