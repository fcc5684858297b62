"""Several norms and radii in one command, paired as the user wrote them. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from robustnets.evaluation.request import listed

MOST_BALLS = 100


def paired(eps: Any, norm: Any) -> list[tuple[Any, Any]]:
    """Each norm with its radius, unchecked. These all mean L-infinity 8/255 and L2 0.5:

    eps=[8/255, l2:0.5]        eps=[8/255, 0.5] norm=[linf, l2]        eps={linf: 8/255, l2: 0.5}
    """
    norms = listed("linf" if norm is None else norm)
    if isinstance(eps, Mapping):
        balls = [(own, radius) for own, radii in eps.items() for radius in _radii(radii)]
    else:
        radii = [None] * len(norms) if eps is None else _radii(eps)
        if len(norms) not in (1, len(radii)) and not all(":" in str(radius) for radius in radii):
            raise ValueError(
                f"attack.norm has {len(norms)} norms and attack.eps has {len(radii)} radii, so it is not clear which "
                "go together. Write the norm before its radius, as in attack.eps=[2/255,8/255,l2:0.5]"
            )
        default = norms if len(norms) == len(radii) else [norms[0] if norms else "linf"] * len(radii)
        balls = list(map(_with_norm, default, radii))
    if not 0 < len(balls) <= MOST_BALLS:
        raise ValueError(f"attack.eps takes from 1 to {MOST_BALLS} radii, as in attack.eps=[2/255,8/255]")
    return balls


def _radii(values: Any) -> list[Any]:
    return [values] if getattr(values, "ndim", 1) == 0 else list(listed(values))  # a tensor may be one number


def _with_norm(default: Any, radius: Any) -> tuple[Any, Any]:
    if isinstance(radius, str) and ":" in radius:
        norm, _, radius = radius.partition(":")
        return norm.strip(), radius
    return default, radius
