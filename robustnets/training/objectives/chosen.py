"""The objective that a recipe's settings choose."""

from robustnets.training.objectives.adversarial import Adversarial
from robustnets.training.objectives.awp import AWP
from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.fast_fgsm import FastFGSM
from robustnets.training.objectives.gaussian import Gaussian
from robustnets.training.objectives.generalised import Generalised
from robustnets.training.objectives.mart import MART
from robustnets.training.objectives.noisy_fgsm import NoisyFGSM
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
    fallback = pgd if recipe.guard else None
    objectives: dict[str, Objective] = {
        "none": CrossEntropy(smoothing),
        "fgsm": FastFGSM(eps, smoothing, fallback=fallback, norm=norm),
        "nfgsm": NoisyFGSM(eps, smoothing, fallback=fallback, norm=norm),
        "pgd": pgd,
        "trades": TRADES(eps, steps, recipe.beta, smoothing, norm=norm),
        "mart": MART(eps, steps, recipe.beta, smoothing, norm=norm),
    }
    return objectives[recipe.adversary]


def in_effect(objective: Objective, recipe: Recipe, *, attacks: bool, collapsed: bool) -> Objective:
    """What a step minimises: `objective` with the recipe's weight perturbation, generalised loss and noise.

    Until it `attacks`, cross-entropy takes its place; and once it has `collapsed`, its fallback does.
    """
    if not attacks:
        objective = CrossEntropy(recipe.label_smoothing)
    elif collapsed and isinstance(objective, FastFGSM) and objective.fallback:
        objective = objective.fallback
    if recipe.awp and isinstance(objective, Adversarial):
        objective = AWP(objective, recipe.awp)
    if recipe.gce and attacks:
        objective = Generalised(objective, recipe.gce)
    return Gaussian(recipe.sigma, objective) if recipe.sigma else objective
