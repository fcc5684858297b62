"""Checking every job of a sweep before any of them runs."""

import re
from itertools import islice, product
from math import prod
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from robustnets.cli.overrides import key_of
from robustnets.composition import preset_names, values_of
from robustnets.errors import InputError, first_line
from robustnets.quantities import unknown_key
from robustnets.study.job import Job, composed, job_from_values
from robustnets.study.settings import Settings

MOST_JOBS = 10_000


def checked_jobs(verb: str, overrides: list[str], sweep: bool) -> list[tuple[list[str], Job]]:
    """Each job, with its own overrides."""
    choices, keys = _choices(overrides, sweep), set(map(key_of, overrides))
    first = _compose([values[0] for values in choices])
    if first.hydra.mode == RunMode.MULTIRUN or sweep:  # an experiment may bring a sweep of its own
        own = [f"{key}={value}" for key, value in (first.hydra.sweeper.params or {}).items() if key_of(key) not in keys]
        choices = _choices(own, True) + choices
    elif not first.hydra.launcher._target_.endswith("BasicLauncher"):
        raise InputError("a launcher shares out the jobs of a sweep, and this command is none; add -m")
    if (count := prod(map(len, choices))) > MOST_JOBS:
        raise InputError(f"this sweep has {count} jobs, and the limit is {MOST_JOBS}; split it into several commands")
    jobs = []
    for own in map(list, product(*choices)):
        job = job_from_values(verb, values_of(first if count == 1 else _compose(own)), list(map(key_of, own)))
        if "Slurm" in first.hydra.launcher._target_:  # its nodes have GPUs that the machine which submits may lack
            job = job.on_device("auto")
        jobs.append((own, job))
    return jobs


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
        raise InputError(
            f"cannot read {text!r}: a setting is key=value, with quotes around an unusual value. Several values are "
            "joined by commas with no spaces, as in attack.eps=2/255,8/255"
        ) from None


def _compose(overrides: list[str]) -> DictConfig:
    try:
        return composed(overrides)
    except HydraException as error:
        if missing := re.search(r"not find 'hydra/launcher/(joblib|submitit)", str(error)):
            extra = {"joblib": "joblib", "submitit": "slurm"}[missing[1]]
            advice = f"this launcher needs the {extra} extra: pip install '.[{extra}]' in the checkout"
            raise InputError(advice) from None
        _refuse_unknown_keys(composed([text for text in overrides if preset_names(text.partition("=")[0])]), overrides)
        raise InputError(first_line(error)) from None


def _refuse_unknown_keys(known: DictConfig, overrides: list[str]) -> None:
    for text in overrides:
        node: Any = known
        for part in [] if text.startswith(("+", "hydra")) else key_of(text).split("."):
            if not isinstance(node, DictConfig):
                break
            if part not in (keys := [str(key) for key in node]) and not (node is known and preset_names(part)):
                raise InputError(_in_a_group(key_of(text)) or unknown_key(key_of(text), keys))
            node = node._get_node(part, validate_access=False)


def _in_a_group(key: str) -> str | None:
    """The message for a setting that lacks its group, such as `eps`."""
    meant = [f"{group}.{key}" for group, own in Settings.defaults().items() if isinstance(own, dict) and key in own]
    return f"unknown setting {key}; did you mean {' or '.join(meant)}?" if meant else None
