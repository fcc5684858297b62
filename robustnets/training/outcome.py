"""What came of a training: accuracies, whether it failed, and the moments of its weights."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.data.dataset import Split
from robustnets.data.seen import Provenance
from robustnets.outputs import logits_in
from robustnets.storage.checkpoints import read_network
from robustnets.storage.status import DIVERGED_LOSS, Status

# A training can blow up and stay finite. This limit and that of the loss mark that; a sound network is far below both.
_DIVERGED_SPAN = 1e6  # between an image's logits: float32 then resolves them only to a tenth of a nat
_STANDARD_ERRORS = 3  # by which accuracy must beat always answering with the commonest class


@dataclass(frozen=True, kw_only=True)
class Trained:
    """What `train_network` measured. Accuracies are in [0, 1]."""

    status: Status
    """`ok`, or why the training failed, such as `diverged` or `at chance`."""
    best_epoch: int | None = None
    """With validation, the epoch whose weights were kept and measured, from 1; None if the last was kept regardless."""
    test_accuracy: float
    """On the clean test images."""
    test_loss: float
    """Cross-entropy, in nats."""
    oob_accuracy: float | None = None
    """On the training images that its resample left out of the bag; None if it saw them all."""
    train_images: int
    """How many training images the data set has."""
    history: list[dict[str, float]]
    """Each epoch's `train_loss` and `train_accuracy`, the course of its laws, and any scores of the guard.
    With validation, also `val_loss`, `val_accuracy` and, if the recipe has a radius or noise, `val_robust_accuracy`."""
    validation_rows: list[int] | None = field(default=None, repr=False)
    """The training images that were held out for validation."""
    convergence: dict[str, float | bool]
    """Whether the rule of convergence was `met`, and the `training_error`, `loss_change` and `law_change` behind it."""
    init_seed: int
    """The seed from which its design says to initialise it."""
    parameters: int
    """How many parameters the network has."""
    layers: dict[str, dict[str, float]]
    """Each weight matrix's or kernel's `std` and excess `kurtosis`, and its `initial_std`."""
    provenance: Provenance = field(default_factory=dict, repr=False)
    """Which pictures the weights have now been trained on. A record holds this apart from its result."""

    @property
    def recorded(self) -> dict[str, Any]:
        """As plain values, for a record."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "provenance"}


def layer_moments(network: nn.Module) -> dict[str, dict[str, float]]:
    """Each weight matrix's or kernel's standard deviation and excess kurtosis."""
    moments = {}
    for name, tensor in read_network(network).parameters.items():
        if tensor.ndim > 1:
            centred = tensor.float() - tensor.float().mean()
            std = centred.square().mean().sqrt()
            moments[name] = {"std": std.item(), "kurtosis": (centred / std.clamp(min=1e-30)).pow(4).mean().item() - 3}
    return moments


@torch.no_grad()
def logits_of(network: nn.Module, split: Split, device: torch.device, layout: torch.memory_format) -> Tensor:
    """(N, classes), on the CPU."""
    batches = split.images.split(1024 if device.type == "cuda" else 128)
    return torch.cat(
        [logits_in(network(images.to(device, torch.float32, memory_format=layout) / 255)) for images in batches]
    ).cpu()


def accuracy(network: nn.Module, split: Split, device: torch.device, layout: torch.memory_format) -> float:
    """The share of `split` that `network` classifies rightly, in the mode that it is in."""
    return (logits_of(network, split, device, layout).argmax(1) == split.labels).double().mean().item()


def status_of(network: nn.Module, logits: Tensor, labels: Tensor) -> Status:
    """Whether a trained network diverged or stayed at chance, from its weights and its logits on the test set."""
    # A class that a network rules out, with a logit of minus infinity, is no sign of divergence.
    span = logits.amax(1) - logits.nan_to_num(neginf=math.inf).amin(1)
    in_bounds = functional.cross_entropy(logits, labels) < DIVERGED_LOSS and span.max() < _DIVERGED_SPAN
    if not (in_bounds and all(tensor.isfinite().all() for tensor in network.state_dict().values())):
        return "diverged"
    return "ok" if (logits.argmax(1) == labels).double().mean() > most_by_chance(labels) else "at chance"


def most_by_chance(labels: Tensor) -> float:
    """The accuracy on these labels that a network must exceed, to have learned more than the commonest class."""
    chance = labels.bincount().max().item() / len(labels)
    return chance + _STANDARD_ERRORS * math.sqrt(chance * (1 - chance) / len(labels))
