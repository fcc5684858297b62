"""MNIST."""

from dataclasses import replace
from functools import partial
from typing import Any

from robustnets.data.dataset import Dataset
from robustnets.data.published import Published, load_published
from robustnets.data.settings import ImageSettings
from robustnets.quantities import takes

MNIST = Published("mnist", "MNIST", "MNIST", (60_000, 10_000), tuple("0123456789"), mirror=False)


@takes(ImageSettings)
def mnist(**settings: Any) -> Dataset:
    """70,000 handwritten digits. `size=28, channels=1` gives them as published.

    LeCun et al., "Gradient-Based Learning Applied to Document Recognition" (1998), https://doi.org/10.1109/5.726791
    """
    asked = ImageSettings.parse(settings, "data")
    data = load_published(MNIST, asked)
    if asked != ImageSettings(root=asked.root):  # a shape that was asked for is kept
        return data
    return replace(data, native=partial(mnist, root=asked.root, size=28, channels=1))
