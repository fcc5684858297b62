"""The settings of further training and of tuning. Checking them needs no torch."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from robustnets.defense.settings import DrawSettings, EnsembleSettings
from robustnets.errors import InputError, require_choice
from robustnets.quantities import Count, Number, Whole, parse_eps
from robustnets.training.recipes import Adversary, Recipe
from robustnets.tuning.candidates import CHOSEN, SEARCHES


def _search(name: str) -> str:
    require_choice("search", name, SEARCHES)
    return name


def _budget(share: float) -> float:
    if not 0 <= share < 1:
        raise ValueError("it is a share of the images; for one point, write 0.01")
    return share


class RetrainingSettings(EnsembleSettings):
    """A random ensemble, and how its base is trained further."""

    epochs: Annotated[Whole, Field(le=100_000)] = 0
    """Epochs of further training, with the draws on."""
    rate: Annotated[Number, Field(gt=0)] = 0.5
    """Multiplies the recipe's learning rates in that training."""
    adversary: Adversary | None = None
    """The adversary in that training; by default the recipe's."""
    eps: Annotated[Number, BeforeValidator(lambda eps: parse_eps(eps, "linf"))] = 2 / 255
    """The L-infinity radius of that adversary, and of the attack that tuning resists."""

    def but(self, **changes: Any) -> Self:
        return self.parse(dict(self) | changes)

    @property
    def training(self) -> dict[str, Any]:
        """The settings of further training that are in effect."""
        against = {"adversary": self.adversary, "eps": self.eps} if self.adversary else {}
        return {"epochs": self.epochs, "rate": self.rate} | against if self.epochs else {}

    @property
    def training_draws(self) -> DrawSettings:
        """Those that are on in training. The recipe's augmentation does what `shift` and `mirror` would."""
        own = {name: getattr(self, name) for name in DrawSettings.model_fields}
        draws = DrawSettings.parse(own | {"shift": 0, "mirror": False})
        return draws if draws.changes else DrawSettings(fraction=0)

    @property
    def only_trains_longer(self) -> bool:
        return not self.training_draws.changes and self.adversary is None

    def recipe_from(self, recipe: Recipe) -> Recipe:
        """It starts from the base. A preset's `validation: auto` is for a whole training, not for a few more epochs."""
        changes: dict[str, Any] = {
            "epochs": self.epochs,
            "lr": self.rate * recipe.lr,
            "muon_lr": self.rate * recipe.muon_lr,
            "clean_share": 0.0,  # which would undo the base's robustness
        }
        changes |= dict.fromkeys(("start", "start_key", "keep_epochs"))
        changes |= {"validation": 0.0, "keep": "best"} if recipe.validation == "auto" else {}
        return (recipe.against(self.adversary, self.eps) if self.adversary else recipe).model_copy(update=changes)

    def control(self, *, replicate: bool) -> Self:
        """The undefended network that this defense is measured against: trained as long and in the same way, without
        draws. Unless it is a `replicate` of the study or an adversary is asked for, it is left as it is."""
        epochs = self.epochs if replicate or self.adversary else 0
        return self.but(**dict.fromkeys(CHOSEN, 0), source=None, epochs=epochs)


class TuningSettings(RetrainingSettings):
    """A random ensemble, how its base is trained further, and how the best one is searched for."""

    search: Annotated[str, AfterValidator(_search)] = "all"
    """What tuning tries: all, draws, weight_noise, input_noise, views or adversarial."""
    budget: Annotated[Number, AfterValidator(_budget)] = 0.01
    """The clean accuracy that a tuned defense may cost; 0.01 is one point."""
    images: Count = 500
    """Tuning images that are attacked for each candidate."""
    clean_images: Count = 5000
    """Tuning images on which the cost is measured."""

    def candidates(self, convolutions: int, mirror: bool) -> list[Self]:
        """Those of the search that suit a network of so many `convolutions`, and data that may or may not `mirror`."""
        if chosen := [name for name in CHOSEN if getattr(self, name)]:
            raise InputError(f"tuning chooses {chosen[0]} itself; to set it, use defense=plain or RandomEnsemble")
        listed = [self.but(**changes | ({} if mirror else {"mirror": False})) for changes in SEARCHES[self.search]]
        if any(one.layers == self.layers and one.deepest > convolutions for one in listed):
            raise InputError(f"defense.layers={self.layers}: the model has {convolutions} convolutions")
        return [one for one in listed if one.deepest <= convolutions]
