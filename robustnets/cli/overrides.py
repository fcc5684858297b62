"""From what a user types, or keeps in a settings file, to Hydra's overrides."""

import glob
import json
import os
import re
import warnings
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robustnets.composition import TARGET, preset_names
from robustnets.errors import InputError
from robustnets.study.job import OBJECTS, dotted

_FILES_KEYS = ("checkpoint", "against", "attack.surrogate", "law.source")
_PATH_KEYS = ("out", "data.root", "data.train_folder", "data.test_folder", "recipe.start", "recipe.extra_data")
_LIST_KEYS = ("attack.eps", "attack.norm", f"model.{TARGET}")
"""Outside a sweep, commas make a list of their value."""
_HYDRAS_OWN = re.compile(r"""(^|[\[,]) *['"]|\\[, ]|\] *, *\[|^\w+\(.*\)$""")
"""Quotes, an escape, several lists or a function: a value that is meant for Hydra's grammar."""
_NUMBER = re.compile(r"(?:^|(?<=[\[,]))[\d.][\d.e+-]*(?=$|[\],])")
"""A decimal number that stands alone, or in a list."""
_SETTING = re.compile(r"~(?!/)|\+*((hydra[./]|table\.names\.).*|[\w.@]+)=")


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


def with_files(verb: str, words: list[str]) -> list[str]:
    """In `robustnets table ckpts/*.pt`, the shell gives each file as a word of its own."""

    def is_file(word: str) -> bool:
        """A sweep's folder `seed=0` leaves that word a setting, and `runs/seed=*/best.pt` is none."""
        is_path = os.path.lexists(word) or bool(re.search("[*/.]", word) and not re.fullmatch(r"[\d./,]+\d,?", word))
        return os.path.isfile(word) or (is_path and not _SETTING.match(word))  # noqa: PTH113  Path refuses long words

    files = list(filter(is_file, words)) if verb in ("table", "evaluate") else []
    if files and "checkpoint" in map(key_of, words):
        raise InputError(f"{files[0]} follows checkpoint=; put its glob in quotes, or list files as checkpoint=[a,b]")
    return [word for word in words if word not in files] + [f"checkpoint={_in_grammar(files)}"] * bool(files)


def warn_of_braces(words: list[str]) -> None:
    """A shell turns `attack.eps={2,8}/255` into two words."""
    for key in dict.fromkeys(key_of(one) for one, other in pairwise(words) if key_of(one) == key_of(other)):
        if key in ("checkpoint", "attack.eps"):
            warnings.warn(f"{key} is given twice, and only the last counts. For several, write {key}=a,b", stacklevel=1)


def tidied(overrides: list[str], sweep: bool) -> list[str]:
    """Quote what Hydra would trip on or respell, let a key's last value win, and open targets to arguments."""
    last = {key_of(override): _with_quotes(override, sweep) for override in overrides}
    owners = ["table.names", *(key.removesuffix(f".{TARGET}") for key in last if key.endswith(f".{TARGET}"))]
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


def _paths_in(value: str) -> list[str]:
    """A comma parts two paths, unless it is within one that exists, as in the folders that Hydra's sweeps make."""
    if value[0] + value[-1] == "[]":
        value = value[1:-1]
    if glob.glob(os.path.expanduser(value), recursive=True) or os.path.exists(value):  # noqa: PTH110, PTH111, PTH207
        return [value]
    return [path for one in re.split(r",(?![^{]*\})", value) if one.strip() for path in _without_braces(one.strip())]


def _without_braces(path: str) -> list[str]:
    """As a shell expands `{pgd,trades}/*.pt`."""
    if not (found := re.fullmatch(r"(.*?)(?<!\$)\{([^{}]*,[^{}]*)\}(.*)", path)):
        return [path]
    return [whole for part in found[2].split(",") for whole in _without_braces(found[1] + part + found[3])]


def _with_quotes(override: str, sweep: bool) -> str:
    key, _, value = override.partition("=")
    name, is_list = key_of(key), "," in value and not sweep and value[0] not in "[{'\""
    if name in _FILES_KEYS and value not in ("", "null") and not _HYDRAS_OWN.search(value):
        paths = _paths_in(value)
        is_one_list = value.startswith("[") or (not sweep and len(paths) != 1)
        return f"{key}={_in_grammar(paths) if is_one_list else ','.join(map(_in_grammar, paths))}"
    if is_list and name in _LIST_KEYS:
        value = f"[{value}]"
        override = f"{key}={value}"
    if name == "attack.eps" and not re.search("[('\"$]", value):  # 0.50 and 1e-3 head their columns as they are
        return f"{key}={_NUMBER.sub(lambda number: repr(number[0]), value)}"
    if name.startswith(("table.names", "table.baseline")) and not re.fullmatch("'.*'|\".*\"|null|", value):
        return f"{key}={_in_grammar(value)}"
    is_grammar = value[:1] in ("[", "'", '"', "") or value == "null" or (sweep and "," in value)
    return f"{key}={_in_grammar(value)}" if name in (*_FILES_KEYS, *_PATH_KEYS) and not is_grammar else override
