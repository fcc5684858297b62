"""Batches: a user's, checked; and ours, cut and augmented on the device from a data set that lives there."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.data.dataset import Split
from robustnets.errors import InputError
from robustnets.seeds import generator_for
from robustnets.training.designs import Resample
from robustnets.training.recipes import Recipe

_OVERSHOOT = 0.01  # past [0, 1]: rounding and resizing do that much, and normalising does far more


class Batch(NamedTuple):
    """What a training step takes."""

    images: Tensor
    """Floats in [0, 1], (N, channels, height, width)."""
    labels: Tensor
    """int64, (N,)."""
    weights: Tensor | None = None
    """Each image's weight in the loss."""


def checked_batch(batch: Any) -> Batch:
    """What a DataLoader gave, as a `Batch`. Anything after the labels, such as an index, is left out."""
    match batch:
        case Batch():
            return batch
        case (Tensor() as images, Tensor() as labels, *_):
            images = images / 255 if images.dtype == torch.uint8 else images
        case _:
            raise InputError(f"a batch must be two tensors, (images, labels); this {type(batch).__name__} is not")
    if labels.is_floating_point() or labels.numel() != len(images):
        raise InputError(f"labels must be one whole number for each image, not {labels.dtype} of {tuple(labels.shape)}")
    low, high = torch.stack(images.aminmax()).tolist()
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise InputError(f"images must be in [0, 1], not [{low:.3g}, {high:.3g}]: normalise them inside the network")
    return Batch(images, labels.long().flatten())


class Batches:
    """An epoch's order and augmentation depend on (seed, epoch) alone, so a resumed run repeats them."""

    def __init__(
        self,
        split: Split,
        resample: Resample,
        recipe: Recipe,
        mirror: bool,
        seed: int,
        device: torch.device,
        layout: torch.memory_format,
        extra: Split | None = None,
    ) -> None:
        """`extra` images fill `recipe.extra_share` of each batch. Their rows come after those of `split`."""
        images, labels, weights = split.images, split.labels, resample.weights
        if extra is not None:
            images, labels = torch.cat([images, extra.images]), torch.cat([labels, extra.labels])
            weights = None if weights is None else functional.pad(weights, [0, len(extra)], value=1)
        self._images, self._labels = images.to(device), labels.to(device)
        self._weights = None if weights is None else weights.to(device)
        self.validation = split[resample.validation]
        self._rows, self.layout, self.device = resample.rows, layout, device
        self._shift, self._flip, self._cutout, self.seed = recipe.shift, recipe.flip and mirror, recipe.cutout, seed
        self._down, self._across = (_windows(side, recipe.shift).to(device) for side in split.images.shape[2:])
        self._epoch_length, self._extra_rows = len(split) - len(self.validation), torch.arange(len(split), len(labels))
        self.size = min(recipe.batch_size, self._epoch_length)
        self.steps = self._epoch_length // self.size
        self._extra_size = 0 if extra is None else min(max(round(recipe.extra_share * self.size), 1), self.size - 1)

    def plan(self, epoch: int) -> Tensor:
        """(steps, 4, size): each batch's picks, which are its rows, their two shifts and their flips."""
        picks = self._picks(self._rows, self.size - self._extra_size, epoch)
        if self._extra_size:
            picks = torch.cat([picks, self._picks(self._extra_rows, self._extra_size, epoch, "extra")], 2)
        return picks.contiguous().to(self.device)

    def _picks(self, rows: Tensor, size: int, epoch: int, *stream: str) -> Tensor:
        generator = generator_for(self.seed, epoch, *stream)
        # A subsample is gone through more than once, so that every design takes as many steps.
        passes = range(math.ceil(self._epoch_length / len(rows)))
        order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in passes])
        shifts = torch.randint(2 * self._shift + 1, (2, len(order)), generator=generator)
        # Each example is mirrored in every other epoch, which shows more variety than independent flips.
        parity = torch.randint(2, (len(order),), generator=generator_for(self.seed, "flip", *stream))
        flips = (parity[order] + epoch) % 2
        picks = torch.stack([rows[order], *shifts, flips])[:, : self.steps * size]
        return picks.unflatten(1, (self.steps, -1)).transpose(0, 1)

    def __getitem__(self, picks: Tensor) -> Batch:
        rows, top, left, flips = picks
        images = self._images.index_select(0, rows)
        # One gather both shifts and mirrors, which is faster than doing each in turn.
        down, across = self._down[top], self._across[left]
        if self._flip:
            across = torch.where(flips.bool()[:, None], across.flip(1), across)
        places = (down[:, None, :, None] * across.shape[1] + across[:, None, None, :]).flatten(2)
        images = images.flatten(2).gather(2, places.expand(-1, images.shape[1], -1)).view(images.shape)
        if self._cutout:
            down, across = (self._span(len(rows), side) for side in images.shape[2:])
            images = images.masked_fill(down[:, None, :, None] & across[:, None, None, :], 128)
        images = images.float().to(memory_format=self.layout).div_(255)
        return Batch(images, self._labels[rows], None if self._weights is None else self._weights[rows])

    def _span(self, count: int, side: int) -> Tensor:
        """(count, side): which pixels a cutout covers along one axis. It may reach past the edge."""
        first = torch.randint(side, (count, 1), device=self.device) - self._cutout // 2
        along = torch.arange(side, device=self.device) - first
        return (along >= 0) & (along < self._cutout)


def _windows(side: int, shift: int) -> Tensor:
    """(2 * shift + 1, side): for each shift, the pixels that it shows along one axis, reflected at the edges."""
    if shift >= side:
        raise InputError(f"recipe.shift={shift} is too far for images with a side of {side}")
    return functional.pad(torch.arange(side)[None], [shift, shift], mode="reflect")[0].unfold(0, side, 1)
