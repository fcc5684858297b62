"""Handing a verb's jobs to Hydra."""

import sys
from pathlib import Path

import hydra
from omegaconf import DictConfig

from robustnets.cli.composing import checked_jobs, register_attacks, to_settings
from robustnets.cli.main import plain_failures
from robustnets.cli.options import Parser
from robustnets.cli.overrides import read_settings_file, tidied
from robustnets.presets import CONF


def launch(verb: str, arguments: list[str]) -> None:
    parser = Parser("robustnets", add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--settings", type=Path)
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args(arguments)

    register_attacks()
    from_file = read_settings_file(options.settings) if options.settings else []
    overrides, jobs = checked_jobs(verb, tidied([*from_file, *options.overrides], options.multirun), options.multirun)
    if not options.cfg:
        from robustnets.cli import verbs

        if len(jobs) > 1 or jobs[0][1].dry_run:
            verbs.preview(verb, [settings for _, settings in jobs])
        if all(settings.dry_run for _, settings in jobs):
            return

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        from robustnets.cli import verbs

        with plain_failures():
            verbs.run(verb, to_settings(config))

    passed = ["--cfg", options.cfg, *jobs[0][0]] if options.cfg else ["--multirun"] * options.multirun + overrides
    typed, sys.argv = sys.argv, ["robustnets", *passed]
    try:
        job()
    finally:
        sys.argv = typed
