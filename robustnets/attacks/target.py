"""Any model, as an attack or a scorer calls it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.attacks.opening import Opened
from robustnets.errors import InputError
from robustnets.hardware import eval_mode
from robustnets.seeds import derive_seed, torch_seeded


@dataclass(frozen=True, eq=False)
class Target:
    """A model on one stream of draws. Streams with different seeds never repeat each other's draws,
    whatever an attack does to the global generator. `probing.probe` finds the other fields."""

    model: nn.Module
    seed: int
    batch: int
    layout: torch.memory_format
    dtype: torch.dtype
    classes: int = 0
    random: bool = False
    probabilities: bool = False
    """Whether the outputs are probabilities rather than logits."""
    route: str | None = "outputs"
    """Where gradients come from: the `outputs`, a `member`, the `opened` model, or nowhere."""
    spread: float = 1.0
    """The usual range of the differentiable scores for an image."""
    rough_ok: bool = False
    """Whether bfloat16 is fast here and gives this model nearly the same gradients."""
    usage: Counter[str] = field(default_factory=Counter)
    """Images sent through the model, as `queries` and `gradients`. Streams share it."""

    def stream(self, *name: object) -> "Target":
        return replace(self, seed=derive_seed(self.seed, *name))

    @property
    def members(self) -> int:
        """How many results of `logits` are averaged in one answer of the model."""
        count = getattr(self.model, "members", 1) if self.route == "member" else 1
        return count if isinstance(count, int) else len(count)

    @property
    def noisy_gradient(self) -> bool:
        return self.random or self.route == "member"

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Tensor:
        """(N, classes): what the model answers, on a log scale."""
        self.usage["queries"] += len(images)
        return torch.cat([self._log_scale(self.raw(part)) for part in images.split(self.batch)])

    @torch.no_grad()
    def labels(self, images: Tensor) -> Tensor:
        """(N,): what the model serves, in one call. An answer with NaN is -1."""
        self.usage["queries"] += len(images)
        if not callable(predict := getattr(self._drawing, "predict", None)):
            scores = self.raw(images)
            return scores.argmax(1).masked_fill_(scores.isnan().any(1), -1)
        served = torch.as_tensor(self._call(predict, images), device=images.device)
        if served.shape == (len(images), self.classes):
            return served.argmax(1)
        if served.numel() != len(images):
            raise InputError(f"the model's predict must return a label for each image, not shape {tuple(served.shape)}")
        return served.flatten()

    def logits(self, images: Tensor, rough: bool = False) -> Tensor:
        """(N, members, classes): differentiable scores of one draw, in one call."""
        self.usage["gradients" if images.requires_grad and torch.is_grad_enabled() else "queries"] += len(images)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=rough and self.rough_ok):
            if self.route == "member":
                return _as_scores(self._call(self._drawing.member, images), images)[:, None]
            if self.route != "opened":
                return self._log_scale(self.raw(images))[:, None]
            with torch.set_grad_enabled(torch.is_grad_enabled()), Opened(len(images), self.classes) as opened:
                scores = self.raw(images)
            return torch.cat(opened.logits, 1).float() if opened.logits else self._log_scale(scores)[:, None]

    def raw(self, images: Tensor) -> Tensor:
        return _as_scores(self._call(self._drawing, images), images)

    @cached_property
    def _drawing(self) -> Any:
        with_seed = getattr(self.model, "with_seed", None)
        return with_seed(self.seed) if callable(with_seed) else self.model

    @cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count()

    def _call(self, method: Callable[[Tensor], Any], images: Tensor) -> Any:
        with torch_seeded(derive_seed(self.seed, next(self._calls)), images.device):
            # A copy, because some models write to their input.
            return method(images.to(self.dtype, memory_format=self.layout, copy=True))

    def _log_scale(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=1e-37).log() if self.probabilities else scores.clamp(min=-1e30)


def _as_scores(answer: Any, images: Tensor) -> Tensor:
    scores = getattr(answer, "logits", answer)
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(images) or scores.shape[1] < 2:
        found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise InputError(
            f"the model must return (images, classes) scores for two classes or more, and returned {found}"
        )
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def margins(scores: Tensor, labels: Tensor) -> Tensor:
    """The true class's score less the best other's, for scores (N, ..., classes). Negative means fooled."""
    index = labels.view(-1, *[1] * (scores.ndim - 1)).expand(*scores.shape[:-1], 1)
    return scores.gather(-1, index)[..., 0] - scores.scatter(-1, index, -torch.inf).amax(-1)


@contextmanager
def borrowed(model: nn.Module, keep_mode: bool) -> Iterator[None]:
    """`model` with frozen parameters, in eval mode unless `keep_mode`; and afterwards as it was."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if keep_mode else []
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        with nullcontext() if keep_mode else eval_mode(model):
            yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
