"""From what a user types, or keeps in a settings file, to Hydra's overrides."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robustnets.errors import InputError
from robustnets.presets import preset_names

_PATH_KEYS = ("out", "data.root", "checkpoint", "against", "attack.surrogate", "law.source")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def read_settings_file(path: Path) -> list[str]:
    """A YAML file of settings, nested or dotted. A preset is chosen by `model: vgg16`, or by `name` inside it."""
    try:
        with path.open("rb") as file:
            values = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(values, dict) or any(
        value is None and re.search("[=: ]", str(key)) for key, value in values.items()
    ):
        raise InputError(f"{path} must hold settings, such as `seed: 1`")
    return list(_flattened(values, ""))


def tidied(overrides: list[str], sweep: bool) -> list[str]:
    """Quote paths that Hydra's grammar would trip on, let the last of a key win, and open up a user's model."""
    last = {key_of(override): _with_quoted_path(override, sweep) for override in overrides}
    if "model._target_" in last or last.get("model") == "model=custom":
        own = {key: f"++{text.lstrip('+')}" for key, text in last.items() if key.startswith("model.")}
        last = {"model": "model=custom"} | last | own
    return list(last.values())


def _flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        name = f"{prefix}{str(key).strip()}"
        group = name.removesuffix(".name")
        if isinstance(value, Mapping) and name.count(".") < 1:
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, str) and preset_names(group):
            yield f"{group}={value.strip()}"
        elif value is not None or not preset_names(name):  # a group with nothing under it changes nothing
            yield f"{name}={_in_grammar(value)}"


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
