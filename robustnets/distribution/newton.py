"""A maximiser for a few parameters, which asks for many trial points in each call."""

from collections.abc import Callable
from functools import cache
from itertools import combinations

import numpy as np

from robustnets.distribution.summary import Floats

_LENGTHS = np.array([1, 1.5, 3, 0.6, 0.25, 0.05, 0.005])[:, None]


def maximise(objective: Callable[[Floats], Floats], start: Floats) -> Floats:
    """Newton's method on finite differences. `objective` maps (points, parameters) to (points,).

    With a few hundred values to a likelihood, a call's overhead is most of its cost, so one call serves
    all differences and one the line search. Parameters should be of order one.
    """
    stencil, to_slope, to_curvature = _differences(len(start))
    point, widths = start, np.full(len(start), 0.02)
    with np.errstate(all="ignore"):
        for _ in range(100):
            around = point + stencil * widths
            heights = objective(around)
            curvature = to_curvature @ heights
            if not np.isfinite(curvature.sum()):
                widths = widths / 10
                continue
            sizes, axes = np.linalg.eigh(curvature)
            step = axes @ (to_slope @ heights @ axes / np.maximum(np.abs(sizes), 1e-12)) * widths
            trials = point + _LENGTHS * (step / max(1, np.abs(step).max() / 2))
            tried = np.fmax(np.concatenate([objective(trials), heights]), -np.inf)
            best = tried.argmax()
            point = trials[best] if best < len(trials) else around[best - len(trials)]
            # A width follows its parameter's curvature, down to the scale of a spike or an edge.
            fitting = np.minimum(widths * 0.01 / np.sqrt(np.abs(curvature.diagonal()) + 1e-30), 0.05)
            if tried[best] - heights[0] < 2e-6 and (fitting > widths / 3).all():
                break
            widths = fitting
    return point


@cache
def _differences(size: int) -> tuple[Floats, Floats, Floats]:
    """A stencil, and the maps from heights on it to the gradient and the Hessian."""
    unit, pairs = np.eye(size), list(combinations(range(size), 2))
    corners = np.array([unit[i] + unit[j] for i, j in pairs])
    stencil = np.concatenate([np.zeros((1, size)), unit, -unit, corners, -corners])
    squares = np.einsum("pi,pj->pij", stencil, stencil).reshape(len(stencil), -1) / 2
    solve = np.linalg.pinv(np.column_stack([np.ones(len(stencil)), stencil, squares]))
    return stencil, solve[1 : size + 1], solve[size + 1 :].reshape(size, size, -1)
