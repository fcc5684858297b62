"""Adversarial training with projected gradient descent."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from robustnets.errors import require_count
from robustnets.training.objectives.adversarial import Adversarial
from robustnets.training.objectives.cross_entropy import CrossEntropy


@dataclass(frozen=True)
class PGD(Adversarial):
    """max over |x' - x| <= eps of CE(f(x'), y). Madry et al., 2018, equation 2.1: https://arxiv.org/abs/1706.06083."""

    steps: int
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("steps", self.steps)

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return CrossEntropy(self.label_smoothing)(network, self.perturb(network, images, labels), labels)

    @property
    def step_size(self) -> float:
        """Just enough to cross the ball from any start."""
        return self.eps * (2 / self.steps)

    def perturb(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Adversarial images, from a random start."""

        def loss(point: Tensor) -> Tensor:
            return functional.cross_entropy(network(point), labels, reduction="sum")

        return self.maximise(loss, images, self.uniform_noise(images), self.steps, self.step_size)
