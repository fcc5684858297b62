"""`robustnets VERB [overrides]`. Until a verb runs, nothing heavy is imported."""

import signal
import sys
from collections.abc import Sequence

from robustnets.cli.failures import plain_failures
from robustnets.cli.reference import settings_help
from robustnets.composition import CONF, preset_names
from robustnets.errors import require_choice
from robustnets.study import job

VERBS = job.VERBS | {"inspect": "describe a checkpoint, compare two, or follow a run: inspect FILE..."}

_HELP = """\
usage: robustnets VERB [-m] [--settings FILE] [key=value ...]

Trains image classifiers, defends them, and measures their accuracy under attack. A verb checks its settings, reuses
what is already under out=, and computes the rest; so after an interruption, run the same command again.

verbs:
{verbs}

examples:
{examples}

presets, which each set a group of settings:
{presets}

settings, with their defaults:
{settings}

options:
  -m               sweep over values given as key=a,b
  --settings FILE  read settings from a YAML file; the command line overrides it
  --cfg job        print every setting and stop
{more}"""
_EXAMPLES = [
    "study experiment=demo",
    "study recipe.objective._target_=my_losses.Pairing recipe.objective.weight=0.5",
    "train model=preact_resnet18 recipe=pgd replicates=seed dry_run=true",
    "fit checkpoint='runs_a/*.pt' against='runs_b/*.pt'",
    "defend checkpoint=net.pt model._target_=my_nets.Net defense.fraction=0.05",
    "evaluate checkpoint=net.pt model._target_=my_nets.Net normalize=cifar10",
    "evaluate -m defense.fraction=0.02,0.05 attack.eps=2/255,8/255",
    "table checkpoint='ckpts/*.pt' model._target_=my_nets.Net attack.eps=2/255,8/255,l2:0.5 table.baseline=standard",
    "report out=runs",
]
_JUDGING = "out device checkpoint checkpoint_key dry_run data model normalize attack table"
_CHIEFLY = {"table": _JUDGING, "evaluate": f"{_JUDGING} defense law", "report": "out table logger"}
"""The settings that a verb's own help lists, where it has little use for the rest."""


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
            print(_help(next((word for word in (verb, *rest) if word in job.VERBS), None)), end="")
        else:
            require_choice("verb", verb, VERBS)
            from robustnets.cli.launch import launch

            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # submitit ignores it, and requeues on the next
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            launch(verb, rest)


def _help(verb: str | None) -> str:
    """Of one verb, or of all."""
    only = _CHIEFLY[verb].split() if verb in _CHIEFLY else None
    groups = sorted(folder.name for folder in CONF.iterdir() if preset_names(folder.name))
    more_names = {"attack": "|pgd|apgd|autoattack|square|..."}
    presets = {group: "|".join(preset_names(group)) + more_names.get(group, "") for group in groups}
    return _HELP.format(
        verbs="\n".join(f"  {name:10}{does}" for name, does in VERBS.items() if verb in (None, name)),
        examples="\n".join(f"  robustnets {words}" for words in _EXAMPLES if words.startswith(verb or "")),
        presets="\n".join(f"  {group}={names}" for group, names in presets.items() if group in (only or presets)),
        settings=settings_help(only),
        more="\nrobustnets --help lists every verb and setting.\n" if verb else "",
    )
