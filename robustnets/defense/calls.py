"""Running the drawn members of some images, in as few calls of the base as stay in the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from robustnets.defense.sampler import Sampler, select
from robustnets.defense.sources.protocol import Draw
from robustnets.defense.undrawn import Undrawn, images_kept
from robustnets.defense.workload import Workload

_WORTH_PARTING = 0.1  # of a network's work; a layer with less saves less than the further rounds cost, as in VGG16


@dataclass
class Group:
    """Some images, whose members are all drawn and not yet run."""

    sampler: Sampler
    base: nn.Module
    images: Tensor
    draws: list[Draw]
    places: Tensor
    """(images, members): the row of `draws` that each member has."""
    per_call: int
    undrawn: Undrawn | None

    def logits(self, members: range, rows: Tensor) -> Tensor:
        """(members, rows, classes), for the images `rows`. They ascend, and are all the images at first."""
        picks = self.places[:, members.start : members.stop].index_select(0, rows).flatten()
        owners = rows[:, None].expand(-1, len(members)).contiguous().flatten()
        if (calls := math.ceil(len(picks) / self.per_call)) == 1:
            logits = self._run(picks, owners)
        else:  # of even sizes, as each has a fixed cost
            logits = torch.cat(list(map(self._run, picks.tensor_split(calls), owners.tensor_split(calls))))
        return logits.float().reshape(len(rows), len(members), -1).transpose(0, 1)

    def _run(self, picks: Tensor, owners: Tensor) -> Tensor:
        shared = (self.undrawn, owners) if self.undrawn else None
        return self.sampler.run(self.base, rows_of(self.images, owners), select(self.draws, picks), shared)


def groups(
    sampler: Sampler, base: nn.Module, images: Tensor, members: int, generator: torch.Generator, work: Workload
) -> Iterator[Group]:
    """Draw the members of all `images`, and part them into those whose undrawn layer can be kept at once."""
    draws = sampler.sample(base, images, members * len(images), generator)
    places = torch.arange(members * len(images), device=images.device).view(members, -1).T
    name = sampler.sparse_site or ""
    layer = work.layers.get(name) if members > 1 and not _may_differentiate() else None
    if layer and len(images) > images_kept(layer) and layer.work < _WORTH_PARTING * work.work:
        layer = None
    # That layer reads its input a channel at a time, and itself gives the layout that the later ones want.
    images = images.contiguous(memory_format=torch.contiguous_format if layer and layer.first else work.layout)
    size = math.ceil(len(images) / math.ceil(len(images) / images_kept(layer))) if layer else len(images)
    for first in range(0, len(images), size):
        some = images[first : first + size]
        undrawn = Undrawn(name, layer, len(some)) if layer else None
        yield Group(sampler, base, some, draws, places[first : first + size], work.per_call, undrawn)


def rows_of(images: Tensor, rows: Tensor) -> Tensor:
    """`images[rows]`, in their layout, several times as fast."""
    if images.is_contiguous():
        return images.index_select(0, rows)
    return images.movedim(1, -1).index_select(0, rows).movedim(-1, 1)


def _may_differentiate() -> bool:
    """Backward, forward or under `torch.func`. No derivative passes through a shared undrawn part."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
