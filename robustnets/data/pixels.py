"""Any picture as the pixels that the models take."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from robustnets.data.dataset import SIDE


def to_pixels(picture: Image.Image) -> NDArray[np.uint8]:
    """(3, 32, 32): the largest centred square, scaled."""
    picture = picture.convert("RGB")
    if picture.size != (SIDE, SIDE):
        picture = ImageOps.fit(picture, (SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(picture).transpose(2, 0, 1)
