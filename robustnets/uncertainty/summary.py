"""A bootstrap as plain data, small enough for a record and a page."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from robustnets.data.dataset import Dataset
from robustnets.evaluation.estimates import Estimate
from robustnets.uncertainty.bootstrap import Bootstrap

MOST_IMAGES = 2000
"""Of the test set, and of the training set: a replicate then costs about 2% of one epoch on CIFAR-10."""
_WEIGHTS_SHOWN = 9  # of each tensor: a kernel of 3 by 3
_IMAGES_SHOWN = 36


def summarise_weights(found: Bootstrap) -> dict[str, Any]:
    firsts: dict[str, list[list[float]]] = {name: [] for name in found.names}
    for number in range(len(found)):
        state = found.parameters(number)
        for name, held in firsts.items():
            held.append(_rounded(state[name].flatten()[:_WEIGHTS_SHOWN]))
    splits = found.variance.to_dict("index") if found.splits_variance else {}
    rows = []
    for row in found.rows:
        name = row["tensor"]
        mean, low, high = (
            _rounded(one.flatten()[:_WEIGHTS_SHOWN]) for one in (found.mean(name), *found.interval(name))
        )
        first = {"values": firsts[name], "mean": mean, "low": low, "high": high}
        rows.append(row | {"variance": splits.get(name), "first": first})
    return {"replicates": len(found), "rows": rows, "notes": found.notes, "unaligned": found.unaligned}


def summarise_predictions(found: Bootstrap, data: Dataset, has_bags: bool, device: torch.device) -> dict[str, Any]:
    """`data` is as training saw it. `has_bags` says whether the replicates each left some of it out."""
    split = data.for_verdicts[:MOST_IMAGES]
    answers = found.predict(split, device=device)
    right = [one.gather(1, split.labels[:, None])[:, 0] for one in (answers.mean, *answers.interval())]
    shown = right[0].argsort(stable=True)[torch.linspace(0, len(split) - 1, min(_IMAGES_SHOWN, len(split))).long()]
    mean, low, high = (_rounded(one[shown]) for one in right)
    summary = {
        "images": len(split),
        "disagreement": answers.disagreement.mean().item(),
        "variance": answers.variance and asdict(answers.variance),
        "calibration": answers.calibration.to_dict("index"),
        "reliability": answers.reliability,
        "shown": {"rows": shown.tolist(), "mean": mean, "low": low, "high": high},
    }
    if has_bags:
        left = found.out_of_bag(data.train, first=MOST_IMAGES, device=device)
        summary["out_of_bag"] = {"single": _bare(left.single), "bagged": _bare(left.bagged), "images": left.images}
    return summary


def _bare(estimate: Estimate) -> dict[str, Any]:
    return asdict(replace(estimate, per_image=()))


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]
