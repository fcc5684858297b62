"""The settings of a random ensemble. Checking them needs no torch."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from robustnets.errors import require_count
from robustnets.quantities import Checked, Count, Number, Share, Whole, parse_number

MOST_MEMBERS = 10_000
MOST_SOURCES = 100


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


def _source(value: object) -> object:
    if len(_listed(value)) > MOST_SOURCES:
        raise ValueError(f"a defense has at most {MOST_SOURCES} sources")
    for source in _listed(value):
        if isinstance(source, type):
            raise ValueError(f"give an object, such as {source.__name__}(), and not its class")
        if not all(callable(getattr(source, method, None)) for method in ("sample", "apply")):
            raise ValueError("a source needs the methods sample(site, count, generator) and apply(values, draw)")
    return value


def _listed(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)


class DrawSettings(Checked):
    """What a draw changes."""

    layers: Annotated[int | tuple[int, ...], BeforeValidator(_layers)] = 1
    """The convolutions to change: that many first ones, or a list of positions from 1, as the forward pass runs."""
    fraction: Annotated[float, BeforeValidator(_fraction)] = 0.05
    """The share of each one's weights that a member redraws from their law. It defaults to 0 beside a source."""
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
    source: Annotated[Any, BeforeValidator(_source)] = None
    """A source of randomness, or a list of them, applied after those that the settings above switch on."""

    @model_validator(mode="before")
    @classmethod
    def _sources_replace_the_default(cls, values: Any) -> Any:
        return {"fraction": 0} | values if isinstance(values, dict) and values.get("source") is not None else values

    @property
    def given_sources(self) -> tuple[Any, ...]:
        return _listed(self.source)

    @property
    def changes(self) -> bool:
        """Whether a member differs from the base at all."""
        return any((self.fraction, self.weight_noise, self.input_noise, self.shift, self.mirror, self.given_sources))

    @property
    def needs_laws(self) -> bool:
        return bool(self.fraction) or any(getattr(source, "needs_laws", False) for source in self.given_sources)

    @property
    def deepest(self) -> int:
        """The position of the last convolution that `fraction` or `weight_noise` changes; 0 if they change none."""
        if not (self.fraction or self.weight_noise):
            return 0
        return self.layers if isinstance(self.layers, int) else self.layers[-1]


class EnsembleSettings(DrawSettings):
    """What a draw changes, and how the members answer together."""

    members: Annotated[Count, Field(le=MOST_MEMBERS)] = 10
    """How many members judge an image."""
    combine: Literal["mean", "vote"] = "mean"
    """`mean` averages the members' probabilities; `vote` counts their labels."""

    @property
    def described(self) -> dict[str, Any]:
        """As plain data, without the settings that are off and without `source`."""
        plain = self.model_dump(mode="json", include=set(EnsembleSettings.model_fields) - {"source"})
        return {name: value for name, value in plain.items() if value or name == "fraction"}
