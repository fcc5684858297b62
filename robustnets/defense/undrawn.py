"""The undrawn part of a drawn convolution, computed once for all the members of an image.

A convolution is linear in its weights. So a member's output is the base's, plus a term for each redrawn weight: the
weight's change, times the inputs that the weight meets, added to its filter's map.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from robustnets.defense.convolution import pair, windows
from robustnets.defense.sources import RedrawnWeights
from robustnets.defense.workload import Layer

Indices = NDArray[np.int64]
Pair = tuple[int, int]

_MOST_KEPT = 32_000_000  # bytes: under 32 MiB, above which glibc maps new pages for every allocation


def images_kept(bytes_each: int) -> int:
    """For how many images to keep what their members share at once."""
    return max(1, _MOST_KEPT // bytes_each)


class Kept(ABC):
    """One convolution's inputs for `count` images, with what their members share, kept as each is first seen.

    It lasts for one call of the ensemble, so it never holds weights that have since changed.
    """

    def __init__(self, name: str, layer: Layer, count: int) -> None:
        self.name, self._layer, self._count = name, layer, count
        self._seen = 0
        self.reads_images = True
        """Whether the layer's inputs have always been the images themselves, which then need no comparing."""

    def holds(self, inputs: Tensor, owners: Indices, weight: Tensor, bias: Tensor | None, *geometry: Pair) -> bool:
        """Keep what is new, and say whether row `i` of `inputs` is the very input that image `owners[i]` had before.

        A network may add noise of its own, or use one weight twice, so that is checked and never assumed. `owners`
        ascend, and images are first seen in their order.
        """
        given = inputs.detach().numpy()
        if not self._seen:
            self._inputs = np.empty((self._count, *given.shape[1:]), given.dtype)
            self._bias, self._geometry = bias, geometry
        if bias is not self._bias or geometry != self._geometry or given.shape[1:] != self._inputs.shape[1:]:
            return False
        if (until := int(owners[-1]) + 1) > self._seen:
            new = slice(self._seen, until)
            self._inputs[new] = given[owners.searchsorted(np.arange(self._seen, until))]
            self._keep(new, weight)
            self._seen = until
        return self.reads_images or np.array_equal(self._inputs[owners], given)

    @staticmethod
    @abstractmethod
    def bytes_each(layer: Layer) -> int:
        """How much is kept for an image."""

    @abstractmethod
    def _keep(self, new: slice, weight: Tensor) -> None:
        """Work out what the members of these images share."""


class Undrawn(Kept):
    """A convolution's undrawn outputs. Its indices are worked out in NumPy, whose calls cost a fraction of torch's."""

    @staticmethod
    def bytes_each(layer: Layer) -> int:
        return 4 * (layer.filters + layer.patch) * layer.positions

    def changed(self, owners: Indices, chosen: Indices, changes: NDArray[np.float32]) -> Tensor:
        """The outputs for the images `owners`, with `changes` added to the weights at the flat indices `chosen`.

        Each output map is a weighted sum of a few kept maps, which `embedding_bag` computes in one pass.
        """
        rows, (_, kept, *grid), filters = len(owners), self._maps.shape, self._filters
        own = np.arange(filters)[None].repeat(rows, 0)
        of_filter, in_patch = np.divmod(chosen, kept - filters)
        sums = np.concatenate([own, of_filter], 1) + filters * np.arange(rows)[:, None]
        terms = np.concatenate([own, filters + in_patch], 1) + kept * owners[:, None]
        factors = np.concatenate([np.ones(own.shape, changes.dtype), changes], 1)
        order = np.sort((sums << 32) + np.arange(sums.size).reshape(rows, -1)).ravel() & (2**32 - 1)  # a stable argsort
        lengths = np.bincount(sums.ravel())
        bags = (terms.take(order), lengths.cumsum() - lengths, factors.take(order))
        indices, starts, weights = map(torch.from_numpy, bags)
        maps = self._maps.view(self._count * kept, -1)
        outputs = functional.embedding_bag(indices, maps, starts, mode="sum", per_sample_weights=weights)
        if not self._layer.channels_last:
            return outputs.view(rows, filters, *grid)
        # This shuffle is the transposition to channels-last, for which `contiguous` takes up to seven times as long.
        flat = outputs.view(rows, 1, 1, -1).permute(0, 3, 1, 2)
        return functional.channel_shuffle(flat, filters).view(rows, *grid, filters).permute(0, 3, 1, 2)

    def _keep(self, new: slice, weight: Tensor) -> None:
        """For each image: the base's output maps, and then the map of inputs that each weight of a filter meets."""
        met = windows(torch.from_numpy(self._inputs[new]), weight.shape[2:], *self._geometry)
        if not self._seen:
            self._filters = len(weight)
            self._maps = met.new_empty(self._count, len(weight) + weight.shape[1:].numel(), *met.shape[-2:])
        outputs, patches = self._maps[new].flatten(2).tensor_split([self._filters], 1)
        patches.view(met.shape).copy_(met)
        product = torch.bmm(weight.flatten(1).expand(len(met), -1, -1), patches)
        torch.add(product, 0 if self._bias is None else self._bias[:, None], out=outputs)


@dataclass(frozen=True)
class SparseDraw:
    """The redrawn weights of one convolution, for each row of one call of the network."""

    undrawn: Undrawn
    owners: Tensor
    """Each row's image."""
    source: RedrawnWeights
    draw: tuple[Tensor, Tensor]

    def written_into(self, weight: Tensor) -> Tensor:
        """(rows, *weight.shape): each row's whole weights."""
        return self.source.apply(weight.contiguous().expand(len(self.owners), *weight.shape), self.draw)

    def convolve(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """Each row's convolution with its own weights; None if the rows do not share an undrawn part."""
        plain = groups == 1 and not isinstance(padding, str) and not torch.is_autocast_enabled("cpu")
        # A network may take gradients of its own, as a purifier does, and none pass through a shared part.
        if not plain or inputs.requires_grad or not inputs.dtype == weight.dtype == torch.float32:
            return None
        owners, (chosen, new) = self.owners.numpy(), (part.numpy() for part in self.draw)
        if not self.undrawn.holds(inputs, owners, weight, bias, pair(stride), pair(padding), pair(dilation)):
            return None
        if (unit := new.shape[2]) > 1:  # whole filters are drawn
            chosen = (unit * chosen[..., None] + np.arange(unit)).reshape(len(owners), -1)
        changes = new.reshape(chosen.shape).astype(np.float32) - weight.detach().numpy().reshape(-1)[chosen]
        return self.undrawn.changed(owners, chosen, changes)
