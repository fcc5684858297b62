"""What the attacker wants: any wrong answer, one that also evades a detector, or one target class."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Goal:
    safe: Tensor
    """(N, classes + 1): the answers with which the defender wins. The last stands for any that is not a class."""

    @classmethod
    def untargeted(cls, labels: Tensor, classes: int) -> Self:
        return cls(functional.one_hot(labels, classes + 1).bool())

    @classmethod
    def evading(cls, labels: Tensor, classes: int, reject: int) -> Self:
        safe = cls.untargeted(labels, classes).safe
        safe[:, [reject if 0 <= reject < classes else classes, classes]] = True
        return cls(safe)

    @classmethod
    def targeted(cls, targets: Tensor, classes: int) -> Self:
        return cls(~cls.untargeted(targets, classes).safe)

    def __len__(self) -> int:
        return len(self.safe)

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.safe[rows])

    def holds(self, answers: Tensor) -> Tensor:
        """(N,) bools: whether the defender wins with these labels."""
        classes = self.safe.shape[1] - 1
        column = answers.long().masked_fill((answers < 0) | (answers >= classes), classes)
        return self.safe.gather(1, column[:, None])[:, 0]

    def margins(self, scores: Tensor, target: Tensor | None = None) -> Tensor:
        """The best safe score less the best other, or less that of class `target` (N,). Negative means fooled.

        This is the loss of Carlini and Wagner (https://arxiv.org/abs/1608.04644), for scores (N, ..., classes). It is
        linear in the logits, so its gradient survives saturated outputs.
        """
        between = [1] * (scores.ndim - 2)
        safe = self.safe[:, : scores.shape[-1]].view(len(scores), *between, -1)
        best_safe = scores.masked_fill(~safe, -torch.inf).amax(-1)
        if target is None:
            return best_safe - scores.masked_fill(safe, -torch.inf).amax(-1)
        return best_safe - scores.gather(-1, target.view(-1, *between, 1).expand(*scores.shape[:-1], 1))[..., 0]

    def target_classes(self, scores: Tensor, most: int) -> Tensor:
        """(N, at most `most`): the classes that would fool, from the likeliest under `scores` (N, classes)."""
        safe = self.safe[:, :-1]
        count = min(most, int((~safe).sum(1).min()))
        return scores[:, : safe.shape[1]].masked_fill(safe, -torch.inf).topk(count).indices
