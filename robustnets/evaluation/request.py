"""What an evaluation is asked to do, checked before it starts. Nothing here imports torch."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from robustnets.attacks.table import ATTACKS, QUERIES, STEPS, resolve, unfit
from robustnets.errors import InputError, require_choice
from robustnets.quantities import Checked, Count, Number, Whole, parse_eps

THREATS = ("query", "transfer", "graybox", "whitebox")
DEFAULT_ATTACKS = ("adaptive", "adaptive_query", "square")
USUAL_EPS = {"linf": 8 / 255, "l2": 0.5}
"""RobustBench's radii for CIFAR-10."""
MOST_DRAWS = 10_000


def listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def _threats(values: Any) -> tuple[str, ...] | None:
    for threat in (threats := None if values is None else listed(values)) or ():
        require_choice("threat", threat, THREATS)
    return threats


def _norm(value: object) -> str:
    require_choice("norm", str(value).lower(), USUAL_EPS)
    return str(value).lower()


def _classes(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


Norm = Annotated[Literal["linf", "l2"], BeforeValidator(_norm)]


class Request(Checked):
    norm: Norm = "linf"
    """The ball's norm: `linf` or `l2`."""
    eps: Number | None = None
    """The ball's radius, for images in [0, 1]. By default 8/255 for `linf`, and 0.5 for `l2`."""
    seed: Whole = 0
    """Of attacks and scoring. It never retrains."""
    threats: Annotated[tuple[str, ...] | None, BeforeValidator(_threats)] = None
    """Any of `query`, `transfer`, `graybox` and `whitebox`. By default all that apply, with queries only as a check."""
    steps: Annotated[Count, Field(le=100_000)] = STEPS
    """For torchattacks' iterative attacks. The adaptive attack and AutoAttack set their own."""
    queries: Annotated[Count, Field(ge=2, le=1_000_000)] | None = None
    """Each query attack's budget for each image; by default 1,000. Setting it asks for the query threat."""
    draws: Annotated[Count, Field(ge=2, le=MOST_DRAWS)] | None = None
    """Fresh answers that score each image; by default 10, and more for under 100 images."""
    curve: Annotated[tuple[Number, ...], BeforeValidator(listed)] = ()
    """Further values of eps at which to measure robust accuracy."""
    resubmit: Annotated[tuple[Annotated[Count, Field(le=MOST_DRAWS)], ...], BeforeValidator(listed)] = ()
    """Numbers of times that the attacker may send an image."""
    keep_mode: bool = False
    """Evaluate in the mode that the model is in, as a dropout defense needs."""
    batch_size: Count | None = None
    """Images in each call of the model. By default it follows their size; it is halved when memory runs out."""
    use_predict: bool | None = None
    """Whether the model's `predict` gives the served labels. By default, if its answers show that it does."""
    reject: int | None = None
    """The label that means "rejected". By default, any answer of `predict` that is not a class."""
    target: Annotated[Whole | tuple[Whole, ...] | None, BeforeValidator(_classes)] = None
    """A class, or one for each image: also measure how often an attacker can force that answer."""
    certify: Annotated[Number, Field(gt=0)] | None = None
    """A standard deviation of Gaussian noise: also certify the model that randomised smoothing makes of this one."""

    @field_validator("eps", "curve")
    @classmethod
    def _within_range(cls, value: Any, info: ValidationInfo) -> Any:
        for eps in () if value is None else listed(value):
            parse_eps(eps, info.data.get("norm", "linf"))
        return tuple(sorted(set(value))) if isinstance(value, tuple) else value

    @property
    def radius(self) -> float:
        return USUAL_EPS[self.norm] if self.eps is None else self.eps

    @property
    def query_budget(self) -> int:
        return self.queries or QUERIES

    def at(self, eps: float) -> Self:
        """For a point of the curve, which needs only the headline."""
        return self.model_copy(update={"eps": eps, "target": None, "certify": None})

    def check_names(self, names: Iterable[str] | None, others: bool = False) -> list[str]:
        """The table's names for those of `names` that fit the norm, with ours first, as ties go to the first.

        `others` says that there are attacks without a name too.
        """
        resolved = dict.fromkeys(resolve(name, self.norm) for name in (DEFAULT_ATTACKS if names is None else names))
        fitting = sorted((name for name in resolved if not unfit(name, self.norm)), key=lambda name: name != "adaptive")
        if resolved and not fitting and not others:
            name = next(iter(resolved))
            raise InputError(f"{name} cannot run with norm={self.norm}: {unfit(name, self.norm)}")
        threats = THREATS if self.threats is None else self.threats
        if not others and not any((ATTACKS[n].kind == "query") == (t == "query") for n in fitting for t in threats):
            raise InputError(
                f"none of the attacks [{', '.join(resolved)}] serves the threats [{', '.join(threats)}]: the query "
                "threat needs an attack without gradients, such as square, and the others one with them, such as pgd"
            )
        return fitting
