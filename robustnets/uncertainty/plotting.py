"""Weights and predictions across replicates, as figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from robustnets.errors import InputError
from robustnets.evaluation.plotting import NotebookFigure
from robustnets.uncertainty.agreement import CANNOT, PARTLY, POORLY
from robustnets.uncertainty.predictions import Predictions
from robustnets.uncertainty.variance import Interval

_BLUE, _GREY, _ORANGE = "#0072B2", "#888888", "#D55E00"
_MOST_WEIGHTS = 32  # side by side
_MOST_CLASSES = 10
_IMAGES = 4
_CAUTIONS = {
    PARTLY: "This layer lined up only partly.",
    POORLY: "This layer hardly lined up better than shuffled ones: these are not the same weights.",
    CANNOT: "This layer cannot be lined up: these are not the same weights.",
}


def plot_weights(
    name: str, values: Tensor, ends: Interval, level: float, lined_up: str, index: int | Sequence[int] | None
) -> Figure:
    shape = values.shape[1:]
    where = () if index is None else tuple(np.atleast_1d(index).tolist())
    try:
        chosen = torch.arange(shape.numel()).view(shape)[where].flatten()
    except (IndexError, TypeError):
        raise InputError(f"{name} has the shape {tuple(shape)}, and no index {index}") from None
    shown = chosen[:_MOST_WEIGHTS]
    drawn, low, high = (one.float().reshape(-1, shape.numel())[:, shown].numpy() for one in (values, *ends))
    figure = NotebookFigure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    if len(shown) == 1:
        axes.hist(drawn[:, 0], "auto", color=_GREY, edgecolor="white", label="replicates")
        axes.axvspan(low.item(), high.item(), color=_BLUE, alpha=0.15, zorder=0, label=f"{100 * level:g}% interval")
        axes.axvline(drawn.mean(), color=_BLUE, label="mean")
        axes.set(xlabel="value", ylabel="replicates")
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    else:
        _strips(axes, drawn, low[0], high[0], level)
        places = [",".join(map(str, np.unravel_index(one, shape))) for one in shown.tolist()]
        axes.set_xticks(range(len(shown)), places, rotation=90 * (len(shape) > 1), fontsize=7)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(
            xlabel="index" + f" (the first {len(shown)} of {len(chosen):,})" * (len(shown) < len(chosen)),
            ylabel="value",
        )
    title = f"{name}{list(where) if where else ''} in {len(values)} replicates"
    figure.suptitle(title, parse_math=False)
    axes.set_title(_CAUTIONS.get(lined_up, ""), color=_ORANGE, fontsize=9)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_predictions(found: Predictions, images: Sequence[int] | int | None, level: float) -> Figure:
    disagreement, mean, (low, high) = found.disagreement, found.mean, found.interval(level)
    chosen = disagreement.argsort(descending=True, stable=True)[:_IMAGES] if images is None else np.atleast_1d(images)
    if not len(chosen) or not all(isinstance(one, int) and 0 <= one < len(mean) for one in chosen.tolist()):
        raise InputError(f"images are numbered from 0 to {len(mean) - 1}, and {images} were asked for")
    figure = NotebookFigure(figsize=(max(3 * len(chosen), 5), 3.4), layout="constrained")
    panels = figure.subplots(1, len(chosen), sharey=True, squeeze=False)[0]
    for axes, image in zip(panels, chosen.tolist(), strict=True):
        classes = mean[image].argsort(descending=True)[:_MOST_CLASSES].sort().values
        values, down, up = (one[..., image, classes].numpy() for one in (found.values, low, high))
        _strips(axes, values, down, up, level)
        axes.set_xticks(range(len(classes)), classes.tolist())
        truth = "" if found.labels is None else f", of class {int(found.labels[image])}"
        axes.set_title(f"image {image}{truth}\ndisagreement {disagreement[image]:.0%}", fontsize=9)
        axes.set(xlabel="class", ylim=(-0.03, 1.03))
    panels[0].set(ylabel="probability")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _strips(axes: Any, values: Any, low: Any, high: Any, level: float) -> None:
    """For each column of `values`: a dot for each replicate, their mean, and the interval."""
    places = np.arange(values.shape[1])
    axes.bar(places, high - low, 0.6, low, color=_BLUE, alpha=0.2, label=f"{100 * level:g}% interval")
    apart = np.linspace(-0.15, 0.15, len(values))[:, None]
    axes.plot((places + apart).flatten(), values.flatten(), ".", color=_GREY, markersize=3, label="replicates")
    axes.hlines(values.mean(0), places - 0.3, places + 0.3, color=_BLUE, label="mean", zorder=3)
    axes.use_sticky_edges = False
