"""The settings as `--help`, `--cfg job` and the manual show them, all from their declarations.

`python -m robustnets.cli.reference` writes both of the manual's references again; or only the pages that follow it.
"""

import json
import sys
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo

from robustnets.quantities import Checked, format_eps
from robustnets.study.job import Job
from robustnets.study.settings import Settings

_TABLE_HEAD = "| Setting | Default | Takes | Meaning |\n|---|---|---|---|\n"
_BOUNDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}
_HELP_COLUMN, _HELP_WIDTH = 34, 120


def declared(group: type[Checked] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted name."""
    for name, field in group.model_fields.items():
        if isinstance(field.default, Checked):
            yield from declared(type(field.default), f"{name}.")
        else:
            yield prefix + name, field


def settings_help(only: Collection[str] | None = None) -> str:
    """Of all settings, or `only` of these and of those in these groups."""
    lines = []
    for name, field in declared():
        if only and name.partition(".")[0] not in only:
            continue
        head = f"  {name}={_shown(field.default)} ".ljust(_HELP_COLUMN)
        words = " ".join((field.description or "").replace("`", "").split())
        lines += textwrap.wrap(words, _HELP_WIDTH, initial_indent=head, subsequent_indent=" " * _HELP_COLUMN)
    return "\n".join(lines)


def with_table(page: str) -> str:
    """The manual's page, whose last part is the table of settings, with that table as it is declared now."""
    rows = [
        f"| `{name}` | `{_shown(field.default)}` | {_takes(field)} | {' '.join((field.description or '').split())} |\n"
        for name, field in declared()
    ]
    return page.partition(_TABLE_HEAD)[0] + _TABLE_HEAD + "".join(rows)


def settings_yaml(job: Job) -> str:
    """Every value that the job runs with, as `--settings` reads it."""
    values = json.loads(json.dumps(job.settings.model_dump(), default=str))
    values |= {name: values[name] or None for name in ("checkpoint", "against")}
    norms, radii = map(list, zip(*job.settings.attack.balls, strict=True))
    if job.settings.attack.eps is not None or len(radii) > 1:
        values["attack"] |= {"norm": norms, "eps": radii} if len(radii) > 1 else {"eps": radii[0]}
    for name, target in job.targets.items():
        group, _, setting = name.partition(".")
        values[group] = values[group] | {setting: target} if setting else target
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_shown, value))}]"
    if isinstance(value, float) and len(repr(value)) > 10:  # a number of grey levels
        return format_eps(value)
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else json.dumps(value)


def _takes(field: FieldInfo) -> str:
    """The choices or the bounds in a setting's type."""
    choices: list[str] = []
    bounds: dict[str, str] = {}
    parts: list[Any] = [field]
    for part in parts:
        if get_origin(part) is Literal:
            choices += [f"`{choice}`" for choice in get_args(part)]
        elif isinstance(part, FieldInfo):
            parts += [part.annotation, *part.metadata]
        else:
            parts += get_args(part)
            for name, word in _BOUNDS.items():
                if (limit := getattr(part, name, None)) is not None:
                    bounds[name[0]] = f"{word} {limit:,}"
    return ", ".join(choices) or " ".join(text for _, text in sorted(bounds.items()))


if __name__ == "__main__":
    from robustnets.cli.api_reference import api_page

    for page in map(Path, sys.argv[1:] or ["docs/settings.md", "docs/api.md"]):
        page.write_text(api_page() if page.name == "api.md" else with_table(page.read_text("utf-8")), "utf-8")
