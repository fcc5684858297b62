"""A fingerprint of a user's object, which changes whenever what the object does may have changed."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robustnets.composition import Target
from robustnets.defense.sources.protocol import Site, Source
from robustnets.distribution.fitting import fit_laws
from robustnets.hardware import device_of
from robustnets.seeds import all_seeded, generator_for
from robustnets.storage.records import content_hash
from robustnets.study.code import parts_of

_CPU = torch.device("cpu")
_MOST_ACTIVATIONS = 30_000_000  # seconds of work on one core; our largest network has far fewer for two images
_SAMPLE = 100  # few numbers, as each may round either way on another processor


def fingerprint(observe: Callable[[], object]) -> str:
    """A hash of all that `observe` returns: the object, and what it did on fixed inputs and draws.

    It is called twice. What differs between the calls is left out, as it is no setting of the object: a counter of
    calls, or noise from the operating system.
    """
    with _one_thread(), torch.inference_mode(False), torch.enable_grad():
        first, second = parts_of(_seeded(observe)), parts_of(_seeded(observe))
    varying = {place for place, text in first.items() if second.get(place) != text}
    steady = [
        (repr(place), text)
        for place, text in first.items()
        if not any(place[:depth] in varying for depth in range(len(place) + 1))
    ]
    return content_hash(steady)[:12]


def described(own: Any, trial: Callable[[Any], object]) -> Any:
    """A user's object as a key and a report have it: its name, its plain arguments and its fingerprint."""
    if isinstance(own, list | tuple):
        return [described(one, trial) for one in own]
    maker, arguments = opened(own)
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in arguments.items()}
    plain = {name: value for name, value in listed.items() if _is_plain(value)}
    return {"name": name_of(own), "arguments": plain, "code": fingerprint(lambda: (maker, arguments, trial(own)))}


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, int | float | str)


def opened(own: Any) -> tuple[Any, dict[str, Any]]:
    """What is called, and its arguments. A target and a `partial` of the same words come to the same.

    An object's arguments are the attributes that are named as its constructor's parameters.
    """
    if isinstance(own, partial | Target):
        return own.func, {str(place): value for place, value in enumerate(getattr(own, "args", ()))} | own.keywords
    names = inspect.signature(type(own).__init__).parameters
    return own, {name: getattr(own, name) for name in names if hasattr(own, name)}


def name_of(own: object) -> str:
    maker = opened(own)[0]
    name = getattr(maker, "__name__", type(maker).__name__)
    return name if name.isidentifier() else "own"


def _drawn(source: Source, values: Tensor) -> Tensor:
    site = Site("values", values[0], fit_laws([{"values": values[0]}], family="normal"))
    return source.apply(values, source.sample(site, len(values), generator_for("fingerprint")))


def _on_a_toy(call: Callable[[Any, nn.Module, Tensor, Tensor], object]) -> Callable[[Any], object]:
    """A trial on a small fixed network and batch. It takes a copy of the object, whose own state must not move."""

    def trial(own: Any) -> object:
        network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(64, 10))
        images, labels = fixed_images((3, 32, 32)), torch.tensor([0, 1])
        return _answer(network, lambda images: call(copy.deepcopy(own), network, images, labels), images)

    return trial


TRIALS: dict[str, Callable[[Any], object]] = {
    "objective": _on_a_toy(lambda objective, network, images, labels: objective(network, images, labels)),
    "optimizer": lambda _: None,  # its code and its arguments say all
    "method": _on_a_toy(lambda attack, network, images, labels: attack(network, images, labels, 0.1, "linf")),
    "approximation": _on_a_toy(lambda module, network, images, labels: answers(module, images.shape[1:])),
    "source": _on_a_toy(lambda source, network, images, labels: _drawn(source, images)),
}
"""For each setting that takes a user's object, how to see what the object does."""


def fixed_images(shape: tuple[int, ...]) -> Tensor:
    """Two, the fewest that BatchNorm trains on."""
    return torch.rand(2, *shape, generator=generator_for("fingerprint"))


def answers(network: nn.Module, shape: tuple[int, ...]) -> list[object]:
    """What `network` says of fixed images of this shape, with fixed draws, in each mode and through `predict`."""
    images = fixed_images(shape).to(device_of(network, _CPU))
    modes = {module: module.training for module in network.modules()}
    found = []
    for training in (False, True):
        for module in modes:
            module.training = training
        found += [_answer(network, call, images) for call in (network, getattr(network, "predict", None)) if call]
    for module, training in modes.items():
        module.training = training
    return found


def _answer(network: nn.Module, call: Callable[[Tensor], object], images: Tensor) -> object:
    """In float64 if the network allows it: rounded to float32, the answer is then the same on every processor."""
    for dtype in (torch.float64, torch.float32):
        try:
            with _on_copies(network, dtype), _bounded(network), all_seeded(0, images.device):
                return call(images.to(dtype, copy=True))
        except _Enough as stop:
            return stop.args
        except Exception:  # a network that cannot run is refused later, with its cause
            continue
    return None


class _Enough(BaseException):
    """Not an `Exception`, which a user's code might catch."""


@contextmanager
def _bounded(network: nn.Module) -> Iterator[None]:
    """Stop a long call, such as a `predict` of thousands of draws, always at the same layer, with that one's input."""
    seen = 0

    def count(_: nn.Module, given: tuple[object, ...]) -> None:
        nonlocal seen
        if given and isinstance(given[0], Tensor) and (seen := seen + given[0].numel()) > _MOST_ACTIVATIONS:
            raise _Enough(given[0].flatten()[:_SAMPLE])

    with ExitStack() as hooks:
        for layer in network.modules():
            if not isinstance(layer, torch.jit.ScriptModule) and not any(True for _ in layer.children()):
                hooks.enter_context(layer.register_forward_pre_hook(count))
        yield


@contextmanager
def _on_copies(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside the block the network works on copies of its tensors, so that no running statistic moves."""
    kept = {tensor: tensor.data for tensor in chain(network.parameters(), network.buffers())}
    try:
        for tensor, data in kept.items():
            tensor.data = data.to(dtype, copy=True) if data.dtype == torch.float32 else data.clone()
        yield
    finally:
        for tensor, data in kept.items():
            tensor.data = data


def _seeded(observe: Callable[[], object]) -> object:
    with all_seeded(0, _CPU):
        return observe()


@contextmanager
def _one_thread() -> Iterator[None]:
    """The number of threads changes a sum's last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
