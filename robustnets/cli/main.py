"""`robustnets VERB [overrides]`. Until a verb runs, nothing heavy is imported."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from robustnets.errors import InputError, require_choice
from robustnets.presets import CONF, preset_names

VERBS = {
    "train": "train replicates",
    "fit": "fit laws, and compare bootstrap with seed replicates",
    "defend": "build or tune a random ensemble, and save it for use",
    "evaluate": "attack it, or any checkpoint=FILE, and give the verdict",
    "study": "all of these, ending in one HTML report",
    "report": "gather whatever is finished under out into tables and that report",
    "inspect": "describe any checkpoint, or the difference between two: inspect FILE [FILE]",
}

_HELP = """\
usage: robustnets VERB [-m] [--settings FILE] [key=value ...]

verbs:
{verbs}

presets:
{presets}

common settings:
  out=runs  seed=0  device=auto  dry_run=true  data.root=DIR  model.width=0.25  recipe.epochs=10
  replicates.count=5  defense.fraction=0.02  defense.members=10  attack.eps=8/255  attack.images=200

options:
  -m               sweep over values given as key=a,b
  --settings FILE  read settings from a YAML file; the command line overrides it
  --cfg job        print every setting and stop

examples:
  robustnets study experiment=demo
  robustnets evaluate -m defense.fraction=0.02,0.05 attack.eps=2/255,8/255
  robustnets evaluate checkpoint=net.pt model._target_=my_nets.Net normalize=cifar10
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


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn what is not a bug of ours into a short message and an exit status."""
    try:
        yield
    except InputError as error:
        print(f"robustnets: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + 13) from None
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"robustnets: {place}{error.strerror or error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("robustnets: interrupted; the same command goes on from here", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None


def _help() -> str:
    groups = sorted(folder.name for folder in CONF.iterdir() if preset_names(folder.name))
    presets = {group: "|".join(preset_names(group)) for group in groups}
    presets["attack"] += "|pgd|apgd|square|..."
    return _HELP.format(
        verbs="\n".join(f"  {verb:10}{does}" for verb, does in VERBS.items()),
        presets="\n".join(f"  {group}={names}" for group, names in presets.items()),
    )
