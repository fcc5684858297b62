"""The settings that the verbs share, checked without importing torch. Each group is declared beside its owner."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, WrapValidator, model_validator

from robustnets.data.settings import DataSettings, Name
from robustnets.distribution.settings import LawSettings
from robustnets.errors import InputError
from robustnets.evaluation.request import DEFAULT_ATTACKS, Request, listed
from robustnets.models.settings import ModelSettings
from robustnets.quantities import Checked, Count, Number, Precision, Share, Whole, format_eps, parse_number
from robustnets.reports.paper.settings import TableSettings
from robustnets.storage.locating import find_checkpoints
from robustnets.study.balls import paired
from robustnets.training.logs import LoggerSettings
from robustnets.training.recipes import Recipe
from robustnets.tuning.candidates import CHOSEN
from robustnets.tuning.settings import TuningSettings

Kind = Literal["bootstrap", "seed", "paired", "bayesian", "subsample", "crossed"]
BUILT_IN = "self"
"""As `checkpoint`: the model's target returns a trained network."""


def _as_path(value: object) -> Path:
    if value is None or not str(value):
        raise ValueError("it must be a path")
    return Path(str(value)).expanduser()


def _files(value: object) -> list[Path]:
    return [] if value is None else find_checkpoints(value)


def _checkpoint(value: object) -> list[Path] | str:
    return BUILT_IN if value == BUILT_IN else _files(value)


def _or_all(value: object, checked: Callable[[object], object]) -> object:
    try:
        return checked(value)
    except ValidationError:
        raise ValueError("it must be a whole number of at least 1, or all") from None


def _typed(eps: float) -> str:
    """A number that came as no text, in the shortest words that give it back."""
    return text if parse_number(text := format_eps(eps)) == eps else repr(eps)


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


Listed = BeforeValidator(listed)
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
            raise ValueError(
                "defense=replicates averages trained networks, and draws nothing; for random draws, use defense=plain"
            )
        return self


class AttackSettings(Request):
    eps: Number | None = None
    """The attack's radius, for images in [0, 1]: by default 8/255 for `linf`, and 0.5 for `l2`. Several make the
    columns of a table, as in `[2/255,8/255,l2:0.5]`."""
    names: Annotated[list[str], Listed] | None = None
    """The attacks to run. By default the adaptive attack, and two query attacks where that threat is asked for."""
    method: Callable[..., Any] | None = None
    """Your own attack, which runs beside those."""
    approximation: Callable[..., Any] | None = None
    """A differentiable classifier of your own, whose gradients may stand in for the model's (BPDA)."""
    images: Annotated[Count | Literal["all"], WrapValidator(_or_all)] = 200
    """How many test images are attacked, from the first; or `all`."""
    clean_images: Count = 5000
    """The most test images on which a defense's clean cost is measured."""
    surrogate: Files = Field(None, validate_default=True)
    """A checkpoint for the transfer threat; by default another seed replicate."""
    part: Whole | None = None
    """Judge just this part of the images, for launchers. A part has up to 1,000."""
    save: bool = False
    """Also save the adversarial images."""
    examples: bool = True
    """Store small copies of up to six images with a verdict, and show them in the report. Off for private images."""

    _balls: list[tuple[str, str]] = PrivateAttr(default_factory=list)

    @property
    def balls(self) -> list[tuple[str, str]]:
        """Each norm that was asked for, with its radius as it was typed. `norm` and `eps` are the first."""
        return self._balls

    @property
    def each_ball(self) -> list[Self]:
        alone = []
        for norm, eps in self.balls:
            alone.append(self.model_copy(update={"norm": norm, "eps": parse_number(eps)}))
            alone[-1]._balls = [(norm, eps)]
        return alone

    @property
    def request(self) -> dict[str, Any]:
        """The arguments of `evaluate` that say what to do."""
        attacks: list[Any] | None = self.names
        if self.method is not None:
            attacks = [*self.names_in_effect, self.method]
        shared = {name: getattr(self, name) for name in Request.model_fields}
        return shared | {"attacks": attacks, "approximation": self.approximation}

    @property
    def names_in_effect(self) -> Sequence[str]:
        asks_for_queries = self.queries is not None if self.threats is None else "query" in self.threats
        usual = DEFAULT_ATTACKS if asks_for_queries else DEFAULT_ATTACKS[:1]
        return usual if self.names is None else self.names

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        if isinstance(self.method, type):
            raise ValueError(f"attack.method takes an object, not its class: write {self.method.__name__}(...)")
        self.check_names(self.names, others=self.method is not None)
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _in_each_ball(cls, values: Any, checked: Callable[[Any], Self]) -> Self:
        if not isinstance(values, Mapping):
            return checked(values)
        balls = {}
        pairs = paired(values.get("eps"), values.get("norm"))
        for norm, eps in [*pairs, pairs[0]]:  # the first is checked last, and kept
            one = checked({**values, "norm": norm, "eps": eps})
            balls[one.norm, one.radius] = one.norm, "".join(eps.split()) if isinstance(eps, str) else _typed(one.radius)
        one._balls = list(balls.values())
        return one


class Settings(Checked):
    out: Annotated[Path, BeforeValidator(_as_path)] = Field("runs", validate_default=True)
    """The folder in which results live."""
    seed: Whole = 0
    """The seed of all training. Attacks have their own, `attack.seed`."""
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    devices: Annotated[Count, Field(le=256)] = 1
    """Processes that share each batch of one replicate, by DDP: one for each GPU from `device` on, or on the CPU."""
    compile: bool = False
    """Train replicates through `torch.compile`, whose code they share. It is for a GPU, and has not run on one."""
    fused: bool = False
    """Train replicates with torch's fused SGD or Adam. It is for a GPU, and has not run on one."""
    precision: Precision = "auto"
    """The arithmetic of training. `bf16` and `fp16` are mixed, and `auto` is what is fast on this hardware."""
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
    table: TableSettings = TableSettings()
    logger: LoggerSettings = LoggerSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices > 1 and self.replicates.workers > 1:
            raise ValueError("devices shares one replicate out, and replicates.workers trains several at once: set one")
        if self.defense.name == "tuned" and (own := [name for name in CHOSEN if getattr(self.defense, name)]):
            raise ValueError(f"defense=tuned chooses defense.{own[0]} itself; to set it, use defense=plain")
        if self.defense.name == "replicates" and self.checkpoint:
            raise ValueError("defense=replicates trains its own networks, and takes no checkpoint")
        if self.law.source == "base" and self.law.scope != "layer":
            raise ValueError(f"law={self.law.scope} needs replicates: set law.source to paired, or to checkpoint files")
        return self
