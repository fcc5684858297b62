"""An ensemble of networks that were each trained: the baseline that a random ensemble stands in for."""

import math
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn


class Committee(nn.Module):
    def __init__(self, networks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    @property
    def base(self) -> nn.Module:
        return self.networks[0]

    def freeze(self, seed: int) -> Self:
        """An attacker who has been served once has the very ensemble that is served next."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the log of the networks' mean probability."""
        logits = torch.stack([network(images) for network in self.networks])
        return logits.float().log_softmax(2).logsumexp(0) - math.log(len(self.networks))
