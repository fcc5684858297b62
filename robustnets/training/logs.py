"""CSV and wandb logs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from robustnets.errors import InputError, first_line
from robustnets.quantities import Checked

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger
    from wandb import Run, Settings

_LOCAL_MODES = ("offline", "dryrun", "disabled")


class LoggerSettings(Checked):
    """Where training curves and results are logged."""

    name: Literal["csv", "wandb"] = "csv"
    """`csv` writes each replicate's curve under `out`/logs; `wandb` makes a run of each replicate and each verb."""
    project: str | None = None
    """The project in wandb; by default the one in wandb's own settings, or else `robustnets`."""
    group: str | None = None
    """The study's name in wandb; by default the one in wandb's own settings, or else the name of `out`."""
    mode: Literal["auto", "online", "offline"] = "auto"
    """`auto` follows wandb's own settings, such as `wandb offline`, and stays offline if wandb finds no key."""


@contextmanager
def wandb_run(settings: LoggerSettings, out: Path, job: str, name: str, config: dict[str, Any]) -> Iterator["Run"]:
    """A run of its own, finished when the block ends. It never prompts for a key."""
    import wandb
    from wandb.sdk.wandb_setup import singleton

    try:
        # What `wandb.setup()` returns, without starting wandb's service before we know that it may go online.
        theirs = singleton().settings
        mode = _mode(settings.mode, theirs)
        if mode in _LOCAL_MODES:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        run = wandb.init(
            project=settings.project or theirs.project or "robustnets",
            group=settings.group or theirs.run_group or out.resolve().name,
            job_type=job,
            name=name,
            config=config,
            dir=os.environ.get("WANDB_DIR") or out,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise InputError(f"wandb did not start ({first_line(error)}); logger.mode=offline needs no network") from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"wandb refuses its setting {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    with run:
        yield run


def _mode(asked: str, theirs: "Settings") -> Any:
    """wandb's own mode, unless `asked` overrides it or wandb would have to prompt for a key."""
    from wandb.sdk.lib.wbauth import authenticate_session

    # wandb reads the environment once, and a notebook may have gone offline since.
    chosen = [mode for mode in (theirs.mode, os.environ.get("WANDB_MODE")) if mode in _LOCAL_MODES]
    if asked != "online" and (chosen or asked == "offline"):
        return "disabled" if "disabled" in chosen else "offline"
    # Unlike `wandb.login`, this asks no server and rewrites no settings file.
    if authenticate_session(host=theirs.base_url, source="robustnets", prompt=False):
        return theirs.mode if asked == "auto" else asked
    if asked == "online":
        raise InputError("wandb has no key: run `wandb login`, or set logger.mode=offline")
    return "offline"


@contextmanager
def replicate_logger(settings: LoggerSettings, out: Path, name: str, config: dict[str, Any]) -> Iterator["Logger"]:
    """The logger of one training, closed when the block ends."""
    from lightning.pytorch.loggers import CSVLogger, WandbLogger

    from robustnets.training.isolation import as_rank_zero

    with as_rank_zero():
        if settings.name == "wandb":
            with wandb_run(settings, out, "train", name, config) as run:
                yield WandbLogger(experiment=run)
        else:
            logger = CSVLogger(out / "logs", name=name, version="")
            yield logger
            logger.save()
