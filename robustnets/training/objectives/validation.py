"""The attack by which robust accuracy is validated."""

from robustnets.training.objectives.adversarial import Adversarial
from robustnets.training.objectives.pgd import PGD
from robustnets.training.objectives.protocol import Objective
from robustnets.training.recipes import Recipe

_STEPS = 10  # enough to choose an epoch by, though no verdict


def validation_attack(objective: Objective, recipe: Recipe) -> PGD | None:
    """PGD in the ball that training uses; None if that has no radius."""
    ball = objective if isinstance(objective, Adversarial) else recipe
    return PGD(ball.eps, _STEPS, norm=ball.norm) if ball.eps else None
