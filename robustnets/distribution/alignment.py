"""Lining a network's filters up with a reference's.

Hidden units can be permuted without changing a network's function, so replicates hold like filters in different places.
This undoes that by weight matching: a linear assignment on cosine similarity (Ainsworth et al., 2023, Git Re-Basin,
https://arxiv.org/abs/2209.04836).

A state dict has no graph, so each layer is matched by itself: its filters, and also its input channels,
starting from the orders found for earlier layers of that width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.storage.checkpoints import Network

_RECENT = 4  # earlier layers tried as the one that feeds a layer
_ROUNDS = 3  # of matching channels and filters in turn, where both orders are unknown


def align(network: Network, reference: Network) -> dict[str, Tensor]:
    """`network`'s parameters, in float32, with its filters in the order of `reference`'s.

    A filter that feeds BatchNorm may have any length, so it is given that of its match.
    """
    layers = [name for name, tensor in reference.parameters.items() if tensor.ndim > 1]
    aligned: dict[str, Tensor] = {}
    orders: list[Tensor] = []
    stretch, layer = torch.ones(()), ""
    for name, wanted in reference.parameters.items():
        tensor = network.parameters[name].float().cpu()
        if name in layers:
            wanted, layer = wanted.float().cpu(), name
            free = name in reference.feeds_batch_norm
            is_output = name == layers[-1] and tensor.ndim == 2 and not free  # its rows are the classes
            rows, tensor = _match(tensor, wanted, orders, move_rows=not is_output)
            orders.append(rows)
            stretch = torch.ones(len(rows))
            if free:
                lengths = tensor.flatten(1).norm(dim=1)
                stretch = torch.where(lengths > 0, wanted.flatten(1).norm(dim=1) / lengths, 1)
            tensor = tensor * stretch.view(-1, *[1] * (tensor.ndim - 1))
        elif orders and tensor.shape == orders[-1].shape:  # a bias or a norm's parameter goes with its filters
            tensor = tensor[orders[-1]] * (stretch if name == layer.removesuffix("weight") + "bias" else 1)
        aligned[name] = tensor
    return aligned


def _match(tensor: Tensor, wanted: Tensor, earlier: Sequence[Tensor], move_rows: bool) -> tuple[Tensor, Tensor]:
    """The order of `tensor`'s rows, and the tensor with rows and input channels in order."""
    ours, theirs = (
        functional.normalize(side.flatten(1), dim=1, eps=1e-30).view(*side.shape[:2], -1) for side in (tensor, wanted)
    )
    channels = ours.shape[1]

    def best_rows(columns: Tensor) -> tuple[float, Tensor, Tensor]:
        likeness = theirs.flatten(1) @ ours[:, columns].flatten(1).T
        rows = _assign(likeness) if move_rows else torch.arange(len(ours))
        return likeness[torch.arange(len(rows)), rows].sum().item(), rows, columns

    feeding = [order for order in earlier if len(order) == channels][-_RECENT:]
    if earlier and not feeding and tensor.ndim == 2 and channels % len(earlier[-1]) == 0:  # after a flatten
        feeding = [torch.arange(channels).view(len(earlier[-1]), -1)[earlier[-1]].flatten()]
    score, rows, columns = max(map(best_rows, [torch.arange(channels), *feeding]), key=lambda found: found[0])

    if earlier and not feeding and channels > 1:  # fed by a concatenation, whose order must be found here
        # Sorted over the rows, a channel's weights do not depend on the rows' order.
        signatures = [side.sort(dim=0).values.transpose(0, 1).flatten(1) for side in (theirs, ours)]
        by_signature = best_rows(_assign(-torch.cdist(signatures[0], signatures[1])))
        score, rows, columns = max((score, rows, columns), by_signature, key=lambda found: found[0])
        for _ in range(_ROUNDS):
            likeness = theirs.transpose(0, 1).flatten(1) @ ours[rows].transpose(0, 1).flatten(1).T
            score, rows, columns = best_rows(_assign(likeness))
    return rows, tensor[rows][:, columns]


def _assign(likeness: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    return torch.from_numpy(linear_sum_assignment(likeness.numpy(), maximize=True)[1])
