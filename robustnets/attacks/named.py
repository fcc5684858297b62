"""From what a user gives as an attack to an object with the `Attack` protocol."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from robustnets.attacks.adaptive import Adaptive
from robustnets.attacks.autoattack import AutoAttack
from robustnets.attacks.bridge import Rebound, Torchattacks
from robustnets.attacks.protocol import Attack, Found
from robustnets.attacks.query import AdaptiveQuery
from robustnets.errors import InputError


def by_name(name: str, steps: int, queries: int) -> Attack:
    ours: dict[str, Attack] = {
        "adaptive": Adaptive(),
        "adaptive_query": AdaptiveQuery(queries),
        "autoattack": AutoAttack(),
    }
    return ours.get(name) or Torchattacks(name, steps, queries)


def as_attack(given: Any) -> tuple[str, Attack]:
    """The name under which it is reported, and the attack."""
    if not callable(given) or inspect.isclass(given):
        raise InputError(f"an attack is a name, a function or an object that can be called, not {given!r}")
    name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
    if isinstance(given, Adaptive | AdaptiveQuery | AutoAttack | Torchattacks):
        return name, given
    return name, Rebound(given) if hasattr(given, "get_logits") else UsersOwn(given)


def uses_gradients(attack: object) -> bool:
    return bool(getattr(attack, "uses_gradients", True))


@dataclass(frozen=True)
class UsersOwn:
    attack: Callable[..., Any]

    @property
    def uses_gradients(self) -> bool:
        return uses_gradients(self.attack)

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Found:
        attack = self.attack
        parameters = inspect.signature(attack.forward if isinstance(attack, nn.Module) else attack).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        ball = {key: value for key, value in {"eps": eps, "norm": norm}.items() if takes_any or key in parameters}
        found = attack(model, images.clone(), labels.clone(), **ball)
        found = found if isinstance(found, Found) else Found([found])
        for candidate in found.candidates:
            if not isinstance(candidate, Tensor) or candidate.shape != images.shape:
                what = (
                    f"shape {tuple(candidate.shape)}"
                    if isinstance(candidate, Tensor)
                    else f"a {type(candidate).__name__}"
                )
                raise InputError(
                    f"an attack must return a tensor of the images' shape {tuple(images.shape)}, not {what}"
                )
        return found
