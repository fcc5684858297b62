"""The settings that the verbs share, checked without importing torch. Their defaults are in conf/."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from robustnets.defense.variant import Variant
from robustnets.errors import InputError, require_choice
from robustnets.evaluation.request import make_request
from robustnets.quantities import Checked, Count, Number, Share, Whole, parse_eps
from robustnets.study.searches import CHOSEN, SEARCHES
from robustnets.training.logs import LoggerSettings
from robustnets.training.recipes import Recipe

KINDS = ("bootstrap", "seed", "paired", "bayesian", "subsample", "crossed")
BUILT_IN = "self"
"""As `checkpoint`: the model's target returns a trained network."""

_CHECKPOINT_ENDINGS = (".safetensors", ".ckpt", ".pt", ".pth", ".th", ".bin", ".tar")


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_path(value: object) -> Path:
    if value is None or not str(value):
        raise ValueError("it must be a path")
    return Path(str(value)).expanduser()


def find_checkpoints(patterns: object) -> list[Path]:
    """The files that a path, a folder, a glob or a list of these names."""
    found: list[Path] = []
    for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
        path = _as_path(pattern)
        if path.is_dir():
            matches = [
                file for file in path.iterdir() if file.suffix.lower() in _CHECKPOINT_ENDINGS and file.name[0] != "."
            ]
        else:
            matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise InputError(f"no checkpoint at {path}")
        found += sorted(matches)
    return list(dict.fromkeys(found))


Place = Annotated[Path, BeforeValidator(_as_path)]
Listed = BeforeValidator(_as_list)
Files = Annotated[list[Path], BeforeValidator(lambda value: [] if value is None else find_checkpoints(value))]


class DataSettings(Checked):
    name: str
    root: Annotated[Place | None, BeforeValidator(lambda root: root if root != "" else None)]
    train_images: Annotated[Count, Field(ge=2)] | None
    size: Annotated[Count, Field(le=1024)] = 32
    mirror: bool = True


class ModelSettings(Checked):
    name: str
    width: Annotated[Number, Field(gt=0, le=8)]


class CustomModel(Checked):
    """A Hydra target and its arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class NormalizeSettings(Checked):
    mean: Annotated[list[Number], Listed] | None
    std: Annotated[list[Annotated[Number, Field(gt=0)]], Listed] | None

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
    kinds: Annotated[list[str], Listed, Field(min_length=1)]
    count: Annotated[Count, Field(le=10_000)]
    index: Whole | None
    share: Annotated[Share, Field(gt=0)]
    workers: Annotated[Whole, BeforeValidator(lambda workers: 0 if workers == "auto" else workers), Field(le=256)]

    @model_validator(mode="after")
    def _known(self) -> Self:
        for kind in self.kinds:
            require_choice("replicates.kinds", kind, KINDS)
        if "crossed" in self.kinds and self.count > 100:
            raise ValueError("replicates.count is at most 100 for a crossed design, which trains its square")
        return self


class LawSettings(Checked):
    scope: Literal["layer", "weight", "filter"]
    source: Annotated[str | list[Path], BeforeValidator(lambda value: _law_source(value))]
    """A kind of replicate, `base` for the base's own weights, or checkpoint files."""
    family: str


def _law_source(value: Any) -> str | list[Path]:
    if value in (*KINDS, "base"):
        return value
    try:
        return find_checkpoints(value)
    except InputError:
        raise ValueError(f"choose from {', '.join(KINDS)}, base, or name checkpoint files") from None


class DefenseSettings(Variant):
    name: Literal["plain", "tuned", "hardened", "replicates", "none"]
    base: Whole
    members: Annotated[Count, Field(le=10_000)]
    combine: Literal["mean", "vote"]
    # A setting with a default enters a defense's key only when it differs from it.
    epochs: Annotated[Whole, Field(le=100_000)] = 0
    """Of further training, with the draws on."""
    rate: Annotated[Number, Field(gt=0)] = 0.5
    """Multiplies the recipe's rates in that training."""
    adversary: Literal["none", "fgsm", "pgd"] | None = None
    """In that training; by default the recipe's."""
    eps: Annotated[Number, BeforeValidator(lambda eps: parse_eps(eps, "linf"))] = 2 / 255
    """The radius of that adversary, and of the attack that tuning resists."""
    search: str = "all"
    budget: Number = 0.01
    images: Count = 500
    clean_images: Count = 5000

    @property
    def variant(self) -> Variant:
        return Variant(**self.model_dump(include=set(Variant.model_fields)))

    @property
    def training(self) -> dict[str, Any]:
        """The settings of further training that are in effect."""
        against = {"adversary": self.adversary, "eps": self.eps} if self.adversary else {}
        return {"epochs": self.epochs, "rate": self.rate} | against if self.epochs else {}

    @property
    def described(self) -> dict[str, Any]:
        """What is served, and how its network was trained further."""
        served = self.variant.model_dump(mode="json", exclude_defaults=True)
        return served | {"members": self.members, "combine": self.combine} | self.training

    def but(self, **changes: Any) -> Self:
        return self.model_validate(dict(self) | changes)

    def recipe_from(self, recipe: Recipe) -> Recipe:
        changes = {"epochs": self.epochs, "lr": self.rate * recipe.lr, "muon_lr": self.rate * recipe.muon_lr}
        if self.adversary:
            changes |= {"adversary": self.adversary, "eps": self.eps, "guard": True}  # type: ignore[dict-item]
        return recipe.model_copy(update=changes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require_choice("defense.search", self.search, SEARCHES)
        if not 0 <= self.budget < 1:
            raise ValueError(f"defense.budget={self.budget:g} is a share of the images; for one point, write 0.01")
        if self.name != "tuned":
            for name in ("search", "budget", "images", "clean_images"):
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"defense.{name} is for defense=tuned")
        if self.name == "hardened" and not self.epochs:
            raise ValueError("defense=hardened needs defense.epochs above 0")
        if self.name == "plain" and self.adversary and not self.epochs:
            raise ValueError("defense.adversary needs defense.epochs above 0")
        if self.name == "replicates" and (self.variant.changes or self.combine != "mean"):
            raise ValueError("defense=replicates averages trained networks, and draws nothing")
        return self


class AttackSettings(Checked):
    names: Annotated[list[str], Listed]
    threats: Annotated[list[str], Listed]
    eps: Number
    norm: Annotated[Literal["linf", "l2"], BeforeValidator(lambda norm: str(norm).lower())]
    images: Count
    clean_images: Count
    seed: Whole
    steps: Annotated[Count, Field(le=100_000)]
    queries: Annotated[Count, Field(ge=2, le=1_000_000)]
    draws: Count | None
    curve: Annotated[list[Number], Listed]
    resubmit: Annotated[list[Count], Listed]
    surrogate: Files
    keep_mode: bool
    batch_size: Count | None
    save: bool

    @property
    def request(self) -> dict[str, Any]:
        """The arguments of `evaluate` that say what to do."""
        shared = self.model_dump(
            include={"eps", "norm", "seed", "threats", "steps", "queries", "draws", "curve", "resubmit"}
        )
        return shared | {"attacks": self.names}

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        try:
            make_request(**self.request)
        except InputError as error:
            raise ValueError(
                f"attack.eps={self.eps:g}: {error}" if "eps" in str(error) and not self.curve else f"attack: {error}"
            ) from None
        return self


class Settings(Checked):
    out: Place
    seed: Whole
    device: Annotated[str, BeforeValidator(lambda device: _device(device))]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    checkpoint: Annotated[list[Path] | Literal["self"], BeforeValidator(lambda value: _checkpoint(value))]
    against: Files
    dry_run: bool
    data: DataSettings
    model: ModelSettings | None
    custom: CustomModel | None
    normalize: NormalizeSettings
    recipe: Recipe
    replicates: ReplicateSettings
    law: LawSettings
    defense: DefenseSettings
    attack: AttackSettings
    logger: LoggerSettings

    @model_validator(mode="before")
    @classmethod
    def _ours_or_custom(cls, values: dict[str, Any]) -> dict[str, Any]:
        model = values.get("model")
        is_custom = isinstance(model, dict) and "_target_" in model
        return values | {"model": None if is_custom else model, "custom": model if is_custom else None}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model and (self.normalize.mean or self.checkpoint == BUILT_IN):
            what = "normalize" if self.normalize.mean else "checkpoint=self"
            raise ValueError(f"{what} is for a network given by model._target_; ours normalise and load by themselves")
        if self.defense.name == "tuned" and (own := [name for name in CHOSEN if getattr(self.defense, name)]):
            raise ValueError(f"defense=tuned chooses defense.{own[0]} itself; to set it, use defense=plain")
        if self.defense.name == "replicates" and self.checkpoint:
            raise ValueError("defense=replicates trains its own networks, and takes no checkpoint")
        if self.law.source == "base" and self.law.scope != "layer":
            raise ValueError(f"law={self.law.scope} needs replicates: set law.source to paired, or to checkpoint files")
        return self


def _checkpoint(value: object) -> list[Path] | str:
    return BUILT_IN if value == BUILT_IN else [] if value is None else find_checkpoints(value)


def _device(name: object) -> str:
    kind, _, index = str(name).partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdigit()):
        raise ValueError("choose from auto, cpu, cuda, cuda:0, cuda:1, ...")
    return str(name)
