"""CIFAR-10 and CIFAR-100."""

from typing import Any

from robustnets.data.dataset import Dataset
from robustnets.data.published import Published, load_published
from robustnets.data.settings import ImageSettings
from robustnets.quantities import takes

_SIZES = (50_000, 10_000)
_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR10 = Published("cifar10", "CIFAR10", "cifar-10-batches-py", _SIZES, _CLASSES)
CIFAR100 = Published("cifar100", "CIFAR100", "cifar-100-python", _SIZES, tuple(map(str, range(100))), "fine_label")


@takes(ImageSettings)
def cifar10(**settings: Any) -> Dataset:
    """60,000 colour images of 32x32 in ten classes.

    Krizhevsky, "Learning Multiple Layers of Features from Tiny Images" (2009),
    https://www.cs.toronto.edu/~kriz/learning-features-2009-TR.pdf
    """
    return load_published(CIFAR10, ImageSettings.parse(settings, "data"))


@takes(ImageSettings)
def cifar100(**settings: Any) -> Dataset:
    """As `cifar10`, and from the same report, in a hundred classes."""
    return load_published(CIFAR100, ImageSettings.parse(settings, "data"))
