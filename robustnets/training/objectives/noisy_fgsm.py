"""N-FGSM: one step from stronger noise, which keeps catastrophic overfitting away."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustnets.training.objectives.cross_entropy import cross_entropy
from robustnets.training.objectives.fast_fgsm import FastFGSM

_NOISE = 2  # times eps: the paper's


@dataclass(frozen=True)
class NoisyFGSM(FastFGSM):
    """CE(f(x'), y), where x' is one FGSM step of eps from a random point within 2 eps, and may leave x's ball.

    de Jorge et al., "Make Some Noise", 2022, algorithm 1: https://arxiv.org/abs/2202.01181.
    """

    @property
    def step_size(self) -> float:
        return self.eps

    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        noisy = (images + _NOISE * (self.random_start(images) - images)).clamp(0, 1)
        return self.maximise(lambda x: cross_entropy(network(x), labels), noisy, noisy)
