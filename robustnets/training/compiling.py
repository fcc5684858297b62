"""`torch.compile`, with code that all networks of one architecture share."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from robustnets.outputs import logits_in


def compiled_logits(network: nn.Module, images: Tensor) -> Tensor:
    """The network's logits, by compiled forward and backward passes.

    torch keeps compiled code with the function, and the network is its argument. So later replicates reuse it.
    """
    # A compiled backward pass computes every gradient that could be asked for, and an attack asks only for the images'.
    resting = [one for one in network.parameters() if one.requires_grad] if images.requires_grad else []
    try:
        for parameter in resting:
            parameter.requires_grad_(False)
        return _compiled()(network, images)
    finally:
        for parameter in resting:
            parameter.requires_grad_(True)


@cache
def _compiled() -> Callable[[nn.Module, Tensor], Tensor]:
    return torch.compile(_logits, dynamic=False)


def _logits(network: nn.Module, images: Tensor) -> Tensor:
    return logits_in(network(images))
