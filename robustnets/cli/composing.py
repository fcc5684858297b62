"""Composing and checking the settings of every job, before any of them runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from math import prod
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robustnets.attacks.table import ATTACKS, GROUPS, resolve
from robustnets.cli.overrides import key_of
from robustnets.errors import InputError, first_line, require_choice
from robustnets.presets import CONF, preset_names
from robustnets.quantities import unknown_key
from robustnets.study.settings import Settings

MOST_JOBS = 10_000


def register_attacks() -> None:
    """Make `attack=pgd` a preset, for every attack in the table."""
    for name in [*ATTACKS, *GROUPS]:
        ConfigStore.instance().store(name, {"defaults": ["strong", "_self_"], "names": [name]}, group="attack")


def to_settings(config: DictConfig) -> Settings:
    with _plain_hydra_errors():
        values: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
            resolve=True,
            throw_on_missing=True,
        )
    return Settings.parse(values)


def checked_jobs(verb: str, overrides: list[str], sweep: bool) -> tuple[list[str], list[tuple[list[str], Settings]]]:
    """The overrides with those that they imply, and each job's own overrides and settings."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        choices, keys = _choices(overrides, sweep), set(map(key_of, overrides))
        first = _compose([values[0] for values in choices])
        if first.hydra.mode == RunMode.MULTIRUN or sweep:  # an experiment may bring a sweep of its own
            own = [
                f"{key}={value}" for key, value in (first.hydra.sweeper.params or {}).items() if key_of(key) not in keys
            ]
            choices = _choices(own, True) + choices
        elif not first.hydra.launcher._target_.endswith("BasicLauncher"):
            raise InputError("a launcher runs the jobs of a sweep: add -m")
        implied = _implied_by_checkpoint(verb, keys) if first.checkpoint else []
        if "_target_" in first.model and "width" in first.model and "model.width" not in keys:
            implied.append("~model.width")  # an experiment's, and meant for our architectures
        if (count := prod(map(len, choices))) > MOST_JOBS:
            raise InputError(f"this sweep has {count} jobs, and the limit is {MOST_JOBS}")
        jobs = [[*job, *implied] for job in product(*choices)]
        # Slurm's nodes have GPUs that the machine which plans and submits the jobs may lack.
        here = {"device": "auto"} if "Slurm" in first.hydra.launcher._target_ else {}
        return overrides + implied, [(job, to_settings(_compose(job)).model_copy(update=here)) for job in jobs]


def _implied_by_checkpoint(verb: str, keys: set[str]) -> list[str]:
    """A checkpoint is judged as it is, and defended with laws of its own weights, unless the user says otherwise."""
    if verb == "evaluate" and not {key.partition(".")[0] for key in keys} & {"defense", "law"}:
        return ["defense=none"]
    return ["law.source=base"] if verb in ("defend", "evaluate") and "law.source" not in keys else []


def _choices(overrides: list[str], sweep: bool) -> list[list[str]]:
    """For each override, the single values that it stands for."""
    choices = []
    for text in overrides:
        parsed = _parsed(text)
        if parsed.is_sweep_override() and not sweep:
            raise InputError(f"{text} gives several values: add -m to sweep over them, or write a list as [a,b]")
        if parsed.is_discrete_sweep():
            values = list(islice(parsed.sweep_string_iterator(), MOST_JOBS + 1))
            choices.append([f"{parsed.get_key_element()}={value}" for value in values])
        else:
            choices.append([text])
    return choices


def _parsed(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise InputError(f"cannot read {text!r}: a setting is key=value, with quotes around an unusual value") from None


def _compose(overrides: list[str]) -> DictConfig:
    presets = [text for text in overrides if preset_names(key_of(text)) and text[0] != "~"]
    for text in presets:
        group, name = key_of(text), text.partition("=")[2].strip("'\"")
        if group == "attack" and name not in preset_names(group):
            resolve(name, "linf")
            require_choice(group, name, [*preset_names(group), *ATTACKS, *GROUPS])
        elif name != "null" or group not in ("experiment", "launcher"):
            require_choice(group, name, preset_names(group))
    with _plain_hydra_errors():
        try:
            return hydra.compose("config", overrides, return_hydra_config=True)
        except HydraException:
            _refuse_unknown_keys(hydra.compose("config", presets), overrides)
            raise


def _refuse_unknown_keys(known: DictConfig, overrides: list[str]) -> None:
    for text in overrides:
        node: Any = known
        for part in [] if text.startswith(("+", "hydra")) else key_of(text).split("."):
            if not isinstance(node, DictConfig):
                break
            if part not in (keys := [str(key) for key in node]) and not (node is known and preset_names(part)):
                raise InputError(unknown_key(key_of(text), keys))
            node = node._get_node(part, validate_access=False)


@contextmanager
def _plain_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set") from None
    except (HydraException, OmegaConfBaseException) as error:
        if missing := re.search(r"not find 'hydra/launcher/(joblib|submitit)", str(error)):
            extra = {"joblib": "joblib", "submitit": "slurm"}[missing[1]]
            raise InputError(
                f"this launcher needs the {extra} extra: pip install '.[{extra}]' in the checkout"
            ) from None
        raise InputError(first_line(error)) from None
