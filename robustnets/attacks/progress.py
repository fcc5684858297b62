"""How accuracy falls as an attack goes on, from the answers that the attack asks for anyway."""

import torch
from torch import Tensor

from robustnets.attacks.ball import Ball

MARKS = tuple(sorted({round(2 ** (step / 2)) for step in range(49)}))
"""Numbers of calls on one image, evenly spaced on a log axis, up to more than any attack may make."""
_PIXELS = 256  # those that vary most tell images apart, at a small part of the cost of a call of the model


class Progress:
    """Each image's chance of a right answer after each of `MARKS` calls on it, as the attack itself sees it.

    An outside attack does not say which image a point stems from. The point counts for the nearest image, and only if
    it lies within that one's ball. Nothing here calls the model, draws a random number or waits for the device.
    """

    def __init__(self, images: Tensor, labels: Tensor, ball: Ball, random: bool) -> None:
        self._images, self._labels, self._ball, self._random = images, labels, ball, random
        values = images.flatten(1).float()
        self._pixels = values.var(0, correction=0).argsort(descending=True, stable=True)[:_PIXELS]
        self._keys, self._marks = values[:, self._pixels], values.new_tensor(MARKS)
        # A last row takes the points that are in no image's ball.
        self._calls = values.new_zeros(len(images) + 1)
        self._right = values.new_full((len(images) + 1, len(MARKS)), torch.nan)

    def saw(self, points: Tensor, scores: Tensor, calls: int) -> None:
        """The attack spent `calls` on each of `points`, and was given `scores` (N, classes)."""
        is_traced = torch.func.debug_unwrap(points) is not points  # by `torch.func`, which allows no side effects
        if points.shape[1:] == self._images.shape[1:] and not is_traced:
            points = points.detach().to(self._images)
            rows = self._rows(points)
            inside = self._ball.contains(points, self._images[rows])
            right = scores.detach().argmax(1) == self._labels[rows]
            self._note(rows.masked_fill(~inside, len(self._images)), right, calls)

    def reached(self, images: Tensor, right: Tensor, calls: float) -> None:
        """After `calls` more on each of these clean images, its chance of a right answer is `right` (N,)."""
        self._note(self._rows(images), right, calls)

    def curve(self, clean: Tensor) -> list[tuple[int, float]]:
        """Calls on an image, and accuracy. `clean` (N,) is each image's score before the attack.

        A deterministic model stays fooled once it was. A random one's latest answer counts, as its lowest is luck.
        """
        right, most = clean.float(), self._calls[:-1].max().item()
        found = []
        for mark, noted in zip(MARKS, self._right[:-1].T.cpu(), strict=True):
            right = noted.where(noted.isfinite(), right) if self._random else right.fmin(noted)
            found.append((mark, round(right.mean().item(), 4)))
            if mark >= most:
                break
        return found if most else []

    def _rows(self, points: Tensor) -> Tensor:
        return torch.cdist(points.flatten(1)[:, self._pixels].float(), self._keys).argmin(1)

    def _note(self, rows: Tensor, right: Tensor, calls: float) -> None:
        self._calls.index_add_(0, rows, self._calls.new_full((len(rows),), calls))
        places = rows * len(MARKS) + torch.bucketize(self._calls[rows], self._marks).clamp(max=len(MARKS) - 1)
        table, right = self._right.view(-1), right.float()
        right = right if self._random else right.fmin(table[places])
        table.scatter_reduce_(0, places, right, "amin", include_self=False)
