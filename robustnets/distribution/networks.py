"""Going through replicates one at a time, so that memory does not grow with their number."""

import os
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from robustnets.errors import InputError
from robustnets.storage.checkpoints import Network, Weights, read_network
from robustnets.storage.status import refuse_if_failed, warn_if_failed


def as_list(replicates: Iterable[Weights] | Weights, may_be_empty: bool = False) -> list[Weights]:
    if isinstance(replicates, str | os.PathLike | nn.Module | Mapping):
        return [replicates]
    if not isinstance(replicates, Iterable):
        raise InputError(f"replicates are a list of files, modules or state dicts, not {type(replicates).__name__}")
    if (listed := list(replicates)) or may_be_empty:
        return listed
    raise InputError("no replicates were given")


def each_network(replicates: Iterable[Weights], key: str | None = None) -> Iterator[Network]:
    """Reads each, and refuses one with NaN or with other tensors than the first."""
    shapes: dict[str, torch.Size] = {}
    for number, replicate in enumerate(replicates):
        network = read_network(replicate, key)
        shapes = shapes or shapes_of(network)
        require_usable(network, label_of(replicate, f"replicate {number}"), shapes)
        yield network


def shapes_of(network: Network) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.parameters.items()}


def is_copy(network: Network, other: Network) -> bool:
    """Whether two networks of one architecture have the same weights in the same places."""
    return all(torch.equal(own.cpu(), other.parameters[name].cpu()) for name, own in network.parameters.items())


def label_of(replicate: Weights, otherwise: str) -> str:
    return os.fspath(replicate) if isinstance(replicate, str | os.PathLike) else otherwise


def require_usable(network: Network, label: str, shapes: Mapping[str, torch.Size], of: str = "the first") -> None:
    refuse_if_failed(network.record, label)
    warn_if_failed(network.record, label)
    if not (own := shapes_of(network)):
        raise InputError(f"{label} has no floating-point parameters")
    if own != shapes:
        name = next(name for name in [*shapes, *own] if own.get(name) != shapes.get(name))
        found, wanted = (tuple(among[name]) if name in among else "absent" for among in (own, shapes))
        raise InputError(f"{label} has another architecture: {name} is {found}, and {wanted} in {of}")
    for name, tensor in network.parameters.items():
        if not _finite(tensor):
            raise InputError(f"{label} has NaN or infinite values in {name}; leave it out")


def model_among(model: nn.Module | None, *networks: Weights | None) -> nn.Module | None:
    """The module that supplies the architecture: `model`, or else the first of `networks` that is one."""
    if not isinstance(model, nn.Module | None):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    return next((one for one in (model, *networks) if isinstance(one, nn.Module)), None)


def _finite(tensor: Tensor) -> bool:
    low, high = (tensor if tensor.itemsize > 1 else tensor.float()).aminmax()
    return bool(low.isfinite() and high.isfinite())
