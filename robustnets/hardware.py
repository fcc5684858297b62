"""Device, precision and memory."""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from itertools import chain
from typing import Any, get_args

import torch
from torch import Tensor, nn

from robustnets.errors import InputError, require_choice
from robustnets.quantities import Precision


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is the GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:0, cuda:1, ...") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device={name}: torch sees {torch.cuda.device_count()} GPUs; use device=cpu or auto")
    return device


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def pick_precision(name: str, device: torch.device) -> str:
    """`fp32`, or mixed `bf16` or `fp16`; `auto` is the fastest on this device."""
    require_choice("precision", name, get_args(Precision))
    if name != "auto":
        return name
    if has_fast_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def mixed(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Autocast for a result of `pick_precision`. Its cache is off, as a CUDA graph needs."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16, cache_enabled=False)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode inside the block; after it, each submodule is in the mode it was in."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, each under its first name."""
    return dict(chain(network.named_parameters(), network.named_buffers()))


def with_tensors(network: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[..., Any]:
    """`network` with these in place of its tensors of the same names, wherever those are tied.

    torch's own tying would leave them in a layer that the network holds twice, in place of its own.
    """
    own = named_tensors(network)
    standing_in = {own[name]: tensor for name, tensor in tensors.items()}
    places = {
        name: standing_in[tensor]
        for prefix, layer in network.named_modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
        if tensor in standing_in
    }
    return partial(torch.func.functional_call, network, places, tie_weights=False)


def layout_for(model: nn.Module, images: Tensor) -> torch.memory_format:
    """Channels-last, in which convolutions are fastest, unless the model cannot take it (it uses `.view`)."""
    try:
        with torch.no_grad(), eval_mode(model), torch.random.fork_rng([]):
            model(images.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last


def rows_per_call(images: Tensor) -> int:
    """How many images like these to give a model at once: enough to keep the device busy, and no more."""
    values = 4096 * 3072 if images.device.type == "cuda" else 128 * 3072
    return max(8, min(4096, values // max(1, math.prod(images.shape[1:]))))


def rows_worth_a_call(images: Tensor) -> int:
    """How many images like these take about as long as the call itself does."""
    return max(1, rows_per_call(images) // (2 if images.device.type == "cuda" else 16))


def keep_freed_memory() -> None:
    """Let glibc reuse freed activations, which it would otherwise unmap and fault in again at each step.

    Without this, training the CNN on CIFAR-10 took 5% to 40% more CPU time, by recipe and precision. It holds for
    the whole process, so the command line calls it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def describe(device: torch.device) -> dict[str, Any]:
    """Hardware and versions, recorded with every result."""
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("robustnets", "torch", "lightning", "torchattacks")},
    }
