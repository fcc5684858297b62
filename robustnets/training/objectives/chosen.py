"""The objective that a recipe's settings choose."""

from robustnets.training.objectives.adversarial import Adversarial
from robustnets.training.objectives.awp import AWP
from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.fast_fgsm import FastFGSM
from robustnets.training.objectives.gaussian import Gaussian
from robustnets.training.objectives.mart import MART
from robustnets.training.objectives.pgd import PGD
from robustnets.training.objectives.protocol import Objective
from robustnets.training.objectives.trades import TRADES
from robustnets.training.recipes import Recipe


def objective_of(recipe: Recipe) -> Objective:
    """The user's own, or that of `recipe.adversary`."""
    if recipe.objective is not None:
        return recipe.objective
    eps, steps, smoothing, norm = recipe.eps, recipe.pgd_steps, recipe.label_smoothing, recipe.norm
    pgd = PGD(eps, steps, smoothing, norm=norm)
    objectives: dict[str, Objective] = {
        "none": CrossEntropy(smoothing),
        "fgsm": FastFGSM(eps, smoothing, fallback=pgd if recipe.guard else None, norm=norm),
        "pgd": pgd,
        "trades": TRADES(eps, steps, recipe.beta, smoothing, norm=norm),
        "mart": MART(eps, steps, recipe.beta, smoothing, norm=norm),
    }
    return objectives[recipe.adversary]


def in_full(objective: Objective, recipe: Recipe) -> Objective:
    """`objective` with what the recipe adds to it: perturbed weights, and noise."""
    if recipe.awp and isinstance(objective, Adversarial):
        objective = AWP(objective, recipe.awp)
    return Gaussian(recipe.sigma, objective) if recipe.sigma else objective
