"""Telling the networks in one file apart, and choosing one by its key."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from robustnets.errors import InputError
from robustnets.storage.contents import State, constant_role, is_parameter, unwrapped
from robustnets.storage.mapped import copied

TOP = "."
"""The key of a file's top level."""

_COMPARED = 2**24  # bytes at a time


def only_network(groups: dict[str, State], source: object) -> tuple[State, State]:
    """The one network, and the loose tensors beside it."""
    with_layers = {
        p: state for p, state in groups.items() if any(name.endswith("weight") for name in matrices_of(state))
    }
    nested = with_layers or {p: state for p, state in groups.items() if matrices_of(state)} or groups
    networks = {outer + inner: one for outer, state in nested.items() for inner, one in _twins(state).items()}
    if not networks:
        return {}, {}
    inside = tuple(prefix for prefix in networks if prefix)
    beside = {
        outer + name: tensor
        for outer, state in groups.items()
        for name, tensor in state.items()
        if not ((outer + name).startswith(inside) or (outer == "" and "" in networks))
    }
    return networks[sole_prefix(networks, source)], beside


def sole_prefix(networks: dict[str, State], source: object) -> str:
    """The shortest prefix, if all the networks are copies of one."""
    prefixes = sorted(networks, key=len)
    first = networks[prefixes[0]]
    others = [networks[prefix] for prefix in prefixes[1:]]
    if all(first.keys() == one.keys() and all(identical(first[n], one[n]) for n in one) for one in others):
        return prefixes[0]
    keys = listed([prefix.removesuffix(".") or f"{TOP} (the top level)" for prefix in prefixes])
    raise InputError(
        f"{source} holds several networks: {keys}. Choose one: for the first, {how_to_choose(prefixes[0])}"
    )


def under_key(tensors: State, key: str, source: object) -> State:
    """The tensors of the network that `key` names, without its prefix."""
    prefixes = prefixes_for(str(key), tensors)
    if len(prefixes) != 1:
        shortest = {".".join(name.split(".")[:-2][:2]) or TOP: None for name in matrices_of(tensors) or tensors}
        keys = [prefix.removesuffix(".") for prefix in prefixes] or shortest
        raise InputError(
            f"{source} has {'several networks' if prefixes else 'nothing'} under {key}; try {listed(keys)}"
        )
    chosen = unwrapped(
        {name.removeprefix(prefixes[0]): t for name, t in tensors.items() if name.startswith(prefixes[0])}
    )
    return _twins(chosen).get("", chosen)  # a network may keep its own average inside it


def prefixes_for(key: str, names: Collection[str]) -> list[str]:
    """A key is a whole prefix, or else the end of one: `ema` finds `state_dict.ema.`."""
    if key == TOP:
        return [""]
    end = key if key.endswith((".", "_", "/")) else f"{key}."
    if any(name.startswith(end) for name in names):
        return [end]
    return list({name[: at + len(end)]: None for name in names if (at := f".{name}".find(f".{end}")) >= 0})


def how_to_choose(prefix: str) -> str:
    return f"set checkpoint_key={prefix.removesuffix('.') or TOP} (key= in Python, --key for inspect)"


def _twins(state: State) -> dict[str, State]:
    """A flat state dict, split by prefix if it is all networks of one architecture, as raw and EMA weights are."""
    matrices = matrices_of(state)
    shapes = Counter(tensor.shape for tensor in matrices.values())
    rarest = min(shapes, key=shapes.__getitem__, default=None)
    # Twins have equally many weights of the rarest shape, and those under each prefix have the same names.
    anchors = [name for name, tensor in matrices.items() if tensor.shape == rarest]
    for start in word_starts(anchors[0]) if anchors else []:
        rest = anchors[0][start:]
        prefixes = sorted((name.removesuffix(rest) for name in anchors if name.endswith(rest)), key=len)
        unnumbered = {re.sub(r"(^|\.)\d+\.", ".", prefix) for prefix in prefixes}
        numbered = len(unnumbered) < len(prefixes) or any(re.search(r"(^|\.)\d+\.$", p) for p in prefixes)
        if not 1 < len(prefixes) <= len(matrices) / 2 or numbered:
            continue  # numbered prefixes are the blocks of one network
        twins: dict[str, State] = {prefix: {} for prefix in prefixes}
        for name, tensor in state.items():
            if homes := [name[:end] for end in word_starts(name) if name[:end] in twins]:
                twins[homes[-1]][name.removeprefix(homes[-1])] = tensor
        layouts = [{name: tensor.shape for name, tensor in matrices_of(twin).items()} for twin in twins.values()]
        if all(layout == layouts[0] for layout in layouts) and sum(map(len, layouts)) == len(matrices):
            return twins
    return {"": state}


def word_starts(name: str) -> list[int]:
    """The places at which a prefix of `name` can end."""
    return [0, *(found.end() for found in re.finditer(r"[._/]", name))]


def matrices_of(state: State) -> State:
    """The weights of convolutions and linear layers, by which a network is recognised."""
    return {n: one for n, one in state.items() if one.ndim > 1 and is_parameter(n, one) and not constant_role(n, one)}


def identical(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    plain = (tensor.dequantize() if tensor.is_quantized else tensor for tensor in (first, second))
    pieces = (tensor.contiguous().flatten().view(torch.uint8).split(_COMPARED) for tensor in plain)
    return all(torch.equal(copied(a, torch.uint8), copied(b, torch.uint8)) for a, b in zip(*pieces, strict=True))


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(name[:100] for name in names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
