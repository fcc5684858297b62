"""AutoAttack with its published budgets (Croce and Hein, https://arxiv.org/abs/2003.01690), from torchattacks' parts.

torchattacks' own AutoAttack trusts single draws between its parts, and gives `rand` a tenth of its steps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.attacks.attacked import AttackedModel, victim_of
from robustnets.attacks.ball import Ball
from robustnets.attacks.bridge import run
from robustnets.attacks.protocol import Found
from robustnets.attacks.victim import Victim


@dataclass(frozen=True)
class AutoAttack:
    """`standard` is APGD, targeted APGD, targeted FAB and Square. A random model gets `rand`: APGD with either loss."""

    steps: int = 100
    """Of each run of APGD and FAB."""
    target_classes: int = 9
    """How many of the likeliest wrong classes the targeted attacks try."""
    queries: int = 5000
    """Square's budget for each image."""
    eot_draws: int = 20
    """For a random model, the draws over which each gradient is averaged."""

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        ball = Ball(norm, eps)
        victim = victim_of(model, images, labels, ball)
        parts = self._parts(victim, {"eps": eps, "norm": norm.capitalize()})
        if victim.random:
            return Found([candidate for part in parts for candidate in run(part, images, labels)])
        found, standing = images.clone(), victim.labels(images) == labels
        for part in parts:
            rows = standing.nonzero()[:, 0]
            for candidate in run(part, images[rows], labels[rows]) if len(rows) else []:
                candidate = ball.project(candidate.nan_to_num(), images[rows])
                fooled = victim.labels(candidate) != labels[rows]
                found[rows[fooled]], standing[rows[fooled]] = candidate[fooled], torch.tensor(False)
        return Found([found])

    def _parts(self, victim: Victim, ball: dict[str, Any]) -> Iterator[Any]:
        import torchattacks

        model, stepped = AttackedModel(victim, draws=self.eot_draws), ball | {"steps": self.steps}
        yield torchattacks.APGD(model, loss="ce", **stepped)
        if victim.random:
            yield from [torchattacks.APGD(model, loss="dlr", **stepped)] * (victim.classes > 2)
            return
        ranks = range(2, min(victim.classes, self.target_classes + 1) + 1)
        for kind in [torchattacks.APGDT] * (victim.classes > 3) + [torchattacks.FAB]:  # the targeted DLR loss needs 4
            for rank in ranks:
                part = kind(model, **stepped)
                part.target_class, part.multi_targeted = rank, True  # FAB then takes it as a rank
                yield part
        yield torchattacks.Square(AttackedModel(victim, gradients=False), n_queries=self.queries, **ball)
