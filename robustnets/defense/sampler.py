"""Sampling members from the sources of randomness, and running them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from robustnets.defense.exporting import is_exporting
from robustnets.defense.patches import Patches
from robustnets.defense.rounding import Rounded, Rounding
from robustnets.defense.settings import DrawSettings
from robustnets.defense.sites import OUT_OF_REACH, first_convolutions
from robustnets.defense.sources import InputNoise, Mirror, RedrawnWeights, Shift, Site, Source, WeightNoise
from robustnets.defense.sources.protocol import Draw, check_behaviour, parts
from robustnets.defense.substitution import RegroupedBatchError, Substitution
from robustnets.defense.undrawn import Kept, SparseDraw, Undrawn
from robustnets.distribution.laws import Law
from robustnets.errors import InputError
from robustnets.outputs import logits_in
from robustnets.storage.contents import plain_name

_IMAGE = ""  # in place of a parameter's name
_SPARSE = 0.25  # of a layer's weights; with more of them redrawn, adding their changes is no faster than convolving


def sources_of(settings: DrawSettings) -> list[Source]:
    """Those that the settings switch on, then those that they give."""
    switched: list[tuple[object, Source]] = [
        (settings.fraction, RedrawnWeights(settings.fraction, settings.layers, settings.biases)),
        (settings.weight_noise, WeightNoise(settings.weight_noise, settings.layers)),
        (settings.mirror, Mirror()),
        (settings.shift or settings.mirror, Shift(settings.shift)),  # even of 0: a seed's members depend on it
        (settings.input_noise, InputNoise(settings.input_noise)),
    ]
    return [source for on, source in switched if on] + list(settings.given_sources)


class Sampler:
    """The members of one network. It never writes to that network."""

    def __init__(self, network: nn.Module, laws: Mapping[str, Law], settings: DrawSettings) -> None:
        self.settings, self.sources = settings, sources_of(settings)
        self._positions = list(map(_positions, self.sources))
        self._deepest = max((positions[-1] for positions in self._positions if positions), default=0)
        self._steps: list[tuple[Source, str]] | None = None
        self._sizes: dict[torch.Size, int] = {}
        shapes = {plain_name(name): tuple(tensor.shape) for name, tensor in network.named_parameters()}
        kernels = [name for name, shape in shapes.items() if len(shape) > 2]
        if self._deepest > len(kernels):
            raise InputError(f"layers reaches {self._deepest}, but the model has {len(kernels)} convolutions")
        self.laws = self._needed(laws, shapes, kernels)

    def sample(self, network: nn.Module, images: Tensor, count: int, generator: torch.Generator) -> list[Draw]:
        """`count` independent members for images like these, on their device: a draw for each source and site."""
        draws = []
        for source, name in self._steps or self._find_steps(network, images):
            draw = source.sample(self._site(name, network, images), count, generator)
            draws.append(_mapped(draw, lambda part: part.to(images.device)))
        return draws

    def run(
        self,
        network: nn.Module,
        images: Tensor,
        draws: Sequence[Draw],
        shared: tuple[Kept, Tensor] | None = None,
        rounding: Rounding | None = None,
    ) -> Tensor:
        """The logits, with a member for each image or one for all.

        `shared` is what an image's members share in the first drawn layer, and which of its images each of these is.
        With `rounding`, convolutions run in bfloat16.
        """
        steps = list(zip(self._steps or [], draws, strict=True))
        if on_images := [(source, draw) for (source, name), draw in reversed(steps) if name == _IMAGE]:
            seen = images.contiguous()  # in which sources are fastest, and may use `.view`
            for source, draw in on_images:
                seen = source.apply(seen, _mapped(draw, lambda part: part.expand(images.shape[0], *part.shape[1:])))
            images = seen.to(images.dtype) if is_exporting() else torch.empty_like(images).copy_(seen)
        drawn: dict[str, Any] = {}
        for (source, name), draw in steps:
            if shared and isinstance(undrawn := shared[0], Undrawn) and name == undrawn.name:
                sparse = cast(RedrawnWeights, source), cast(tuple[Tensor, Tensor], draw)
                drawn[name] = SparseDraw(undrawn, shared[1], *sparse)
            elif name != _IMAGE:
                parameter = _parameter(network, name).contiguous()
                values = drawn.get(name, parameter.expand(len(parts(draw)[0]), *parameter.shape))
                drawn[name] = source.apply(values, draw).to(parameter.dtype)
        if not rounding:
            return self._substituted(network, images, drawn)
        patches = None
        if shared and isinstance(kept := shared[0], Patches):
            patches = kept, shared[1].numpy(), id(_parameter(network, kept.name))
        return self._substituted(network, images, drawn, partial(Rounded, rounding=rounding, shared=patches))

    @property
    def first_site(self) -> str | None:
        """The first drawn weights, if a member changes nothing before them. Known after `sample`."""
        names = [name for _, name in self._steps or []]
        return names[0] if names and _IMAGE not in names else None

    @property
    def sparse_site(self) -> str | None:
        """`first_site`, if a member changes few of those weights."""
        sources = [source for source, name in self._steps or [] if name == self.first_site]
        few = len(sources) == 1 and type(sources[0]) is RedrawnWeights and sources[0].fraction <= _SPARSE
        return self.first_site if few and not self.settings.rescale else None

    def size(self, network: nn.Module, images: Tensor) -> int:
        """How many numbers one member's draws hold."""
        if images.shape[1:] not in self._sizes:
            draws = self.sample(network, images, 1, torch.Generator(images.device))
            self._sizes[images.shape[1:]] = sum(part.numel() for draw in draws for part in parts(draw))
        return self._sizes[images.shape[1:]]

    def _site(self, name: str, network: nn.Module, images: Tensor) -> Site:
        return Site(plain_name(name), images[0].detach() if name == _IMAGE else _parameter(network, name), self.laws)

    def _substituted(
        self,
        network: nn.Module,
        images: Tensor,
        drawn: Mapping[str, Tensor | SparseDraw],
        mode: Callable[..., Substitution] | None = None,
    ) -> Tensor:
        names = {id(_parameter(network, name)): name for name in drawn}
        for_gradients = torch.is_grad_enabled() and (images.requires_grad or network.training)
        by_id = {key: drawn[name] for key, name in names.items()}
        substitution = (
            mode(by_id, images) if mode else Substitution(by_id, images, self.settings.rescale, for_gradients)
        )
        try:
            with substitution:
                logits = logits_in(network(images))
        except RegroupedBatchError as error:
            if error.args[0] is not substitution:  # it is that of an ensemble around this one
                raise
            if network.training:
                raise InputError("a model that splits or stacks its batch cannot train with drawn weights") from None
            whole = {
                name: one.written_into(_parameter(network, name)) if isinstance(one, SparseDraw) else one
                for name, one in drawn.items()
            }
            alone = [{name: rows[row % len(rows)][None] for name, rows in whole.items()} for row in range(len(images))]
            return torch.cat([self._substituted(network, x[None], own) for x, own in zip(images, alone, strict=True)])
        if substitution.unused:
            raise InputError(
                f"the draw of {names[substitution.unused.pop()]} took no effect, so the answer would be undefended. "
                f"The model must run that layer for every image, and {OUT_OF_REACH}"
            )
        return logits if logits.ndim == 2 else logits.reshape(images.shape[0], -1)  # as after `squeeze` on one image

    def _find_steps(self, network: nn.Module, images: Tensor) -> list[tuple[Source, str]]:
        """Each source with each of its sites, in the order of sampling. That order fixes the members that a seed
        gives, so it must stay: layer by layer, then the image's sources from last to first."""
        steps: list[tuple[Source, str]] = []
        placed = list(zip(self.sources, self._positions, strict=True))
        for position, layer in enumerate(
            first_convolutions(network, images, self._deepest) if self._deepest else [], 1
        ):
            for source in (source for source, positions in placed if position in positions):
                if layer.weight is None:
                    raise InputError(
                        f"convolution {position} computes its weights (as weight_norm does) or copies them, so they "
                        "have no law; remove that parametrisation, and fit the laws again"
                    )
                steps.append((source, layer.weight))
                if getattr(source, "biases", False):
                    if layer.bias is None:
                        raise InputError(
                            f"biases is set, but convolution {position} has none, and no BatchNorm after it"
                        )
                    steps.append((source, layer.bias))
        steps += [(source, _IMAGE) for source, positions in reversed(placed) if not positions]
        for source, name in steps:
            if any(source is given for given in self.settings.given_sources):
                check_behaviour(source, self._site(name, network, images))
        self._steps = steps
        return steps

    def _needed(self, laws: Mapping[str, Law], shapes: Mapping[str, object], kernels: list[str]) -> dict[str, Law]:
        """The laws that the sources could need, checked against the network."""
        needing = [source for source in self.sources if getattr(source, "needs_laws", False)]
        if not needing:
            return {}
        if sum(name in laws for name in kernels) < max(len(_positions(source)) for source in needing):
            absent = next(name for name in kernels if name not in laws)
            raise InputError(f"there is no law for {absent}; fit the laws to replicates of this architecture")
        biases = any(getattr(source, "biases", False) for source in needing)
        wanted = kernels + [name for name in shapes if biases and name.endswith("bias")]
        kept = {name: laws[name] for name in wanted if name in laws}
        for name, law in kept.items():
            if law.shape != shapes[name]:
                raise InputError(f"the law of {name} is for shape {law.shape}, and the model has {shapes[name]}")
        return kept


def select(draws: Sequence[Draw], rows: Tensor) -> list[Draw]:
    """The draws of some members."""
    return [_mapped(draw, lambda part: part.index_select(0, rows)) for draw in draws]


def _parameter(network: nn.Module, name: str) -> Tensor:
    """Or the tensor that stands in for it during a `functional_call`, which `get_parameter` refuses."""
    return attrgetter(name)(network)


def _positions(source: Source) -> Sequence[int]:
    """Of the convolutions that it changes; none if it changes the image."""
    if (layers := getattr(source, "layers", None)) is None:
        return ()
    layers = DrawSettings.parse({"layers": layers}, type(source).__name__).layers
    return range(1, layers + 1) if isinstance(layers, int) else layers


def _mapped(draw: Draw, change: Callable[[Tensor], Tensor]) -> Draw:
    return tuple(map(change, draw)) if isinstance(draw, tuple) else change(draw)
