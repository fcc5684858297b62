"""A network's weights as they are stored, quantised ones included, to be read in blocks of bounded size."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustnets.storage.checkpoints import LAW_PREFIX, Weights, choose_network
from robustnets.storage.contents import State, is_bookkeeping, is_parameter, unwrapped
from robustnets.storage.mapped import copied
from robustnets.storage.records import Record

BLOCK = 2**23
"""The most values in a block: 32 MB of float32."""

_WIDEST = 2**16  # columns in a block
_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)$")
_SCALE = re.compile(r"(?i)[._]*(q?weight|w)?[._]*(scales?|scaler|scale_inv|scale_weight|scb)")
_ZERO_POINT = re.compile(r"(?i)[._]*(q?weight|w)?[._]*(zero_points?|zeros|zp)")
_PACKED = re.compile(r"(q_?weight|weight_packed|weight|_blocks|W_q)$")
_QUANTISER = re.compile(r"(^|[._])(scales?|scale_inv|absmax|quant_map|zeros?|biases)$")
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_ROW_LARGEST = 127  # bitsandbytes stores each row's largest weight, as SCB, in place of a scale


@dataclass(frozen=True)
class Weight:
    """One tensor, whose values are `(stored - zero) * scale`. Its matrix has a row for each filter."""

    stored: Tensor
    dtype: str
    scale: Tensor | None = None
    """A matrix: one value for the whole tensor, for each row or column, or for each tile."""
    zero: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape)

    @property
    def size(self) -> tuple[int, int]:
        """Of the matrix. A vector is one column."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """Rows and columns that together cover the matrix."""
        height, width = self.size
        wide = width if height * width <= BLOCK else min(width, _WIDEST)
        for top in range(0, height, BLOCK // wide):
            for left in range(0, width, wide):
                yield slice(top, top + BLOCK // wide), slice(left, left + wide)

    def read(self, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        """A copy of part of the matrix, in float32 unless it is stored in float64."""
        part = torch.atleast_1d(self.stored)[rows].reshape(-1, self.size[1])[:, columns]
        values = copied(part, torch.float64 if self.dtype == "float64" else torch.float32)
        if self.zero is not None:
            values -= self._spread(self.zero, rows, columns)
        return values if self.scale is None else values.mul_(self._spread(self.scale, rows, columns))

    def _spread(self, tiles: Tensor, *parts: slice) -> Tensor:
        for dimension, (part, size) in enumerate(zip(parts, self.size, strict=True)):
            if (count := tiles.shape[dimension]) > 1:
                tiles = tiles.index_select(dimension, torch.arange(*part.indices(size)) // _tile(size, count))
        return tiles


@dataclass(frozen=True)
class StoredNetwork:
    weights: dict[str, Weight]
    statistics: State
    """BatchNorm's running means and variances."""
    record: Record | None
    packed: list[str]
    """The weights that are packed several to an integer, which we do not unpack."""
    others: list[str]
    """The names of further tensors that bear on its answers, such as constants and masks."""


def open_network(source: Weights, key: str | None = None) -> StoredNetwork:
    """One network, whose large tensors are not read yet."""
    record, state, beside = choose_network(source, key, mapped=True)
    unlearned: set[str] = set()
    if isinstance(source, nn.Module):  # it knows its buffers, and which weights are tied
        held = [*source.named_parameters(remove_duplicate=False), *source.named_buffers(remove_duplicate=False)]
        unlearned = unwrapped(dict(held)).keys() - unwrapped(dict(source.named_parameters())).keys()
    elif not record:
        unlearned = {name for name, tensor in state.items() if is_bookkeeping(name, tensor)}
    layers: dict[str, State] = {}
    for name, tensor in state.items():
        layers.setdefault(_layer(name), {})[name] = tensor

    weights, statistics, packed, used = {}, {}, [], set()
    for name, tensor in state.items():
        layer = layers[_layer(name)]
        if name.startswith(LAW_PREFIX) or not tensor.numel():
            used.add(name)
        elif _STATISTIC.search(name):
            statistics[name] = copied(tensor, torch.float64).flatten()
        elif tensor.is_quantized:
            weights[name] = _from_quantised(tensor)
        elif _is_packed(name, tensor):
            packed.append(name)
            used |= {other for other in layer if _QUANTISER.search(other) or other.startswith(name)}
        elif tensor.ndim > 1 and tensor.itemsize == 1 and (found := _with_scale(name, tensor, layer)):
            weights[name] = found[0]
            used |= found[1]
        elif is_parameter(name, tensor) and name not in unlearned and not _calibrates(name, layer):
            values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            weights[name] = Weight(values, _type_name(values))
    used |= {name for name in state if name.rpartition(".quant_state")[0] in packed or _layer(name) in packed}
    rest = {name: one for name, one in state.items() if name not in weights and name not in statistics}
    others = [name for name, one in (beside | rest).items() if not (name in used or is_bookkeeping(name, one))]
    return StoredNetwork({n: one for n, one in weights.items() if n not in used}, statistics, record, packed, others)


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _tile(size: int, count: int) -> int:
    """The length of each of `count` tiles along `size`: a power of two if one fits, with the last tile cut short."""
    even = math.ceil(size / count)
    usual = 1 << (even - 1).bit_length()
    return usual if math.ceil(size / usual) == count else even


def _from_quantised(tensor: Tensor) -> Weight:
    tensor = tensor.cpu()
    per_tensor = tensor.qscheme() == torch.per_tensor_affine
    if tensor.dtype not in _STORED_AS or tensor.ndim < 2 or not (per_tensor or tensor.q_per_channel_axis() == 0):
        return Weight(tensor.dequantize(), _type_name(tensor))
    stored = torch.empty(0, dtype=_STORED_AS[tensor.dtype])  # int_repr would copy it
    stored.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if per_tensor:
        scale, zero = torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point())
    else:
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return Weight(stored, _type_name(tensor), scale.float().view(-1, 1), zero.float().view(-1, 1))


def _with_scale(name: str, tensor: Tensor, layer: State) -> tuple[Weight, set[str]] | None:
    """An 8-bit matrix with the scale and zero point that lie beside it, and their names. None for a mask."""
    size = (len(tensor), tensor[0].numel())

    def beside(role: re.Pattern[str]) -> tuple[str, Tensor | None]:
        for start in (name, _layer(name)):  # its own, before its layer's
            for other, held in layer.items():
                if other.startswith(start) and role.fullmatch(other.removeprefix(start)):
                    tiles = _as_tiles(held, size)
                    if tiles is not None:
                        return other, tiles / _ROW_LARGEST if other.endswith("SCB") else tiles
        return "", None

    (scale_name, scale), (zero_name, zero) = beside(_SCALE), beside(_ZERO_POINT)
    if tensor.dtype == torch.bool or (tensor.dtype == torch.uint8 and scale is None and not name.endswith("weight")):
        return None
    return Weight(tensor, _type_name(tensor), scale, zero), {scale_name, zero_name}


def _as_tiles(held: Tensor, size: tuple[int, int]) -> Tensor | None:
    if held.ndim > 1:
        tiles = held.flatten(1)
    elif held.numel() in (1, *size):
        tiles = held.reshape(-1, 1) if held.numel() in (1, size[0]) else held.reshape(1, -1)
    else:
        return None
    fits = all(0 < count <= whole for count, whole in zip(tiles.shape, size, strict=True))
    return copied(tiles, torch.float32) if fits else None


def _is_packed(name: str, tensor: Tensor) -> bool:
    """As GPTQ and AWQ pack weights into int32, and bitsandbytes into one column of bytes."""
    if tensor.ndim < 2 or tensor.is_floating_point() or tensor.is_complex() or not _PACKED.search(name):
        return False
    return tensor.itemsize > 1 or tensor.shape[1:] == (1,) or name.endswith(("_packed", "_blocks", "W_q"))


def _calibrates(name: str, layer: State) -> bool:
    """Whether it is a quantiser's scale for activations, or the range that an observer has seen."""
    stem = f"{_layer(name)}.".lstrip(".")
    return f"{stem}min_val" in layer or (name.endswith("scale") and f"{name[:-5]}zero_point" in layer)
