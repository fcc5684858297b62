"""Has a training converged? The rule, and what it follows from epoch to epoch."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

MOST_ERROR = 0.02
"""On the network's own training images, without augmentation: it has learned nearly all that it was shown."""
MOST_LOSS_CHANGE = 0.1
"""In nats, over the last epochs: under a twentieth of the loss of guessing among ten classes."""
MOST_LAW_CHANGE = 0.02
"""In standard deviations, over the last epochs: a fifth of the margin within which we call two laws equivalent."""
LAST_SHARE = 0.1
"""The last epochs are this share of all, and at least one."""
ERROR_IMAGES = 5000
"""The training error is measured on this many, which gives an error of 2% to within 0.4 points."""

_SAMPLED_WEIGHTS = 2**16  # of a larger layer, so that following its law costs little beside a GPU's epoch


class LawCourse:
    """Follows the law of each weight matrix and kernel of a network, from the weights that it has now."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._initial = self._marked = self._sorted_weights()

    def mark(self) -> None:
        """Measure the next change from the weights as they are now."""
        self._marked = self._sorted_weights()

    def measure(self) -> dict[str, float]:
        """The median layer's `weight_spread` (its standard deviation over its first) and excess `weight_kurtosis`;
        and `law_change`, the furthest that a layer's law has moved since the mark (Wasserstein-1, in its deviations).
        """
        rows = []
        for now, marked, initial in zip(self._sorted_weights(), self._marked, self._initial, strict=True):
            std = now.std(correction=0)
            kurtosis = ((now - now.mean()) / std).pow(4).mean() - 3
            spread = std / initial.std(correction=0).to(std)
            rows.append(torch.stack([spread, kurtosis, (now - marked.to(now)).abs().mean() / std]))
        names: dict[str, Callable[[list[float]], float]] = {
            "weight_spread": statistics.median,
            "weight_kurtosis": statistics.median,
            "law_change": max,
        }
        columns = torch.stack(rows).T.tolist() if rows else [[]] * len(names)
        # A layer that is constant, or began so, has no spread to measure by.
        finite = [list(filter(math.isfinite, column)) for column in columns]
        return {name: summary(values) for (name, summary), values in zip(names.items(), finite, strict=True) if values}

    def _sorted_weights(self) -> list[Tensor]:
        layers, generator = [], torch.Generator().manual_seed(0)  # the same weights are sampled each time
        for parameter in self._network.parameters():
            if parameter.ndim > 1:
                weights = parameter.detach().flatten()
                if len(weights) > _SAMPLED_WEIGHTS:
                    weights = weights[torch.randint(len(weights), (_SAMPLED_WEIGHTS,), generator=generator)]
                layers.append(weights.float().sort().values)
        return layers


def convergence(history: Sequence[Mapping[str, float]], training_error: float) -> dict[str, float | bool]:
    """Whether the rule was `met`, with its three figures. A single epoch shows no change, and never meets it."""
    last = math.ceil(LAST_SHARE * len(history))
    if len(history) <= last:
        return {"met": False, "training_error": training_error}
    losses = [row["train_loss"] for row in history[-last - 1 :]]
    loss_change = max(losses) - min(losses)
    # The sum of the epochs' steps is at least the distance from the first law to the last.
    law_change = sum(row.get("law_change", 0.0) for row in history[-last:])
    met = training_error <= MOST_ERROR and loss_change <= MOST_LOSS_CHANGE and law_change <= MOST_LAW_CHANGE
    return {"met": met, "training_error": training_error, "loss_change": loss_change, "law_change": law_change}
