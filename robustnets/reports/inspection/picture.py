"""A picture of the first layer's filters."""

import base64
import io
from collections.abc import Mapping

from torch.nn import functional

from robustnets.reports.inspection.measures import DEAD_FILTER
from robustnets.storage.weights import Weight

_TILE = 56  # pixels for each filter in the picture; a wider tensor is no filter
_MOST = 256  # filters


def filters_picture(weights: Mapping[str, Weight]) -> str:
    """The filters that see the image, as a PNG in base64; empty if there are none."""
    from PIL import Image

    seeing = [one for one in weights.values() if len(one.shape) == 4 and one.shape[1] in (1, 3)]
    seeing = [one for one in seeing if max(one.shape[2:]) <= _TILE]
    if not seeing:
        return ""
    first = max(seeing, key=lambda one: one.shape[1])
    filters = first.read(slice(_MOST)).view(-1, *first.shape[1:]).float().nan_to_num(0, 0, 0).expand(-1, 3, -1, -1)
    largest = filters.abs().amax((1, 2, 3), keepdim=True)
    filters = 0.5 + filters / largest.clamp(min=DEAD_FILTER * largest.max().item() + 1e-30) / 2
    tiles = functional.pad(
        functional.interpolate(filters, scale_factor=_TILE // max(filters.shape[2:])), [2] * 4, value=1
    )
    tiles = functional.pad(tiles, [0, 0, 0, 0, 0, 0, 0, -len(tiles) % 16], value=1).unflatten(0, (-1, 16))
    sheet = tiles.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    buffer = io.BytesIO()
    Image.fromarray((255 * sheet).round().byte().numpy()).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()
