"""A network's wiring, from the operations that its forward pass really runs, and checked by running it again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.distribution.alignment import Aligner
from robustnets.distribution.networks import is_copy
from robustnets.distribution.ties import GIVEN
from robustnets.distribution.tracing import Tracer
from robustnets.distribution.wiring import CHAIN, LAYER_BY_LAYER, Units, Wiring, guessed_wiring
from robustnets.errors import InputError, first_line, is_out_of_memory
from robustnets.hardware import device_of, eval_mode, with_tensors
from robustnets.models.architecture import Architecture
from robustnets.outputs import tensors_in
from robustnets.seeds import all_seeded
from robustnets.storage.checkpoints import Network
from robustnets.storage.contents import State, unwrapped

_SIDES = (32, 28, 64, 224, 299, *range(4, 129), 256, 384)  # of the images tried on a network, the likeliest first
_MOST_PIXELS = 384**2
_REFUTING = 0.1  # of a guess's misfit. Freer matching always fits a little better, but never so much by chance
_ROUNDING = 1e-4  # of a sum of cosines
_TOLERANCE = 1e-3  # of the largest output: far above what another order of float32 sums changes


def aligner_for(
    reference: Network, replicates: Iterable[Network], model: nn.Module | None, shape: Sequence[int] | None = None
) -> Aligner:
    """By the wiring of `model`, or of the architecture that our own file names; and by a guess only failing both.

    Args:
        replicates: a guess is tried on the first that is not the reference. Otherwise none is read.
        shape: of one input. By default the usual sizes of image are tried.
    """
    aligner = Aligner(reference, _wiring_of(reference, model, shape))
    if not (assumed := aligner.wiring.assumed):
        return aligner
    # Branches of equal widths have the shapes of a chain. Only their weights can show that they are none.
    wiring = replace(guessed_wiring(reference, may_follow=False), assumed=assumed.replace(CHAIN, LAYER_BY_LAYER))
    apart, other = (
        Aligner(reference, wiring),
        next((one for one in replicates if not is_copy(one, reference)), reference),
    )
    tied, free = (sum(1 - cosine for cosine in one.match(other)[1].values()) for one in (aligner, apart))
    return apart if free + _ROUNDING < _REFUTING * tied else aligner


def _wiring_of(network: Network, model: nn.Module | None, shape: Sequence[int] | None) -> Wiring:
    if model is None and network.record and (ours := network.record.result.get("architecture")):
        model = Architecture(**ours).build()
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if model is None:
        return _guessed(network, "There is no module to trace: pass one as model= (or set model._target_).")
    trial = _Trial(model)
    if missing := [name for name in network.parameters if name not in trial.names]:
        return _guessed(network, f"The model was not traced, as it has no {missing[0]}.")
    if failure := trial.find_input(shape):
        if shape is not None:
            raise InputError(f"the model {failure}")
        return _guessed(network, f"The model was not traced, as it {failure} (give an input's shape as shape=).")
    try:
        return trial.wiring(network)
    except (RuntimeError, TypeError) as error:  # as for sparse tensors, which have no strides
        why = f"the forward pass cannot be followed ({first_line(error)[:100]})"
        return Wiring([], unaligned=dict.fromkeys(network.parameters, why))


def _guessed(network: Network, cause: str) -> Wiring:
    guessed = guessed_wiring(network)
    return replace(guessed, assumed=guessed.assumed and f"{cause} {guessed.assumed}")


class _Trial:
    """Runs a model on weights of its own, so that the model is left as it was."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.device = model, device_of(model, torch.device("cpu"))
        self.generator = torch.Generator().manual_seed(0)
        saved = {name: one for name, one in model.state_dict(keep_vars=True).items() if isinstance(one, Tensor)}
        self.dtype = torch.float64 if any(one.dtype == torch.float64 for one in saved.values()) else torch.float32
        first: dict[int, str] = {}
        self.names = {
            plain: first.setdefault(id(saved[name]), name) for plain, name in zip(unwrapped(saved), saved, strict=True)
        }
        """From each tensor's plain name to its first full one; tied weights have several."""
        with torch.inference_mode(False):
            self.state = {name: self._distinct(saved[name]) for name in first.values()}

    def find_input(self, shape: Sequence[int] | None) -> str | None:
        """None once an input is found on which the model runs; else what went wrong."""
        failure = None
        for tried in self._shapes() if shape is None else [tuple(shape)]:
            with torch.inference_mode(False):
                self.images: Tensor = torch.rand(2, *tried, generator=self.generator).to(self.device, self.dtype)
            try:
                self.expected = self._run(self.state)
                # `view(-1, width)` takes images of another size too, and then mixes up their channels.
                if shape is not None or any(one.shape[:1] == self.images.shape[:1] for one in self.expected):
                    return None
                failure = failure or f"does not give one answer for each input of shape {tried}"
            except Exception as error:  # the user's code may raise anything
                if is_out_of_memory(error):
                    raise
                failure = failure or f"cannot take an input of shape {tried}: {first_line(error)[:100]}"
        return failure

    def wiring(self, network: Network) -> Wiring:
        # With gradients on, torch leaves out its fused kernels, and every linear layer is one matrix product.
        with torch.inference_mode(False), torch.enable_grad():
            state = {name: one.clone().requires_grad_(self._learns(name)) for name, one in self.state.items()}
            images = self.images.clone()
            with (tracer := Tracer(state, images)):
                answer = self._call(state, images)
            tracer.hold(answer if isinstance(answer, Tensor | tuple | list | dict) else tensors_in(answer), GIVEN)
        units, reasons = tracer.ties.resolve()
        if not self._keeps_function(units):  # something escaped the trace, through NumPy or a Python number
            broken = [one for one in units if not self._keeps_function([one])]
            units = [one for one in units if one not in broken]
            if not self._keeps_function(units):
                broken, units = broken + units, []
            changed = "shuffling its units changed the network's output"
            reasons |= {slot.name: changed for one in broken for slot in one.slots}

        plain: dict[str, list[str]] = {}
        for name, full in self.names.items():
            plain.setdefault(full, []).append(name)
        unaligned = {
            name: why
            for name, tensor in network.parameters.items()
            if tensor.numel() > 1 and (why := reasons.get(self.names[name], "the forward pass does not use it"))
        }
        scaled = {
            plain[name][0]: replace(
                one, bias=one.bias and plain[one.bias][0], mean=plain[one.mean][0], variance=plain[one.variance][0]
            )
            for name, one in tracer.scaled.items()
            if len(plain[name]) == 1
        }
        renamed = [replace(one, slots=[replace(s, name=n) for s in one.slots for n in plain[s.name]]) for one in units]
        return Wiring(renamed, scaled, unaligned)

    def _keeps_function(self, units: list[Units]) -> bool:
        shuffled = {name: tensor.clone() for name, tensor in self.state.items()}
        for one in units:
            cycle = torch.randperm(len(one), generator=self.generator)  # one cycle through all, so that each moves
            one.reorder(shuffled, cycle.roll(1)[cycle.argsort()])
        return all(
            torch.allclose(found, wanted, 0, _TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item(), equal_nan=True)
            for found, wanted in zip(self._run(shuffled), self.expected, strict=True)
        )

    @torch.no_grad()
    def _run(self, state: State) -> list[Tensor]:
        return [one.double() for one in tensors_in(self._call(state, self.images.clone())) if one.numel()]

    def _call(self, state: State, images: Tensor) -> Any:
        with eval_mode(self.model), all_seeded(0, self.device):
            return with_tensors(self.model, state)(images)

    def _learns(self, name: str) -> bool:
        return self.state[name].is_floating_point() and self.state[name].ndim > 1 and name.endswith("weight")

    def _distinct(self, tensor: Tensor) -> Tensor:
        """A copy in which no two units are equal, as those of a new BatchNorm are, or the check would pass anything."""
        if not tensor.is_floating_point():
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        copy = tensor.detach().to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        if copy.ndim == 1 or not copy.any():
            copy += 0.1 * torch.rand(copy.shape, generator=self.generator).to(copy)
        return copy

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        """Of inputs that some layer could take."""
        kernels = [one for name, one in self.state.items() if one.ndim > 2 and name.endswith("weight")]
        widths = dict.fromkeys(one.shape[1] for one in self.state.values() if one.ndim == 2)
        dims = kernels[0].ndim - 2 if kernels else 2
        depths = dict.fromkeys(
            [*(one.shape[1] for one in kernels[:1]), 3, 1, *sorted(one.shape[1] for one in kernels)[:1]]
        )
        images = [(depth, *[side] * dims) for side in _SIDES if side**dims <= _MOST_PIXELS for depth in depths]
        rows = [(width,) for width in widths]
        yield from images + rows if kernels else rows + images
