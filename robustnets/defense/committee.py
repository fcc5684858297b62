"""An ensemble of networks that were each trained: the baseline that a random ensemble stands in for."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from robustnets.defense.ensemble import log_mean_probability
from robustnets.outputs import logits_in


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
        return log_mean_probability(torch.stack([logits_in(network(images)) for network in self.networks]).float())
