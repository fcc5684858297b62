"""Presets and targets through Hydra, for Python and the command line alike.

Hydra is imported where it is used, so that `--help` does not wait for it.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustnets.errors import InputError, first_line, require_choice

if TYPE_CHECKING:
    from omegaconf import DictConfig

_PACKAGE = Path(__file__).parent
# A wheel carries conf/ inside the package; a checkout keeps it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
TARGET = "_target_"


def preset_names(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml")) if group.isidentifier() else []


def read_preset(group: str, name: str) -> dict[str, Any]:
    """The settings in which a preset differs from its group's defaults."""
    require_choice(group, name, preset_names(group))
    return values_of(compose(f"{group}/{name}")).get(group, {})


def register(name: str, node: dict[str, Any], group: str | None = None) -> None:
    """Give Hydra a config that is not a file."""
    from hydra.core.config_store import ConfigStore

    ConfigStore.instance().store(name, node, group)


def compose(config: str, overrides: Sequence[str] = ()) -> "DictConfig":
    """What `hydra.compose` gives. That needs Hydra's global state, which a user's own Hydra program is holding."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path
    from hydra.core.utils import setup_globals
    from hydra.types import RunMode

    setup_globals()
    loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
    return loader.load_configuration(config, list(overrides), RunMode.RUN, from_shell=False)


def values_of(config: "DictConfig") -> Any:
    """As plain containers, without Hydra's own settings."""
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    ours = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        return OmegaConf.to_container(ours, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set") from None
    except OmegaConfBaseException as error:
        raise InputError(first_line(error)) from None


@dataclass(frozen=True)
class Target:
    """A class or function that a setting names, with its arguments. It behaves as a `functools.partial` does."""

    setting: str
    config: Mapping[str, Any]

    @property
    def func(self) -> Callable[..., Any]:
        from hydra.utils import get_object

        if (here := str(Path.cwd())) not in sys.path:  # as under `python script.py`, a user's modules are found here
            sys.path.append(here)
        try:
            return get_object(str(self.config[TARGET]))
        except (ImportError, ValueError) as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"{self.setting}.{TARGET}={self.config[TARGET]} cannot be imported: {cause}") from None

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name != TARGET}

    def __call__(self) -> Any:
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        _ = self.func
        try:
            return instantiate(dict(self.config), _convert_="all")
        except InstantiationException as error:
            raise InputError(f"{self.config[TARGET]} failed: {first_line(error.__cause__ or error)}") from None

    def made(self) -> Any:
        """The object that is meant: what the target returns; or, for a function that needs more, that function."""
        if inspect.isfunction(function := self.func):
            try:
                inspect.signature(function).bind_partial(**self.keywords)
            except TypeError as error:
                raise InputError(f"{self.config[TARGET]} {error}") from None
            try:
                inspect.signature(function).bind(**self.keywords)
            except TypeError:
                return update_wrapper(partial(function, **self.keywords), function) if self.keywords else function
        return self()
