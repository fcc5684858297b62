"""The objective that a recipe's settings choose."""

from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.fast_fgsm import FastFGSM
from robustnets.training.objectives.pgd import PGD
from robustnets.training.objectives.protocol import Objective
from robustnets.training.objectives.trades import TRADES
from robustnets.training.recipes import Recipe


def objective_of(recipe: Recipe) -> Objective:
    if recipe.objective is not None:
        return recipe.objective
    eps, steps, smoothing = recipe.eps, recipe.pgd_steps, recipe.label_smoothing
    objectives: dict[str, Objective] = {
        "none": CrossEntropy(smoothing),
        "fgsm": FastFGSM(eps, smoothing, fallback=PGD(eps, steps, smoothing) if recipe.guard else None),
        "pgd": PGD(eps, steps, smoothing),
        "trades": TRADES(eps, steps, recipe.beta, smoothing),
    }
    return objectives[recipe.adversary]
