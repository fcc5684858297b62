"""Going through replicates one at a time, so that memory does not grow with their number."""

import os
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from robustnets.errors import InputError
from robustnets.storage.checkpoints import Network, Weights, read_network


def as_list(replicates: Iterable[Weights] | Weights) -> list[Weights]:
    if isinstance(replicates, str | os.PathLike | nn.Module | Mapping):
        return [replicates]
    if listed := list(replicates):
        return listed
    raise InputError("no replicates were given")


def each_network(replicates: Iterable[Weights], key: str | None = None) -> Iterator[Network]:
    """Reads each, and refuses one with NaN or with other tensors than the first."""
    shapes: dict[str, torch.Size] = {}
    for number, replicate in enumerate(replicates):
        network = read_network(replicate, key)
        label = os.fspath(replicate) if isinstance(replicate, str | os.PathLike) else f"replicate {number}"
        own = {name: tensor.shape for name, tensor in network.parameters.items()}
        if not own:
            raise InputError(f"{label} has no floating-point parameters")
        shapes = shapes or own
        if own != shapes:
            name = next(name for name in [*shapes, *own] if own.get(name) != shapes.get(name))
            found, wanted = (tuple(among[name]) if name in among else "absent" for among in (own, shapes))
            raise InputError(f"{label} has another architecture: {name} is {found}, and {wanted} in the first")
        for name, tensor in network.parameters.items():
            if not _finite(tensor):
                raise InputError(f"{label} has NaN or infinite values in {name}; leave it out")
        yield network


def _finite(tensor: Tensor) -> bool:
    low, high = (tensor if tensor.itemsize > 1 else tensor.float()).aminmax()
    return bool(low.isfinite() and high.isfinite())
