"""Starting from a checkpoint's weights."""

from pathlib import Path

from torch import nn

from robustnets.data import seen
from robustnets.defense.bagged import Bagged
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.files import load_model
from robustnets.errors import InputError
from robustnets.hardware import eval_mode
from robustnets.models.layers import Normalized
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.status import refuse_if_failed


def started(network: nn.Module, file: Path, key: str | None) -> nn.Module:
    """`network` with the file's weights, inside the normalisation that the file has. A defense gives its base."""
    refuse_if_failed(read_checkpoint(file, key)[0], file)
    with eval_mode(network):  # which loading would leave it in
        loaded = load_model(file, network, key=key)
    while isinstance(loaded, RandomEnsemble | Bagged):
        loaded = loaded.base
    if not all(parameter.isfinite().all() for parameter in loaded.parameters()):
        raise InputError(f"{file} is no start, as some of its weights are not finite")
    return loaded


def start_in_place(network: nn.Module, file: Path, key: str | None) -> None:
    """As `started`, for a caller who keeps `network` and so could not be given a wrapper."""
    loaded = started(network, file, key)
    if isinstance(loaded, Normalized) and not isinstance(network, Normalized):
        raise InputError(f"{file} normalises its input: train what robustnets.load_model(file, network) returns")
    network.load_state_dict(loaded.state_dict())
    seen.note(network, seen.carried(loaded))
