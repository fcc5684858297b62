"""Adversarial training with projected gradient descent."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustnets.training.objectives.adversarial import Adversarial, Network
from robustnets.training.objectives.cross_entropy import cross_entropy


@dataclass(frozen=True)
class PGD(Adversarial):
    """max over |x' - x| <= eps of CE(f(x'), y). Madry et al., 2018, equation 2.1: https://arxiv.org/abs/1706.06083."""

    label_smoothing: float = 0.0

    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """From a random start, with `network` in the mode that it is in."""
        return self.maximise(lambda x: cross_entropy(network(x), labels), images, self.random_start(images))

    def loss(self, network: Network, images: Tensor, adversarial: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(adversarial)
        return cross_entropy(logits, labels, self.label_smoothing), logits
