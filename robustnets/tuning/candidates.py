"""What `defense=tuned` tries. No search has more than six candidates or three trainings."""

from typing import Any

Changes = dict[str, Any]
"""What sets a candidate apart from the settings asked for. One with `epochs=0` is not trained again.
Its noise is then scaled."""

NOISES = ("fraction", "weight_noise", "input_noise")
CHOSEN = (*NOISES, "shift", "mirror")
"""The settings that a search decides."""

_AS_IT_IS: Changes = {"epochs": 0}
_NEAR: Changes = {"shift": 1, "mirror": True}
_FAR: Changes = {"shift": 2, "mirror": True}


def _of_weights(name: str, usual: float) -> list[Changes]:
    """Half the `usual` noise in three choices of layers, untrained; and three strengths of it, trained."""
    deeper = [_AS_IT_IS | {name: usual / 2, "layers": layers} for layers in (1, 2, [2])]
    return deeper + [{name: usual * scale} for scale in (0.5, 1, 2)]


SEARCHES: dict[str, list[Changes]] = {
    "all": [
        _AS_IT_IS | {"fraction": 0.01},
        _AS_IT_IS | _NEAR | {"fraction": 0.02},
        _AS_IT_IS | _FAR | {"fraction": 0.01, "input_noise": 3 / 255},
        _FAR | {"fraction": 0.04},
        _FAR | {"fraction": 0.01, "input_noise": 8 / 255},
        _FAR | {"fraction": 0.01, "input_noise": 12 / 255},
    ],
    "draws": _of_weights("fraction", 0.01),
    "weight_noise": _of_weights("weight_noise", 0.12),
    "input_noise": [
        *(_AS_IT_IS | {"input_noise": level / 255} for level in (2, 3.5, 6)),
        *({"input_noise": level / 255} for level in (4, 6, 9)),
    ],
    "views": [_AS_IT_IS | {"shift": shift, "mirror": mirror} for shift in (1, 2, 3) for mirror in (False, True)],
    "adversarial": [{"adversary": "fgsm", "eps": level / 255} for level in (0.25, 0.5, 1)],
}
