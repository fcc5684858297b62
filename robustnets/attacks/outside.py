"""Scores that no gradient reaches, mixed with scores that one does: a network plus a forest, for example.

Such a model passes the usual checks. Its gradient works, and beats a short query attack, but leaves a part of it
unattacked. Compare the ensembles in Tramèr et al., https://arxiv.org/abs/2002.08347
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robustnets.attacks.ball import Ball
from robustnets.attacks.bpda import Unmasked
from robustnets.attacks.victim import Victim
from robustnets.errors import is_out_of_memory
from robustnets.seeds import generator_for

_JOININGS = {"cat", "concat", "concatenate", "hstack", "column_stack"}
_MIXINGS = {"add", "sub", "rsub", "mul", "div", "lerp", "max", "min", "maximum", "minimum", "logaddexp", "stack"}
_FURTHER = 4  # times eps: random noise moves scores far less than an attack, and a tree's only in jumps
_MATTERS = 0.25  # of the other part's change; attacking an unrelated part of that size too is like 3% more eps


@dataclass(frozen=True)
class _Mixing:
    """One operation's operands, each as (N, values)."""

    inside: Tensor
    outside: Tensor


def has_outside_scores(victim: Victim, images: Tensor, ball: Ball) -> bool | None:
    """Whether a part that no gradient reaches has a say on most images. None if the model cannot be watched."""
    generator = generator_for(victim.seed, "outside", device=images.device)
    moved = replace(ball, eps=_FURTHER * ball.eps).random_point(images, generator)
    try:
        runs = [_mixings(victim.stream("same draws"), points) for points in (images, images, moved)]
    except Exception as error:  # a model that is run in a way that it does not expect can raise anything
        if is_out_of_memory(error):
            raise
        return None
    first, again, later = runs
    return any(
        _has_a_say(first[place], later[place])
        for place in first.keys() & again.keys() & later.keys()
        if torch.equal(first[place].outside, again[place].outside)  # or it is noise from a generator of its own
    )


def _has_a_say(before: _Mixing, after: _Mixing) -> bool:
    if len(before.outside.unique()) <= 2:  # a mask
        return False
    inside, outside = (
        (a - b).nan_to_num(0, 0, 0) for a, b in ((after.inside, before.inside), (after.outside, before.outside))
    )
    if inside.shape == outside.shape:  # what moves along with the inside is attacked along with it
        outside = outside - inside * (inside * outside).sum() / inside.square().sum().clamp(min=1e-300)
    return bool((outside.norm(dim=1) > _MATTERS * inside.norm(dim=1)).double().mean() > 0.5)


def _mixings(victim: Victim, images: Tensor) -> dict[object, _Mixing]:
    """Of one served answer, after BPDA has joined to the graph all that it can."""
    watcher = _Watcher(victim.padded(len(images)), victim.classes)

    def watched(images: Tensor) -> None:
        images.requires_grad_()
        with torch.enable_grad(), watcher, Unmasked(images, victim.classes, identity=False, force_grad=True):
            victim.serve(images)

    victim.ask(watched, images)
    return watcher.mixings


class _Watcher(TorchFunctionMode):
    """Notes where scores with a gradient meet scores without one. Features count where they are put side by side."""

    def __init__(self, count: int, classes: int) -> None:
        super().__init__()
        self.mixings: dict[object, _Mixing] = {}
        self._count, self._classes = count, classes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name in _JOININGS | _MIXINGS:
            rows = [one for one in tree_leaves(args) if isinstance(one, Tensor) and one.ndim in (1, 2)]
            rows = [one.reshape(self._count, -1) for one in rows if len(one) == self._count]
            widths = {one.shape[1] for one in rows}
            are_scores = len(widths) == 1 and max(widths) <= self._classes
            inside, outside = ([one for one in rows if one.requires_grad == reached] for reached in (True, False))
            if inside and outside and (are_scores or name in _JOININGS):
                mixing = _Mixing(*(torch.cat([one.detach().double() for one in part], 1) for part in (inside, outside)))
                self.mixings[len(self.mixings), mixing.inside.shape, mixing.outside.shape] = mixing
        return func(*args, **(kwargs or {}))
