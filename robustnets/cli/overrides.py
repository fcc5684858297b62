"""From what a user types, or keeps in a settings file, to Hydra's overrides."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robustnets.composition import TARGET, preset_names
from robustnets.errors import InputError
from robustnets.study.job import OBJECTS, dotted

_PATH_KEYS = (
    "out",
    "data.root",
    "data.train_folder",
    "data.test_folder",
    "checkpoint",
    "against",
    "attack.surrogate",
    "law.source",
    "recipe.start",
    "recipe.extra_data",
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def read_settings_file(path: Path) -> list[str]:
    """A YAML file of settings, nested or dotted. A preset is chosen by `model: vgg16`, or by `name` inside it."""
    try:
        with path.open("rb") as file:
            values = OmegaConf.to_container(OmegaConf.load(file))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    values = values if isinstance(values, dict) else {}
    if not values or any(value is None and re.search("[=: ]", str(key)) for key, value in values.items()):
        raise InputError(f"{path} must hold settings, such as `seed: 1`")
    return [f"{name}={value if preset_names(name) else _in_grammar(value)}" for name, value in dotted(values)]


def tidied(overrides: list[str], sweep: bool) -> list[str]:
    """Quote paths that Hydra's grammar would trip on, let the last of a key win, and let a target take any argument."""
    last = {key_of(override): _with_quoted_path(override, sweep) for override in overrides}
    owners = [key.removesuffix(f".{TARGET}") for key in last if key.endswith(f".{TARGET}")]
    owners += [f"{group}.{setting}" for group, settings in OBJECTS.items() for setting in settings] + ["model"] * (
        "model=custom" in overrides
    )
    is_open = tuple(f"{owner}." for owner in owners)
    return [
        f"++{text.lstrip('+')}" if key.startswith(is_open) and text[0] != "~" else text for key, text in last.items()
    ]


def _in_grammar(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_in_grammar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_grammar, value))}]"
    if isinstance(value, str):
        return "'" + re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + "\\'" * len(found[2]), value) + "'"
    return json.dumps(value)


def _with_quoted_path(override: str, sweep: bool) -> str:
    key, _, value = override.partition("=")
    is_grammar = value[:1] in ("[", "'", '"', "") or value == "null" or (sweep and "," in value)
    return f"{key}={_in_grammar(value)}" if key_of(key) in _PATH_KEYS and not is_grammar else override
