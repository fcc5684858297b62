"""The mean of networks that were each trained: the bagged model, and the baseline that a random ensemble stands in for.

Breiman, "Bagging Predictors" (1996), https://doi.org/10.1007/BF00058655
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustnets.data import seen
from robustnets.defense.combining import log_mean_probability
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.pixels import require_pixels
from robustnets.defense.sites import own_copy
from robustnets.distribution.networks import as_list, model_among
from robustnets.errors import InputError
from robustnets.hardware import device_of, rows_per_call
from robustnets.outputs import logits_in
from robustnets.storage.checkpoints import Weights, load_weights
from robustnets.storage.choosing import under_key
from robustnets.storage.contents import state_dicts

_MARK = -7.25  # any number that no probability is, and that every dtype holds


class Bagged(nn.Module):
    """The replicates' mean probability, as a model. It works on its own copies of them, and starts in eval mode."""

    def __init__(
        self, replicates: Iterable[Weights] | Weights, model: nn.Module | None = None, *, key: str | None = None
    ) -> None:
        """
        Args:
            replicates: files, modules or state dicts.
            model: the architecture of state dicts, and of files that are not of ours. By default, that of the first
                module among `replicates`.
            key: which network to take from checkpoints that hold several, such as `model_ema`.
        """
        super().__init__()
        listed = as_list(replicates)
        model = model_among(model, *listed)
        self.networks = nn.ModuleList(network_of(one, model, key) for one in listed)
        for number, network in enumerate(self.networks):
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise InputError(f"replicate {number} has NaN or infinite weights; leave it out")
        self.to(device_of(self.base, torch.device("cpu"))).eval()

    @property
    def base(self) -> nn.Module:
        """The first network, which the graybox threat gives the attacker."""
        return self.networks[0]

    def freeze(self, seed: int) -> Self:
        """An attacker who has been served once has the very ensemble that is served next."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the log of the networks' mean probability."""
        return log_mean_probability(torch.stack([class_logits(network, images) for network in self.networks]))

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """(N,) labels. It refuses images that are not in [0, 1]."""
        require_pixels(images)
        return torch.cat([self(part).argmax(1) for part in images.split(rows_per_call(images))])

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write one file that `load_model` and `robustnets evaluate checkpoint=FILE` take."""
        from robustnets.defense.files import save_defense  # that module imports this one

        save_defense(self, file)

    def require_alike(self) -> None:
        """A file describes one network, and holds only the weights of the others."""
        first = _beside_weights(self.base)
        for number, network in enumerate(self.networks):
            if _beside_weights(network) != first:
                raise InputError(
                    f"network {number} differs from the first in its layers, dtype or normalisation, and a file holds "
                    "one architecture; save the state_dict() of this model"
                )


def network_of(replicate: Weights, model: nn.Module | None, key: str | None = None) -> nn.Module:
    """A new module in eval mode that holds the replicate's weights."""
    from robustnets.defense.files import load_model

    if isinstance(replicate, nn.Module):
        network = own_copy(replicate)
    elif isinstance(replicate, str | os.PathLike):
        network = load_model(replicate, None if model is None else own_copy(model), key=key)
    elif not isinstance(replicate, Mapping):
        raise InputError(f"a replicate is a file, a module or a state dict, not {type(replicate).__name__}")
    elif model is None:
        raise InputError("a state dict does not say how to run it: pass the network as model=")
    else:
        label = "the state dict"
        state = {at + name: one for at, held in state_dicts(replicate, label).items() for name, one in held.items()}
        load_weights(network := own_copy(model), state if key is None else under_key(state, key, label), label)
        seen.mark(network, None)
    if isinstance(network, RandomEnsemble | Bagged):
        raise InputError(f"a replicate is one network, and not a {type(network).__name__}")
    return network


def class_logits(network: nn.Module, images: Tensor) -> Tensor:
    """(N, classes), from logits or probabilities. A single output is for class 1, as in logistic regression."""
    dtypes = (one.dtype for one in network.parameters() if one.is_floating_point() and images.is_floating_point())
    images = images.to(next(dtypes, images.dtype))
    logits = logits_in(network(images.clone()))  # it may write to its input
    rounding, logits = 0.01 if logits.itemsize < 4 else 1e-5, logits.float()  # of a sum of probabilities
    if logits.ndim > 2:
        raise InputError(f"a replicate must return (images, classes) logits, not a shape of {tuple(logits.shape)}")
    if logits.shape[1:] in ((), (1,)):
        with torch.no_grad(), _MarkedSigmoid():  # a log-odds may lie in [0, 1] too, so values cannot tell
            are_probabilities = (logits_in(network(images[:1].clone())) == _MARK).all()
        logits = logits.reshape(-1, 1)
        logits = torch.cat([torch.where(are_probabilities, 1 - logits, 0), logits], 1)
    else:
        are_probabilities = (logits >= 0).all() & ((logits.sum(1) - 1).abs() < rounding).all()
    return torch.where(are_probabilities, logits.clamp(min=torch.finfo(logits.dtype).tiny).log(), logits)


class _MarkedSigmoid(TorchFunctionMode):
    """Inside its block, a network that ends in a sigmoid answers `_MARK`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(_MARK) if getattr(func, "__name__", "").startswith("sigmoid") else result


def _beside_weights(network: nn.Module) -> object:
    saved = network.state_dict()
    constants = [(name, buffer.tolist()) for name, buffer in network.named_buffers() if name not in saved]
    return repr(network), constants, [parameter.dtype for parameter in network.parameters()]
