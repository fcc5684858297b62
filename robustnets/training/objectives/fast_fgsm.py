"""Adversarial training with one step, and its guard against catastrophic overfitting."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from robustnets.hardware import eval_mode
from robustnets.training.objectives.pgd import PGD

_STEP_SIZE = 1.25  # times eps: the paper's
_GUARD_STEPS = 10  # of the PGD that catastrophic overfitting does not fool
_COLLAPSE_GAP = 0.2  # in accuracy; a smaller gap on one batch may be chance


@dataclass(frozen=True)
class FastFGSM(PGD):
    """CE(f(x'), y), where x' is one FGSM step of 1.25 eps from a random start.

    Wong, Rice and Kolter, 2020, algorithm 3: https://arxiv.org/abs/2001.03994.
    """

    steps: int = field(default=1, init=False)
    fallback: PGD | None = None
    """With one, `Classifier` runs `guard` after each epoch, and goes on with this objective after a collapse."""

    @property
    def step_size(self) -> float:
        return self.eps * _STEP_SIZE

    def guard(self, network: nn.Module, images: Tensor, labels: Tensor) -> dict[str, float]:
        """One batch's accuracy under the training attack, and under PGD."""
        attacks = {"fgsm_accuracy": self, "pgd_accuracy": PGD(self.eps, _GUARD_STEPS, norm=self.norm)}
        with eval_mode(network):
            return {
                name: (network(attack.perturb(network, images, labels)).argmax(1) == labels).float().mean().item()
                for name, attack in attacks.items()
            }


def has_collapsed(scores: Mapping[str, float]) -> bool:
    """Whether the guard's scores show catastrophic overfitting: the network withstands one step, and not many."""
    one_step, many = scores.get("fgsm_accuracy", 0), scores.get("pgd_accuracy", 0)
    return many < min(one_step / 2, one_step - _COLLAPSE_GAP)
