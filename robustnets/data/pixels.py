"""Any picture as the pixels that the models take."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from robustnets.data.cache import decoded
from robustnets.errors import InputError, first_line

_WHITE_12, _WHITE_14, _WHITE_16 = 2**12 - 1, 2**14 - 1, 2**16 - 1


def to_pixels(pictures: Iterable[Image.Image], size: int, channels: int) -> Tensor:
    """uint8, (N, channels, size, size): each one's largest centred square, scaled, with any transparency over white."""
    rows = []
    for picture in pictures:
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB")
        if picture.size != (size, size):
            picture = ImageOps.fit(picture, (size, size), Image.Resampling.BILINEAR)
        rows.append(np.asarray(picture.convert("L") if channels == 1 else picture))
    stacked = np.array(rows, dtype=np.uint8).reshape(-1, size, size, channels)
    return torch.from_numpy(stacked).permute(0, 3, 1, 2).contiguous()


def read_pictures(files: Sequence[Path], size: int, channels: int, white: float | None = None) -> Tensor:
    """As `to_pixels`, upright, and from the cache if it can be. `white` is its value in files of more than 8 bits."""

    def decode() -> dict[str, Tensor]:
        images = torch.empty(len(files), channels, size, size, dtype=torch.uint8)
        peaks: dict[Path, int] = {}
        for row, file in enumerate(files):
            images[row], peaks[file] = _read_picture(file, size, channels, white)
        if white is None and 0 < max(peaks.values(), default=0) <= _WHITE_14:
            raise InputError(
                f"{max(peaks, key=peaks.__getitem__)} would come out dark: its mode is 16-bit, and no such picture "
                f"beside it has a value above {_WHITE_14}. Set data.white to the value of white: {_WHITE_14} for "
                f"14 bits, or {_WHITE_16} if they are that dark"
            )
        return {"images": images}

    if broken := [file for file in files if not file.exists()]:
        raise InputError(f"{broken[0]} is a link to a file that is not there; restore that file, or delete the link")
    return (decoded(f"pictures-{channels}x{size}-{white}", files, decode) if files else decode())["images"]


def _read_picture(file: Path, size: int, channels: int, white: float | None) -> tuple[Tensor, int]:
    """Its pixels; and its highest value if it is taken for 16 bits, or else 0."""
    try:
        with Image.open(file) as opened:
            stored_deep = ";16" in str([tile[3] for tile in opened.tile]) and opened.format in ("PNG", "TIFF")
            opened.draft(None, (2 * size, 2 * size))  # a large JPEG decodes far faster at a fraction of its size
            picture, peak = ImageOps.exif_transpose(opened), 0
            if picture.mode[0] in "IF":
                values = np.asarray(picture)
                picture = Image.fromarray(_to_8_bits(values, white, picture.mode))
                peak = int(values.max()) if values.max() > _WHITE_12 else 0
            elif stored_deep and white != _WHITE_16:  # of deep colour, Pillow keeps only the upper 8 bits
                peak = int(np.asarray(picture.convert("RGB")).max()) << 8
                if white or peak <= _WHITE_12:
                    raise ValueError(
                        f"its mode is 16-bit {picture.mode}, in which white can only be {_WHITE_16}, and its values "
                        f"are below {peak + 256}: save it with 8 bits, or set data.white={_WHITE_16} if it is so dark"
                    )
            return to_pixels([picture], size, channels)[0], peak
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown; convert or remove it" if isinstance(error, Image.UnidentifiedImageError) else ""
        raise InputError(f"{file} cannot be read as an image: {cause or first_line(error)}") from None


def _to_8_bits(values: NDArray[np.generic], white: float | None, mode: str) -> NDArray[np.uint8]:
    """The scale follows from this picture alone, so that no other can change it."""
    levels = values.astype(np.float64)
    low, high = levels.min(), levels.max()
    if white is None:
        if mode == "F" and high <= 1 + 1e-6:
            white = 1
        elif high <= 255 and (high > 16 or (levels % 1 == 0).all()):  # a little above 1 is no sign of 255
            white = 255
        elif mode != "F" and high > _WHITE_12:
            white = _WHITE_16
    if white is None or not 0 <= low <= high <= white + 1e-6:
        remedy = f"set data.white to the value of white, such as {_WHITE_12} for 12 bits or {_WHITE_16} for 16"
        found = f"its mode is {mode} and its values span [{low:g}, {high:g}]"
        raise ValueError(f"{found}; {remedy if low >= 0 else 'save it with 8 bits'}")
    return (levels // 256 if white == _WHITE_16 else (levels * 255 / white).round()).astype(np.uint8)
