"""A few of a verdict's images, small enough to be stored with it and shown in its report."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.evaluation.estimates import Estimate

Outcome = Literal["fooled", "withstood", "wrong already"]

_KEPT: dict[Outcome, int] = {"fooled": 4, "withstood": 2}
_KEPT_OTHERWISE = 2
RULE = "the first four images on which the attack fooled the model, and the first two on which it failed"
"""So nobody picks the examples. If the model is wrong on every clean image, the first two are kept."""
LONGEST_SIDE = 96
"""Pixels. A larger image is shrunk, so that a verdict's examples stay under half a megabyte."""


@dataclass(frozen=True)
class Example:
    """A small copy of one attacked image, with the model's answers."""

    row: int
    """Its place among the verdict's images, from 0."""
    label: int
    """Its true class."""
    outcome: Outcome
    """For a random model, that of most draws."""
    clean_answer: int
    """The model's commonest answer when the image was scored."""
    clean_share: float
    """Of the draws, that gave this answer."""
    adversarial_answer: int
    """The model's commonest answer to the adversarial image."""
    adversarial_share: float
    """Of the draws, that gave that answer."""
    largest_change: float
    """Of any pixel, on the scale of [0, 1]."""
    clean: str = field(repr=False)
    """A PNG, in base64."""
    adversarial: str = field(repr=False)
    """The adversarial image, likewise."""
    difference: str = field(repr=False)
    """Grey is no change, and black and white are `largest_change` down and up."""


def examples_of(
    images: tuple[Tensor, Tensor], scores: tuple[Estimate, Estimate], answers: tuple[Tensor, Tensor], labels: Tensor
) -> list[Example]:
    """From the clean and the adversarial images, their scores, and the answers (draws, N) behind those.

    Inputs that are no pictures, such as vectors or volumes, have no examples.
    """
    if images[0].ndim not in (3, 4):
        return []
    outcomes: list[Outcome] = [
        "wrong already" if before <= 0.5 else "fooled" if after <= 0.5 else "withstood"
        for before, after in zip(scores[0].per_image, scores[1].per_image, strict=True)
    ]

    def example(row: int) -> Example:
        clean, adversarial = (batch[row].detach().float().cpu() for batch in images)
        largest = (adversarial - clean).abs().max().item()
        return Example(
            row,
            int(labels[row]),
            outcomes[row],
            *_commonest(answers[0][:, row]),
            *_commonest(answers[1][:, row]),
            largest,
            _png(clean, "area"),
            _png(adversarial, "area"),
            _png(0.5 + (adversarial - clean) / (2 * largest or 1), "nearest"),  # averaging would cancel it
        )

    return list(map(example, chosen_by_rule(outcomes)))


def chosen_by_rule(outcomes: Sequence[Outcome]) -> list[int]:
    """The places that `RULE` keeps. Applied to the examples of a verdict's parts, it gives those of the whole."""
    kept = [
        place
        for wanted, count in _KEPT.items()
        for place in [place for place, outcome in enumerate(outcomes) if outcome == wanted][:count]
    ]
    return kept or list(range(len(outcomes)))[:_KEPT_OTHERWISE]


def _commonest(answers: Tensor) -> tuple[int, float]:
    answer = answers.mode().values
    return int(answer), (answers == answer).double().mean().item()


def _png(image: Tensor, shrinking: str) -> str:
    """In colour from the first three channels, or in grey from the first."""
    from PIL import Image

    image = image.reshape(-1, *image.shape[-2:])
    if image.shape[2] <= 4 < image.shape[0]:  # its channels come last
        image = image.permute(2, 0, 1)
    image = image[: 3 if len(image) >= 3 else 1]
    if (scale := LONGEST_SIDE / max(image.shape[1:])) < 1:
        size = [max(1, round(scale * side)) for side in image.shape[1:]]
        image = functional.interpolate(image[None], size, mode=shrinking)[0]
    pixels = (255 * image.clamp(0, 1)).round().to(torch.uint8).permute(1, 2, 0).squeeze(2)
    Image.fromarray(pixels.contiguous().numpy()).save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()
