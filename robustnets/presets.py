"""Where the settings presets are, and what one holds."""

from pathlib import Path
from typing import Any

import yaml

from robustnets.errors import require_choice

_PACKAGE = Path(__file__).parent
# A wheel carries conf/ inside the package; a checkout keeps it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def preset_names(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def read_preset(group: str, name: str) -> dict[str, Any]:
    """The values of `conf/<group>/<name>.yaml`, over those of the presets that it builds on."""
    require_choice(group, name, preset_names(group))
    own = yaml.safe_load((CONF / group / f"{name}.yaml").read_bytes())
    inherited: dict[str, Any] = {}
    for parent in own.pop("defaults", []):
        if parent != "_self_":
            inherited |= read_preset(group, parent)
    return inherited | own


def read_defaults() -> dict[str, Any]:
    """All settings as conf/config.yaml composes them, with interpolations left as text."""
    values = yaml.safe_load((CONF / "config.yaml").read_bytes())
    del values["hydra"]
    choices = [item for entry in values.pop("defaults") if isinstance(entry, dict) for item in entry.items()]
    return values | {group: read_preset(group, name) for group, name in choices if name and "hydra" not in group}
