"""The digits that come with scikit-learn."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from robustnets.data import seen
from robustnets.data.dataset import Dataset, Split
from robustnets.data.pixels import to_pixels
from robustnets.data.settings import ImageSettings
from robustnets.quantities import takes

_TEST_IMAGES = 600  # a third


@takes(ImageSettings)
def digits(**settings: Any) -> Dataset:
    """1,797 handwritten digits of 8x8, which need no download and no root.

    Alpaydin and Kaynak, "Optical Recognition of Handwritten Digits" (1998), https://doi.org/10.24432/C50P49
    """
    from sklearn.datasets import load_digits

    asked, held = ImageSettings.parse(settings, "data"), load_digits()
    grey = np.round(held.images * 255 / 16).astype(np.uint8)
    whole = Split(to_pixels(map(Image.fromarray, grey), asked.size, asked.channels), held.target)
    # The source is ordered by writer, so it is shuffled before it is split.
    whole = whole[torch.from_numpy(np.random.RandomState(0).permutation(len(whole)))]
    seen.loaded_published("digits", digits)
    return Dataset("digits", whole[_TEST_IMAGES:], whole[:_TEST_IMAGES], mirror=False)
