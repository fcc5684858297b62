"""Any picture as the pixels that the models take."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from robustnets.data.dataset import SIDE


def to_pixels(picture: Image.Image, side: int = SIDE) -> NDArray[np.uint8]:
    """(3, side, side): the largest centred square, scaled, with any transparency over white."""
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    if picture.size != (side, side):
        picture = ImageOps.fit(picture, (side, side), Image.Resampling.BILINEAR)
    return np.asarray(picture).transpose(2, 0, 1)
