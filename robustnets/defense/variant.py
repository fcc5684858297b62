"""What a draw changes. Checking it needs no torch."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from robustnets.errors import require_count
from robustnets.quantities import Checked, Number, Share, Whole, parse_number


def _layers(value: Any) -> int | tuple[int, ...]:
    listed = isinstance(value, list | tuple | range)
    for position in (value or [value]) if listed else [value]:
        require_count("a position" if listed and value else "it", position)
    return tuple(sorted(set(map(int, value)))) if listed else int(value)


def _fraction(value: object) -> float:
    if not 0 <= (fraction := parse_number(value)) <= 1:
        hint = f"; for {fraction:g}%, write {fraction / 100:g}" if 1 < fraction <= 100 else ""
        raise ValueError(f"it must be from 0 to 1{hint}")
    return fraction


class Variant(Checked):
    layers: Annotated[int | tuple[int, ...], BeforeValidator(_layers)]
    """That many first convolutions, or a list of positions from 1, in the order of the forward pass."""
    fraction: Annotated[float, BeforeValidator(_fraction)]
    """The share of each one's weights that a member redraws from their law; at least one unless it is 0."""
    biases: bool = False
    """Also redraw that share of each one's biases, which are BatchNorm's shifts where that follows."""
    rescale: bool = False
    """Scale each drawn filter's response to an image to the size of the base's."""
    weight_noise: Annotated[Number, Field(ge=0, le=100)] = 0
    """Gaussian noise on all weights of those convolutions, as a multiple of each one's standard deviation."""
    input_noise: Share = 0
    """The standard deviation of Gaussian noise on the image."""
    shift: Annotated[Whole, Field(le=1024)] = 0
    """Each member sees the image moved by up to this many pixels."""
    mirror: bool = False
    """Each member sees the image or its mirror image."""

    @property
    def positions(self) -> range | tuple[int, ...]:
        """Of the convolutions that a draw changes, if it changes any."""
        if not (self.fraction or self.weight_noise):
            return ()
        return range(1, self.layers + 1) if isinstance(self.layers, int) else self.layers

    @property
    def changes(self) -> bool:
        """Whether a member differs from the base at all."""
        return bool(self.positions or self.input_noise or self.shift or self.mirror)

    @property
    def deepest(self) -> int:
        return self.positions[-1] if self.positions else 0
