"""How a network is trained. The defaults are `recipe=sgd`; the other presets are in conf/recipe."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from robustnets.composition import read_preset
from robustnets.data.settings import Name
from robustnets.errors import InputError
from robustnets.evaluation.request import USUAL_EPS, Norm
from robustnets.quantities import Checked, Count, Number, Share, Whole, parse_eps
from robustnets.training.settings import (
    Ascending,
    ChosenOptimiser,
    Epochs,
    ExtraData,
    Schedule,
    Start,
    Validation,
    with_implied,
)

_STEP_FACTOR = 0.1  # at each milestone, as in Rice, Wong and Kolter, 2020: https://arxiv.org/abs/2002.11569
_WITH_AN_ADVERSARY = ("awp", "clean_share", "gce")

Adversary = Literal["none", "fgsm", "nfgsm", "pgd", "trades", "mart"]


class Recipe(Checked):
    """An objective, an optimiser with its schedule, and augmentation."""

    name: str = "sgd"
    """What reports call the recipe."""
    epochs: Annotated[Count, Field(le=100_000)] = 4
    """Passes over the training images."""
    batch_size: Annotated[Count, Field(ge=2)] = 128
    """Images in a step."""
    optimizer: ChosenOptimiser = None
    """Or a torch optimiser's class. `muon` is for the convolutions, with SGD for the rest. Unset, `muon_lr` decides."""
    lr: Annotated[Number, Field(gt=0)] = 0.1
    """The peak learning rate. Unless you set it, `adam` and `adamw` make it 0.001, and your own optimiser its own."""
    muon_lr: Annotated[Number, Field(ge=0)] = 0.0
    """Above 0, the convolutions take Muon's steps at this peak rate instead."""
    schedule: Schedule = "linear"
    """How the rate falls after the warm-up: to zero, to a tenth at each milestone (`step`), or not at all."""
    milestones: Annotated[list[Annotated[Number, Field(gt=0, lt=1)]], Ascending] = [0.5, 0.75]  # noqa: RUF012
    """For `schedule=step`: the shares of the run at which the rate falls."""
    warmup: Annotated[Share, Field(lt=1)] = 0.2
    """The share of the steps over which the rate rises to its peak. Choosing `step` or `constant` makes it 0."""
    momentum: Annotated[Share, Field(gt=0, lt=1)] = 0.9
    """SGD's Nesterov momentum."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0005
    """Weight decay, on kernels and matrices but not on biases or normalisation."""
    label_smoothing: Share = 0.0
    """The share of each label that is spread evenly over all classes."""
    shift: Annotated[Whole, Field(le=16)] = 2
    """The largest random translation, in pixels."""
    flip: bool = True
    """Mirror each image in every other epoch, if the data set allows it."""
    cutout: Annotated[Whole, Field(le=1024)] = 0
    """The side of a random square that is painted grey, in pixels."""
    adversary: Adversary = "none"
    """The objective: cross-entropy alone, fast FGSM, N-FGSM, PGD adversarial training, TRADES or MART."""
    norm: Norm = "linf"
    """The norm of the adversary's ball."""
    eps: Annotated[Number, Field(ge=0)] = 0.0
    """The adversary's radius, for images in [0, 1]. The robust presets set `auto`: 8/255 for `linf`, 0.5 for `l2`."""
    pgd_steps: Annotated[Count, Field(ge=2, le=1000)] = 5
    """The adversary's steps, for PGD, TRADES and MART."""
    clean_share: Annotated[Share, Field(lt=1)] = 0.0
    """The share of the steps, at the start, that go without the adversary."""
    guard: bool = False
    """Test fast FGSM or N-FGSM for catastrophic overfitting after each epoch, and go on with PGD after it."""
    beta: Annotated[Number, Field(ge=0)] = 6.0
    """The weight of robustness in TRADES and MART."""
    awp: Annotated[Share, Field(lt=1)] = 0.0
    """Adversarial weight perturbation: its size as a share of each layer's norm, such as 0.01."""
    gce: Share = 0.0
    """Above 0, the q of generalised cross-entropy on the adversary's loss: hopeless images count for less."""
    sigma: Annotated[Number, Field(ge=0, le=10)] = 0.0
    """The standard deviation of Gaussian noise on the training images, as `certify` will add it."""
    objective: Callable[..., Any] | None = None
    """Your own objective, in place of `adversary`: (network, images, labels) -> (each image's loss, logits)."""
    ema: Annotated[Share, Field(lt=1)] = 0.0
    """Above 0, a moving average of the weights is validated and stored. This is its decay in a step, such as 0.995."""
    validation: Validation = 0
    """Training images held out and scored after each epoch: a share, a number, or `auto`, which is at most 1,000."""
    keep: Literal["best", "last"] = "best"
    """With validation, the epoch that is stored. Setting it to `best` turns validation on, unless you set that."""
    keep_epochs: Epochs = None
    """Also store the weights after these epochs, or `all`, under `out`/epochs. Epoch 0 is the initial weights."""
    start: Start = None
    """A checkpoint whose weights training starts from. For `train`, `checkpoint=FILE` means the same."""
    start_key: Name | None = None
    """Which network to start from, if that checkpoint holds several."""
    extra_data: ExtraData = None
    """More training images, such as generated ones: an .npz file, a folder of class folders, or a `Split`."""
    extra_share: Annotated[Share, Field(gt=0, lt=1)] = 0.5
    """The share of each batch that they fill. An epoch has as many steps as without them."""

    @classmethod
    def of(cls, recipe: "str | Recipe | Mapping[str, Any]", **changes: Any) -> Self:
        """From a preset's name, a recipe or its settings, with `changes` to its fields."""
        values = (read_preset("recipe", recipe) if isinstance(recipe, str) else dict(recipe)) | changes
        if isinstance(values.get("objective"), str):
            raise InputError(f"an objective is never loaded by its name: pass objective={values['objective']}(...)")
        if isinstance(recipe, Recipe) and "eps" not in changes and recipe.eps == USUAL_EPS[recipe.norm]:
            values["eps"] = "auto"  # the usual radius follows a change of norm, as a preset's does
        own = () if isinstance(recipe, str) else recipe.model_fields_set if isinstance(recipe, Recipe) else recipe
        return cls.parse(with_implied(values, {*own, *changes}), "recipe")

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, values: Any) -> Any:
        return with_implied(values, values) if isinstance(values, Mapping) else values

    @model_validator(mode="after")
    def _workable(self) -> Self:
        needs = {
            "milestones": (self.schedule == "step", "recipe.schedule=step"),
            "momentum": (self.optimizer in (None, "sgd", "muon"), "recipe.optimizer=sgd or muon"),
            "start_key": (self.start is not None, "recipe.start"),
            "extra_share": (self.extra_data is not None, "recipe.extra_data"),
        }
        for name, (is_met, need) in needs.items():
            if not is_met and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"recipe.{name} has no effect without {need}")
        if isinstance(self.keep_epochs, list) and self.keep_epochs[-1] > self.epochs:
            raise ValueError(f"recipe.keep_epochs names epoch {self.keep_epochs[-1]}, and recipe.epochs={self.epochs}")
        if self.extra_data is not None and not 0 < round(self.extra_share * self.batch_size) < self.batch_size:
            raise ValueError(
                f"recipe.extra_share={self.extra_share:g} leaves one kind of image out of a batch of {self.batch_size}"
            )
        return self

    @field_validator("eps", mode="before")
    @classmethod
    def _radius(cls, eps: object, info: ValidationInfo) -> float:
        norm = info.data.get("norm", "linf")
        return USUAL_EPS[norm] if eps == "auto" else parse_eps(eps, norm)

    @model_validator(mode="after")
    def _one_objective(self) -> Self:
        if isinstance(self.objective, type):
            raise ValueError(f"recipe.objective takes an object, not its class: write {self.objective.__name__}(...)")
        if self.objective is not None and (self.adversary != "none" or self.label_smoothing):
            raise ValueError(
                "recipe.objective is the whole loss: use it with recipe=sgd, or with recipe.adversary=none "
                "and recipe.label_smoothing=0"
            )
        for name in _WITH_AN_ADVERSARY:
            if getattr(self, name) and self.adversary == "none":
                raise ValueError(f"recipe.{name} needs one of our adversaries, as in recipe=pgd, trades or mart")
        if self.adversary != "none" and "eps" not in self.model_fields_set:
            raise ValueError(f"recipe.adversary={self.adversary} needs a radius, such as recipe.eps=8/255")
        return self

    @property
    def plain(self) -> dict[str, Any]:
        """As plain values, for a checkpoint: without its files, and with words in place of your own objects.

        `of` refuses those words, so the objects must be passed again.
        """
        plain = dict(self) | dict.fromkeys(("start", "start_key", "extra_data"))
        if self.objective is not None:
            plain["objective"] = getattr(self.objective, "__name__", type(self.objective).__name__)
        return plain | ({"optimizer": "your own"} if callable(self.optimizer) else {})

    @property
    def attack_steps(self) -> int:
        """Of the adversary, for each batch."""
        return {"none": 0, "fgsm": 1, "nfgsm": 1}.get(self.adversary, self.pgd_steps)

    @property
    def passes(self) -> float:
        """Forward and backward passes in a step, on average, for estimates of time."""
        of_the_loss = 2 if self.adversary in ("trades", "mart") else 1
        attacked = self.attack_steps + of_the_loss * (2 if self.awp else 1)
        return self.clean_share + (1 - self.clean_share) * attacked

    def attacks_at(self, step: int, steps: float) -> bool:
        """Whether this step, counted from 0, is past the clean ones. A run of no known length has none of those."""
        return not step + 1 <= self.clean_share * steps < math.inf

    def against(self, adversary: str, eps: float) -> Self:
        """This recipe with another objective: that adversary, guarded, in an L-infinity ball."""
        unused = dict.fromkeys(_WITH_AN_ADVERSARY, 0) if adversary == "none" else {}
        return self.of(self, **unused, adversary=adversary, norm="linf", eps=eps, guard=True, objective=None)

    def rate_at(self, done: float) -> float:
        """The rate's multiplier once the share `done` of the steps is taken."""
        if done < self.warmup:
            return done / self.warmup
        left = max(0.0, 1 - done) / (1 - self.warmup)
        return {
            "linear": left,
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "step": _STEP_FACTOR ** sum(done >= milestone for milestone in self.milestones),
            "constant": 1.0,
        }[self.schedule]
