"""Do two groups of replicates have the same laws? The network is the unit, never the single weight.

A layer's statistic, the `excess`, is half the energy distance between the groups (Székely and Rizzo, 2013,
https://doi.org/10.1016/j.jspi.2013.03.018), with the Wasserstein-1 distance between two networks' weights as its
metric. A permutation test looks for a difference, and a jackknife interval tests for equivalence.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from robustnets.distribution.networks import as_list, each_network
from robustnets.distribution.summary import Floats, sorted_values
from robustnets.errors import InputError
from robustnets.storage.checkpoints import Weights

if TYPE_CHECKING:
    import pandas

MARGIN = 0.1
"""Groups are equivalent in a layer when their excess distance is surely below this share of its spread."""
EQUIVALENT, DIFFERENT, UNDECIDED = "equivalent", "different", "too few replicates to tell"
DESCRIBED = "described, not tested"

_LEVEL = 0.05  # of the tests, and of the intervals
_CELLS = 256  # of a quantile function
_PERMUTATIONS = 9_999  # with the true split, p-values are multiples of 0.0001


@dataclass(frozen=True)
class Comparison:
    """Distances are Wasserstein-1 between two networks' weights, in units of the layer's standard deviation."""

    sizes: Sequence[int]
    """How many networks each group has."""
    p_value: float | None
    """For the whole network, by the maximum statistic over layers. None if the groups cannot be tested."""
    conclusion: str
    """For the whole network, in words, such as `equivalent` or `different`."""
    rows: list[dict[str, Any]]
    """The rows of `table`, one for each tensor."""
    ratio: float | None = None
    """How far the first group's laws lie from the second's, in units of how far the second's lie from each other.

    Each tensor has a ratio of mean distances between networks, and this is their geometric mean. It is 1 for groups
    that are alike, whatever their sizes. None if the second group is one network, or the groups are paired.
    """
    ratio_log_error: float | None = None
    """The jackknife standard error of its logarithm, given three networks in each group."""

    def ratio_interval(self, level: float = 1 - _LEVEL) -> tuple[float, float]:
        """The interval of `ratio` at that level of confidence; from 0 to infinity with too few networks."""
        if self.ratio is None or self.ratio_log_error is None:
            return 0.0, math.inf
        factor = math.exp(special.stdtrit(min(self.sizes) - 1, (1 + level) / 2) * self.ratio_log_error)
        return self.ratio / factor, self.ratio * factor

    def ratio_text(self, level: float = 1 - _LEVEL) -> str:
        """`ratio` with any interval; empty if there is none."""
        low, high = self.ratio_interval(level)
        interval = f" [{low:.2f}, {high:.2f}]" if math.isfinite(high) else ""
        return f"{self.ratio:.2f}{interval}" if self.ratio else ""

    @property
    def table(self) -> "pandas.DataFrame":
        """By layer: the mean distance `between` the groups and within each, the `excess` of the first over the
        others with its 95% interval, a `p_value` corrected for the number of layers, and a `conclusion`."""
        import pandas

        return pandas.DataFrame(self.rows).set_index("tensor")

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.table!r}"

    def _repr_html_(self) -> str:
        return f"<p><b>{self._headline()}</b></p>{self.table.to_html(float_format='{:.3g}'.format)}"

    def _headline(self) -> str:
        test = "" if self.p_value is None else f", p = {self.p_value:.3g}"
        size = f"; distance ratio {self.ratio_text()}" if self.ratio else ""
        return f"{self.sizes[0]} against {self.sizes[1]} networks: {self.conclusion}{test}{size}"


def compare(
    group_a: Iterable[Weights], group_b: Iterable[Weights], *, paired: bool = False, key: str | None = None
) -> Comparison:
    """Compare the laws of two groups of networks, layer by layer.

    Networks that share an initialisation are not exchangeable, so they are described and not tested. Our
    files say when they do; for others, pass `paired=True`. `key` chooses among several networks in a checkpoint.
    """
    from scipy.spatial.distance import cdist

    first, second = as_list(group_a), as_list(group_b)
    curves, dimensions, starts = _quantile_curves([*first, *second], key)
    paired = paired or len(set(starts)) < len(starts)
    distances = np.stack([cdist(curve, curve, "cityblock") / _CELLS for curve in curves.values()])
    in_a = np.arange(distances.shape[1]) < len(first)

    between, within_a, within_b = (part[:, 0] for part in _mean_distances(distances, in_a[None]))
    excess = between - (within_a + within_b) / 2
    fewest = min(len(first), len(second))
    nothing = np.full(len(excess), np.nan)
    error = _jackknife_error(_excess, distances, in_a) if fewest > 2 and not paired else nothing
    reach = special.stdtrit(fewest - 1, 1 - _LEVEL / 2) * error
    p_values = _permutation_p(distances, in_a) if fewest > 1 and not paired else nothing

    columns = {
        "between": between,
        "within_a": within_a,
        "within_b": within_b,
        "excess": excess,
        "low": excess - reach,
        "high": excess + reach,
        "p_value": p_values,
    }
    found = np.select(
        [np.full(len(excess), paired), excess + reach < MARGIN, p_values <= _LEVEL],
        [DESCRIBED, EQUIVALENT, DIFFERENT],
        UNDECIDED,
    ).tolist()
    rows = [
        {"tensor": name, "dimensions": dimensions[name]}
        | {key: None if math.isnan(column[i]) else float(column[i]) for key, column in columns.items()}
        | {"conclusion": found[i]}
        for i, name in enumerate(curves)
    ]
    conclusion = next(kind for kind in (DESCRIBED, DIFFERENT, UNDECIDED, EQUIVALENT) if kind in found)
    p_value = None if math.isnan(p_values[0]) else float(p_values.min())
    size = (None, None) if paired else _ratio(distances, in_a)
    return Comparison((len(first), len(second)), p_value, conclusion, rows, *size)


def split_variance(grid: Sequence[Sequence[Weights]]) -> list[dict[str, Any]]:
    """For `grid[resample][seed]`, the shares of each layer's variation in law that are due to the resample,
    to the seed, and to the rest (a two-way analysis of variance of the quantile curves)."""
    resamples, seeds = len(grid), len(grid[0])
    if min(resamples, seeds) < 2 or any(len(row) != seeds for row in grid):
        raise InputError("a crossed design needs every one of at least two resamples with every one of two seeds")
    rows = []
    for name, curve in _quantile_curves([network for row in grid for network in row])[0].items():
        cells = curve.reshape(resamples, seeds, -1) - curve.mean(0)
        by_resample, by_seed = cells.mean(1, keepdims=True), cells.mean(0, keepdims=True)
        rest = np.square(cells - by_resample - by_seed).sum() / (resamples - 1) / (seeds - 1)
        parts = {
            "resample": max(np.square(by_resample).sum() / (resamples - 1) - rest / seeds, 0),
            "seed": max(np.square(by_seed).sum() / (seeds - 1) - rest / resamples, 0),
            "rest": rest,
        }
        rows.append({"tensor": name} | {key: float(part / (sum(parts.values()) or 1)) for key, part in parts.items()})
    return rows


def _quantile_curves(
    replicates: list[Weights], key: str | None = None
) -> tuple[dict[str, Floats], dict[str, int], list[int]]:
    """For each tensor, (networks, cells): the mean of each network's quantile function over equal cells, in
    units of the pooled standard deviation. Also its dimensions, and the initialisation seeds that the files record."""
    curves: dict[str, list[Floats]] = {}
    dimensions, starts = {}, []
    for network in each_network(replicates, key):
        if network.record and "init_seed" in network.record.result:
            starts.append(network.record.result["init_seed"])
        for name, tensor in network.parameters.items():
            values, dimensions[name] = sorted_values(tensor), tensor.ndim
            cuts = np.linspace(0, len(values), _CELLS + 1)
            whole = np.minimum(cuts.astype(int), len(values) - 1)
            sums = np.where(np.diff(whole) > 0, np.add.reduceat(values, whole, dtype=np.float64)[:-1], 0)
            cells = (sums + np.diff((cuts - whole) * values[whole])) * _CELLS / len(values)
            curves.setdefault(name, []).append(cells)
    stacked = {name: np.stack(held) for name, held in curves.items()}
    # The floor keeps rounding in a constant tensor from counting as its spread.
    return ({name: c / (max(c.std(), 1e-6 * abs(c.mean())) or 1) for name, c in stacked.items()}, dimensions, starts)


def _mean_distances(
    distances: Floats, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_] | None = None
) -> tuple[Floats, Floats, Floats]:
    """Between, within a and within b, each (layers, splits), from (layers, n, n) and (splits, n)."""
    a, b = in_a.astype(float), (~in_a if in_b is None else in_b).astype(float)
    size_a, size_b = a.sum(1), b.sum(1)
    sums = np.array(
        [[((to_a := a @ layer) * b).sum(1), (to_a * a).sum(1), (b @ layer * b).sum(1)] for layer in distances]
    )
    with np.errstate(invalid="ignore"):  # a group of one has no distance within it
        return (
            sums[:, 0] / (size_a * size_b),
            sums[:, 1] / (size_a * (size_a - 1)),
            sums[:, 2] / (size_b * (size_b - 1)),
        )


def _excess(distances: Floats, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_] | None = None) -> Floats:
    between, within_a, within_b = _mean_distances(distances, in_a, in_b)
    return between - (within_a + within_b) / 2


def _ratio(distances: Floats, in_a: NDArray[np.bool_]) -> tuple[float | None, float | None]:
    """`Comparison.ratio` and the standard error of its logarithm."""

    def logarithm(distances: Floats, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_]) -> Floats:
        between, _, within = _mean_distances(distances, in_a, in_b)
        return np.log(between / within).mean(0, keepdims=True)

    # A tensor that two networks have in common, such as a frozen one, gives no unit to measure by.
    varying = distances[(distances[:, ~np.eye(len(in_a), dtype=bool)] > 0).all(1)]
    if not len(varying) or (~in_a).sum() < 2:
        return None, None
    error = _jackknife_error(logarithm, varying, in_a).item() if min(in_a.sum(), (~in_a).sum()) > 2 else None
    return math.exp(logarithm(varying, in_a[None], ~in_a[None]).item()), error


def _jackknife_error(statistic: Callable[..., Floats], distances: Floats, in_a: NDArray[np.bool_]) -> Floats:
    """The standard error of each row of `statistic`, from leaving out one network at a time."""
    kept = ~np.eye(len(in_a), dtype=bool)
    without = statistic(distances, kept & in_a, kept & ~in_a)
    return np.sqrt(sum((group.sum() - 1) * without[:, group].var(1) for group in (in_a, ~in_a)))


def _permutation_p(distances: Floats, in_a: NDArray[np.bool_]) -> Floats:
    """Each layer's p-value against the maximum over layers; exact for few networks.

    This is Westfall and Young's max-T, which holds the family-wise error rate (see Nichols and Holmes, 2002,
    https://doi.org/10.1002/hbm.1058).
    """
    total, size = len(in_a), int(in_a.sum())
    if math.comb(total, size) <= _PERMUTATIONS:
        splits = np.array([np.isin(np.arange(total), chosen) for chosen in combinations(range(total), size)])
    else:
        splits = np.vstack([in_a, np.random.default_rng(0).permuted(np.tile(in_a, (_PERMUTATIONS, 1)), axis=1)])
    excess = _excess(distances, splits)  # the true split is the first
    standard = excess / np.maximum(excess.std(1, keepdims=True), 1e-9)
    return (standard.max(0) >= standard[:, :1] - 1e-6).mean(1)
