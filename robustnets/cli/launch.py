"""Handing a verb's jobs to Hydra."""

import sys
from pathlib import Path

import hydra
from omegaconf import DictConfig

from robustnets.cli.failures import plain_failures
from robustnets.cli.options import Parser
from robustnets.cli.overrides import key_of, read_settings_file, tidied, warn_of_braces, with_files
from robustnets.cli.reference import settings_yaml
from robustnets.cli.sweeps import checked_jobs
from robustnets.composition import CONF, values_of
from robustnets.study.job import job_from_values


def launch(verb: str, arguments: list[str]) -> None:
    parser = Parser("robustnets", add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--settings", type=Path)
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args(arguments)

    warn_of_braces(options.overrides)
    from_file = read_settings_file(options.settings) if options.settings else []
    overrides = tidied([*from_file, *with_files(verb, options.overrides)], options.multirun)
    jobs = checked_jobs(verb, overrides, options.multirun)
    if options.cfg == "job":
        print(settings_yaml(jobs[0][1]), end="")
        return
    sweep_tables = []
    if not options.cfg:
        from robustnets.cli import verbs
        from robustnets.study.workspace import shared_dataset

        shared_dataset.cache_clear()
        if len(jobs) > 1 or jobs[0][1].settings.dry_run:
            sweep_tables = verbs.preview([job for _, job in jobs])
        if all(job.settings.dry_run for _, job in jobs):
            return
    in_a_table = bool(sweep_tables)
    given = list(map(key_of, jobs[0][0]))

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def run(config: DictConfig) -> None:
        from robustnets.cli import verbs

        with plain_failures():
            verbs.run(job_from_values(verb, values_of(config), given), in_a_table)

    passed = ["--cfg", options.cfg, *jobs[0][0]] if options.cfg else ["--multirun"] * options.multirun + overrides
    typed, sys.argv = sys.argv, ["robustnets", *passed]
    try:
        run()
    finally:
        sys.argv = typed
    for made, job in sweep_tables:
        verbs.tabulate(made, job)
