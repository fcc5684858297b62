"""The bootstrap of a network: each weight and each prediction across replicates.

Efron, "Bootstrap Methods: Another Look at the Jackknife" (1979), https://doi.org/10.1214/aos/1176344552
"""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from html import escape
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from robustnets.distribution.networks import as_list, model_among
from robustnets.errors import InputError, require_count
from robustnets.hardware import pick_device
from robustnets.storage.checkpoints import Weights
from robustnets.storage.contents import State, plain_name
from robustnets.uncertainty.agreement import unaligned_lines
from robustnets.uncertainty.matching import Matched, match
from robustnets.uncertainty.predictions import OutOfBag, Predictions, inputs_of, log_probabilities, out_of_bag
from robustnets.uncertainty.replicates import Replicate
from robustnets.uncertainty.variance import NO_CONTRAST, BesideSeeds, Crossed, Interval, contrast_of, interval

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_NEEDS_TWO = "the bootstrap measures how replicates differ, so it needs a list of two or more"


def bootstrap(
    replicates: Iterable[Weights],
    reference: Weights | None = None,
    *,
    model: nn.Module | None = None,
    seeds: Iterable[Weights] = (),
    shape: Sequence[int] | None = None,
    rescale: bool = False,
    key: str | None = None,
) -> "Bootstrap":
    """Line the replicates' units up, for standard errors and intervals of their weights and predictions.

    Args:
        replicates: two or more files, modules or state dicts of one architecture. They are read again when needed.
            One will do if it is only to be lined up with `reference`.
        reference: the trained network whose order of units they take; by default the first replicate.
        model: a module of that architecture, whose weights do not matter. It is not needed for files of our
            architectures, or if the reference or a replicate is a module.
        seeds: replicates that were trained on all the data. They serve only to split the variance.
        shape: of one input, such as (3, 20, 50), if the network takes no usual square image.
        rescale: give each filter that feeds BatchNorm the length of the reference's, which changes no output.
        key: which network to take from checkpoints that hold several, such as `model_ema`.
    """
    return Bootstrap(replicates, reference, model=model, seeds=seeds, shape=shape, rescale=rescale, key=key).matched()


class Bootstrap:
    """What `bootstrap` returns. It holds each replicate's order of units, and not its weights."""

    def __init__(
        self,
        replicates: Iterable[Weights],
        reference: Weights | None = None,
        *,
        model: nn.Module | None = None,
        seeds: Iterable[Weights] = (),
        shape: Sequence[int] | None = None,
        rescale: bool = False,
        key: str | None = None,
    ) -> None:
        listed, further = as_list(replicates), as_list(seeds, may_be_empty=True)
        if len(listed) < 2 and reference is None:
            raise InputError(_NEEDS_TWO)
        model = model_among(model, reference, *listed, *further)
        self._own = [Replicate(one, f"replicate {number}", model, key) for number, one in enumerate(listed)]
        self._all = self._own + [Replicate(one, f"seed {number}", model, key) for number, one in enumerate(further)]
        self._reference = self._own[0] if reference is None else Replicate(reference, "the reference", model, key)
        self._shape, self._rescale = shape, rescale

    def matched(self) -> "Bootstrap":
        """Do the matching now, and not when it is first needed."""
        _ = self._matched
        return self

    def __len__(self) -> int:
        return len(self._own)

    @property
    def names(self) -> list[str]:
        """Of the weights and biases."""
        return list(self._matched.agreement)

    def values(self, name: str) -> Tensor:
        """(replicates, *shape), with units lined up with the reference's. Running statistics have values too."""
        aligner = self._matched.aligner
        name = self._known(name, aligner.reference.tensors)
        scaled = aligner.wiring.scaled.items() if self._rescale else ()
        needed = [name, *(weight for weight, one in scaled if name in (one.bias, one.mean, one.variance))]
        return torch.stack([self._lined_up(n, one.tensors(needed))[name] for n, one in enumerate(self._own)])

    def mean(self, name: str) -> Tensor:
        """Of each weight, across the replicates."""
        return self._matched.moments.mean[self._known(name)].clone()

    def standard_error(self, name: str) -> Tensor:
        """Of each weight: its standard deviation across the replicates."""
        self._require_two()
        return (self._matched.moments.squares[self._known(name)] / (len(self) - 1)).sqrt()

    def interval(self, name: str, level: float = 0.95) -> Interval:
        """The two ends for each weight: the mean, and Student's t times the standard error to either side."""
        return interval(self.mean(name), self.standard_error(name), len(self), level)

    def plot(self, name: str, index: int | Sequence[int] | None = None, level: float = 0.95) -> "Figure":
        """A tensor's first weights with their intervals, or those of the unit `index`; or the one at a full index."""
        from robustnets.uncertainty.plotting import plot_weights

        name = self._known(name)
        lined_up = self._matched.agreement[name]["lined_up"]
        return plot_weights(name, self.values(name), self.interval(name, level), level, lined_up, index)

    def state_dict(self, number: int) -> State:
        """One replicate with its units lined up. It computes what it did before."""
        if not isinstance(number, Integral) or not -len(self) <= number < len(self):
            raise InputError(f"there are {len(self)} replicates, numbered from 0, and no {number!r}")
        if assumed := self._matched.aligner.wiring.assumed:
            raise InputError(f"the wiring was guessed, so a lined-up network might give other answers. {assumed}")
        return self._lined_up(number % len(self), self._own[number].network().tensors)

    def parameters(self, number: int) -> State:
        """One replicate's part of `values`, for every weight and bias."""
        return self._lined_up(number, self._all[number].tensors(self.names))

    @property
    def unaligned(self) -> dict[str, str]:
        """The tensors whose hidden units could not all be lined up, and why."""
        return dict(self._matched.aligner.wiring.unaligned)

    @property
    def notes(self) -> list[str]:
        """What was assumed, and what the standard errors mean if these are not plain bootstrap replicates."""
        notes = [assumed] if (assumed := self._matched.aligner.wiring.assumed) else []
        if repeats := len(self) - len({one.checksum for one in self._own}):
            notes.append(
                f"{repeats} of the replicates repeat{'s' * (repeats == 1)} another's weights, so the standard errors "
                "are too small. (A state dict shares its network's tensors: keep a copy.deepcopy of it.)"
            )
        kinds = Counter(one.design.kind for one in self._own if one.design)
        if len(kinds) > 1:
            counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
            notes.append(f"These are {counts} replicates together. For standard errors, pass the bootstrap ones alone.")
        elif kinds.keys() & {"seed", "subsample", "crossed"}:
            notes.append(
                f"These are {next(iter(kinds))} replicates, whose spread is not the bootstrap's standard error."
            )
        return notes

    @property
    def rows(self) -> list[dict[str, Any]]:
        """`table`, as plain data."""
        rows = []
        for name, row in self._matched.agreement.items():
            rows.append({"tensor": name} | row | {"weight": _root_mean_square(self.mean(name))})
            if len(self) > 1:
                low, high = self.interval(name)
                rows[-1]["standard_error"] = _root_mean_square(self.standard_error(name))
                rows[-1]["nonzero"] = ((low > 0) | (high < 0)).double().mean().item()
        return rows

    @property
    def table(self) -> "pandas.DataFrame":
        """By tensor: its `similarity` to the reference, that of `shuffled` networks, whether it `lined_up`, the root
        mean square of its mean `weight` and of its `standard_error`, and the share of 95% intervals that are `nonzero`.
        """
        import pandas

        return pandas.DataFrame(self.rows).set_index("tensor").astype({"similarity": float, "shuffled": float})

    @property
    def splits_variance(self) -> bool:
        """Whether these replicates can tell the data's part from the seed's."""
        return self._contrast is not None

    @cached_property
    def variance(self) -> "pandas.DataFrame":
        """By tensor: the shares of its weights' variance that come from the `data` and from the `seed`."""
        import pandas

        if self._contrast is None:
            raise InputError(NO_CONTRAST)
        contrast = self._contrast
        if isinstance(contrast, BesideSeeds):  # all were matched to the reference, which makes its group seem tight
            contrast = contrast.without(self._matched.references)
        splits = contrast.split(self.parameters)
        return pandas.DataFrame(map(asdict, splits.values()), pandas.Index(splits, name="tensor")).dropna(axis=1)

    def predict(self, images: Any, labels: Any = None, *, device: str | torch.device = "auto") -> Predictions:
        """Each replicate's probabilities for `images`: a tensor, a `Split`, a DataLoader or a Dataset."""
        self._require_two()
        images, labels = inputs_of(images, labels)
        used = self._all if isinstance(self._contrast, BesideSeeds) else self._own
        found = torch.stack([log_probabilities(one.module(), images, labels, pick_device(device)) for one in used])
        split = self._contrast.split(lambda number: {"": found[number].exp()})[""] if self._contrast else None
        return Predictions(found[: len(self)], None if labels is None else labels.cpu(), split)

    def out_of_bag(
        self,
        data: Any,
        labels: Any = None,
        *,
        resamples: Iterable[Any] | None = None,
        first: int | None = None,
        device: str | torch.device = "auto",
    ) -> OutOfBag:
        """The bagged model's accuracy on its training set, where only replicates that never saw an image judge it.

        Args:
            data: a `Dataset`, or its training images as `predict` takes them.
            resamples: for networks that robustnets did not train: the rows of `data` that each was trained on.
            first: judge only this many images.
        """
        if first is not None:
            require_count("first", first)
        return out_of_bag(self.matched()._own, data, labels, resamples, first, pick_device(device))

    def __repr__(self) -> str:
        return "\n".join([*self._remarks(), self.table.to_string(float_format="{:.3f}".format, na_rep="", max_rows=60)])

    def _repr_html_(self) -> str:
        remarks = "".join(f"<p>{escape(line)}</p>" for line in self._remarks())
        return remarks + self.table.to_html(float_format="{:.3g}".format, na_rep="")

    def _remarks(self) -> list[str]:
        return [f"{len(self)} replicate{'s' * (len(self) > 1)}.", *self.notes, *unaligned_lines(self.unaligned)]

    @cached_property
    def _matched(self) -> Matched:
        return match(self._own, self._all[len(self) :], self._reference, self._shape, self._rescale)

    @cached_property
    def _contrast(self) -> BesideSeeds | Crossed | None:
        return contrast_of([one.design for one in self.matched()._all], len(self._all) - len(self))

    def _lined_up(self, number: int, tensors: State) -> State:
        return self._matched.aligner.apply(tensors, self._matched.orders[number], self._rescale)

    def _require_two(self) -> None:
        if len(self) < 2:
            raise InputError(_NEEDS_TWO)

    def _known(self, name: str, others: Collection[str] = ()) -> str:
        for spelt in (name, plain_name(str(name))):
            if spelt in self._matched.agreement or spelt in others:
                return spelt
        nearest = difflib.get_close_matches(str(name), self.names, cutoff=0)
        raise InputError(f"the replicates have no parameter {name!r}; the nearest are {', '.join(nearest)}")


def _root_mean_square(values: Tensor) -> float:
    return values.square().mean().sqrt().item()
