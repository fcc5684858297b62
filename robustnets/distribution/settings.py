"""The settings of a law."""

from typing import Literal, Self

from pydantic import model_validator

from robustnets.quantities import Checked


class LawSettings(Checked):
    scope: Literal["layer", "weight", "filter"] = "layer"
    """What has a distribution of its own. `layer` gives all of a tensor's weights one. `weight` gives each weight a
    normal, and `filter` gives each filter a joint one; those two need two networks or more."""
    family: Literal[
        "auto", "normal", "laplace", "student_t", "generalised_normal", "johnson_su", "mixture", "empirical"
    ] = "auto"
    """The family of a layer law. `auto` chooses for each tensor, by held-out likelihood, or by BIC for one network."""

    @model_validator(mode="after")
    def _family_fits_scope(self) -> Self:
        if self.scope != "layer" and self.family not in ("auto", "normal"):
            raise ValueError(f"a {self.scope} law is normal, so its family is auto or normal, not {self.family}")
        return self
