"""Pieces that the architectures share."""

from collections.abc import Sequence
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """Standardises each channel, so that the network around it takes images in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        # Not in the state dict: they belong to the architecture, and no law should be fitted to them.
        self.register_buffer("mean", torch.tensor(mean).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def scaled(channels: int, width: float) -> int:
    return max(1, round(channels * width))


class Normalized(nn.Module):
    """A user's network behind the normalisation that it was trained with."""

    def __init__(self, module: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.normalize = Normalize(mean, std)
        self.module = module  # under this name, its tensors keep their own names in laws and files
        self.statistics = {"mean": list(mean), "std": list(std)}

    def forward(self, images: Tensor) -> Tensor:
        return self.module(self.normalize(images))

    def __getattr__(self, name: str) -> Any:
        """Pass on what the network offers to the evaluator, with the normalisation in front."""
        if name not in ("predict", "member", "base", "freeze", "with_seed"):
            return super().__getattr__(name)
        offered = getattr(self.module, name)
        if name == "base":
            return self._around(offered)
        if isinstance(offered, nn.Module) or not callable(offered):  # a layer or a flag of that name offers nothing
            return None
        if name in ("predict", "member"):
            return lambda images: offered(self.normalize(images))
        return update_wrapper(lambda seed: self._around(offered(seed)), offered)

    def _around(self, offered: object) -> "Normalized | None":
        return Normalized(offered, **self.statistics) if isinstance(offered, nn.Module) else None
