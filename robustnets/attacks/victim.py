"""Any model, as an attack or a scorer calls it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.attacks.goal import Goal
from robustnets.attacks.progress import Progress
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.errors import InputError, first_line, is_out_of_memory
from robustnets.outputs import tensors_in
from robustnets.seeds import all_seeded, derive_seed

SMALLEST_PROBABILITY = 1e-37  # float32 holds nothing much smaller
MOST_NETWORKS = 5  # of a mixture, that are attacked one by one
_UNANIMOUS = 3  # the least margin of a unanimous vote: the log of 20 to 1
_LARGEST_MARGIN = 1e15  # its square still fits in float32


@dataclass(frozen=True, eq=False)
class Approximation:
    """Something that stands in for the model where an attack needs a gradient."""

    name: str
    logits: Callable[["Victim", Tensor], Tensor]
    """From images to differentiable scores (N, networks, classes). The attack tries to fool each network."""
    exact: bool = False
    """Whether those scores are the served ones, so that only the backward pass may differ."""
    averaged: bool = False
    """Whether the model averages many such draws, and so is fooled only if they go wrong together."""
    noisy: bool = False
    networks: int = 1
    spread: float = 1.0
    """The usual range of an image's scores."""
    bfloat16: bool = False
    """Whether bfloat16 is fast here and gives nearly the same gradients."""

    @property
    def is_mixture(self) -> bool:
        """Whether it holds a few fixed networks, and so gives exactly the chance that a choice among them is right."""
        return not self.noisy and 1 < self.networks <= MOST_NETWORKS


@dataclass(frozen=True, eq=False)
class Victim:
    """A model on one stream of draws. `probing.probe` finds its fields.

    Streams with different seeds never repeat each other's draws, whatever an attack does to the global generators.
    Streams with the same seed do, which lets two inputs be compared on common random numbers.
    """

    model: nn.Module
    seed: int
    batch: int
    device: torch.device
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format
    classes: int = 0
    output: int = 0
    """Which of the tensors that the model returns holds its scores."""
    probabilities: bool = False
    """Whether those are probabilities or votes, and not logits."""
    needs_grad: bool = False
    """Whether it takes gradients itself, and so fails under `no_grad`."""
    uses_predict: bool = False
    """Whether `predict` gives the served labels."""
    random: bool = False
    approximations: tuple[Approximation, ...] = ()
    """Those worth attacking through, from the best."""
    usage: Counter[str] = field(default_factory=Counter)
    """Images sent through the model, as `queries` and `gradients`. Streams share it."""
    progress: Progress | None = None
    """Where the running attack's progress is noted, if it is."""

    def stream(self, *name: object) -> "Victim":
        return replace(self, seed=derive_seed(self.seed, *name))

    def scores(self, images: Tensor) -> Tensor:
        """(N, classes): what the model answers, on a log scale."""
        with _blamed():
            parts = [self.ask(self.forward, part)[: len(part)] for part in images.split(self.batch)]
        return self.log_scale(torch.cat(parts).detach())

    def labels(self, images: Tensor) -> Tensor:
        """(N,): what the model serves, in as few calls as fit. An answer with NaN is -1."""
        parts = images.tensor_split(-(-len(images) // self.batch))
        with _blamed():
            return torch.cat([self._as_labels(self.ask(self.serve, part), part) for part in parts])

    def margins(self, images: Tensor, goal: Goal) -> Tensor:
        """(N,): how far one served answer is from being fooled. Its sign is always that of the served label."""
        if not self.uses_predict or isinstance(self.model, RandomEnsemble):  # whose `predict` only stops early
            return (
                goal.margins(self._graded(self.scores(images))).nan_to_num(-1).clamp(-_LARGEST_MARGIN, _LARGEST_MARGIN)
            )
        holds = goal.holds(self.labels(images))
        margins = replace(self, uses_predict=False, seed=derive_seed(self.seed, next(self._calls))).margins(
            images, goal
        )
        return torch.where(holds, margins.clamp(min=1e-6), margins.clamp(max=-1e-6))

    def logits(self, approximation: Approximation, images: Tensor, bfloat16: bool = False) -> Tensor:
        """(N, networks, classes): differentiable scores of one draw, in one call."""
        self.usage["gradients" if images.requires_grad and torch.is_grad_enabled() else "queries"] += len(images)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() or self.needs_grad),
            torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16 and approximation.bfloat16),
            self._next_draw(),
        ):
            logits = approximation.logits(self, self._copied(images))[: len(images)]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def ask(self, method: Callable[[Tensor], Any], images: Tensor) -> Any:
        """One query, on the stream's next draw."""
        self.usage["queries"] += len(images)
        with torch.set_grad_enabled(self.needs_grad), self._next_draw():
            return method(self._copied(images.detach()))

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the scores as the model gives them."""
        scores = tensors_in(self.seeded(images))[self.output]
        return scores.to(torch.promote_types(scores.dtype, torch.float32))

    def serve(self, images: Tensor) -> Any:
        return self.seeded.predict(images) if self.uses_predict else self.forward(images)

    def log_scale(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=SMALLEST_PROBABILITY).log() if self.probabilities else scores.clamp(min=-1e30)

    def _as_labels(self, answer: Any, images: Tensor) -> Tensor:
        if isinstance(answer, tuple) and (
            arrays := [torch.as_tensor(part) for part in answer if hasattr(part, "shape")]
        ):
            answer = min(arrays, key=torch.is_floating_point)  # labels, beside confidences
        elif isinstance(answer, list):
            answer = [-1 if label is None else label for label in answer]
        served, count = torch.as_tensor(answer, device=self.device).detach(), self.padded(len(images))
        if served.ndim == 2 and served.shape[1] > 1 and len(served) == count:
            served = served.double().argmax(1).masked_fill_(served.isnan().any(1), -1)
        if served.numel() != count or (served != served.long()).any():
            raise InputError(f"it gives {served.dtype} values of shape {tuple(served.shape)}, and not class numbers")
        return served.flatten()[: len(images)].long()

    def padded(self, count: int) -> int:
        """A lone image is sent twice, as a model that uses `squeeze` or batch statistics fails on one."""
        return 2 if count == 1 and self.batch > 1 else count

    @cached_property
    def seeded(self) -> Any:
        """The model, on this stream even if it has a generator of its own."""
        offered = getattr(self.model, "with_seed", None)
        twin = offered(self.seed) if callable(offered) else None
        return twin if isinstance(twin, nn.Module) else self.model

    @cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count()

    def _next_draw(self) -> AbstractContextManager[None]:
        return all_seeded(derive_seed(self.seed, next(self._calls)), self.device)

    def _graded(self, scores: Tensor) -> Tensor:
        """A class with no votes at all is put a little below the others, or its infinite margin would hide how the
        margins of a random model vary."""
        if not self.random:
            return scores
        none = scores <= (math.log(SMALLEST_PROBABILITY) + 1 if self.probabilities else -_LARGEST_MARGIN)
        least = scores.masked_fill(none, torch.inf).amin(1, keepdim=True)
        return torch.where(none, torch.minimum(least - 1, scores.amax(1, keepdim=True) - _UNANIMOUS), scores)

    def _copied(self, images: Tensor) -> Tensor:
        """Some models write to their input."""
        images = images.expand(self.padded(len(images)), *images.shape[1:])
        return images.to(self.dtype, memory_format=self.layout, copy=True)


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's code can raise anything
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"the model raised {type(error).__name__}: {first_line(error)}") from error
