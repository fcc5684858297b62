"""CSV and wandb logs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from robustnets.errors import InputError, first_line
from robustnets.quantities import Checked

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger
    from wandb import Run


class LoggerSettings(Checked):
    name: Literal["csv", "wandb"]
    project: str = "robustnets"
    group: str | None = None
    """The study's name in wandb; by default, the name of `out`."""
    mode: Literal["auto", "online", "offline"] = "auto"
    """`auto` follows WANDB_MODE, and otherwise stays offline unless wandb has a key."""


@contextmanager
def wandb_run(settings: LoggerSettings, out: Path, job: str, name: str, config: dict[str, Any]) -> Iterator["Run"]:
    """A run of its own, finished when the block ends. It never prompts for a key."""
    import wandb
    from requests.utils import get_netrc_auth

    known = wandb.Settings(base_url=os.environ.get("WANDB_BASE_URL", wandb.Settings().base_url))
    has_key = bool(os.environ.get("WANDB_API_KEY") or get_netrc_auth(known.base_url))
    mode: Any = settings.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE", "online" if has_key else "offline")
    if mode != "online":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    elif not has_key:
        raise InputError("wandb has no key: run `wandb login`, or set logger.mode=offline")
    try:
        run = wandb.init(
            project=settings.project,
            group=settings.group or out.resolve().name,
            job_type=job,
            name=name,
            config=config,
            dir=out,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise InputError(f"wandb did not start ({first_line(error)}); logger.mode=offline needs no network") from None
    with run:
        yield run


@contextmanager
def replicate_logger(settings: LoggerSettings, out: Path, name: str, config: dict[str, Any]) -> Iterator["Logger"]:
    from lightning.pytorch.loggers import CSVLogger, WandbLogger

    if settings.name == "wandb":
        with wandb_run(settings, out, "train", name, config) as run:
            yield WandbLogger(experiment=run)
    else:
        logger = CSVLogger(out / "logs", name=name, version="")
        yield logger
        logger.save()
