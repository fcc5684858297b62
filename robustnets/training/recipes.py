"""How a network is trained. The presets are in conf/recipe."""

from typing import Annotated, Literal

from pydantic import Field

from robustnets.quantities import Checked, Count, Number, Share, Whole


class Recipe(Checked):
    name: str
    epochs: Annotated[Count, Field(le=100_000)]
    batch_size: Annotated[Count, Field(ge=2)]
    lr: Annotated[Number, Field(gt=0)]
    """SGD's peak rate. It rises linearly over the `warmup` share of the steps, then falls linearly to zero."""
    muon_lr: Annotated[Number, Field(ge=0)]
    """Above 0, the convolutions take Muon's steps at this peak rate instead."""
    warmup: Annotated[Share, Field(lt=1)]
    momentum: Annotated[Share, Field(gt=0, lt=1)]
    weight_decay: Annotated[Number, Field(ge=0)]
    label_smoothing: Share
    shift: Annotated[Whole, Field(le=16)]
    """The largest random translation, in pixels."""
    flip: bool
    adversary: Literal["none", "fgsm", "pgd"]
    eps: Share
    """The adversary's L-infinity radius."""
    # A setting with a default enters a replicate's key only when it differs from it.
    pgd_steps: Annotated[Count, Field(ge=2, le=1000)] = 5
    guard: bool = False
    """Test FGSM training for a collapse after each epoch, and go on with PGD after one."""
    cutout: Annotated[Whole, Field(le=1024)] = 0
    """The side of a random square that is painted grey, in pixels."""

    @property
    def attack_steps(self) -> int:
        return {"none": 0, "fgsm": 1, "pgd": self.pgd_steps}[self.adversary]

    @property
    def passes(self) -> int:
        """Forward and backward passes in a step."""
        return 1 + self.attack_steps

    def schedule(self, done: float) -> float:
        """The rate's multiplier once the share `done` of the steps is taken."""
        return done / self.warmup if done < self.warmup else (1 - done) / (1 - self.warmup)
