"""The model as an attack is handed it."""

import torch
from torch import Tensor, nn

from robustnets.attacks.approximations import MEMBER, OWN
from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.choosing import with_approximations
from robustnets.attacks.goal import Goal
from robustnets.attacks.probing import probe
from robustnets.attacks.victim import Victim
from robustnets.errors import InputError

_USUAL_SPREADS = (2.0, 20.0)  # the range of logits for which cross-entropy neither flattens nor saturates
_EOT_DRAWS, _MEMBER_DRAWS = 4, 10  # averaged in each answer; a member says less than a whole answer does
_LOWEST = 1e3  # below an image's best score; a lower one would cost the others their precision


class AttackedModel(nn.Module):
    """The model's scores, averaged over draws (EOT), in a form that no loss trips on; or, if its own gradient does
    not work, those of the best approximation.

    With `gradients=False` it gives one served answer for each query.
    """

    def __init__(self, victim: Victim, gradients: bool = True, draws: int | None = None) -> None:
        super().__init__()
        self.anchor = nn.Parameter(
            torch.empty(0, device=victim.device), requires_grad=False
        )  # tells attacks the device
        self.victim = victim
        kept = sorted(victim.approximations, key=lambda one: one.name not in (OWN, MEMBER))
        self.approximation = kept[0] if gradients and kept else None
        self.draws = 1
        if self.approximation and self.approximation.noisy:
            self.draws = draws or (_MEMBER_DRAWS if self.approximation.averaged else _EOT_DRAWS)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.approximation:
            if images.requires_grad and torch.is_grad_enabled():
                images = images.view_as(images)
                images.register_hook(_usable)
            scores = torch.cat([self.victim.logits(self.approximation, images) for _ in range(self.draws)], 1).mean(1)
            (low, high), spread = _USUAL_SPREADS, self.approximation.spread
            scores = scores * (min(max(spread, low), high) / spread)
        else:
            scores = self.victim.scores(images)
        if self.victim.progress:
            self.victim.progress.saw(images, scores, self.draws)
        # CW, EAD and UPGD hide a class by multiplying its score with 0, so every score must be above 0.
        fixed = scores.detach()
        return scores - fixed.amin(1, keepdim=True).clamp(min=fixed.amax(1, keepdim=True) - _LOWEST) + 1


def victim_of(model: nn.Module, images: Tensor, labels: Tensor, ball: Ball, gradients: bool = True) -> Victim:
    """The victim behind what `evaluate` hands an attack. Any other module is probed here, as it is."""
    if isinstance(model, AttackedModel):
        return model.victim
    victim, _ = probe(model, images, labels)
    if gradients:
        victim = with_approximations(victim, images, Goal.untargeted(labels, victim.classes), ball)
        if not victim.approximations:
            raise InputError(
                "this attack needs a gradient, and the model gives none; pass robustnets.evaluate an approximation, "
                "or use a query attack such as square"
            )
    return victim


def _usable(gradient: Tensor) -> Tensor:
    """Contiguous for `.view`, and never all zero or NaN, on which the momentum attacks divide 0 by 0."""
    gradient = gradient.nan_to_num(0, 0, 0).contiguous()
    alive = per_image(gradient.flatten(1).any(1), gradient)
    return gradient if alive.all() else torch.where(alive, gradient, 1e-12 * torch.randn_like(gradient))
