"""Refusing what is not an image in [0, 1]."""

import math

from torch import Tensor

from robustnets.errors import InputError

_OVERSHOOT = 0.1  # beyond [0, 1]: room for bicubic resizing and unclipped perturbations, none for normalised images


def require_floats(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"the defense takes a tensor of floats in [0, 1], not a {type(images).__name__}")
    if not images.is_floating_point():
        raise InputError(f"the defense takes floats in [0, 1], not {images.dtype}; divide by 255")


def require_pixels(images: Tensor) -> None:
    require_floats(images)
    if not images.numel():
        return
    low, high = images.amin().item(), images.amax().item()
    if not math.isfinite(low + high):
        raise InputError("the defense takes floats in [0, 1], and these images hold NaN or infinity")
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        advice = "divide by 255" if low >= 0 else "normalise inside the model instead, and clip any noise"
        raise InputError(f"the defense takes floats in [0, 1], and these span [{low:.4g}, {high:.4g}]: {advice}")
