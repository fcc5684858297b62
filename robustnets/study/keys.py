"""The key of a result: a hash of all that determines it. Equal keys mean that a stored result is reused."""

from collections.abc import Mapping
from typing import Any, cast

from robustnets.data.dataset import Split
from robustnets.quantities import Checked, format_eps
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.records import REVISIONS, Record, content_hash, digest_of
from robustnets.study.fingerprint import TRIALS, described
from robustnets.training.recipes import Recipe

KEY_LENGTH = 12
_PLAIN_LOOP = {
    "schedule": "linear",
    "milestones": [0.5, 0.75],
    "ema": 0,
    "validation": 0,
    "keep": "best",
    "extra_share": 0.5,
}
_ROBUST = {"norm": "linf", "awp": 0, "sigma": 0, "clean_share": 0, "gce": 0}
ADDED_LATER: dict[str, dict[str, Any]] = {
    "recipe": _PLAIN_LOOP | {"pgd_steps": 5, "guard": False, "cutout": 0, "beta": 6, **_ROBUST},
    "retraining.recipe": _PLAIN_LOOP | {"beta": 6, **_ROBUST},
    "defense": {
        "biases": False,
        "rescale": False,
        "weight_noise": 0,
        "input_noise": 0,
        "shift": 0,
        "mirror": False,
        "epochs": 0,
        "rate": 0.5,
        "eps": 2 / 255,
        "search": "all",
        "budget": 0.01,
        "images": 500,
        "clean_images": 5000,
    },
}
"""For a setting that came after results were first stored: the value with which things are as they were before it.

At that value it stays out of the key, so that adding a setting keeps stored results in use. With no entry, that value
is None. These are not the defaults: a default may change, and an entry here never does.
"""


def key_of(kind: str, settings: Mapping[str, Any], inputs: Mapping[str, str]) -> str:
    """`inputs` are the content hashes of the data and the files that the result is made from."""
    return content_hash([kind, REVISIONS[kind], settings, inputs])[:KEY_LENGTH]


def keyed(group: str, settings: Checked, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A group's part of a key: every setting in it, whatever its default, and the fingerprint of a user's object."""
    before = ADDED_LATER.get(group, {})
    own = {name: value for name, value in settings if name in TRIALS and not isinstance(value, str | None)}
    contents = _contents(settings) if isinstance(settings, Recipe) else {}
    values = settings.model_dump(mode="json", exclude={*without, *own, *contents}) | contents
    values |= {name: described(value, TRIALS[name]) for name, value in own.items()}
    return {name: value for name, value in values.items() if value != before.get(name)}


def _contents(recipe: Recipe) -> dict[str, str | None]:
    """Hashes of the weights and images that a recipe names. `Workspace.recipe` has read those images."""
    hashes = {}
    if recipe.start:
        hashes["start"] = digest_of(*read_checkpoint(recipe.start, recipe.start_key))
    if recipe.extra_data is not None:
        hashes["extra_data"] = cast(Split, recipe.extra_data).digest
    return {"start_key": None} | {name: digest[:KEY_LENGTH] for name, digest in hashes.items()}


def differences(stored: Record, settings: Mapping[str, Any], inputs: Mapping[str, str | None]) -> list[str]:
    """In words, why `stored` does not serve for these settings and inputs. An input of None is yet to be made."""
    if stored.revision != REVISIONS[stored.kind]:
        return [f"it is of revision {stored.revision}, not {REVISIONS[stored.kind]}"]
    found = []
    theirs, ours = (_dotted(ADDED_LATER) | _dotted(one) for one in (stored.settings, settings))
    for name in dict.fromkeys([*ours, *theirs]):
        if theirs.get(name) != ours.get(name):
            if name.endswith(".code"):
                found.append(f"the code, weights or outputs of {name.removesuffix('.code')} differ")
            else:
                found.append(f"{name} was {_shown(theirs.get(name))}, not {_shown(ours.get(name))}")
    changed = [name for name in dict.fromkeys([*inputs, *stored.inputs]) if stored.inputs.get(name) != inputs.get(name)]
    # Numbered inputs, such as a group's replicates, are named once.
    return found + [f"its input '{name}' differs" for name in dict.fromkeys(n.rstrip("0123456789 ") for n in changed)]


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _shown(value: object) -> str:
    return "unset" if value is None else format_eps(value) if isinstance(value, float) else str(value)
