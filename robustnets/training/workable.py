"""Refusing, before any training, a recipe that cannot work on this data or these devices."""

import torch

from robustnets.attacks.ball import Ball
from robustnets.data.dataset import Dataset
from robustnets.errors import InputError
from robustnets.training.ranks import devices_for
from robustnets.training.recipes import Recipe
from robustnets.training.validation import validation_size


def workable_devices(recipe: Recipe, data: Dataset, first: torch.device, count: int) -> tuple[torch.device, ...]:
    """The device of each of `count` ranks, if they can train by `recipe` on `data`."""
    if recipe.eps > (widest := Ball.whole_cube(recipe.norm, data.train.images).eps):
        raise InputError(
            f"recipe.eps={recipe.eps:g}: no two of these images are over {widest:.3g} apart in {recipe.norm}, as "
            f"pixels are in [0, 1]; did you mean {recipe.eps:g}/255?"
        )
    images = len(data.train) - validation_size(recipe.validation, len(data.train))
    return devices_for(first, count, min(recipe.batch_size, images))
