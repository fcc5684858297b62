"""The attacks that have a name, and how a budget sets each of torchattacks'. Nothing here imports torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from robustnets.errors import InputError

STEPS, QUERIES = 20, 1000
"""The budgets that papers most often give PGD and a query attack."""


@dataclass(frozen=True)
class Budget:
    norm: str
    eps: float
    steps: int
    queries: int
    classes: int
    pixels: int

    @property
    def stepped(self) -> dict[str, Any]:
        """A step that crosses the ball, whatever eps is."""
        return {"eps": self.eps, "alpha": 2.5 * self.eps / self.steps, "steps": self.steps}

    @property
    def normed(self) -> dict[str, Any]:
        return {"eps": self.eps, "norm": {"linf": "Linf", "l2": "L2"}[self.norm]}


@dataclass(frozen=True)
class Entry:
    source: str = ""
    """The torchattacks class; empty for our own attacks."""
    options: Callable[[Budget], dict[str, Any]] = lambda budget: budget.stepped
    norms: tuple[str, ...] = ("linf",)
    kind: Literal["gradient", "query", "minimal"] = "gradient"
    """A `minimal` attack seeks the nearest fooling image. It counts only after projection into the ball."""
    iterative: bool = True
    least_classes: int = 2
    needs_square_rgb: bool = False


_BOTH = ("linf", "l2")


def _patchwise(budget: Budget) -> dict[str, Any]:
    return {"max_epsilon": budget.eps, "num_iter_set": budget.steps, "amplification": 2.5}


def _smoothed(budget: Budget) -> dict[str, Any]:
    per_pixel = budget.eps if budget.norm == "linf" else budget.eps / math.sqrt(budget.pixels)
    return budget.stepped | {"noise_sd": per_pixel / 2, "noise_batch_size": 2}


def _spsa(budget: Budget) -> dict[str, Any]:
    pairs = max(1, min(25, budget.queries // 2))
    rounds = max(1, budget.queries // (2 * pairs))
    sizes = {"eps": budget.eps, "delta": budget.eps, "lr": min(1, 5 / rounds) * budget.eps}
    return sizes | {"nb_iter": rounds, "nb_sample": pairs, "max_batch_size": 5}


ATTACKS = {
    "adaptive": Entry(norms=_BOTH),
    "autoattack": Entry(norms=_BOTH, iterative=False),
    "adaptive_query": Entry(norms=_BOTH, kind="query"),
    "fgsm": Entry("FGSM", lambda b: {"eps": b.eps}, iterative=False),
    "ffgsm": Entry("FFGSM", lambda b: {"eps": b.eps, "alpha": 1.25 * b.eps}, iterative=False),
    "bim": Entry("BIM"),
    "rfgsm": Entry("RFGSM"),
    "pgd": Entry("PGD"),
    "eotpgd": Entry("EOTPGD", lambda b: b.stepped | {"eot_iter": 2}),
    "tpgd": Entry("TPGD"),
    "mifgsm": Entry("MIFGSM"),
    "nifgsm": Entry("NIFGSM"),
    "sinifgsm": Entry("SINIFGSM"),
    "vmifgsm": Entry("VMIFGSM"),
    "vnifgsm": Entry("VNIFGSM"),
    "difgsm": Entry("DIFGSM", needs_square_rgb=True),
    "tifgsm": Entry("TIFGSM", lambda b: b.stepped | {"len_kernel": 3}, needs_square_rgb=True),
    "pifgsm": Entry("PIFGSM", _patchwise, needs_square_rgb=True),
    "pifgsmpp": Entry("PIFGSMPP", _patchwise, needs_square_rgb=True),
    "upgd": Entry("UPGD", lambda b: b.stepped | {"loss": "margin"}),
    "jitter": Entry("Jitter"),
    "pgdrs": Entry("PGDRS", _smoothed),
    "pgdl2": Entry("PGDL2", norms=("l2",)),
    "pgdrsl2": Entry("PGDRSL2", _smoothed, ("l2",)),
    "apgd": Entry("APGD", lambda b: b.normed | {"steps": b.steps}, _BOTH),
    "apgdt": Entry("APGDT", lambda b: b.normed | {"steps": b.steps}, _BOTH, least_classes=4),
    "fab": Entry("FAB", lambda b: b.normed | {"eps": math.inf, "steps": b.steps}, _BOTH, "minimal"),
    "cw": Entry("CW", lambda b: {"steps": 2 * b.steps, "lr": 0.01}, _BOTH, "minimal"),
    "deepfool": Entry("DeepFool", lambda b: {"steps": b.steps}, _BOTH, "minimal"),
    "eaden": Entry(
        "EADEN",
        lambda b: {"max_iterations": 2 * b.steps, "binary_search_steps": 4, "initial_const": 0.1, "abort_early": False},
        _BOTH,
        "minimal",
    ),
    "square": Entry("Square", lambda b: b.normed | {"n_queries": b.queries - 1}, _BOTH, "query"),
    "spsa": Entry("SPSA", _spsa, kind="query"),
}

ALIASES = {"adaptive_long": "adaptive"}
"""The adaptive attack runs until it has converged, so there is no longer one."""

_REFUSED = {
    **dict.fromkeys(
        ("sparsefool", "onepixel", "pixle", "jsma"), "it is an L0 attack, and verdicts are for linf and l2"
    ),
    "eadl1": "it is an L1 attack, and verdicts are for linf and l2",
    "gn": "it adds unbounded noise and seeks nothing",
    "vanila": "it returns the clean image, which is always a candidate",
    "multiattack": "list the attacks instead; the verdict takes the worst for each image",
    "lgv": "it trains surrogates; train one, and pass it as the surrogate",
}


def resolve(name: str, norm: str) -> str:
    """The table's name for what a user typed, in any case."""
    name = ALIASES.get(name.lower(), name.lower())
    if name in _REFUSED:
        raise InputError(f"attack {name} is not offered: {_REFUSED[name]}")
    if name not in ATTACKS:
        raise InputError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}")
    return f"{name}l2" if norm == "l2" and f"{name}l2" in ATTACKS else name


def unfit(name: str, norm: str, classes: int | None = None, shape: tuple[int, ...] | None = None) -> str | None:
    """Why the attack cannot run on such a task, if it cannot."""
    entry = ATTACKS[name]
    if norm not in entry.norms:
        return f"it is an {entry.norms[0]} attack"
    if classes is not None and classes < entry.least_classes:
        return f"it needs {entry.least_classes} classes or more"
    if shape is None or name.startswith("adaptive"):
        return None
    if len(shape) != 3:
        return "it needs images of shape (channels, height, width)"
    if entry.needs_square_rgb and (shape[0] != 3 or shape[1] != shape[2]):
        return "it needs square images with three channels"
    if name == "square" and min(shape[1:]) < (5 if norm == "l2" else 2):
        return "the images are too small for its squares"
    return None
