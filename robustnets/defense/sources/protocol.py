"""What a source of randomness is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from robustnets.defense.settings import DrawSettings
from robustnets.distribution.laws import Law
from robustnets.errors import InputError

Draw = Tensor | tuple[Tensor, ...]
"""What a source samples: one tensor or several, each with a row for each member."""


@dataclass(frozen=True, eq=False)
class Site:
    """The tensor that a source changes: an image, or a parameter of the base."""

    name: str
    """The parameter's; empty for an image."""
    tensor: Tensor
    """The parameter; or an image, of which only the shape and type may matter."""
    laws: Mapping[str, Law] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def law(self) -> Law:
        """The parameter's law, for a source that sets `needs_laws`."""
        if self.name not in self.laws:
            raise InputError(f"there is no law for {self.name}; fit the laws to replicates of this architecture")
        return self.laws[self.name]


class Source(Protocol):
    """One way in which a member differs from the base.

    Sampling and applying are apart, so that a draw can be kept (`freeze`) or left unused (`predict`).

    A source changes the image, unless it has the attribute `layers`: a count of first convolutions, or their positions
    from 1. It then changes each one's weights, and with `biases = True` its biases too. With `needs_laws = True` it
    may read `site.law`.
    """

    def sample(self, site: Site, count: int, generator: torch.Generator) -> Draw:
        """`count` independent draws, made with `generator` alone and on its device."""

    def apply(self, values: Tensor, draw: Any) -> Tensor:
        """`values` (N, *site.shape), each changed by its row of `draw`. Not random, and not in place."""


def check_fields(source: Source, **settings: str) -> None:
    """Check and convert each named field of a frozen source as the setting that it stands for."""
    checked = DrawSettings.parse({setting: getattr(source, name) for name, setting in settings.items()})
    vars(source).update({name: getattr(checked, setting) for name, setting in settings.items()})


@torch.no_grad()
def check_behaviour(source: Source, site: Site) -> None:
    """Refuse a source that breaks the protocol, as seeds and frozen ensembles would then mean nothing."""
    name, count = type(source).__name__, 5  # a count that is seldom a tensor's own first side
    draw, again = (source.sample(site, count, torch.Generator(site.tensor.device)) for _ in range(2))
    if not all(isinstance(part, Tensor) and part.shape[:1] == (count,) for part in parts(draw)):
        raise InputError(f"{name}.sample must return a tensor, or a tuple of them, with `count` rows")
    if not all(map(torch.equal, parts(draw), parts(again))):
        raise InputError(f"{name}.sample must draw from the generator that it is given: pass generator=generator")
    values = torch.rand(count, *site.shape, generator=torch.Generator()).to(site.tensor)
    given = values.clone()
    changed = source.apply(given, draw)
    if not isinstance(changed, Tensor) or changed.shape != values.shape or not torch.equal(given, values):
        raise InputError(f"{name}.apply must return a new tensor of the shape that it is given, {tuple(values.shape)}")
    if not changed.isfinite().all() or not torch.allclose(changed, source.apply(given, draw)):
        raise InputError(f"{name}.apply must give finite values, and the same ones for the same draw")


def parts(draw: Draw) -> tuple[Tensor, ...]:
    return draw if isinstance(draw, tuple) else (draw,)
