"""Randomised smoothing: radii within which no attack can change a smoothed model's answer.

Cohen, Rosenfeld and Kolter, 2019: https://arxiv.org/abs/1902.02918
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from robustnets.attacks.victim import Victim
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.seeds import generator_for

SAMPLES, ALPHA, _SELECTION = 100_000, 0.001, 100  # the paper's n, alpha and n0


@dataclass(frozen=True, eq=False)
class Certificate:
    """For the smoothed model, which answers with the class that the model gives most often under Gaussian noise."""

    radii: Tensor
    """(N,) L2 radii; 0 for a wrong answer or none. Each is too large with probability at most `alpha`."""
    samples: Tensor
    """(N,): the noisy copies of each image that the model was asked about."""
    sigma: float
    """The standard deviation of the noise."""
    alpha: float
    """The chance that an image's radius is too large."""

    def accuracy(self, radius: float) -> float:
        """The share of the images that are surely right within `radius`."""
        return self.estimate(radius).value

    def estimate(self, radius: float) -> Estimate:
        """`accuracy`, with its interval over images."""
        return estimate_accuracy((self.radii > 0) & (self.radii >= radius))


def certificate_of(
    victim: Victim,
    images: Tensor,
    labels: Tensor,
    sigma: float,
    samples: int = SAMPLES,
    alpha: float = ALPHA,
    radius: float | None = None,
) -> Certificate:
    """With `radius`, look after 100, 200, 400, ... samples, and stop for an image once it is clear on which side of
    that radius it lies. The looks share `alpha` equally, so by the union bound each radius is as sure as before."""
    victim = replace(victim, uses_predict=False).stream(
        "certificate"
    )  # noise leaves [0, 1], which `predict` may refuse
    generator = generator_for(victim.seed, "noise", device=images.device)

    def votes(rows: Tensor, count: int) -> Tensor:
        """(rows, classes + 1). A draw that a whole call shares must count for only one sample of an image."""
        shared = victim.random and not isinstance(victim.model, RandomEnsemble)
        size, total = min(victim.batch, len(rows)) if shared else victim.batch, count * len(rows)
        found = torch.zeros(len(rows), victim.classes + 1, dtype=torch.long, device=rows.device)
        for first in range(0, total, size):
            places = torch.arange(first, min(first + size, total), device=rows.device) % len(rows)
            clean = images[rows[places]]
            noise = torch.randn(clean.shape, generator=generator, device=clean.device, dtype=clean.dtype)
            found.index_put_((places, victim.labels(clean + sigma * noise)), torch.ones_like(places), accumulate=True)
        return found

    everything = torch.arange(len(images), device=images.device)
    rows = everything[votes(everything, _SELECTION).argmax(1) == labels]
    early = [] if radius is None else range(math.ceil(math.log2(max(samples / _SELECTION, 1))))
    looks = [*(_SELECTION * 2**doubling for doubling in early), samples]
    radii, used = np.zeros(len(images)), np.full(len(images), _SELECTION)
    right, seen, share = np.zeros(len(rows)), 0, alpha / len(looks)
    for look in looks:
        if not len(rows):
            break
        right, seen = right + votes(rows, look - seen).gather(1, labels[rows, None])[:, 0].cpu().numpy(), look
        places = rows.cpu().numpy()
        lowest = sigma * special.ndtri(_lower_bound(right, seen, share))
        radii[places], used[places] = np.maximum(lowest, 0), _SELECTION + seen
        if radius is not None:
            # Giving up early costs no soundness. Nor is there a point in going on if all samples could not show it.
            best = np.floor(samples * (1 - _lower_bound(seen - right, seen, share)))
            going = (lowest < max(radius, 1e-12)) & (
                sigma * special.ndtri(_lower_bound(best, samples, share)) >= radius
            )
            rows, right = rows[torch.from_numpy(going)], right[going]
    return Certificate(torch.from_numpy(radii), torch.from_numpy(used), sigma, alpha)


def _lower_bound(successes: np.ndarray, trials: int, alpha: float) -> np.ndarray:
    """Clopper and Pearson's, for a probability."""
    return np.where(successes > 0, special.betaincinv(np.maximum(successes, 1), trials - successes + 1, alpha), 0)
