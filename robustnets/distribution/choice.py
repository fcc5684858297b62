"""Model selection: choosing a tensor's family, and saying how well it fits.

Several replicates are judged by cross-validation, with whole networks held out. One is judged by the Bayesian
information criterion, BIC (Schwarz, 1978, https://doi.org/10.1214/aos/1176344136).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from robustnets.distribution.families import Constant, Family, Normal
from robustnets.distribution.laws import FAMILIES, LayerLaw
from robustnets.distribution.summary import Floats, Summary, merge

NEGLIGIBLE = 1e-3
"""Nats a weight. A family within this of the best wins if it has fewer parameters."""

_DEAD_BELOW = 1e-4  # of the 99th percentile of the weights' sizes
_DEAD_SHARE = 0.005  # a normal has 0.0002 of its weights that near zero
_LEAST_DEAD = 3  # fewer are no spike
_VALUES_PER_PARAMETER = 5  # a family is not tried on fewer
_CHANCE_NATS = 3  # held-out likelihoods of nested families differ by this much in all, by chance alone
# Tied values make some fits collapse onto them, with a boundless likelihood and absurd tails. A fit has collapsed if
# its scale is below this share of the spread, or if it has this much mass over so many ranges from the mean.
_COLLAPSED_SCALE, _STRAY_MASS, _STRAY_RANGES = 1e-7, 1e-5, 1e3
_MOST_BINS, _QQ_POINTS = 48, 41  # of the plots


def choose_law(folds: Sequence[Summary], shape: tuple[int, ...], family: str = "auto") -> LayerLaw:
    """The law of one tensor. Each fold summarises it in other replicates; a single fold is judged by BIC."""
    whole = merge(folds)
    dead_below = _dead_limit(whole)
    is_dead = np.abs(whole.values) < dead_below
    alive = whole.where(~is_dead)
    live_folds = [fold.where(np.abs(fold.values) >= dead_below) for fold in folds]
    live_folds = [fold for fold in live_folds if fold.size]
    rests = [merge(live_folds[:i] + live_folds[i + 1 :]) for i in range(len(live_folds))] if len(live_folds) > 1 else []
    if any(rest.constant for rest in rests):
        rests = []

    evidence: dict[str, Any] = {"values": round(whole.size), **whole.moments()}
    if alive.constant:
        live: Family = Constant.fit(alive)
    else:
        fits = _candidates(alive, family)
        refits = {name: [FAMILIES[name].fit(rest) for rest in rests] for name in fits}
        scores = {name: _scores(fit, refits[name], alive, live_folds) for name, fit in fits.items()}
        live = fits[_simplest_of_best(fits, scores, alive.size)]
        evidence |= {
            "criterion": "held-out likelihood" if rests else "BIC",
            "scores": {name: float(score.mean()) for name, score in scores.items()},
            "intervals": _intervals(live, refits[live.name]),
        }
    law = LayerLaw(live, shape)
    if (dead := np.abs(whole.values[is_dead])).size:
        width = max(2 * float(dead.max()), 1e-12 * float(np.abs(alive.values).max()))
        law = replace(law, dead=1 - alive.size / whole.size, dead_width=width)
    return replace(law, evidence=evidence | _quality(law, whole))


def _dead_limit(whole: Summary) -> float:
    """The size below which weights form a spike at zero, which no family fits with the rest; or 0."""
    sizes = np.abs(whole.values)
    limit = _DEAD_BELOW * (np.abs(whole.quantile([0.005, 0.995])).max() or sizes.max())
    dead = whole.counts[sizes < limit].sum()
    return float(limit) if dead >= max(_LEAST_DEAD, _DEAD_SHARE * whole.size) else 0.0


def _candidates(alive: Summary, family: str) -> dict[str, Family]:
    if family != "auto":
        return {family: FAMILIES[family].fit(alive)}
    fits = [kind.fit(alive) for kind in FAMILIES.values()]
    ends = alive.mean + np.array([-_STRAY_RANGES, _STRAY_RANGES]) * (alive.values[-1] - alive.values[0])
    return {
        fit.name: fit
        for fit in fits
        if isinstance(fit, Normal)
        or (
            fit.free_parameters * _VALUES_PER_PARAMETER <= alive.size
            and getattr(fit, "scale", math.inf) > _COLLAPSED_SCALE * alive.std
            and np.diff(fit.cdf(ends))[0] > 1 - _STRAY_MASS
        )
    }


def _scores(fit: Family, refits: Sequence[Family], alive: Summary, folds: Sequence[Summary]) -> Floats:
    """Nats a weight: on each fold under the fit without it, or else in-sample less BIC's penalty."""
    if refits:
        return np.array([fold.shares @ refit.log_pdf(fold.values) for fold, refit in zip(folds, refits, strict=True)])
    penalty = fit.free_parameters * math.log(alive.size) / 2 / alive.size
    return np.array([alive.shares @ fit.log_pdf(alive.values) - penalty])


def _simplest_of_best(fits: dict[str, Family], scores: dict[str, Floats], size: float) -> str:
    best = max(scores.values(), key=np.mean)
    slack = max(NEGLIGIBLE, _CHANCE_NATS / size if len(best) > 1 else 0)
    close = [name for name in fits if (best - scores[name]).mean() <= slack]
    return min(close, key=lambda name: (fits[name].free_parameters, -scores[name].mean()))


def _intervals(fit: Family, refits: Sequence[Family]) -> dict[str, Any]:
    """95% jackknife intervals over replicates, as [low, high]; of lists, for a parameter that is one."""
    intervals = {}
    for name, value in vars(fit).items():
        others = [getattr(refit, name) for refit in refits]
        if not others or name == "ranks" or any(np.shape(other) != np.shape(value) for other in others):
            continue
        positive = name in ("scale", "scales", "df", "beta", "b", "shares", "tails")
        there, back = (np.log, np.exp) if positive else (np.asarray, np.asarray)
        error = np.sqrt((len(others) - 1) * there(others).var(0))
        reach = special.stdtrit(len(others) - 1, 0.975) * error
        reach = np.minimum(reach, 50) if positive else reach  # so that exp stays finite
        high = back(there(value) + reach)
        intervals[name] = [
            back(there(value) - reach).tolist(),
            (np.minimum(high, 1) if name == "shares" else high).tolist(),
        ]
    return intervals


def _quality(law: LayerLaw, whole: Summary) -> dict[str, Any]:
    """The Kolmogorov-Smirnov distance to the weights, and the points of a histogram and a Q-Q plot."""
    if whole.constant:
        return {"ks": 0.0}
    values, first = np.unique(whole.values, return_index=True)
    shares = np.add.reduceat(whole.shares, first)
    outside = np.abs(values) > law.dead_width
    gaps = np.abs(law.cdf(values) - (shares.cumsum() - shares / 2))[outside]

    low, high = whole.quantile([0.001, 0.999])
    low, high = (values[0], values[-1]) if low == high else (low, high)
    bins = int(np.clip(math.sqrt(whole.size), 5, _MOST_BINS))
    edges = np.linspace(low - (high - low) / 100, high + (high - low) / 100, bins + 1)
    exact = whole.counts.max() == whole.counts.min() == 1
    below = (
        np.searchsorted(whole.values, edges) / whole.size
        if exact
        else np.interp(edges, whole.values, whole.ranks, 0, 1)
    )
    fine = np.linspace(edges[0], edges[-1], 2 * _MOST_BINS + 1)

    ranks = special.ndtr(np.linspace(-1, 1, _QQ_POINTS) * min(-special.ndtri(0.5 / whole.size), 4.5))
    grid = whole.mean + whole.std * np.sinh(np.linspace(-6, 6, 2001)) / 4
    points = {
        "edges": edges,
        "density": np.diff(below) / np.diff(edges),
        "law_density": np.diff(law.cdf(fine)) / np.diff(fine),
        "quantiles": whole.quantile(ranks),
        "law_quantiles": np.interp(ranks, law.cdf(grid), grid),
    }
    return {"ks": float(gaps.max()), "plot": {name: [float(f"{x:.6g}") for x in xs] for name, xs in points.items()}}
