"""Finding the state dicts in what a checkpoint holds, among its optimiser state, logs and settings."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustnets.errors import InputError, first_line
from robustnets.storage.packed import is_packed, with_packed_opened
from robustnets.storage.pickles import Inert

State = dict[str, Tensor]

# Far beyond any real checkpoint, and reached within seconds by a cyclic, deep or repetitive one.
DEEPEST = 200
MOST_ENTRIES = 5_000_000
MOST_TENSORS = 20_000
MOST_UNSTORED = 2**24
"""Values that a sparse or expanded tensor may have without storing them."""
MOST_REPEATS = 100
"""How often, on average, tied weights may appear."""

_WRAPPERS = ("module", "_orig_mod")
_RUNNING = ("running_mean", "running_var")
_MOMENTS = re.compile(r"(^|[./])(exp_avg(_sq)?|max_exp_avg_sq|momentum_buffer|square_avg)$")
_CONSTANT = re.compile(r"(?:^|[._])(?:(?P<mean>mean|mu)|(?P<std>std(?:dev)?|sigma))s?_?$", re.IGNORECASE)
_PAIR = ("mean", "std")  # plain numbers count as a normalisation only together, and under these names
_MOST_NETWORKS = 8  # tried as the one that an average belongs to
_MOST_CHANNELS = 4  # of an image, and so of its normalisation
_FIGURES = re.compile(r"loss|losses|acc|accuracy|accuracies|err|error|metric|score|prec|precision|recall|f1|auc|time")
_LOGS_AND_SETTINGS = re.compile(
    rf"(?<![a-z])({_FIGURES.pattern}|criterion|confusion|confmat|best|history|curve|lr|scheduler|scaler|rng|seed|step"
    r"|top|train|val|valid|test|logs|class_weight|epoch|iteration|total_ops|total_params"
    r"|hyper_parameters|hparam|arg|config|cfg|loop)s?(?![a-z])"
)
_LEARNED = re.compile(r"(weight|bias|scale|gain|offset|gamma|beta|temperature|embed(ding)?|token|proj|param)s?$")
# What a training script keeps in a state dict: a loss's or a metric's buffers, a last figure, and thop's counts.
_NO_LAYER = re.compile(
    r"(^|[._])(criterion|loss|loss_f[a-z]*|acc|accuracy|metrics?|history|logs?|train|val|test|hyper_parameters"
    r"|hparams|args|config|cfg)\."
    r"|(^|[._])(loss|acc|accuracy|epoch|best_[a-z_]*score|class_weights?|total_ops|total_params)\d?$"
)


def state_dicts(content: object, source: object, keep_quantised: bool = False) -> dict[str, State]:
    """Each group of tensors that training may have set, by the prefix that leads to it, such as `model_ema.`.

    Tensors come dense, with values. Optimiser state and logged figures are left out.
    """
    groups: dict[str, State] = {}
    from_modules = set()
    for prefix, name, tensor, in_module in _tensors(content, source):
        groups.setdefault(prefix, {})[name] = tensor
        if in_module:
            from_modules.add(prefix)
    groups = {prefix: state for prefix, held in groups.items() if (state := _without_bookkeeping(prefix, held))}
    _check_sizes({prefix + name: one for prefix, state in groups.items() for name, one in state.items()}, source)
    # Lightning's hyperparameters often hold the network itself, whose tensors are those of the state dict.
    plain = {_place(one) for prefix, state in groups.items() if prefix not in from_modules for one in state.values()}
    groups = {
        prefix: unwrapped({name: _dense(tensor, keep_quantised) for name, tensor in state.items()})
        for prefix, state in groups.items()
        if prefix not in from_modules
        or not plain
        or any(_place(one) not in plain and not constant_role(name, one) for name, one in state.items())
    }
    largest = sorted(groups.values(), key=len, reverse=True)[:_MOST_NETWORKS]
    return {prefix: _completed(state, largest) for prefix, state in groups.items()}


def plain_name(name: str) -> str:
    """A tensor's name without what DataParallel and torch.compile put before it."""
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return ".".join(part for part in parts if part != "_orig_mod")


def unwrapped(state: Mapping[str, Tensor]) -> State:
    """Under plain names, unless two tensors would then share one."""
    plain = {plain_name(name): tensor for name, tensor in state.items()}
    return plain if len(plain) == len(state) else dict(state)


def constant_role(name: str, tensor: Tensor) -> str | None:
    """`mean` or `std`, for a constant with which images are normalised."""
    found = _CONSTANT.search(name)
    before = re.split(r"[._]", name[: found.start()])[-1] if found else ""  # as in val_loss_mean
    if not found or name.endswith(_RUNNING) or _FIGURES.fullmatch(before.lower()) or tensor.is_nested:
        return None
    return found.lastgroup if 0 < tensor.numel() <= _MOST_CHANNELS else None


def is_parameter(name: str, tensor: Tensor) -> bool:
    """Whether a tensor of a state dict can have been learned by gradient descent."""
    is_real = tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized
    return is_real and tensor.numel() > 0 and not name.endswith(_RUNNING)


def is_bookkeeping(name: str, tensor: Tensor) -> bool:
    """Whether a tensor of a state dict, if no layer asks for it, is a counter, a list of indices or a loss's own."""
    if constant_role(name, tensor) or name.endswith("_extra_state"):
        return False
    if _NO_LAYER.search(name.lower()):
        return tensor.ndim < 2 or not name.endswith("weight")
    if tensor.dtype in (torch.bool, torch.uint8):  # a flag or a generator's state; but a matrix is a mask or a weight
        return tensor.ndim < 2
    return tensor.dtype in (torch.int32, torch.int64)


def _is_logged(name: str, tensor: Tensor) -> bool:
    """Whether a loose tensor, beside the state dicts, is bookkeeping or by its name a record of training."""
    is_mean_image = tensor.ndim > 1 and _CONSTANT.search(name)
    is_figure = _LOGS_AND_SETTINGS.search(name.lower()) and not (_LEARNED.search(name.lower()) or is_mean_image)
    return is_bookkeeping(name, tensor) or bool(is_figure and not constant_role(name, tensor))


def as_numbers(value: object) -> Tensor | None:
    """A number or a short list of them, as people write a normalisation's mean, as a tensor."""
    value = [value] if type(value) is float else value
    if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_CHANNELS and all(type(x) is float for x in value):
        return torch.tensor(value)
    return None


def _tensors(content: object, source: object) -> Iterator[tuple[str, str, Tensor, bool]]:
    """Each tensor's group, its name there, and whether a pickled module holds it; breadth first."""
    top = {"tensor": content} if isinstance(content, Tensor) else content
    waiting: deque[tuple[object, str, str | None, int]] = deque([(top, "", None, 0)])
    visited: dict[int, object] = {}
    entries = 0
    while waiting:
        holder, path, module, depth = waiting.popleft()
        is_new = id(holder) not in visited
        visited[id(holder)] = holder
        children = _children(holder)
        if isinstance(children.get("_modules"), dict):
            children, module = _module_children(children), path if module is None else module
        children = with_packed_opened(children)
        entries += len(children) + 1
        if depth > DEEPEST or entries > MOST_ENTRIES:
            raise InputError(f"{source} is nested over {DEEPEST} deep, or has over {MOST_ENTRIES:,} entries")
        prefix = path if module is None else module
        for key, child in children.items():
            is_grey_constant = type(child) is float and key in _PAIR and all(name in children for name in _PAIR)
            if child is None or (isinstance(child, int | float | str) and not is_grey_constant):
                continue
            name = f"{path}{key if isinstance(key, int | float | str) else type(key).__name__}"
            if isinstance(child, Inert) and child.name.startswith(("numpy", "torch._tensor")):
                try:
                    child = child.content()
                except Exception as error:  # the file chose the arguments
                    raise InputError(f"{source} has {name}, which cannot be read: {first_line(error)}") from None
            elif isinstance(child, np.ndarray) and child.dtype in (np.float16, np.float32, np.float64):
                child = torch.from_numpy(child.copy())
            elif (not path or "norm" in path.lower()) and (numbers := as_numbers(child)) is not None:
                child = numbers if constant_role(name, numbers) else None
            if isinstance(child, Tensor):
                yield prefix, name.removeprefix(prefix), child, module is not None
            elif is_new and isinstance(child, Mapping | list | tuple | Inert | nn.Module):
                waiting.append((child, f"{name}.", module, depth + 1))


def _children(holder: object) -> Mapping[Any, Any]:
    if isinstance(holder, Inert):
        holder = holder.content()
    if isinstance(holder, nn.Module):
        return holder.state_dict(keep_vars=True)
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if not isinstance(holder, Mapping):
        return {}
    if "param_groups" in holder:  # an optimiser; some keep an average of the weights beside their state
        return {key: value for key, value in holder.items() if key != "param_groups" and "state" not in str(key)}
    return holder


def _module_children(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """What a pickled module's state dict would hold, and its normalisation, however that is kept."""
    parameters, buffers, modules = (_children(attributes.get(key)) for key in ("_parameters", "_buffers", "_modules"))
    unsaved = attributes.get("_non_persistent_buffers_set")
    unsaved = _children(unsaved).get(0, []) if isinstance(unsaved, Inert) else unsaved or []
    saved = {name: buffer for name, buffer in buffers.items() if name not in unsaved}
    constants = {name: value for name, value in {**attributes, **buffers}.items() if _CONSTANT.search(str(name))}
    packed = {"_packed_params": next(filter(is_packed, attributes.values()), None)}
    return {**parameters, **saved, **constants, **packed, **modules}  # a submodule may have that name too


def _without_bookkeeping(prefix: str, held: State) -> State:
    """All of a state dict; of loose tensors, only those that may change what a network answers."""
    held = {name: tensor for name, tensor in held.items() if not _MOMENTS.search(name)}
    if any(map(nn.parameter.is_lazy, held.values())) or any(
        tensor.ndim and (name == "weight" or "." in name or (tensor.ndim > 1 and not _is_logged(name, tensor)))
        for name, tensor in held.items()
        if tensor.is_nested or is_parameter(name, tensor) or (tensor.ndim > 1 and name.endswith("weight"))
    ):
        return held
    return {
        name: tensor
        for name, tensor in held.items()
        if isinstance(tensor, nn.Parameter)
        or constant_role(prefix + name, tensor)
        or (tensor.ndim and not _is_logged(prefix + name, tensor))
    }


def _check_sizes(tensors: State, source: object) -> None:
    if len(tensors) > MOST_TENSORS:
        raise InputError(f"{source} has {len(tensors):,} tensors, and the limit is {MOST_TENSORS:,}")
    stored: dict[int, int] = {}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{source} has no values for {name}: it is a meta tensor, or a lazy layer's")
        if tensor.is_nested or re.search("float4|bits", str(tensor.dtype)):
            raise InputError(f"{source} has {name} as a nested or bit-packed tensor; save it as a plain one")
        own = 0
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            own = stored[storage.data_ptr()] = storage.nbytes() // tensor.itemsize
        if tensor.numel() > own + MOST_UNSTORED:
            raise InputError(
                f"{source} has {name} as a sparse or expanded tensor of {tensor.numel():,} values, and the limit "
                f"for those is {MOST_UNSTORED:,}"
            )
    total, limit = sum(map(Tensor.numel, tensors.values())), MOST_UNSTORED + MOST_REPEATS * sum(stored.values())
    if total > limit:
        raise InputError(f"{source} repeats or expands what it stores to {total:,} values, and its limit is {limit:,}")


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)


def _dense(tensor: Tensor, keep_quantised: bool) -> Tensor:
    if tensor.is_quantized:
        return tensor if keep_quantised else tensor.detach().dequantize()
    return tensor.detach().to_dense().resolve_conj()


def _completed(state: State, networks: list[State]) -> State:
    """EMA libraries keep parameters alone, some as a bare list: these take the names and buffers of their network."""
    shapes = [tensor.shape for tensor in state.values()]
    for other in networks if len(state) > 1 else ():
        if len(state) <= len(other) and not next(iter(other)).isdigit():
            learned = [name for name, one in other.items() if is_parameter(name, one) and not constant_role(name, one)]
            named = list(state) == learned or all(map(str.isdigit, state))
            if named and [other[name].shape for name in learned] == shapes:
                return other | dict(zip(learned, state.values(), strict=True))
    return state
