"""The validation split, and the choice of an epoch by it.

Robust accuracy falls late in adversarial training, so the best epoch is kept (Rice, Wong and Kolter, 2020:
https://arxiv.org/abs/2002.11569).
"""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robustnets.data import seen
from robustnets.data.dataset import Split
from robustnets.errors import InputError
from robustnets.training.outcome import most_by_chance

History = Sequence[Mapping[str, float]]

_MOST_IMAGES = 1000  # as Rice et al. hold out of CIFAR-10
_USUAL_SHARE = 0.05  # attacking these costs a tenth of an epoch of PGD-5
_FEW_IMAGES = 128  # fewer would choose by chance, so small data gives up more, though no more than...
_MOST_SHARE = 0.1  # ...this
_COLLAPSE_GAP = 0.2  # in accuracy: robust overfitting costs under half of that
_STANDARD_ERRORS = 3


def validation_size(asked: float | str, images: int) -> int:
    """How many of so many training `images` are held out, for this value of `recipe.validation`."""
    if isinstance(asked, str):
        count = math.ceil(min(_MOST_IMAGES, max(_USUAL_SHARE * images, min(_FEW_IMAGES, _MOST_SHARE * images))))
    else:
        count = int(asked) if asked > 1 else max(round(asked * images), asked > 0)
    if count and images - count < 2:
        raise InputError(f"recipe.validation holds out {count} of the {images} training images, which leaves too few")
    return count


def validation_rows(train: Split, asked: float | str, network: nn.Module) -> Tensor:
    """The rows to hold out. They are the same for every replicate and seed, so that their figures can be compared.

    Last to be chosen are those that `network` has been trained on already, and pictures that `train` holds twice.
    """
    if not (count := validation_size(asked, len(train))):
        return torch.zeros(0, dtype=torch.long)
    copies = Counter(train.fingerprints)
    known = seen.was_seen(network, train.images).long()
    unfit = known + 2 * torch.tensor([copies[picture] > 1 for picture in train.fingerprints])
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(train)))  # a stream that never changes
    rows = order[unfit[order].argsort(stable=True)[:count]].sort().values
    if flattering := int(unfit[rows].count_nonzero()):
        warnings.warn(
            f"{flattering} of the {count} validation images were trained on before, or have a copy among the "
            "training images, so validation accuracy will be too high",
            stacklevel=2,
        )
    return rows


def best_epoch(history: History, labels: Tensor) -> int:
    """From 1: the latest of those with the best robust validation accuracy, or clean if there is no attack.

    A network that always names the commonest class of `labels` is as robust as it is accurate, so an epoch must be
    clearly more accurate than that. If none is, the last is chosen.
    """
    chance = most_by_chance(labels)
    scores = {
        epoch: row.get("val_robust_accuracy", row["val_accuracy"])
        for epoch, row in enumerate(history, 1)
        if row["val_accuracy"] > chance
    }
    return max(reversed(scores), key=scores.__getitem__, default=len(history))


def lost_robustness(history: History, labels: Tensor) -> bool:
    """Whether the last epoch has under half of the best one's robust accuracy, by a gap that is no chance."""
    if "val_robust_accuracy" not in history[-1]:
        return False
    best, last = (history[epoch - 1]["val_robust_accuracy"] for epoch in (best_epoch(history, labels), len(history)))
    gap = max(_COLLAPSE_GAP, _STANDARD_ERRORS * 0.5 / math.sqrt(len(labels)))
    return last < min(best / 2, best - gap)


def in_words(row: Mapping[str, float]) -> str:
    """An epoch's validation accuracies, for a progress display; empty if it has none."""
    return "  ".join(f"{name} {row[name]:.1%}" for name in ("val_accuracy", "val_robust_accuracy") if name in row)
