"""Reading one network from our files and other people's, without running their code.

Every learned tensor in a file is loaded, or named in a refusal. Where a file holds several networks, a key chooses.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from robustnets.errors import InputError
from robustnets.storage.choosing import (
    how_to_choose,
    identical,
    listed,
    matrices_of,
    only_network,
    prefixes_for,
    sole_prefix,
    under_key,
    word_starts,
)
from robustnets.storage.contents import (
    State,
    as_numbers,
    constant_role,
    is_bookkeeping,
    is_parameter,
    state_dicts,
    unwrapped,
)
from robustnets.storage.contents import plain_name as plain_name
from robustnets.storage.formats import needs_trust, open_checkpoint
from robustnets.storage.pickles import Inert
from robustnets.storage.records import Record

Weights = str | os.PathLike[str] | nn.Module | Mapping[str, Tensor]
"""A network: a checkpoint file, a module or a state dict."""

LAW_PREFIX = "law/"
"""In a defense's file, the tensors that belong to its laws."""

_CONSTANT_TOLERANCE = 1e-3  # constants are typed to three or four digits


@dataclass(frozen=True)
class Network:
    parameters: State
    """The learned floating-point tensors, in the network's order. A complex one has a last dimension of two."""
    feeds_batch_norm: set[str]
    """The weights that BatchNorm directly follows."""
    record: Record | None
    tensors: State
    """Its whole state dict, with running statistics."""


def read_checkpoint(file: str | os.PathLike[str], key: str | None = None) -> tuple[Record | None, State]:
    """A file's record, if it is ours, and its tensors on the CPU, for `load_weights`.

    Nested names are joined by dots. With a `key`, only that network's are given; our own files hold one, and ignore it.
    """
    record, groups = _read_groups(file)
    tensors = _joined(groups, file)
    if record or key is None:
        return record, tensors
    chosen = under_key(tensors, key, file)
    # Choosing among networks must not drop the normalisation that they share.
    if len(matrices_of(tensors)) > len(matrices_of(chosen)) and not _constants(chosen):
        chosen |= _constants(tensors)
    return None, chosen


def key_if_held(file: str | os.PathLike[str], key: str | None) -> str | None:
    """`key`, if it names something in `file`."""
    return key if key is not None and prefixes_for(key, read_checkpoint(file)[1]) else None


def choose_network(source: Weights, key: str | None = None, mapped: bool = False) -> tuple[Record | None, State, State]:
    """The record if the file is ours, all the tensors of one network, and the loose tensors beside it.

    With `mapped`, tensors stay in their file, and quantised ones stay so.
    """
    label = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    if isinstance(source, str | os.PathLike):
        record, groups = _read_groups(source, mapped)
    elif isinstance(source, nn.Module | Mapping):
        record, groups = None, state_dicts(source, label, mapped)
    else:
        raise InputError(f"a replicate is a file, a module or a state dict, not {type(source).__name__}")
    if record or isinstance(source, nn.Module):
        return record, _joined(groups, label), {}
    if key is not None:
        return None, under_key(_joined(groups, label), str(key), label), {}
    return None, *only_network(groups, label)


def read_network(source: Weights, key: str | None = None) -> Network:
    """The weights of one network, with no model to load them into."""
    record, state, _ = choose_network(source, key)
    learned = unwrapped(dict(source.named_parameters())) if isinstance(source, nn.Module) else None
    if not (record or learned):
        state = {name: tensor for name, tensor in state.items() if not is_bookkeeping(name, tensor)}
    parameters = {
        name: torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for name, tensor in state.items()
        if is_parameter(name, tensor) and not name.startswith(LAW_PREFIX) and (not learned or name in learned)
    }
    feeding, layer = set(), None
    for name, tensor in state.items():
        if tensor.ndim > 1:
            layer = name
        elif layer and name.endswith("running_var") and tensor.shape == state[layer].shape[:1]:
            feeding.add(layer)
    return Network(parameters, feeding, record, state | parameters)


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor of `model` from `state`, under whatever prefix it has them; refuse to leave any behind."""
    held = model.state_dict(keep_vars=True)
    own = dict(zip(unwrapped(held), held, strict=True))
    tied: dict[int, list[str]] = {}
    for name, full_name in own.items():
        if "num_batches" not in name:  # older checkpoints lack it
            tied.setdefault(id(held[full_name]), []).append(name)

    # A prefix gets a vote for each of the model's names that follows it.
    votes = Counter(name[:start] for name in state for start in word_starts(name) if name[start:] in own)
    candidates = {
        prefix: {name: state[prefix + name] for name in own if prefix + name in state}
        for prefix, count in votes.most_common()
        if count >= min(len(tied), max(votes.values()))
    }
    whole = {p: found for p, found in candidates.items() if all(found.keys() & names for names in tied.values())}
    prefix = sole_prefix(whole, source) if whole else next(iter(candidates), "")
    chosen = dict(candidates.get(prefix, {}))
    misfit = _misfit(source, model)
    for names in tied.values():  # safetensors keeps one name of each tied weight
        if given := [name for name in names if name in chosen]:
            if not all(identical(chosen[given[0]], chosen[name]) for name in given[1:]):
                raise InputError(f"{misfit}: {listed(given)} differ, and the model ties them")
            chosen |= dict.fromkeys(names, chosen[given[0]])
    for name, tensor in chosen.items():  # torch would cast these, dropping a scale or an imaginary part
        if (
            isinstance(wanted := held[own[name]], nn.Parameter)
            and wanted.is_floating_point() > tensor.is_floating_point()
        ):
            raise InputError(f"{misfit}: {name} is {tensor.dtype}, and the model's is {wanted.dtype}")

    used = {copy + name for copy in whole or [prefix] for name in own}
    unused = {name: one for name, one in state.items() if name not in used and not is_bookkeeping(name, one)}
    if whole:
        _refuse_unused(model, unused, chosen, prefix, source)
    else:  # a layer may know its tensors under older names; if not, torch says what is missing
        _refuse_unused(model, {n: one for n, one in unused.items() if not n.startswith(prefix)}, chosen, prefix, source)
        chosen |= {name.removeprefix(prefix): tensor for name, tensor in unused.items() if name.startswith(prefix)}
    # A whole state goes into the model's own dict, which carries its layers' versions: MNASNet refuses any other.
    loaded = model.state_dict() if whole else {}
    loaded.update({own.get(name, name): tensor for name, tensor in chosen.items()})
    try:
        model.load_state_dict(loaded)
    except RuntimeError as error:
        causes = [line.strip()[:200] for line in str(error).split("\n")[1:3]]
        plain = re.sub(r'(?<=[" ])module\.', "", " ".join(causes))
        raise InputError(f"{misfit}: {plain}") from None


def _misfit(source: object, model: nn.Module) -> str:
    """It names the user's class, and not a wrapper such as `normalize` or DataParallel puts around it."""
    if all(name.startswith("module.") for name in model.state_dict() or [""]):
        model = model.get_submodule("module")
    return f"{source} does not fit {type(model).__name__}"


def _refuse_unused(model: nn.Module, unused: State, loaded: State, prefix: str, source: object) -> None:
    """A constant is not unused if the model has one of the same value."""
    own, replaced = _constants(loaded), model.state_dict()
    for path, module in model.named_modules():
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            numbers = value if isinstance(value, Tensor) else as_numbers(value)
            if numbers is not None and f"{path}.{name}".lstrip(".") not in replaced:
                own |= _constants({f"{path}.{name}": numbers})
    constants = {
        name: tensor
        for name, tensor in _constants(unused).items()
        if not any(
            constant_role(n, one) == constant_role(name, tensor) and _close(one, tensor) for n, one in own.items()
        )
    }
    others = [name for name, tensor in unused.items() if not constant_role(name, tensor)]
    if not (constants or others):
        return
    lines = [f"{_misfit(source, model)}, which would leave unused: {listed([*constants, *others])}."]
    if constants:
        values = {constant_role(name, one): one.flatten().tolist() for name, one in constants.items()}
        typed = [f"normalize.{role}=[{','.join(f'{x:.5g}' for x in xs)}]" for role, xs in values.items()]
        lines.append(f"Give the model that normalisation: {' '.join(typed)} (in Python, a layer with those buffers).")
    if prefix and not any(name.startswith(prefix) for name in [*constants, *others]):
        lines.append(f"To load only the network under {prefix[:-1]}, {how_to_choose(prefix)}.")
    raise InputError("\n  ".join(lines))


def _read_groups(file: str | os.PathLike[str], mapped: bool = False) -> tuple[Record | None, dict[str, State]]:
    record, content = open_checkpoint(Path(file).expanduser(), mapped)
    if record and isinstance(content, dict):
        return record, {"": content}
    if groups := state_dicts(content, file, mapped):
        return None, groups
    if isinstance(content, Inert):
        raise needs_trust(file, "holds a Python object with no weights to be seen")
    raise InputError(f"{file} holds no state dict: it has no weights, only such things as settings or optimiser state")


def _joined(groups: dict[str, State], source: object) -> State:
    names = Counter(prefix + name for prefix, state in groups.items() for name in state)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"{source} has two tensors under each of these names: {listed(twice)}")
    return {prefix + name: tensor for prefix, state in groups.items() for name, tensor in state.items()}


def _constants(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if constant_role(name, tensor)}


def _close(first: Tensor, second: Tensor) -> bool:
    first, second = (tensor.detach().flatten().cpu().double() for tensor in (first, second))
    fits = len(first) == len(second) or 1 in (len(first), len(second))
    return fits and torch.allclose(first, second, rtol=_CONSTANT_TOLERANCE, atol=0)
