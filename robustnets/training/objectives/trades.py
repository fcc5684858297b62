"""TRADES: a trade-off between accuracy and robustness."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustnets.hardware import eval_mode
from robustnets.training.objectives.adversarial import Adversarial, Network, divergence
from robustnets.training.objectives.cross_entropy import cross_entropy


@dataclass(frozen=True)
class TRADES(Adversarial):
    """CE(f(x), y) + beta * max over |x' - x| <= eps of KL(f(x) || f(x')).

    Zhang et al., 2019, algorithm 1: https://arxiv.org/abs/1901.08573.
    """

    beta: float
    """The weight of robustness; 1 / lambda in the paper."""
    label_smoothing: float = 0.0

    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Where `network`, in eval mode, most changes its answer. At x itself the divergence has no gradient."""
        with eval_mode(network):
            clean = network(images).detach()
            return self.maximise(lambda x: divergence(clean, network(x)), images, self.near_start(images))

    def loss(self, network: Network, images: Tensor, adversarial: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        clean = network(images)
        natural = cross_entropy(clean, labels, self.label_smoothing)
        return natural + self.beta * divergence(clean, network(adversarial)), clean
