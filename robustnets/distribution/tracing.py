"""Following units through one forward pass, operation by operation.

Every position along every axis of every weight has a number. Every activation is shadowed by a tensor of labels, which
says which of those positions each of its values belongs to. An operation that makes two positions move together, as a
residual addition does, joins them. One that no rule here covers holds all that it touches in place.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from robustnets.distribution.ties import ANYWHERE, CONSTANT, GIVEN, Ties, compact
from robustnets.distribution.wiring import Scaled

# Operations by their names in ATen. torch tags most elementwise ones; these are the rest.
_ELEMENTWISE = re.compile(
    r"to_copy|clone|prelu_kernel|(leaky_|r)?relu6?|rrelu_with_noise|[cs]?elu|gelu|silu|mish|softplus|threshold"
    r"|hard(tanh|swish|sigmoid|shrink)|softshrink|log_sigmoid_forward|masked_fill|rsub"
)
_MOVING = re.compile(
    r"cat|stack|flip|roll|repeat|index|index_select|im2col|pixel_(un)?shuffle|(native_)?channel_shuffle|constant_pad_nd"
    r"|(reflection|replication)_pad\dd"
)
_SPATIAL = re.compile(r"(?:.*_pool|upsample_\D*)(\d)d.*")
_REDUCING = re.compile(r"mean|sum|a?max|a?min|prod|logsumexp|(var|std)(_mean)?|linalg_vector_norm|norm")
_BATCH_NORM = re.compile(r"(native|cudnn|miopen)_batch_norm(_legit(_no_training)?)?")
_READING_NO_VALUES = re.compile(r"new_\w+|\w+_like|unsafe_view|unsafe_split\w*")


class Tracer(TorchDispatchMode):
    """Inside its block, it notes in `ties` what each operation asks of the order of units."""

    def __init__(self, state: Mapping[str, Tensor], images: Tensor) -> None:
        """Each tensor of `state` must be contiguous, in a storage of its own."""
        super().__init__()
        self.ties, self._state = Ties(), state
        self._names = {_place(tensor): name for name, tensor in state.items() if tensor.numel()}
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # holding a tensor keeps its address from being reused
        self._filters: dict[int, tuple[str, str | None]] = {}  # the weight and the bias behind a layer's raw output
        self._scaled: dict[str, Scaled] = {}
        self._uses: Counter[str] = Counter()
        self._write(images, self.ties.held(GIVEN))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import it

    @property
    def scaled(self) -> dict[str, Scaled]:
        """The weights whose output goes to one BatchNorm of its own, and nowhere else."""
        return {
            name: one
            for name, one in self._scaled.items()
            if self._uses[name] == self._uses[one.mean] == self._uses[f"output of {name}"] == 1
        }

    def hold(self, tensors: Any, reason: str) -> None:
        for tensor in _tensors(tensors):
            self.ties.join(self._read(tensor), self.ties.held(reason))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        operands = _tensors((args, kwargs))
        is_followed = any(_place(one) in self._shadows or _place(one) in self._names for one in operands)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags  # shadows are kept by storage, so views are free
        if is_view or not is_followed or _READING_NO_VALUES.fullmatch(name):
            return func(*args, **kwargs)
        named = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
        labels = self._follow(func, name, args, kwargs, named)
        is_known = labels is not None
        if labels is None:
            reason = f"it is tied to {name}, which may depend on the order of units"
            self.hold(operands, reason)
            labels = self.ties.held(GIVEN if all(self.ties.are_given(self._read(one)) for one in operands) else reason)
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        # A norm's further outputs are its statistics, which serve the backward pass alone.
        for output in outputs[:1] if is_known and not _REDUCING.fullmatch(name) and "pool" not in name else outputs:
            self._write(output, labels)
        self.ties.mark(labels)
        self._note_scale(name, named, operands, outputs)
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any, named: dict[str, Any]) -> Tensor | None:
        """Labels that broadcast to the result; None if no rule covers the operation."""
        first = args[0]
        if name == "convolution":
            return self._convolution(first, named["weight"], named["bias"], named["transposed"], named["groups"])
        if name in ("mm", "addmm"):
            return self._linear(args[-2], args[-1], first if name == "addmm" else None)
        if name == "bmm" and len(first) == 1:  # as `einsum` spells a linear layer
            return self._linear(first[0], args[1][0], None)
        if name == "copy":
            return self._read(args[1])
        if torch.Tag.pointwise in func.tags or _ELEMENTWISE.fullmatch(name):
            return self._elementwise(_tensors((args, kwargs)))
        if _BATCH_NORM.fullmatch(name):
            return self._channels(first, _tensors(args[1:]))
        if name == "native_group_norm":
            channels = self._channels(first, _tensors(args[1:]))
            if 1 < named["group"] < first.shape[1]:
                self.ties.group(channels.reshape(named["group"], -1))
            return channels
        if name == "native_layer_norm":
            self._across(first, range(-len(named["normalized_shape"]), 0))
            return self._elementwise(_tensors(args))
        if name in ("softmax", "log_softmax"):
            self._across(first, [named["dim"]])
            return self._read(first)
        if name == "glu":
            return self._elementwise(first.chunk(2, named.get("dim", -1)))
        if _REDUCING.fullmatch(name) and first.ndim and len(_tensors(args)) == 1:
            dims = tree_leaves(named["dim"]) if named.get("dim") not in (None, []) else list(range(first.ndim))
            labels = self._across(first, dims)
            return labels if named.get("keepdim") else labels.squeeze(dims)
        if (spatial := _SPATIAL.fullmatch(name)) and len(_tensors(args)) == 1:
            return self.ties.merged(self._read(first), range(-int(spatial[1]), 0))
        if _MOVING.fullmatch(name):
            rest = args[1:2] if name == "constant_pad_nd" else args[1:]  # it then pads with 0, which is ANYWHERE
            if not any(_place(one) in self._shadows or _place(one) in self._names for one in _tensors(rest)):
                labels = tree_map_only(Tensor, lambda one: self._read(one).expand(one.shape).float(), first)
                return compact(func(labels, *tree_map_only(Tensor, Tensor.cpu, rest), **kwargs).int())
        return None

    def _convolution(
        self, images: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, groups: int
    ) -> Tensor | None:
        if (axes := self._axes(weight)) is None or (is_transposed and groups > 1):
            return None
        rows, columns = axes[1::-1] if is_transposed else axes[:2]
        channels = self._channels(images, []).flatten()
        for kernel in axes[2:]:
            self.ties.join(kernel, self.ties.held(GIVEN))
        if groups == 1:
            self.ties.join(channels, columns)
        elif groups == len(rows) == len(channels):  # depthwise: each filter goes with the channel that it reads
            self.ties.join(channels, rows)
        else:
            self.ties.join(columns, self.ties.held(GIVEN))
            by_group = self.ties.grouped_inputs(self._names[_place(weight)], weight.shape, groups)
            self.ties.join(channels, by_group.flatten())
            self.ties.group(torch.cat([rows.view(groups, -1), by_group], 1))
        if bias is not None:
            self.ties.join(rows, self._read(bias))
        return rows.view(-1, *[1] * (images.ndim - 2))

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if (axes := self._axes(weight)) is None:
            return None
        self.ties.join(self._channels(inputs, []).flatten(), axes[0])
        if bias is not None:
            self.ties.join(axes[1], self._read(bias))
        return axes[1]

    def _channels(self, tensor: Tensor, vectors: Sequence[Tensor]) -> Tensor:
        """One label for each place along axis 1, joined with those of `vectors`."""
        labels = self.ties.merged(self._read(tensor), [0, *range(2, tensor.ndim)])
        labels = labels.where(labels != ANYWHERE, self.ties.held(GIVEN)).expand(1, tensor.shape[1], *labels.shape[2:])
        for vector in vectors:
            self.ties.join(labels.flatten(), self._read(vector))
        return labels

    def _elementwise(self, operands: Sequence[Tensor]) -> Tensor:
        labelled = [(one, self._read(one)) for one in operands]
        along = {dim for _, labels in labelled for dim in range(-labels.ndim, 0) if labels.shape[dim] > 1}
        result, given = torch.tensor(ANYWHERE, dtype=torch.int32), self.ties.held(GIVEN)
        for one, labels in labelled:
            if along and all(-dim > one.ndim or one.shape[dim] == 1 or not one.stride(dim) for dim in along):
                self.ties.join(labels, given)  # every unit meets the same value, as of a spatial mask
            else:
                self.ties.join(result, labels)
                result = torch.where((result == given) | (labels == given), given, torch.maximum(result, labels))
        return result

    def _across(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        """The labels of a function, such as a mean, that is symmetric in the values along `dims`."""
        labels, dims = self._read(tensor), [dim % tensor.ndim for dim in dims]
        self.ties.mark(labels)
        if labels.numel() > 1 and all(size == 1 for dim, size in enumerate(labels.shape) if dim not in dims):
            return self.ties.held(GIVEN).view([1] * tensor.ndim)  # it takes all these units, so their order is nothing
        return self.ties.merged(labels, dims)

    def _axes(self, view: Tensor) -> list[Tensor] | None:
        """The positions along each axis of a whole weight, perhaps transposed; None for anything else."""
        if (name := self._names.get(_place(view))) is None or view.numel() != (weight := self._state[name]).numel():
            return None
        own = dict(
            zip(zip(weight.shape, weight.stride(), strict=True), self.ties.axes(name, weight.shape), strict=True)
        )
        wanted = list(zip(view.shape, view.stride(), strict=True))
        if any(axis not in own and axis[0] > 1 for axis in wanted):
            return None
        return [own[axis] if axis[0] > 1 else self.ties.held(GIVEN).view(1) for axis in wanted]

    def _read(self, tensor: Tensor) -> Tensor:
        return compact(self._shadow(tensor).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _write(self, tensor: Tensor, labels: Tensor) -> None:
        self._shadow(tensor).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(labels)

    def _shadow(self, tensor: Tensor) -> Tensor:
        if (place := _place(tensor)) not in self._shadows:
            values = tensor.new_empty(0).set_(tensor.untyped_storage())
            shadow = torch.full(values.shape, ANYWHERE, dtype=torch.int32)
            if (name := self._names.get(place)) and len(values) > 1:  # a bias, a scale or an embedding
                shape = self._state[name].shape
                *others, last = (axis for axis in self.ties.axes(name, shape) if len(axis) > 1)
                shadow.view(-1, len(last)).copy_(last)
                for axis in others:
                    self.ties.join(axis, self.ties.held(GIVEN))
            elif (values != values[:1]).any():
                shadow.copy_(self.ties.held(CONSTANT))
            self._shadows[place] = tensor, shadow
        return self._shadows[place][1]

    def _note_scale(self, name: str, named: dict[str, Any], operands: list[Tensor], outputs: list[Tensor]) -> None:
        def name_of(*arguments: str) -> str | None:
            return next((self._names.get(_place(one)) for one in _tensors([named.get(a) for a in arguments])), None)

        self._uses.update(self._names[_place(one)] for one in operands if _place(one) in self._names)
        for source in filter(None, (self._filters.get(_place(one)) for one in operands)):
            if "pool" in name:  # a positive scale passes through
                self._filters[_place(outputs[0])] = source
                continue
            self._uses[f"output of {source[0]}"] += 1
            mean, variance = name_of("running_mean"), name_of("running_var")
            if mean and variance and len(self._state[mean]) == len(self._state[source[0]]):
                self._scaled[source[0]] = Scaled(source[1], mean, variance, named.get("eps") or named.get("epsilon", 0))
        has_filters_in_rows = not named.get("transposed") and ("mat2" not in named or named["mat2"].stride(0) == 1)
        if name in ("convolution", "mm", "addmm") and has_filters_in_rows and (weight := name_of("weight", "mat2")):
            self._filters[_place(outputs[0])] = weight, name_of("self" if name == "addmm" else "bias")


def _tensors(held: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor) and leaf.numel()]


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
