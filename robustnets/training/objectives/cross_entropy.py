"""Standard training."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class CrossEntropy:
    """CE(f(x), y), with label smoothing as in Szegedy et al., 2016, section 7: https://arxiv.org/abs/1512.00567."""

    label_smoothing: float = 0.0
    """The share of each label that is spread evenly over all classes."""

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(images)
        return cross_entropy(logits, labels, self.label_smoothing), logits


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """For each image."""
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
