"""The settings that the verbs share, checked without importing torch. Each group is declared beside its owner."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from robustnets.data.settings import DataSettings, Name
from robustnets.distribution.settings import LawSettings
from robustnets.errors import InputError
from robustnets.evaluation.request import Request
from robustnets.models.settings import ModelSettings
from robustnets.quantities import Checked, Count, Number, Share, Whole
from robustnets.storage.locating import find_checkpoints
from robustnets.training.logs import LoggerSettings
from robustnets.training.recipes import Recipe
from robustnets.tuning.candidates import CHOSEN
from robustnets.tuning.settings import TuningSettings

Kind = Literal["bootstrap", "seed", "paired", "bayesian", "subsample", "crossed"]
BUILT_IN = "self"
"""As `checkpoint`: the model's target returns a trained network."""


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_path(value: object) -> Path:
    if value is None or not str(value):
        raise ValueError("it must be a path")
    return Path(str(value)).expanduser()


def _files(value: object) -> list[Path]:
    return [] if value is None else find_checkpoints(value)


def _checkpoint(value: object) -> list[Path] | str:
    return BUILT_IN if value == BUILT_IN else _files(value)


def _law_source(value: Any) -> str | list[Path]:
    if value in (*get_args(Kind), "base"):
        return value
    try:
        return find_checkpoints(value)
    except InputError:
        raise ValueError(f"choose from {', '.join(get_args(Kind))}, base, or name checkpoint files") from None


def _device(name: object) -> str:
    kind, _, index = str(name).partition(":")
    if str(name) not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdigit()):
        raise ValueError("choose from auto, cpu, cuda, cuda:0, cuda:1, ...")
    return str(name)


Listed = BeforeValidator(_as_list)
Files = Annotated[list[Path], BeforeValidator(_files)]


class NormalizeSettings(Checked):
    mean: Annotated[list[Number], Listed] | None = None
    """What your own network expects to have been taken from its input: one value, or one for each channel."""
    std: Annotated[list[Annotated[Number, Field(gt=0)]], Listed] | None = None
    """What it expects its input to have been divided by after that."""

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.mean is None) != (self.std is None) or any(
            len(v) not in (1, 3) for v in (self.mean, self.std) if v is not None
        ):
            raise ValueError("normalize.mean and normalize.std go together, each with one value or three")
        if self.mean and max(self.mean) > 1:
            raise ValueError("normalize.mean is on the scale of [0, 1]; divide it and normalize.std by 255")
        return self


class ReplicateSettings(Checked):
    kinds: Annotated[list[Kind], Listed, Field(min_length=1)] = ["bootstrap", "seed"]
    """Which kinds are trained."""
    count: Annotated[Count, Field(le=10_000)] = 3
    """How many of each kind."""
    index: Whole | None = None
    """Train just this one of each kind, for launchers."""
    share: Annotated[Share, Field(gt=0)] = 0.632
    """The share of the examples that a subsample keeps. A bootstrap resample holds 1 - 1/e of them."""
    workers: Annotated[Whole, BeforeValidator(lambda workers: 0 if workers == "auto" else workers), Field(le=256)] = 0
    """Processes that train at once. 0, or `auto`, is one for each GPU on the command line, and otherwise one."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if "crossed" in self.kinds and self.count > 100:
            raise ValueError("replicates.count is at most 100 for a crossed design, which trains its square")
        return self


class SourcedLawSettings(LawSettings):
    source: Annotated[str | list[Path], BeforeValidator(_law_source)] = "bootstrap"
    """What the defense's laws are fitted to: a kind of replicate, `base` for its own weights, or checkpoint files."""


class DefenseSettings(TuningSettings):
    name: Literal["plain", "tuned", "hardened", "replicates", "none"] = "plain"
    """The kind of defense, which its preset sets."""
    base: Whole = 0
    """Which seed replicate is defended."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name != "tuned":
            for name in ("search", "budget", "images", "clean_images"):
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"defense.{name} is for defense=tuned")
        if self.name == "hardened" and not self.epochs:
            raise ValueError("defense=hardened needs defense.epochs above 0")
        if self.name == "plain" and self.adversary and not self.epochs:
            raise ValueError("defense.adversary needs defense.epochs above 0")
        if self.name == "replicates" and (self.changes or self.combine != "mean"):
            raise ValueError("defense=replicates averages trained networks, and draws nothing")
        return self


class AttackSettings(Checked):
    names: Annotated[list[str], Listed] = [
        "adaptive",
        "fgsm",
        "pgd",
        "eotpgd",
        "apgd",
        "cw",
        "adaptive_query",
        "square",
    ]
    """The attacks to run."""
    method: Callable[..., Any] | None = None
    """Your own attack, which runs beside those."""
    threats: Annotated[list[str], Listed] = ["query", "transfer", "graybox", "whitebox"]
    """What the attacker may know."""
    eps: Number = 8 / 255
    """The ball's radius."""
    norm: Annotated[Literal["linf", "l2"], BeforeValidator(lambda norm: str(norm).lower())] = "linf"
    """The ball's norm."""
    images: Count = 200
    """How many test images are attacked."""
    clean_images: Count = 5000
    """The most test images on which a defense's clean cost is measured."""
    seed: Whole = 0
    """Of attacks and scoring; it never retrains."""
    steps: Annotated[Count, Field(le=100_000)] = 10
    """Of the attacks of torchattacks."""
    queries: Annotated[Count, Field(ge=2, le=1_000_000)] = 300
    """Each query attack's budget for an image."""
    draws: Count | None = None
    """Fresh answers that score an image."""
    curve: Annotated[list[Number], Listed] = []
    """Further values of eps."""
    resubmit: Annotated[list[Count], Listed] = []
    """Numbers of times that the attacker may send an image."""
    surrogate: Files = Field(None, validate_default=True)
    """A checkpoint for the transfer threat; by default another seed replicate."""
    keep_mode: bool = False
    """Evaluate in train mode, apart from BatchNorm, for dropout defenses."""
    batch_size: Count | None = None
    """Images in a call; lower it if memory runs out."""
    save: bool = False
    """Also save the adversarial images."""

    @property
    def request(self) -> dict[str, Any]:
        """The arguments of `evaluate` that say what to do."""
        shared = self.model_dump(
            include={"eps", "norm", "seed", "threats", "steps", "queries", "draws", "curve", "resubmit"}
        )
        return shared | {"attacks": [*self.names, *filter(None, [self.method])]}

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        try:
            Request.parse({k: v for k, v in self.request.items() if k != "attacks"}).check_names(
                self.names, bool(self.method)
            )
        except InputError as error:
            raise ValueError(
                f"attack.eps={self.eps:g}: {error}" if "eps" in str(error) and not self.curve else f"attack: {error}"
            ) from None
        return self


class Settings(Checked):
    out: Annotated[Path, BeforeValidator(_as_path)] = Field("runs", validate_default=True)
    """The folder in which results live."""
    seed: Whole = 0
    """Of all training."""
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of training. `bf16` and `fp16` are mixed, and `auto` is what is fast on this hardware."""
    checkpoint: Annotated[list[Path] | str, BeforeValidator(_checkpoint)] = Field(None, validate_default=True)
    """Your own files, in place of replicates; or `self`, if `model._target_` returns a trained network."""
    checkpoint_key: Name | None = None
    """Which network to take from a checkpoint that holds several, such as `model_ema`."""
    against: Files = Field(None, validate_default=True)
    """For `fit`: the files that those of `checkpoint` are compared with."""
    dry_run: bool = False
    """Stop after the plan, with an estimate of the time."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    normalize: NormalizeSettings = NormalizeSettings()
    recipe: Recipe = Recipe()
    replicates: ReplicateSettings = ReplicateSettings()
    law: SourcedLawSettings = SourcedLawSettings()
    defense: DefenseSettings = DefenseSettings()
    attack: AttackSettings = AttackSettings()
    logger: LoggerSettings = LoggerSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.defense.name == "tuned" and (own := [name for name in CHOSEN if getattr(self.defense, name)]):
            raise ValueError(f"defense=tuned chooses defense.{own[0]} itself; to set it, use defense=plain")
        if self.defense.name == "replicates" and self.checkpoint:
            raise ValueError("defense=replicates trains its own networks, and takes no checkpoint")
        if self.law.source == "base" and self.law.scope != "layer":
            raise ValueError(f"law={self.law.scope} needs replicates: set law.source to paired, or to checkpoint files")
        return self
