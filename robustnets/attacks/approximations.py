"""Every way to a gradient that might fool a model, as Tramèr et al. (https://arxiv.org/abs/2002.08347) try by hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustnets.attacks.ball import Ball
from robustnets.attacks.bpda import Unmasked
from robustnets.attacks.dequantising import dequantised
from robustnets.attacks.inner import InnerNetwork, as_logits, inner_networks, replayed
from robustnets.attacks.victim import MOST_NETWORKS, Approximation, Victim
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.seeds import all_seeded

OWN = "the model's own gradient"
GIVEN = "the given approximation"
FLOATS = "the network in floats"
MEMBER = "one member a step"
DETECTOR = "with the detector"
_TELLING = 0.2  # of the rejections, that a statistic must explain; one that has no say explains few
_SMOOTHING = 0.25  # of eps, for each pixel: enough to average over jumps, and little enough to stay near the point

Logits = Callable[[Victim, Tensor], Tensor]


def candidates(victim: Victim, images: Tensor, given: nn.Module | None) -> Iterator[Approximation]:
    """From the most faithful. Many will fail on this model, or repeat another."""
    if given is not None:
        yield Approximation(GIVEN, partial(_given, given))
    if callable(member := getattr(victim.model, "member", None)) and not isinstance(member, nn.Module):
        yield Approximation(MEMBER, lambda victim, images: victim.seeded.member(images)[:, None], averaged=True)
    if isinstance(victim.model, RandomEnsemble):
        return
    yield Approximation(OWN, _own, exact=not victim.uses_predict)
    if (floats := dequantised(victim.model)) is not None:
        yield Approximation(FLOATS, partial(_given, floats))
    for name, options in _UNMASKINGS.items():
        outputs, inside = (partial(_unmasked, inside=inside, **options) for inside in (False, True))
        yield Approximation(name, outputs, exact=not victim.uses_predict)
        yield from _of_several(f"{name}, at the logits inside", inside, alone=not victim.random)
    networks = inner_networks(victim.stream("inner"), images)
    for network in networks[:MOST_NETWORKS]:
        yield Approximation(f"the inner network '{network.name}'", partial(_together, [network]))
    if len(networks) > 1:
        yield from _of_several("the inner networks", partial(_together, networks))
    if networks:
        yield Approximation("BPDA into the last inner network", partial(replayed, networks, last_only=True))
        yield from _of_several("BPDA into every inner network", partial(replayed, networks, last_only=False))


def variations(victim: Victim, best: Approximation, ball: Ball, images: Tensor) -> Iterator[Approximation]:
    """The best so far without its noise; or with some, which mends a shattered gradient."""
    if isinstance(victim.model, RandomEnsemble):
        return
    if victim.random:
        yield Approximation(f"{best.name}, with the noise off", partial(_without_noise, best.logits))
        if best.noisy:
            yield Approximation(f"{best.name}, on one draw", partial(_on_one_draw, best.logits))
        return
    sigma = _SMOOTHING * ball.eps / (1 if ball.norm == "linf" else math.sqrt(images[0].numel()))

    def smoothed(victim: Victim, images: Tensor) -> Tensor:
        noise = torch.randn(images.shape, device=images.device, dtype=images.dtype)
        return best.logits(victim, (images + sigma * noise).clamp(0, 1))

    yield Approximation(f"{best.name}, averaged over input noise", smoothed)


def with_detector(probes: Tensor, rejected: Tensor) -> Iterator[Approximation]:
    """The classifier together with its detector, as one more class that means "rejected" (Carlini and Wagner,
    https://arxiv.org/abs/1705.07263). Which statistics raise the alarm, and where, is learnt from `probes`."""
    for name, options in _UNMASKINGS.items():
        yield Approximation(f"{name}, {DETECTOR}", _WithDetector(probes, rejected, options))


@dataclass
class _WithDetector:
    probes: Tensor
    rejected: Tensor
    options: dict[str, Any]
    alarms: tuple[Tensor, Tensor, Tensor] | None = None
    """The statistics that matter; what brings each to the scale of logits, rising towards rejection; its threshold."""

    def __call__(self, victim: Victim, images: Tensor) -> Tensor:
        self.alarms = self.alarms or self._calibrated(victim)
        (which, scale, threshold), (scores, statistics) = self.alarms, self._read(victim, images)
        alarm = (scale * statistics[:, which] - threshold).amax(1)
        return torch.cat([scores, (scores.amax(1) + alarm)[:, None]], 1)[:, None]

    def _read(self, victim: Victim, images: Tensor) -> tuple[Tensor, Tensor]:
        block, _ = _run_unmasked(victim, images, **self.options)
        apart = block.logits and victim.classes > 2  # with two classes, a detector's own logits look like the model's
        scores = torch.cat(block.logits, 1).mean(1) if apart else _own(victim, images)[:, 0]
        return scores, torch.stack(block.statistics, 1)

    def _calibrated(self, victim: Victim) -> tuple[Tensor, Tensor, Tensor]:
        """A threshold is taken to be the furthest value that was accepted, on either side."""
        parts = [[one.detach() for one in self._read(victim, part.clone())] for part in self.probes.split(victim.batch)]
        scores, statistics = map(torch.cat, zip(*parts, strict=True))
        which = torch.arange(statistics.shape[1], device=scores.device).repeat(2)
        scale = scores.std() / statistics.std(0).clamp(min=1e-30)
        scale = torch.cat([scale, -scale])
        values = scale * statistics[:, which]
        threshold = values[~self.rejected].amax(0)
        telling = (values[self.rejected] > threshold).float().mean(0) > _TELLING
        return which[telling], scale[telling], threshold[telling]


_UNMASKINGS: dict[str, dict[str, Any]] = {
    "BPDA through rounding and breaks": {"identity": False, "force_grad": True},
    "BPDA with the identity": {"identity": True, "force_grad": False},
    "BPDA with the identity, under no_grad": {"identity": True, "force_grad": True},
}


def _own(victim: Victim, images: Tensor) -> Tensor:
    return victim.log_scale(victim.forward(images))[:, None]


def _given(module: nn.Module, victim: Victim, images: Tensor) -> Tensor:
    return as_logits(module(images))[:, None]


def _run_unmasked(victim: Victim, images: Tensor, identity: bool, force_grad: bool) -> tuple[Unmasked, Any]:
    images = images if images.requires_grad else images.requires_grad_()
    with torch.enable_grad(), Unmasked(images, victim.classes, identity, force_grad) as block:
        return block, victim.serve(images)


def _unmasked(victim: Victim, images: Tensor, inside: bool, **options: bool) -> Tensor:
    block, answer = _run_unmasked(victim, images, **options)
    return torch.cat(block.logits, 1) if inside else victim.log_scale(answer)[:, None]


def _together(networks: Sequence[InnerNetwork], victim: Victim, images: Tensor) -> Tensor:
    return torch.stack([network(images.clone()) for network in networks], 1)


def _of_several(name: str, logits: Logits, alone: bool = False) -> Iterator[Approximation]:
    """Each network must be fooled, as in a vote or a random choice; or their mean; or one that outweighs the rest."""

    def mean(victim: Victim, images: Tensor) -> Tensor:
        return logits(victim, images).float().log_softmax(2).logsumexp(1, keepdim=True)

    def only(place: int, victim: Victim, images: Tensor) -> Tensor:
        return logits(victim, images)[:, place, None]

    yield Approximation(name, logits)
    yield Approximation(f"{name}, averaged", mean)
    for place in range(MOST_NETWORKS if alone else 0):
        yield Approximation(f"{name}, number {place + 1} alone", partial(only, place))


def _on_one_draw(logits: Logits, victim: Victim, images: Tensor) -> Tensor:
    """The same draw at every step of a run. Where draws pull apart, their mean gradient leads nowhere."""
    with all_seeded(victim.seed, victim.device):
        return logits(victim, images)


def _without_noise(logits: Logits, victim: Victim, images: Tensor) -> Tensor:
    with _MeanDraws():
        return logits(victim, images)


class _MeanDraws(TorchFunctionMode):
    """Inside this block, normal and uniform draws give their mean, and dropout drops nothing."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("dropout"):
            return args[0]
        result = func(*args, **kwargs)
        if name in ("randn", "randn_like"):
            return result.zero_()
        if name in ("rand", "rand_like"):
            return result.fill_(0.5)
        given = args[1:] if name.endswith("_") else args
        if name in ("normal", "normal_"):
            return result.zero_().add_(given[0] if given else kwargs.get("mean", 0))
        return result.fill_(sum(given) / 2) if name == "uniform_" and len(given) == 2 else result
