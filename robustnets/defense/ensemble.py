"""The random ensemble."""

import copy
import math
import random
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.defense.draws import Drawing, Drawn
from robustnets.distribution.laws import Law
from robustnets.errors import InputError, require_choice, require_count
from robustnets.hardware import rows_per_call
from robustnets.quantities import parse_number
from robustnets.seeds import derive_seed
from robustnets.storage.checkpoints import plain_name


class RandomEnsemble(nn.Module):
    """An ensemble whose members are one network with some early weights redrawn for every image.

    It works on its own copy of `model`, always in eval mode, so `model` is never touched.

    Args:
        model: any module with convolutions that returns logits.
        laws: from `fit_laws`, by the names of `model`'s parameters.
        layers: how many convolutions are redrawn, in the order that the forward pass runs them.
        fraction: the share of each one's weights that a member redraws; at least one unless it is 0.
        members: how many members judge an image.
        seed: None draws from the operating system's entropy; a number gives a reproducible stream.
        combine: `mean` averages the members' probabilities; `vote` counts their labels.
    """

    def __init__(
        self,
        model: nn.Module,
        laws: Mapping[str, Law],
        layers: int = 1,
        fraction: float = 0.05,
        members: int = 10,
        seed: int | None = None,
        combine: str = "mean",
    ) -> None:
        super().__init__()
        require_count("layers", layers)
        require_count("members", members)
        require_choice("combine", combine, ("mean", "vote"))
        fraction = parse_number(fraction, "fraction")
        if not 0 <= fraction <= 1:
            raise InputError(f"fraction={fraction:g} must be from 0 to 1; for {fraction:g}%, write {fraction / 100:g}")
        self.drawing = Drawing(_kernel_laws(model, laws, layers), int(layers), fraction)
        self.members, self.combine = int(members), combine
        self.base = copy.deepcopy(model).eval().requires_grad_(False)
        self._stream = None if seed is None else random.Random(derive_seed(seed))
        self._fixed: list[int] = []
        self.eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the base stays in eval mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the log of the members' mean probability, or of their share of the votes.

        Ties in a vote go to the higher mean probability, which also lends the vote its gradient.
        """
        log_total, votes = torch.tensor(-math.inf), torch.tensor(0)
        for logits in self._member_logits(images):
            log_total = torch.logaddexp(log_total.to(logits.device), logits.float().log_softmax(2).logsumexp(0))
            if self.combine == "vote":
                votes = votes + functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        log_mean = log_total - math.log(self.members)
        if self.combine == "mean":
            return log_mean
        shares = (votes + (log_mean.detach().exp() + 1e-3) / 1000).log().log_softmax(1)
        return shares + (log_mean - log_mean.detach())

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """(N,) labels."""
        return torch.cat([self(part).argmax(1) for part in images.split(rows_per_call(images))])

    def member(self, images: Tensor) -> Tensor:
        """(N, classes): the logits of one member, drawn afresh for each image. Differentiable."""
        seed = self._next_seed()
        return self._run(images, self._fixed[seed % self.members] if self._fixed else seed)

    def freeze(self, seed: int) -> Self:
        """One fixed ensemble: the same members for every image and every call."""
        frozen = self.with_seed(seed)
        frozen._fixed = [derive_seed(seed, "member", number) for number in range(self.members)]
        return frozen

    def with_seed(self, seed: int) -> Self:
        """The same defense, with a reproducible stream of draws. It shares this one's base."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin._stream = random.Random(derive_seed(seed))
        return twin

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "layers": self.drawing.layers,
            "fraction": self.drawing.fraction,
            "members": self.members,
            "combine": self.combine,
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def _next_seed(self) -> int:
        # A generator for each pass: nothing is shared between threads, or inherited by a forked process.
        return self._stream.getrandbits(63) if self._stream else secrets.randbits(63)

    def _member_logits(self, images: Tensor) -> Iterator[Tensor]:
        """All members' logits, a few (members, N, classes) at a time."""
        if self._fixed or not len(images):
            yield from (self._run(images, seed)[None] for seed in self._fixed or [0])
            return
        together = max(1, rows_per_call(images) // len(images))
        for done in range(0, self.members, together):
            count = min(together, self.members - done)
            yield self._run(torch.cat([images] * count), self._next_seed()).unflatten(0, (count, -1))

    def _run(self, images: Tensor, seed: int) -> Tensor:
        if not images.is_floating_point():
            raise InputError(f"the defense takes floats in [0, 1], not {images.dtype}; divide by 255")
        if not len(images):
            return self.base(images)
        # A fixed member is drawn on the CPU, so that it is the same on every device.
        generator = torch.Generator("cpu" if self._fixed else images.device).manual_seed(seed)
        with Drawn(self.base, self.drawing, generator, per_image=not self._fixed):
            return self.base(images)


def _kernel_laws(model: nn.Module, laws: Mapping[str, Law], layers: int) -> dict[str, Law]:
    """The laws that a convolution of `model` could need."""
    kernels = {plain_name(name): tensor for name, tensor in model.named_parameters() if tensor.ndim > 2}
    if layers > len(kernels):
        raise InputError(f"layers={layers}, but the model has {len(kernels)} convolutions")
    kept = {name: laws[name] for name in kernels if name in laws}
    if len(kept) < layers:
        absent = next(name for name in kernels if name not in laws)
        raise InputError(f"there is no law for {absent}; fit the laws to replicates of this architecture")
    for name, law in kept.items():
        if law.shape != kernels[name].shape:
            raise InputError(
                f"the law of {name} is for shape {law.shape}, and the model has {tuple(kernels[name].shape)}"
            )
    return kept
