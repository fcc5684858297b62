"""Training with the draws on."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from robustnets.defense.sampler import Sampler
from robustnets.defense.settings import DrawSettings
from robustnets.distribution.laws import CentredLaw, Law
from robustnets.storage.contents import plain_name


class Members(nn.Module):
    """`network` as a fresh member for every image, drawn from the global generator. Its weights learn."""

    def __init__(self, network: nn.Module, laws: Mapping[str, Law], settings: DrawSettings) -> None:
        super().__init__()
        self.network = network
        self._sampler = Sampler(network, laws, settings)
        self._sampler.laws = centred_on(network, self._sampler.laws)

    def forward(self, images: Tensor) -> Tensor:
        generator = torch.cuda.default_generators[images.device.index] if images.is_cuda else torch.default_generator
        draws = self._sampler.sample(self.network, images, len(images), generator)
        return self._sampler.run(self.network, images, draws)


def centred_on(network: nn.Module, laws: Mapping[str, Law]) -> dict[str, Law]:
    """`laws`, with those around single weights or filters following `network`'s as they learn."""
    own = {plain_name(name): parameter for name, parameter in network.named_parameters()}
    return {name: replace(law, centre=own[name]) if isinstance(law, CentredLaw) else law for name, law in laws.items()}
