"""`robustnets VERB [overrides]`. Until a verb runs, nothing heavy is imported."""

import signal
import sys
from collections.abc import Sequence

from robustnets.cli.failures import plain_failures
from robustnets.cli.reference import settings_help
from robustnets.composition import CONF, preset_names
from robustnets.errors import require_choice
from robustnets.study import job

VERBS = job.VERBS | {"inspect": "describe any checkpoint, or the difference between two: inspect FILE [FILE]"}

_HELP = """\
usage: robustnets VERB [-m] [--settings FILE] [key=value ...]

verbs:
{verbs}

presets:
{presets}

settings, with their defaults:
{settings}

options:
  -m               sweep over values given as key=a,b
  --settings FILE  read settings from a YAML file; the command line overrides it
  --cfg job        print every setting and stop

examples:
  robustnets study experiment=demo
  robustnets evaluate -m defense.fraction=0.02,0.05 attack.eps=2/255,8/255
  robustnets evaluate checkpoint=net.pt model._target_=my_nets.Net normalize=cifar10
  robustnets study recipe.objective._target_=my_losses.Pairing recipe.objective.weight=0.5
"""


def main(arguments: Sequence[str] | None = None) -> None:
    verb, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with plain_failures():
        if verb == "inspect":
            from robustnets.cli.inspection import inspect

            inspect(rest)
        elif verb == "--version":
            from importlib.metadata import version

            print(f"robustnets {version('robustnets')}")
        elif verb == "help" or {"-h", "--help"} & {verb, *rest}:
            print(_help(), end="")
        else:
            require_choice("verb", verb, VERBS)
            from robustnets.cli.launch import launch

            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # submitit ignores it, and requeues on the next
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            launch(verb, rest)


def _help() -> str:
    groups = sorted(folder.name for folder in CONF.iterdir() if preset_names(folder.name))
    presets = {group: "|".join(preset_names(group)) for group in groups}
    presets["attack"] += "|pgd|apgd|square|..."
    return _HELP.format(
        verbs="\n".join(f"  {verb:10}{does}" for verb, does in VERBS.items()),
        presets="\n".join(f"  {group}={names}" for group, names in presets.items()),
        settings=settings_help(),
    )
