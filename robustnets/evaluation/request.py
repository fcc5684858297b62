"""What an evaluation is asked to do, checked before it starts. Nothing here imports torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from robustnets.attacks.table import ATTACKS, resolve, unfit
from robustnets.errors import InputError, require_choice, require_count
from robustnets.quantities import parse_eps

THREATS = ("query", "transfer", "graybox", "whitebox")
DEFAULT_ATTACKS = ("adaptive", "adaptive_query", "square")
MOST_DRAWS = 10_000

Attack = str | Callable[..., Any]


@dataclass(frozen=True)
class Request:
    eps: float
    norm: str
    seed: int
    threats: tuple[str, ...]
    attacks: dict[str, Attack]
    """By the name under which each is reported."""
    steps: int
    queries: int
    draws: int | None
    curve: tuple[float, ...]
    resubmit: tuple[int, ...]

    def attacks_for(self, threat: str) -> dict[str, Attack]:
        """Query attacks serve the query threat, and all others the rest."""
        if threat == "graybox_served" and "adaptive" in self.attacks:  # the dearest source gets only the strongest
            return {"adaptive": "adaptive"}
        # The long attack is dear, so beside the short one it serves the white-box threat alone.
        spared = "adaptive_long" if threat != "whitebox" and "adaptive" in self.attacks else None
        return {
            name: attack
            for name, attack in self.attacks.items()
            if name != spared and (isinstance(attack, str) and ATTACKS[attack].kind == "query") == (threat == "query")
        }


def make_request(
    eps: float | str,
    norm: str,
    seed: int,
    threats: Iterable[str] | None,
    attacks: Iterable[Attack] | Attack | None,
    steps: int,
    queries: int,
    draws: int | None,
    curve: Iterable[float | str],
    resubmit: Iterable[int] | int,
) -> Request:
    norm = str(norm).lower()
    require_choice("norm", norm, ("linf", "l2"))
    threats = THREATS if threats is None else _listed(threats)
    for threat in threats:
        require_choice("threat", threat, THREATS)
    require_count("seed", seed, 0)
    require_count("steps", steps)
    require_count("queries", queries, 2)
    resubmit = _listed(resubmit)
    for name, count in [*[("resubmit", tries) for tries in resubmit], ("draws", 2 if draws is None else draws)]:
        require_count(name, count, 2 if name == "draws" else 1)
        if count > MOST_DRAWS:
            raise InputError(f"{name} is at most {MOST_DRAWS}, not {count}")

    named: dict[str, Attack] = {}
    for attack in DEFAULT_ATTACKS if attacks is None else _listed(attacks):
        if isinstance(attack, str):
            named |= {name: name for name in resolve(attack, norm)}
        elif callable(attack):
            label = getattr(attack, "__name__", type(attack).__name__)
            named[f"{label} {len(named) + 1}" if label in named or label in ATTACKS else label] = attack
        else:
            raise InputError(f"an attack is a name or a callable, not {attack!r}")
    reasons = {name: unfit(name, norm) for name, attack in named.items() if isinstance(attack, str)}
    fitting = {name: attack for name, attack in named.items() if not reasons.get(name)}
    if named and not fitting:
        name, reason = next(iter(reasons.items()))
        raise InputError(f"{name} cannot run with norm={norm}: {reason}")
    if "adaptive" in fitting:  # ties between candidates go to the first, which should be the strongest
        fitting = {"adaptive": "adaptive"} | fitting

    radii = tuple(sorted({parse_eps(point, norm) for point in _listed(curve)}))
    request = Request(parse_eps(eps, norm), norm, int(seed), threats, fitting, steps, queries, draws, radii, resubmit)
    if not any(request.attacks_for(threat) for threat in threats):
        raise InputError(f"none of the attacks [{', '.join(named)}] serves the threats [{', '.join(threats)}]")
    return request


def _listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
