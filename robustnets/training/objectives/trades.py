"""TRADES: a trade-off between accuracy and robustness."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.errors import require_count
from robustnets.hardware import eval_mode
from robustnets.training.objectives.adversarial import Adversarial
from robustnets.training.objectives.cross_entropy import CrossEntropy

_START_NOISE = 0.001  # the paper's: at the clean image itself, the divergence has no gradient


@dataclass(frozen=True)
class TRADES(Adversarial):
    """CE(f(x), y) + beta * max over |x' - x| <= eps of KL(f(x) || f(x')).

    Zhang et al., 2019, algorithm 1: https://arxiv.org/abs/1901.08573.
    """

    steps: int
    beta: float
    """The weight of robustness; 1 / lambda in the paper."""
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("steps", self.steps)

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        adversarial = self.perturb(network, images)
        natural, logits = CrossEntropy(self.label_smoothing)(network, images, labels)
        return natural + self.beta * _divergence(logits, network(adversarial)), logits

    def perturb(self, network: nn.Module, images: Tensor) -> Tensor:
        """The images in the ball on which `network`, in eval mode, most changes its answer."""
        with eval_mode(network):
            clean = network(images).detach()
            noise, step_size = _START_NOISE * torch.randn_like(images), 2 * self.eps / self.steps
            return self.maximise(lambda x: _divergence(clean, network(x)).sum(), images, noise, self.steps, step_size)


def _divergence(clean: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(clean) || softmax(other)) for each image, in float32 whatever the logits' precision."""
    log_p, log_q = (functional.log_softmax(logits.float(), 1) for logits in (clean, other))
    return (log_p.exp() * (log_p - log_q)).sum(1)
