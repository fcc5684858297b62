"""How a network is trained. The defaults are `recipe=sgd`; the other presets are in conf/recipe."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from robustnets.composition import read_preset
from robustnets.errors import InputError
from robustnets.evaluation.request import USUAL_EPS, Norm
from robustnets.quantities import Checked, Count, Number, Share, Whole, parse_eps

Adversary = Literal["none", "fgsm", "pgd", "trades", "mart"]


class Recipe(Checked):
    """An objective, an optimiser with its schedule, and augmentation."""

    name: str = "sgd"
    """What reports call the recipe."""
    epochs: Annotated[Count, Field(le=100_000)] = 4
    """Passes over the training images."""
    batch_size: Annotated[Count, Field(ge=2)] = 128
    """Images in a step."""
    lr: Annotated[Number, Field(gt=0)] = 0.1
    """SGD's peak learning rate."""
    muon_lr: Annotated[Number, Field(ge=0)] = 0.0
    """Above 0, the convolutions take Muon's steps at this peak rate instead."""
    warmup: Annotated[Share, Field(lt=1)] = 0.2
    """The share of the steps over which the rate rises linearly to its peak. It then falls linearly to zero."""
    momentum: Annotated[Share, Field(gt=0, lt=1)] = 0.9
    """SGD's Nesterov momentum."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0005
    """SGD's weight decay, on kernels and matrices but not on biases or normalisation."""
    label_smoothing: Share = 0.0
    """The share of each label that is spread evenly over all classes."""
    shift: Annotated[Whole, Field(le=16)] = 2
    """The largest random translation, in pixels."""
    flip: bool = True
    """Mirror each image in every other epoch, if the data set allows it."""
    cutout: Annotated[Whole, Field(le=1024)] = 0
    """The side of a random square that is painted grey, in pixels."""
    adversary: Adversary = "none"
    """The objective: cross-entropy alone, fast FGSM, PGD adversarial training, TRADES or MART."""
    norm: Norm = "linf"
    """The norm of the adversary's ball."""
    eps: Annotated[Number, Field(ge=0)] = 0.0
    """The adversary's radius, for images in [0, 1]. The robust presets set `auto`: 8/255 for `linf`, 0.5 for `l2`."""
    pgd_steps: Annotated[Count, Field(ge=2, le=1000)] = 5
    """The adversary's steps, for PGD, TRADES and MART."""
    guard: bool = False
    """Test fast FGSM for catastrophic overfitting after each epoch, and go on with PGD after it."""
    beta: Annotated[Number, Field(ge=0)] = 6.0
    """The weight of robustness in TRADES and MART."""
    awp: Annotated[Share, Field(lt=1)] = 0.0
    """Adversarial weight perturbation: its size as a share of each layer's norm, such as 0.01."""
    sigma: Annotated[Number, Field(ge=0, le=10)] = 0.0
    """The standard deviation of Gaussian noise on the training images, as `certify` will add it."""
    objective: Callable[..., Any] | None = None
    """Your own objective, in place of `adversary`: (network, images, labels) -> (each image's loss, logits)."""

    @classmethod
    def of(cls, recipe: "str | Recipe | Mapping[str, Any]", **changes: Any) -> Self:
        """From a preset's name, a recipe or its settings, with `changes` to its fields."""
        values = (read_preset("recipe", recipe) if isinstance(recipe, str) else dict(recipe)) | changes
        if isinstance(values.get("objective"), str):
            raise InputError(f"an objective is never loaded by its name: pass objective={values['objective']}(...)")
        if isinstance(recipe, Recipe) and "eps" not in changes and recipe.eps == USUAL_EPS[recipe.norm]:
            values["eps"] = "auto"  # the usual radius follows a change of norm, as a preset's does
        return cls.parse(values, "recipe")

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
        if self.awp and self.adversary == "none":
            raise ValueError("recipe.awp needs one of our adversaries, as in recipe=pgd, trades or mart")
        if self.adversary != "none" and "eps" not in self.model_fields_set:
            raise ValueError(f"recipe.adversary={self.adversary} needs a radius, such as recipe.eps=8/255")
        return self

    @property
    def attack_steps(self) -> int:
        """Of the adversary, for each batch."""
        return {"none": 0, "fgsm": 1}.get(self.adversary, self.pgd_steps)

    @property
    def passes(self) -> int:
        """Forward and backward passes in a step, for estimates of time."""
        of_the_loss = 2 if self.adversary in ("trades", "mart") else 1
        return self.attack_steps + of_the_loss * (2 if self.awp else 1)

    def against(self, adversary: str, eps: float) -> Self:
        """This recipe with another objective: that adversary, guarded, in an L-infinity ball."""
        awp = 0 if adversary == "none" else self.awp
        return self.of(self, adversary=adversary, norm="linf", eps=eps, awp=awp, guard=True, objective=None)

    def schedule(self, done: float) -> float:
        """The rate's multiplier once the share `done` of the steps is taken."""
        return done / self.warmup if done < self.warmup else max(0.0, 1 - done) / (1 - self.warmup)
