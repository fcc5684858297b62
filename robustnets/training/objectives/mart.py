"""MART: adversarial training that gives more weight to the images that are misclassified."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from robustnets.hardware import eval_mode
from robustnets.training.objectives.adversarial import Adversarial, Network, divergence
from robustnets.training.objectives.cross_entropy import cross_entropy


@dataclass(frozen=True)
class MART(Adversarial):
    """CE(f(x'), y) - log(1 - max over k != y of p_k(x')) + beta * KL(f(x) || f(x')) * (1 - p_y(x)).

    p is the softmax of f, and x' maximises CE(f(x'), y) over |x' - x| <= eps.

    Wang et al., "Improving Adversarial Robustness Requires Revisiting Misclassified Examples", 2020:
    https://openreview.net/forum?id=rklOg6EFwS.
    """

    beta: float
    """The weight of the divergence; lambda in the paper."""
    label_smoothing: float = 0.0

    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """From near x, with `network` in eval mode, as the authors do."""
        with eval_mode(network):
            return self.maximise(lambda x: cross_entropy(network(x), labels), images, self.near_start(images))

    def loss(self, network: Network, images: Tensor, adversarial: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        clean, attacked = network(images).float(), network(adversarial).float()
        boosted = cross_entropy(attacked, labels, self.label_smoothing) + _margin_loss(attacked, labels)
        doubt = 1 - clean.softmax(1).gather(1, labels[:, None])[:, 0]
        return boosted + self.beta * divergence(clean, attacked) * doubt, clean


def _margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log(1 - p_k) for the likeliest wrong class k, from the logits, so that it stays finite as p_k nears 1."""
    likeliest = logits.scatter(1, labels[:, None], -math.inf).argmax(1, keepdim=True)
    return logits.logsumexp(1) - logits.scatter(1, likeliest, -math.inf).logsumexp(1)
