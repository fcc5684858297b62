"""Drawing members: which weights each replaces and with what, and how it sees the image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.defense.drawn import Drawn
from robustnets.defense.folding import Folded, Pairs, find_pairs, fold
from robustnets.defense.sites import Site, find_sites
from robustnets.defense.variant import Variant
from robustnets.distribution.laws import Law
from robustnets.errors import InputError
from robustnets.storage.checkpoints import plain_name

Draws = dict[tuple[str, str], Tensor]
"""Random tensors with a row for each draw, by what they are and by the parameter that they belong to."""

_IMAGE = ""


@dataclass(eq=False)
class Drawing:
    """The draws of one variant, for one network. It never writes to that network."""

    laws: Mapping[str, Law]
    variant: Variant
    _sites: list[Site] | None = field(default=None, init=False)
    _pairs: Pairs | None = field(default=None, init=False)

    def sites(self, network: nn.Module, images: Tensor) -> list[Site]:
        if self._sites is None:
            self._sites = find_sites(network, images, self.variant)
        return self._sites

    def folded(self, network: nn.Module, images: Tensor) -> Folded:
        if self._pairs is None:
            self._pairs = find_pairs(network, images)
        return fold(network, self._pairs, [site.weight for site in self.sites(network, images)])

    def size(self, network: nn.Module, images: Tensor) -> int:
        """About how many numbers one draw holds."""
        weights = sum(network.get_parameter(site.weight).numel() for site in self.sites(network, images))
        share = 3 * self.variant.fraction + bool(self.variant.weight_noise)
        return 1 + int(weights * share) + images[0].numel() * bool(self.variant.input_noise)

    def sample(self, network: nn.Module, images: Tensor, count: int, generator: torch.Generator) -> Draws:
        """`count` independent draws for images like these, on their device."""
        variant = self.variant
        source: dict[str, Any] = {"generator": generator, "device": generator.device}
        draws: Draws = {}
        for site in self.sites(network, images):
            for name in self._redrawn(site):
                law = self._law(name)
                units = math.prod(law.shape) // law.unit
                draws["units", name] = choose(units, max(1, round(variant.fraction * units)), count, generator)
                draws["values", name] = law.draw(draws["units", name], generator)
            if variant.weight_noise:
                draws["noise", site.weight] = torch.randn(count, *network.get_parameter(site.weight).shape, **source)
        if variant.input_noise:
            draws["noise", _IMAGE] = torch.randn(count, *images.shape[1:], **source)
        if variant.shift or variant.mirror:
            draws["shift", _IMAGE] = torch.randint(
                -variant.shift, variant.shift + 1, (count, images.ndim - 2), **source
            )
            draws["mirror", _IMAGE] = torch.randint(1 + variant.mirror, (count, 1), **source).bool()
        return {key: tensor.to(images.device) for key, tensor in draws.items()}

    def run(self, network: nn.Module, images: Tensor, draws: Draws, folded: Folded | None = None) -> Tensor:
        """The logits, with a draw for each image or one for all."""
        if ("shift", _IMAGE) in draws:
            images = moved(images, draws["shift", _IMAGE], draws["mirror", _IMAGE])
        if ("noise", _IMAGE) in draws:
            images = images.add(draws["noise", _IMAGE].to(images.dtype), alpha=self.variant.input_noise)
        drawn = {}
        for name in dict.fromkeys(name for _, name in draws if name != _IMAGE):
            parameter = network.get_parameter(name)
            drawn[id(parameter)] = self._copies(name, parameter, draws)
        with Drawn(drawn, self.variant.rescale, folded):
            return network(images)

    def _copies(self, name: str, parameter: Tensor, draws: Draws) -> Tensor:
        """`parameter` as each draw has it."""
        copies = parameter[None]
        if ("units", name) in draws:
            values = draws["values", name].to(parameter.dtype)
            copies = parameter.reshape(1, -1, values.shape[2]).repeat(len(values), 1, 1)
            copies = copies.scatter_(1, draws["units", name][..., None].expand_as(values), values)
            copies = copies.view(-1, *parameter.shape)
        if ("noise", name) in draws:
            spread = self.variant.weight_noise * parameter.std(correction=0)
            copies = copies.addcmul(draws["noise", name].to(parameter.dtype), spread)
        return copies

    def _redrawn(self, site: Site) -> list[str]:
        names = [site.weight, site.bias] if self.variant.biases and site.bias else [site.weight]
        return names if self.variant.fraction else []

    def _law(self, name: str) -> Law:
        if (name := plain_name(name)) not in self.laws:
            raise InputError(f"there is no law for {name}; fit the laws to replicates of this architecture")
        return self.laws[name]


def choose(units: int, chosen: int, count: int, generator: torch.Generator) -> Tensor:
    """(count, chosen) indices below `units`, distinct within each row."""
    device = generator.device
    if chosen == units:
        return torch.arange(units, device=device).expand(count, -1)
    tries = 2 * chosen + 16
    if count == 1 or 4 * tries > units:
        return torch.rand(count, units, generator=generator, device=device).topk(chosen, sorted=False).indices
    # The first distinct ones of a few tries, which costs far less than a key for every unit.
    tried = torch.randint(units, (count, tries), generator=generator, device=device)
    ordered, order = tried.sort(stable=True)
    order[:, 1:] += tries * (ordered[:, 1:] == ordered[:, :-1])
    return ordered.gather(1, order.topk(chosen, largest=False, sorted=False).indices)


def moved(images: Tensor, shifts: Tensor, mirrored: Tensor) -> Tensor:
    """Each image shifted by its (axes,) pixels, with its edge repeated, and perhaps reversed along the last axis."""
    pixels = torch.zeros_like(shifts[:, :1])
    for axis, side in enumerate(images.shape[2:]):
        along = (torch.arange(side, device=images.device) + shifts[:, axis, None]).clamp_(0, side - 1)
        if axis == images.ndim - 3:
            along = torch.where(mirrored, side - 1 - along, along)
        pixels = (pixels[:, :, None] * side + along[:, None]).flatten(1)
    flat = images.flatten(2)
    return torch.empty_like(images).copy_(flat.gather(2, pixels[:, None].expand_as(flat)).view_as(images))
