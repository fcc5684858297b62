"""The networks inside a model: modules that it calls with an image, and that answer with scores."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.attacks.bpda import channel_fit
from robustnets.attacks.victim import SMALLEST_PROBABILITY, Victim
from robustnets.outputs import tensors_in

_LOOKS = 12  # calls; one of three networks, chosen once a call, is then missed under 1% of the time
_GRID = 8  # cells a side, over which compression, noise and small shifts average out
_NEARLY = 0.2  # a slope this near 1, and a level half as near, is no normalisation
_MOST_CALLS = 16  # of inner networks, that are run again for one gradient


@dataclass(frozen=True, eq=False)
class InnerNetwork:
    """A module, behind the scaling and the normalisation that the model was seen to give its input."""

    name: str
    module: nn.Module
    shape: torch.Size
    """Of one input."""
    normalisation: tuple[Tensor, Tensor] | None
    """Each channel's slope and offset."""

    def __call__(self, images: Tensor) -> Tensor:
        return self.logits(self.prepared(images))

    def prepared(self, images: Tensor) -> Tensor:
        images = _scaled(images, self.shape)
        if self.normalisation is None:
            return images
        slope, offset = self.normalisation
        return (images * slope + offset).to(images.dtype)

    def logits(self, inputs: Tensor) -> Tensor:
        return as_logits(self.module(inputs.reshape(-1, *self.shape)))


def as_logits(answer: Any) -> Tensor:
    scores = tensors_in(answer)[0].float()
    are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 0.01).all()
    return torch.where(are_probabilities, scores.clamp(min=SMALLEST_PROBABILITY).log(), scores)


def inner_networks(victim: Victim, images: Tensor, innermost: bool = True) -> list[InnerNetwork]:
    """Each call gets copies of one image, so that whatever rows a network is fed are of that image."""
    seen: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
    for look in range(_LOOKS if victim.random else 3):
        image = images[look % len(images)][None]
        with _calls_of(lambda module: module is not victim.seeded and module is not victim.model) as calls:
            victim.ask(victim.serve, image.expand(2, *image.shape[1:]))
        for module, fed, answer in calls:
            scores = tensors_in(answer)
            is_flat = fed.shape[1:] == (image.numel(),)
            is_image = is_flat or (fed.ndim == image.ndim > 2 and fed.shape[1] == image.shape[1])
            if (
                is_image
                and fed.is_floating_point()
                and len(fed)
                and scores
                and scores[0].shape == (len(fed), victim.classes)
            ):
                seen.setdefault(module, []).append((image, fed[:1]))
    names = {module: name for name, module in victim.model.named_modules()}
    return [
        _fitted(names.get(module, type(module).__name__), module, pairs)
        for module, pairs in seen.items()
        if not (innermost and any(inside in seen for inside in module.modules() if inside is not module))
    ]


def replayed(networks: Sequence[InnerNetwork], victim: Victim, images: Tensor, last_only: bool) -> Tensor:
    """BPDA that cannot disturb the model: serve `images`, then run the networks again on what they were fed, with
    the identity as the backward pass. Returns (N, calls, classes)."""
    by_module = {network.module: network for network in networks}
    with _calls_of(by_module.__contains__) as calls, torch.set_grad_enabled(victim.needs_grad):
        victim.serve(images.detach().clone())
    whole = [(by_module[module], fed) for module, fed, _ in calls if len(fed) and not len(fed) % len(images)]
    logits = []
    for network, fed in whole[-1 if last_only else -_MOST_CALLS :]:
        plain = network.prepared(images)
        # Copies of a batch stand one after another, or each image's side by side.
        orders = fed.reshape(-1, *plain.shape), fed.reshape(len(plain), -1, *plain.shape[1:]).transpose(0, 1)
        copies = min(orders, key=lambda copies: float((copies - plain.detach()).square().sum()))[:_MOST_CALLS]
        logits.append(network.logits(copies + (plain - plain.detach())).view(len(copies), len(images), -1))
    return torch.cat(logits).transpose(0, 1)


def _fitted(name: str, module: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> InnerNetwork:
    shape = pairs[0][1].shape[1:]
    images = torch.cat([_scaled(image, shape) for image, fed in pairs if fed.shape[1:] == shape])
    fed = torch.cat([fed for _, fed in pairs if fed.shape[1:] == shape]).reshape(images.shape).to(images)
    if images.ndim == 4:
        images, fed = (functional.adaptive_avg_pool2d(part, _GRID) for part in (images, fed))
    slope, offset = channel_fit(images, fed)
    if (slope - 1).abs().max() < _NEARLY and (fed - images).mean().abs() < _NEARLY / 2:
        return InnerNetwork(name, module, shape, None)
    return InnerNetwork(name, module, shape, (slope, offset))


def _scaled(images: Tensor, shape: torch.Size) -> Tensor:
    differs = len(shape) == 3 and images.shape[1:] != shape
    return functional.interpolate(images, shape[1:], mode="bilinear") if differs else images


@contextmanager
def _calls_of(wanted: Callable[[nn.Module], bool]) -> Iterator[list[tuple[nn.Module, Tensor, Any]]]:
    """This thread's calls of modules, each with a copy of its one input. A global hook also sees a network that is
    held in a list or a closure."""
    calls: list[tuple[nn.Module, Tensor, Any]] = []
    thread = threading.get_ident()

    def note(module: nn.Module, inputs: tuple[Any, ...], answer: Any) -> None:
        scores = tensors_in(answer) if threading.get_ident() == thread and wanted(module) else []
        if scores and scores[0].ndim == 2 and len(inputs) == 1 and isinstance(inputs[0], Tensor):
            calls.append((module, inputs[0].detach().clone(), answer))

    with nn.modules.module.register_module_forward_hook(note):
        yield calls
