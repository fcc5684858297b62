"""The networks that the graybox attacker has. What a model offers is believed only if it behaves as its name says."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustnets.attacks.inner import inner_networks
from robustnets.attacks.probing import SAMPLE
from robustnets.attacks.victim import Victim
from robustnets.defense.bagged import Bagged
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.errors import InputError
from robustnets.seeds import derive_seed

Probe = Callable[[nn.Module, str], Victim]
"""Makes a network a victim, in the role that is named."""

_AGREEMENT = 0.5  # a defense changes some clean answers, and a part of a network gets most of them wrong


def graybox_sources(defender: Victim, images: Tensor, base: nn.Module | None, probe: Probe) -> dict[str, Victim]:
    found = {"graybox_base": _offered_base(defender, images[:SAMPLE], probe) if base is None else probe(base, "base")}
    # Lightning modules have a `freeze` of another meaning, which takes no seed.
    freeze = getattr(defender.model, "freeze", None)
    if callable(freeze) and "seed" in inspect.signature(freeze).parameters:
        served = freeze(derive_seed(defender.seed, "served"))
        found["graybox_served"] = probe(served, "served") if isinstance(served, nn.Module) else None
    return {source: victim for source, victim in found.items() if victim}


def _offered_base(defender: Victim, images: Tensor, probe: Probe) -> Victim | None:
    """`model.base`, if it classifies the very images that the model takes, much as the model does, but not just so."""
    if not isinstance(offered := getattr(defender.model, "base", None), nn.Module):
        return None
    if isinstance(defender.model, RandomEnsemble | Bagged):
        return probe(offered, "base")
    try:
        base = probe(offered, "base")
    except InputError:  # a backbone, say
        return None
    ours, theirs = defender.stream("base"), base.stream("base")
    if base.classes != defender.classes or (ours.labels(images) == theirs.labels(images)).float().mean() < _AGREEMENT:
        return None
    # A network that is fed normalised or rescaled images is a part of the model, and not the model without a defense.
    fed = [network for network in inner_networks(ours, images, innermost=False) if network.module is offered]
    if any(network.normalisation is not None or network.shape != images.shape[1:] for network in fed):
        return None
    if defender.random or defender.uses_predict:
        return base
    moved = (images + torch.rand_like(images) / 255).clamp(0, 1)  # off the 8-bit grid, which rounding would keep
    return (
        None
        if torch.allclose(ours.scores(moved).log_softmax(1), theirs.scores(moved).log_softmax(1), atol=1e-3)
        else base
    )
