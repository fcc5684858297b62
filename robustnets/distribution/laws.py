"""Laws: what a parameter tensor's values look like across replicates.

From bootstrap replicates, these are the bootstrap distributions of Sullivan, 2022, https://doi.org/10.25394/pgs.21542988.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from robustnets.distribution import families, flexible
from robustnets.distribution.families import Constant, Family, Noise
from robustnets.distribution.summary import Floats
from robustnets.errors import InputError, require_choice
from robustnets.quantities import Checked, Number, Whole
from robustnets.storage.checkpoints import LAW_PREFIX
from robustnets.storage.records import Record, read_record, write_record

if TYPE_CHECKING:
    import pandas

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        families.Normal,
        families.Laplace,
        families.StudentT,
        families.GeneralisedNormal,
        families.JohnsonSU,
        flexible.Mixture,
        flexible.Empirical,
    )
}
_STORED_FAMILIES = FAMILIES | {Constant.name: Constant}
_CHECKERS = {name: TypeAdapter(family) for name, family in _STORED_FAMILIES.items()}
_PARTS = ("centre", "scale", "factor")  # the tensors of a centred law


@dataclass(frozen=True)
class LayerLaw:
    """One distribution for all the weights of a tensor: a slab from one family, and a spike at zero if some died."""

    live: Family
    shape: tuple[int, ...]
    """Of the tensor that it was fitted to."""
    dead: float = 0.0
    """The share of dead weights, which are taken as uniform within `dead_width` of zero."""
    dead_width: float = 0.0
    evidence: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Moments, every family's score, intervals, the quality of the fit, and points to plot."""

    unit = 1
    """How many weights are drawn together."""

    @property
    def family(self) -> str:
        """The name of the family that was chosen, such as `student_t`."""
        return self.live.name

    @property
    def parameters(self) -> dict[str, Any]:
        """The family's fitted parameters, named as in `scipy.stats`."""
        return asdict(self.live)

    def sample(self, shape: Sequence[int] | int, generator: torch.Generator | None = None) -> Tensor:
        """Independent float32 values, on the generator's device."""
        noise = Noise(_as_shape(shape), generator)
        values = self.live.sample(noise)
        return values.masked_fill_(noise.uniform() < self.dead, 0) if self.dead else values

    def draw(self, units: Tensor, generator: torch.Generator) -> Tensor:
        """New values (..., unit) for the weights with these flat indices."""
        return self.sample((*units.shape, 1), generator)

    def log_prob(self, values: Tensor) -> Tensor:
        """The log density of each value."""
        values = torch.as_tensor(values)
        density = torch.as_tensor(self.log_pdf(values.detach().cpu().double().numpy()))
        return density.to(values.device, torch.promote_types(values.dtype, torch.float32))

    def log_pdf(self, x: Floats) -> Floats:
        live = self.live.log_pdf(x) + math.log1p(-self.dead)
        if not self.dead:
            return live
        return np.where(
            np.abs(x) <= self.dead_width, np.logaddexp(live, math.log(self.dead / 2 / self.dead_width)), live
        )

    def cdf(self, x: Floats) -> Floats:
        """The distribution function, at an array of values."""
        spike = self.dead * np.clip(x / self.dead_width / 2 + 0.5, 0, 1) if self.dead else 0
        return (1 - self.dead) * self.live.cdf(x) + spike


@dataclass(frozen=True, eq=False)
class CentredLaw:
    """A normal around each weight of one network, independent or correlated inside each filter."""

    centre: Tensor = field(repr=False)
    """The reference network's weights."""
    scale: Tensor = field(repr=False)
    """Each weight's standard deviation, or each filter's; it broadcasts to `centre`."""
    factor: Tensor | None = field(repr=False, default=None)
    """The Cholesky factor of the covariance, over `scale` squared, in each block of a filter's weights."""
    evidence: dict[str, Any] = field(default_factory=dict)
    """Figures about the fit, for tables and reports."""
    _placed: dict[torch.device, list[Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def family(self) -> str:
        """`normal` for a law of single weights, and `multivariate_normal` for one of filters."""
        return "normal" if self.factor is None else "multivariate_normal"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tensor that it was fitted to."""
        return tuple(self.centre.shape)

    @property
    def unit(self) -> int:
        return 1 if self.factor is None else self.centre[0].numel()

    def sample(self, shape: Sequence[int] | int, generator: torch.Generator | None = None) -> Tensor:
        """Whole tensors. `shape` is the tensor's own, after any batch dimensions, or those dimensions alone."""
        shape = _as_shape(shape)
        batch = shape[: len(shape) - len(self.shape)] if shape[len(shape) - len(self.shape) :] == self.shape else shape
        units = torch.arange(self.centre.numel() // self.unit, device=Noise((), generator).device)
        return self.draw(units.expand(*batch, -1), generator).view(*batch, *self.shape)

    def draw(self, units: Tensor, generator: torch.Generator | None) -> Tensor:
        """New values (..., unit) for the weights, or the filters, with these flat indices."""
        noise = Noise((*units.shape, self.unit), generator).normal()
        if noise.device not in self._placed:  # a copy to a GPU waits for it
            parts = (self.centre, self.scale, self.factor)
            self._placed[noise.device] = [None if part is None else part.to(noise.device) for part in parts]
        centre, scale, factor = self._placed[noise.device]
        if factor is not None:
            noise = (noise.view(-1, len(factor)) @ factor.T).view_as(noise)
        return centre.reshape(-1, self.unit)[units] + scale.view(-1, 1)[units] * noise

    def log_prob(self, values: Tensor) -> Tensor:
        """Each weight's log density, given those before it in its filter; they sum to the joint log density."""
        scale = self.scale.to(values.device)
        standard = (values - self.centre.to(values.device)) / scale
        if self.factor is None:
            surprise = standard**2 / 2
        else:
            factor = self.factor.to(standard)
            white = standard.reshape(-1, len(factor)) @ factor.inverse().T
            surprise = (white**2 / 2 + factor.diagonal().log()).view_as(standard)
        return -surprise - scale.log() - math.log(2 * math.pi) / 2


Law = LayerLaw | CentredLaw


class Laws(Mapping[str, Law]):
    """A law for each parameter tensor, by the tensor's name."""

    def __init__(self, laws: Mapping[str, Law]) -> None:
        self._laws = dict(laws)

    def __getitem__(self, name: str) -> Law:
        return self._laws[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._laws)

    def __len__(self) -> int:
        return len(self._laws)

    @property
    def table(self) -> "pandas.DataFrame":
        """A row for each tensor: its family, moments, and quality of fit."""
        import pandas

        rows = [
            {"tensor": name, "shape": law.shape, "family": law.family}
            | {key: value for key, value in law.evidence.items() if isinstance(value, int | float | str)}
            | {key: getattr(law, key) for key in ("dead", "parameters") if isinstance(law, LayerLaw)}
            for name, law in self.items()
        ]
        return pandas.DataFrame(rows).set_index("tensor")

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.drop(columns="parameters", errors="ignore").to_html(float_format="{:.3g}".format)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `load_laws`."""
        described, tensors = self.to_stored()
        self.from_stored(described, tensors)  # refuse now what could not be loaded
        write_record(Path(file), Record("laws", {"laws": described}), tensors)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Plain data, and the tensors of centred laws."""
        described: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        for name, law in self.items():
            described[name] = {"family": law.family, "evidence": law.evidence}
            if isinstance(law, LayerLaw):
                described[name] |= {key: getattr(law, key) for key in ("parameters", "shape", "dead", "dead_width")}
            else:
                parts = {part: getattr(law, part) for part in _PARTS}
                tensors |= {f"{LAW_PREFIX}{part}/{name}": value for part, value in parts.items() if value is not None}
        return described, tensors

    @classmethod
    def from_stored(cls, described: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Laws":
        """The laws that `to_stored` described, each checked as a setting is."""
        if not isinstance(described, Mapping):
            raise InputError("the file's laws must be a mapping from tensors' names")
        laws: dict[str, Law] = {}
        for name, law in described.items():
            stored = _StoredLaw.parse(law, f"law[{name}]")
            laws[name] = stored.centred(name, tensors) if stored.parameters is None else stored.layer(name)
        return cls(laws)


class _StoredLaw(Checked):
    """A law as format 1 describes it. One without `parameters` is centred, and lies in the file's tensors."""

    family: str
    evidence: dict[str, Any]
    parameters: dict[str, Any] | None = None
    shape: tuple[Whole, ...] = ()
    dead: Annotated[Number, Field(ge=0, lt=1)] = 0
    dead_width: Annotated[Number, Field(ge=0)] = 0

    def layer(self, name: str) -> LayerLaw:
        require_choice(f"law[{name}].family", self.family, _CHECKERS)
        try:
            live = _CHECKERS[self.family].validate_python(self.parameters)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"law[{name}].{fault['loc'][0]}: {fault['msg'].replace('Input should', 'it must')}"
            ) from None
        if not live.consistent or (self.dead and not self.dead_width):
            raise InputError(f"law[{name}] has parameters that do not fit each other")
        return LayerLaw(live, self.shape, self.dead, self.dead_width, self.evidence)

    def centred(self, name: str, tensors: Mapping[str, Tensor]) -> CentredLaw:
        centre, scale, factor = parts = [tensors.get(f"{LAW_PREFIX}{part}/{name}") for part in _PARTS]
        if centre is None or scale is None or (factor is None) != (self.family == "normal"):
            raise InputError(f"law[{name}] lacks its parameters or its tensors")
        if not all(part is None or (part.dtype == torch.float32 and part.isfinite().all()) for part in parts):
            raise InputError(f"law[{name}] must have finite float32 tensors")
        if factor is None:
            fits = scale.shape == centre.shape
        else:
            square = factor.ndim == 2 and len(factor) == factor.shape[1] > 0 and bool((factor.diagonal() > 0).all())
            by_filter = centre.ndim > 1 and scale.shape == (len(centre), *[1] * (centre.ndim - 1))
            fits = square and by_filter and math.prod(centre.shape[1:]) % len(factor) == 0
        if not fits or (scale <= 0).any():
            raise InputError(f"law[{name}] must have a positive scale, and shapes that fit its centre")
        return CentredLaw(centre, scale, factor, self.evidence)


def load_laws(file: str | os.PathLike[str]) -> Laws:
    """The laws in a file from `Laws.save`, `robustnets fit` or `robustnets defend`."""
    record, tensors = read_record(Path(file))
    if "laws" not in record.result:
        raise InputError(f"{file} holds a {record.kind}, which has no laws")
    return Laws.from_stored(record.result["laws"], tensors)


def _as_shape(shape: Sequence[int] | int) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)
