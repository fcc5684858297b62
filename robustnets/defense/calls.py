"""Running the drawn members of some images, in as few calls of the base as stay in the cache."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from robustnets.defense.patches import LARGEST_PATCH, Patches
from robustnets.defense.rounding import Rounding
from robustnets.defense.sampler import Sampler, select
from robustnets.defense.sources.protocol import Draw, parts
from robustnets.defense.undrawn import Kept, Undrawn, images_kept
from robustnets.defense.workload import Workload

_WORTH_PARTING = 0.1  # of a network's work; a layer with less saves less than the further rounds cost, as in VGG16
_LARGEST_CHOICE = 8  # numbers; a draw of more is taken to differ in every member


@dataclass
class Group:
    """Some images, whose members are all drawn and not yet run."""

    sampler: Sampler
    base: nn.Module
    images: Tensor
    draws: list[Draw]
    places: Tensor
    """(images, members): the row of `draws` that each member has."""
    work: Workload
    rounding: Rounding | None
    """If its members run in bfloat16."""
    kept: Kept | None = None

    def logits(self, members: range, rows: Tensor) -> Tensor:
        """(members, rows, classes), for the images `rows`. They ascend, and are all the images at first."""
        if self.work.mixes:  # so each member gets the batch that the base would
            return torch.stack([self._run(self.places[rows, member], rows) for member in members])
        picks = self.places[:, members.start : members.stop].index_select(0, rows).flatten()
        owners = rows[:, None].expand(-1, len(members)).contiguous().flatten()
        per_call = self.work.per_call
        if len(picks) <= per_call:
            logits = self._run(picks, owners)
        else:  # all but one of one size, as a CPU compiles each convolution again for each new size
            logits = torch.cat(list(map(self._run, picks.split(per_call), owners.split(per_call))))
        return logits.reshape(len(rows), len(members), -1).transpose(0, 1)

    def exact_logits(self, members: range, rows: Tensor) -> Tensor:
        """As `logits`, in float32."""
        places = self.places[rows, members.start : members.stop]
        few = replace(self, images=rows_of(self.images, rows), places=places, rounding=None)
        return torch.cat([part.logits(range(len(members)), all_rows(part)) for part in few.parted()], 1)

    def choices(self) -> list[Tensor]:
        """(images, members, numbers) for each part of the draws that members may have in common, as a mirroring."""
        return [choice[self.places] for choice in _choices_in(self.draws)]

    def parted(self) -> Iterator["Group"]:
        """Into as many images as can have what their members share kept at once."""
        name = (self.sampler.first_site if self.rounding else self.sampler.sparse_site) or ""
        count, members = self.places.shape
        layer = self.work.layers.get(name) if members > 1 and not _may_differentiate() else None
        if layer and self.rounding and not (layer.first and layer.patch <= LARGEST_PATCH):
            layer = None
        kind = Patches if self.rounding else Undrawn
        most = images_kept(kind.bytes_each(layer)) if layer else count
        if layer and count > most and layer.work < _WORTH_PARTING * self.work.work:
            layer, most = None, count
        # That layer reads its input a channel at a time, and itself gives the layout that the later ones want.
        images = self.images.contiguous(
            memory_format=torch.contiguous_format if layer and layer.first else self.work.layout
        )
        size = math.ceil(count / math.ceil(count / most))
        for first in range(0, count, size):
            some, places = images[first : first + size], self.places[first : first + size]
            yield replace(self, images=some, places=places, kept=kind(name, layer, len(some)) if layer else None)

    def _run(self, picks: Tensor, owners: Tensor) -> Tensor:
        draws, shared = select(self.draws, picks), (self.kept, owners) if self.kept else None
        if self.rounding:
            # These images may take a branch that bfloat16 cannot. Any other error comes again in float32.
            with suppress(Exception):
                return self.sampler.run(self.base, rows_of(self.images, owners), draws, shared, self.rounding).float()
            self.rounding = self.kept = shared = None
        return self.sampler.run(self.base, rows_of(self.images, owners), draws, shared).float()


@dataclass
class Fixed:
    """Some images, for members that all of them share."""

    sampler: Sampler
    base: nn.Module
    images: Tensor
    draws_of: Callable[[int], list[Draw]]
    """By a member's number."""
    members: int
    work: Workload

    def logits(self, members: range, rows: Tensor) -> Tensor:
        """(members, rows, classes), for the images `rows`."""
        each = [self.sampler.run(self.base, rows_of(self.images, rows), self.draws_of(member)) for member in members]
        return torch.stack(each).float()

    def choices(self) -> list[Tensor]:
        """As those of a `Group`."""
        if not (first := _choices_in(self.draws_of(0))):
            return []
        others = (_choices_in(self.draws_of(member)) for member in range(1, self.members))
        return [torch.cat(choice).expand(len(self.images), -1, -1) for choice in zip(first, *others, strict=True)]


def groups(
    sampler: Sampler,
    base: nn.Module,
    images: Tensor,
    members: int,
    generator: torch.Generator,
    work: Workload,
    rounding: Rounding | None,
) -> Iterator[Group]:
    """Draw the members of all `images`."""
    draws = sampler.sample(base, images, members * len(images), generator)
    places = torch.arange(members * len(images), device=images.device).view(members, -1).T
    return Group(sampler, base, images, draws, places, work, rounding).parted()


def joined(some: list[Group]) -> Group:
    """One group of all their images, with the same members."""
    starts = accumulate((group.places.numel() for group in some), initial=0)
    places = torch.cat([group.places + start for group, start in zip(some, starts, strict=False)])
    draws: list[Draw] = []
    for same in zip(*(group.draws for group in some), strict=True):
        whole = tuple(map(torch.cat, zip(*map(parts, same), strict=True)))
        draws.append(whole if isinstance(same[0], tuple) else whole[0])
    return replace(some[0], images=torch.cat([group.images for group in some]), draws=draws, places=places)


def all_rows(part: Group | Fixed) -> Tensor:
    return torch.arange(len(part.images), device=part.images.device)


def rows_of(images: Tensor, rows: Tensor) -> Tensor:
    """`images[rows]`, in their layout, several times as fast."""
    if images.is_contiguous():
        return images.index_select(0, rows)
    return images.movedim(1, -1).index_select(0, rows).movedim(-1, 1)


def _choices_in(draws: list[Draw]) -> list[Tensor]:
    small = (part for draw in draws for part in parts(draw) if 0 < part.shape[1:].numel() <= _LARGEST_CHOICE)
    return [part.reshape(len(part), -1) for part in small]


def _may_differentiate() -> bool:
    """Backward, forward or under `torch.func`. No derivative passes through a shared undrawn part."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
