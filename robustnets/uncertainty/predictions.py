"""What replicates answer: an interval for each probability, their disagreement, calibration and out-of-bag accuracy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robustnets.data import dataset, seen
from robustnets.defense.bagged import class_logits
from robustnets.errors import InputError, first_line, is_out_of_memory
from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.evaluation.inputs import gathered
from robustnets.hardware import rows_per_call
from robustnets.training.designs import Resample, load_resample
from robustnets.uncertainty.replicates import Replicate
from robustnets.uncertainty.variance import Interval, Split, interval

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

BINS = 15
"""Of confidence, for the expected calibration error, as in Guo et al., 2017, https://arxiv.org/abs/1706.04599."""
_NEAREST = -100.0  # the logarithm of how near a probability is taken to come to 0 or 1, so its log-odds are finite


@dataclass(frozen=True, eq=False)
class Predictions:
    """Each replicate's class probabilities for some images."""

    log_values: Tensor
    """(replicates, N, classes): their logarithms."""
    labels: Tensor | None
    """(N,): the true classes, if they were given."""
    variance: Split | None
    """How their variance splits between the data and the seed; None if these replicates cannot tell."""

    @cached_property
    def values(self) -> Tensor:
        """(replicates, N, classes)."""
        return self.log_values.exp()

    @property
    def mean(self) -> Tensor:
        """(N, classes): the bagged model's probabilities."""
        return self.values.mean(0)

    @property
    def standard_error(self) -> Tensor:
        """(N, classes): each probability's standard deviation across the replicates."""
        return self.values.std(0)

    def interval(self, level: float = 0.95) -> Interval:
        """Two ends of shape (N, classes). It is made for the log-odds, so it stays in [0, 1]; it holds `mean`."""
        odds = torch.stack([_log_odds(one) for one in self.log_values])
        low, high = (end.sigmoid().float() for end in interval(odds.mean(0), odds.std(0), len(odds), level))
        return Interval(low.minimum(self.mean), high.maximum(self.mean))

    @property
    def disagreement(self) -> Tensor:
        """(N,): the share of pairs of replicates that give the image different labels."""
        count, _, classes = self.log_values.shape
        votes = sum(functional.one_hot(one.argmax(1), classes) for one in self.log_values)
        return 1 - torch.as_tensor(votes * (votes - 1)).sum(1) / (count * (count - 1))

    @property
    def calibration(self) -> "pandas.DataFrame":
        """Accuracy, expected calibration error, negative log-likelihood and Brier score: of the bagged model, and of
        a single network as the mean over the replicates."""
        import pandas

        single = pandas.DataFrame([_scores(one, self._labels) for one in self.log_values]).mean().to_dict()
        return pandas.DataFrame([single, _scores(self._log_mean, self._labels)], ["single", "bagged"])

    @property
    def reliability(self) -> dict[str, tuple[list[float], list[float]]]:
        """For `single` and `bagged`: the mean confidence and the accuracy in each fifth of [0, 1] that has images."""
        pooled = _binned(self.log_values.flatten(0, 1), self._labels.repeat(len(self.log_values)), 5)
        curves = {"single": pooled, "bagged": _binned(self._log_mean, self._labels, 5)}
        return {name: (confidence.tolist(), right.tolist()) for name, (_, confidence, right) in curves.items()}

    def plot(self, images: Sequence[int] | int | None = None, level: float = 0.95) -> "Figure":
        """Each class's probability with its interval; by default for the four images of most disagreement."""
        from robustnets.uncertainty.plotting import plot_predictions

        return plot_predictions(self, images, level)

    def __repr__(self) -> str:
        lines = [
            f"{len(self.log_values)} replicates on {self.log_values.shape[1]:,} images. Two of them disagree on "
            f"{self.disagreement.mean():.1%}."
        ]
        if split := self.variance:
            both = "" if split.interaction is None else f", and {split.interaction:.0%} from their interaction"
            lines.append(f"Of their variance, {split.data:.0%} is from the data, {split.seed:.0%} from the seed{both}.")
        return "\n".join(lines + ([] if self.labels is None else [self.calibration.round(3).to_string()]))

    @property
    def _log_mean(self) -> Tensor:
        return self.log_values.logsumexp(0) - math.log(len(self.log_values))

    @property
    def _labels(self) -> Tensor:
        if self.labels is None:
            raise InputError("calibration needs the labels: pass them to predict after the images")
        return self.labels


@dataclass(frozen=True)
class OutOfBag:
    """Accuracy on training images, each judged only by the replicates whose resample lacks it."""

    bagged: Estimate
    """Of those replicates' mean probability. They are about a third of all, so it errs on the low side."""
    single: Estimate
    """Of one of them."""
    images: int
    """How many images some replicate left out."""
    voters: float
    """How many replicates left such an image out, on average."""

    def __repr__(self) -> str:
        return (
            f"Out of bag, on {self.images:,} images with {self.voters:.1f} replicates each: bagged {self.bagged}, "
            f"single {self.single}"
        )


def inputs_of(images: Any, labels: Any) -> tuple[Tensor, Tensor | None]:
    """As `evaluate` takes them; but labels may be missing, and rows of features may have any range."""
    if not isinstance(images, Tensor | np.ndarray):
        if isinstance(images, dataset.Dataset):
            raise InputError("give one split of the data set, such as data.test")
        return gathered(images, labels)
    images = torch.as_tensor(images)
    is_features = images.ndim in (2, 3) and images.is_floating_point() and bool(images.isfinite().all())
    _, checked = gathered(images.sigmoid() if is_features else images, [0] * len(images) if labels is None else labels)
    return images, None if labels is None else checked


@torch.no_grad()
def log_probabilities(network: nn.Module, images: Tensor, labels: Tensor | None, device: torch.device) -> Tensor:
    """(N, classes), on the CPU."""
    network, parts = network.to(device), []
    for part in images.split(rows_per_call(images[:0].to(device))):
        part = part.to(device) / (255 if images.dtype == torch.uint8 else 1)
        try:
            parts.append(class_logits(network, part).log_softmax(1).cpu())
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"the replicates cannot take a batch of {tuple(part.shape)}: {first_line(error)}"
            ) from None
    if labels is not None and labels.max() >= parts[0].shape[1]:
        raise InputError(f"the labels reach {int(labels.max())}, and the replicates have {parts[0].shape[1]} classes")
    return torch.cat(parts)


def out_of_bag(
    replicates: Sequence[Replicate],
    data: Any,
    labels: Any,
    resamples: Iterable[Any] | None,
    first: int | None,
    device: torch.device,
) -> OutOfBag:
    if isinstance(data, dataset.Dataset):
        data = data.with_train_images(None).train
    images, labels = inputs_of(data, labels)
    if labels is None:
        raise InputError("out-of-bag accuracy needs the training images' labels")
    given = [None] * len(replicates) if resamples is None else list(resamples)
    if len(given) != len(replicates):
        raise InputError(f"{len(replicates)} replicates need as many resamples, not {len(given)}")
    size, images, labels = len(labels), images[:first], labels[:first].cpu()
    votes: dict[str, Tensor] = {"voters": torch.zeros(len(labels)), "right": torch.zeros(len(labels))}
    for replicate, rows in zip(replicates, given, strict=True):
        network = replicate.module()
        in_bag = _recorded_bag(replicate, network, data, images) if rows is None else _marked(rows, size)[:first]
        if (left := ~in_bag).any():
            found = log_probabilities(network, images[left], labels, device)
            votes.setdefault("sum", torch.zeros(len(labels), found.shape[1]))[left] += found.exp()
            votes["voters"][left] += 1
            votes["right"][left] += found.argmax(1) == labels[left]
    if not (judged := votes["voters"] > 0).any():
        raise InputError("every replicate was trained on all these images, so none is out of the bag")
    bagged, single = votes["sum"].argmax(1) == labels, votes["right"] / votes["voters"]
    voters = votes["voters"][judged]
    return OutOfBag(
        estimate_accuracy(bagged[judged]), estimate_accuracy(single[judged]), len(voters), float(voters.mean())
    )


def _recorded_bag(replicate: Replicate, network: nn.Module, data: Any, images: Tensor) -> Tensor:
    """(N,): which of `images`, the first of `data`, a network of ours was trained or validated on."""
    trained_on = replicate.record.inputs.get("train") if replicate.record and replicate.design else None
    if isinstance(data, dataset.Split) and trained_on == data.digest:
        in_bag = _marked(load_resample(str(replicate.source)), len(data))[: len(images)]
        # Its list of pictures also has those of extra data, and of a network that it started from.
        return in_bag | seen.was_seen(network, images) if "training_images" in seen.carried(network) else in_bag
    if not (in_bag := seen.was_seen(network, images)).any():
        raise InputError(
            f"{replicate.label} records none of these as its training images. Pass the training set; and for "
            "networks that robustnets did not train, each one's training rows as resamples="
        )
    return in_bag


def _marked(rows: Any, size: int) -> Tensor:
    rows = torch.cat([rows.rows, rows.validation]) if isinstance(rows, Resample) else torch.as_tensor(rows).cpu()
    if rows.is_floating_point() or rows.dtype == torch.bool or not rows.numel() or rows.min() < 0 or rows.max() >= size:
        raise InputError(f"a resample is a list of row numbers from 0 to {size - 1}")
    return rows.flatten().bincount(minlength=size) > 0


def _log_odds(log_probabilities: Tensor) -> Tensor:
    """The likeliest class is set against the sum of the others, as a probability near 1 has lost its last digits."""
    logs = log_probabilities.double().clamp(min=_NEAREST)
    best = logs.argmax(1, keepdim=True)
    others = logs.scatter(1, best, -math.inf).logsumexp(1, keepdim=True)
    return logs - (-logs.exp()).log1p().scatter(1, best, others)


def _scores(log_probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    shares, confidence, right = _binned(log_probabilities, labels, BINS)
    errors = log_probabilities.exp() - functional.one_hot(labels, log_probabilities.shape[1])
    return {
        "accuracy": float(shares @ right),
        "ece": float(shares @ (confidence - right).abs()),
        "nll": float(functional.nll_loss(log_probabilities, labels)),
        "brier": float(errors.square().sum(1).mean()),
    }


def _binned(log_probabilities: Tensor, labels: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each bin of confidence that has images: their share, their mean confidence and their accuracy."""
    confidence, answers = log_probabilities.double().exp().max(1)
    places = (confidence * bins).long().clamp(max=bins - 1)
    used = (counts := places.bincount()) > 0
    confidence, right = (
        places.bincount(one)[used] / counts[used] for one in (confidence, (answers == labels).double())
    )
    return counts[used].double() / len(labels), confidence, right
