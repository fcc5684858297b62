"""Some weights replaced from their law."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from robustnets.defense.settings import DrawSettings
from robustnets.defense.sources.protocol import Site, check_fields


@dataclass(frozen=True)
class RedrawnWeights:
    """A `fraction` of each convolution's weights, and at least one, gets new values from its law.

    Sullivan, "A Graybox Defense Through Bootstrapping Deep Neural Network", 2022.
    https://doi.org/10.25394/pgs.21542988
    """

    fraction: float = DrawSettings().fraction
    """The share of a convolution's weights that a member redraws."""
    layers: int | Sequence[int] = DrawSettings().layers
    """That many first convolutions, or a list of their positions from 1."""
    biases: bool = False
    """Whether that share of their biases is redrawn too."""
    needs_laws: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self, fraction="fraction", layers="layers", biases="biases")

    def sample(self, site: Site, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Which units (weights, or filters under a filter law) each member redraws, and their new values."""
        units = math.prod(site.shape) // site.law.unit
        chosen = choose(units, max(1, round(self.fraction * units)) if self.fraction else 0, count, generator)
        return chosen, site.law.draw(chosen, generator)

    def apply(self, values: Tensor, draw: tuple[Tensor, Tensor]) -> Tensor:
        """Each member's weights, with the chosen ones replaced."""
        chosen, new = draw
        by_unit = values.reshape(values.shape[0], -1, new.shape[2])
        return by_unit.scatter(1, chosen[..., None].expand_as(new), new.to(values.dtype)).view_as(values)


def choose(units: int, chosen: int, count: int, generator: torch.Generator) -> Tensor:
    """(count, chosen) indices below `units`, distinct within each row."""
    device = generator.device
    if chosen == units:
        return torch.arange(units, device=device).expand(count, -1)
    tries = 2 * chosen + 16  # so many that too few distinct ones is as good as impossible
    if count == 1 or 4 * tries > units:
        return torch.rand(count, units, generator=generator, device=device).topk(chosen, sorted=False).indices
    # The first distinct ones of a few tries. With a key for every unit, serving takes up to three times as long.
    tried = torch.randint(units, (count, tries), generator=generator, device=device)
    ordered, order = _stably_sorted(tried)
    order[:, 1:] += tries * (ordered[:, 1:] == ordered[:, :-1])
    return torch.as_tensor(ordered).gather(1, torch.as_tensor(order).topk(chosen, largest=False, sorted=False).indices)


def _stably_sorted(rows: Tensor) -> tuple[Any, Any]:
    """Each row's values in order, and their places. On a CPU they are NumPy's, which sorts twenty times as fast."""
    if not rows.is_cpu or torch._C._are_functorch_transforms_active():  # whose tensors NumPy cannot read
        return rows.sort(stable=True)
    bits = rows.shape[1].bit_length()
    keys = np.sort((rows.numpy() << bits) + np.arange(rows.shape[1]))
    return keys >> bits, keys & (2**bits - 1)
