"""The random ensemble."""

import copy
import math
import random
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.defense.draws import Drawing, Draws
from robustnets.defense.settling import next_look, settled
from robustnets.defense.variant import Variant
from robustnets.distribution.laws import Law
from robustnets.errors import InputError, require_choice, require_count
from robustnets.hardware import layout_for, rows_per_call, rows_worth_a_call
from robustnets.seeds import derive_seed
from robustnets.storage.checkpoints import plain_name

Ask = Callable[[range, Tensor], Tensor]
"""From some members and the rows of some images to their logits, (members, rows, classes)."""

_DRAWN_AT_ONCE = 2**16  # numbers, for each image that a call of the base may take


class RandomEnsemble(nn.Module):
    """An ensemble whose members are one network with some early weights redrawn for every image.

    It works on its own copy of `model`, always in eval mode, so `model` is never touched.

    Args:
        model: any module with convolutions that returns logits.
        laws: from `fit_laws`, by the names of `model`'s parameters.
        layers: how many convolutions are redrawn, in the order that the forward pass runs them; or their positions.
        fraction: the share of each one's weights that a member redraws; at least one unless it is 0.
        members: how many members judge an image.
        seed: None draws from the operating system's entropy; a number gives a reproducible stream.
        combine: `mean` averages the members' probabilities; `vote` counts their labels.
        variant: what else a draw changes: `biases`, `rescale`, `weight_noise`, `input_noise`, `shift`, `mirror`.
    """

    def __init__(
        self,
        model: nn.Module,
        laws: Mapping[str, Law],
        layers: int | Sequence[int] = 1,
        fraction: float = 0.05,
        members: int = 10,
        seed: int | None = None,
        combine: str = "mean",
        **variant: Any,
    ) -> None:
        super().__init__()
        require_count("members", members)
        require_choice("combine", combine, ("mean", "vote"))
        checked = Variant.parse({"layers": layers, "fraction": fraction} | variant)
        self.drawing = Drawing(needed_laws(model, laws, checked), checked)
        self.members, self.combine = int(members), combine
        self.base = copy.deepcopy(model).eval().requires_grad_(False)
        self._stream = None if seed is None else random.Random(derive_seed(seed))
        self._fixed: list[int] = []
        self._layouts: dict[torch.Size, torch.memory_format] = {}
        self.eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the base stays in eval mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the log of the members' mean probability, or of their share of the votes.

        Ties in a vote go to the higher mean probability, which also lends the vote its gradient.
        """
        if not len(images):
            return self.member(images).float()
        return torch.cat([self._combined(ask(range(self.members), rows)) for ask, rows in self._parts(images)])

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """(N,) labels. An image gets no more members once its answer is settled."""
        if not len(images):
            return self(images).argmax(1)
        answers = []
        for ask, rows in self._parts(images):
            labels, seen, logits = torch.empty_like(rows), 0, None
            while True:
                until = next_look(seen, self.members, math.ceil(rows_worth_a_call(images) / len(rows)))
                more = ask(range(seen, until), rows)
                logits, seen = more if logits is None else torch.cat([logits, more]), until
                if seen == self.members:
                    labels[rows] = self._combined(logits).argmax(1)
                    break
                labels[rows], sure = settled(logits, self.members)
                if not len(unsure := (~sure).nonzero()[:, 0]):
                    break
                rows, logits = rows[unsure], logits[:, unsure]
            answers.append(labels)
        return torch.cat(answers)

    def member(self, images: Tensor) -> Tensor:
        """(N, classes): the logits of one member, drawn afresh for each image. Differentiable."""
        if not len(images := self._prepared(images)):
            return self.base(images)
        if self._fixed:
            return self._run_fixed(images, self._next_seed() % self.members)
        return self.drawing.run(self.base, images, self._sample(images, len(images)))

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
        """The arguments that build it again, without those of a variant that are off."""
        variant = self.drawing.variant.model_dump(mode="json", exclude_defaults=True)
        return variant | {"members": self.members, "combine": self.combine}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def _combined(self, logits: Tensor) -> Tensor:
        log_mean = log_mean_probability(logits)
        if self.combine == "mean":
            return log_mean
        votes = functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        shares = (votes + (log_mean.detach().exp() + 1e-3) / 1000).log().log_softmax(1)
        return shares + (log_mean - log_mean.detach())

    def _parts(self, images: Tensor) -> Iterator[tuple[Ask, Tensor]]:
        """The images, some at a time. All their members are drawn first, so a draw is the same whichever are run."""
        images = self._prepared(images)
        size = batch = rows_per_call(images)
        if not self._fixed:
            each = self.members * (self.drawing.size(self.base, images) + 100)
            size = max(1, min(8 * batch, _DRAWN_AT_ONCE * batch // each))
        for part in images.split(size):
            yield self._asker(part, batch), torch.arange(len(part), device=part.device)

    def _asker(self, images: Tensor, batch: int) -> Ask:
        if self._fixed:
            return lambda members, rows: torch.stack([self._run_fixed(images[rows], one) for one in members]).float()
        draws = self._sample(images, self.members * len(images))
        folded = self.drawing.folded(self.base, images) if self.members * len(images) > 4 * batch else None

        grain = max(2, batch // 8)  # convolutions are compiled for each batch size, so there must be few of those

        def run(picks: Tensor) -> Tensor:
            step = grain if len(picks) > grain else 2
            padded = torch.cat([picks, picks[:1].expand(-len(picks) % step)]) if len(picks) % step else picks
            own = {key: tensor[padded] for key, tensor in draws.items()}
            return self.drawing.run(self.base, images[padded % len(images)], own, folded)[: len(picks)]

        def ask(members: range, rows: Tensor) -> Tensor:
            firsts = torch.arange(members.start, members.stop, device=rows.device)[:, None] * len(images)
            picks = (firsts + rows).flatten()
            calls = math.ceil(len(picks) / (2 * batch - grain))  # few and even, as each has a fixed cost
            logits = torch.cat(list(map(run, picks.split(grain * math.ceil(len(picks) / calls / grain)))))
            return logits.float().view(len(members), len(rows), -1)

        return ask

    def _prepared(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise InputError(f"the defense takes floats in [0, 1], not {images.dtype}; divide by 255")
        if images.ndim != 4 or not len(images):
            return images
        if images.shape[1:] not in self._layouts:
            self._layouts[images.shape[1:]] = layout_for(self.base, images[:1])
        return images.contiguous(memory_format=self._layouts[images.shape[1:]])

    def _sample(self, images: Tensor, count: int) -> Draws:
        # A generator for each pass: nothing is shared between threads, or inherited by a forked process.
        generator = torch.Generator(images.device).manual_seed(self._next_seed())
        return self.drawing.sample(self.base, images, count, generator)

    def _run_fixed(self, images: Tensor, member: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._fixed[member])  # on the CPU, to be the same on every device
        return self.drawing.run(self.base, images, self.drawing.sample(self.base, images, 1, generator))

    def _next_seed(self) -> int:
        return self._stream.getrandbits(63) if self._stream else secrets.randbits(63)


def log_mean_probability(logits: Tensor) -> Tensor:
    """(N, classes), from the logits (members, N, classes)."""
    return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


def needed_laws(model: nn.Module, laws: Mapping[str, Law], variant: Variant) -> dict[str, Law]:
    """The laws that `variant` could need, checked against `model`."""
    shapes = {plain_name(name): tuple(tensor.shape) for name, tensor in model.named_parameters()}
    kernels = [name for name, shape in shapes.items() if len(shape) > 2]
    if variant.deepest > len(kernels):
        raise InputError(f"layers={variant.layers}, but the model has {len(kernels)} convolutions")
    if not variant.fraction:
        return {}
    if sum(name in laws for name in kernels) < len(variant.positions):
        absent = next(name for name in kernels if name not in laws)
        raise InputError(f"there is no law for {absent}; fit the laws to replicates of this architecture")
    biases = [name for name in shapes if variant.biases and name.endswith("bias")]
    kept = {name: laws[name] for name in kernels + biases if name in laws}
    for name, law in kept.items():
        if law.shape != shapes[name]:
            raise InputError(f"the law of {name} is for shape {law.shape}, and the model has {shapes[name]}")
    return kept
