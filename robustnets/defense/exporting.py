"""A frozen ensemble under `torch.export`, the ONNX exporters and `torch.jit.trace`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from robustnets.hardware import named_tensors, with_tensors

T = TypeVar("T")


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


class RealNetwork:
    """A network with its own tensors. An export swaps them for stand-ins without values, and a draw needs values."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._tensors = network, named_tensors(network)

    def untraced(self, work: Callable[[nn.Module, Tensor], T], images: Tensor) -> T:
        """What `work` makes of the real network and one blank image like these, with nothing of it in the trace.

        A tracer belongs to its thread, so the work is done in another.
        """
        shape, dtype, device = [1, *map(int, images.shape[1:])], images.dtype, images.device
        places = {name: (one.device, one.dtype) for name, one in named_tensors(self._network).items()}

        @torch.no_grad()
        def really() -> T:
            real = {f"network.{name}": self._tensors[name].to(*place) for name, place in places.items()}
            blank = torch.zeros(shape, dtype=dtype, device=device)
            return with_tensors(_Work(self._network, partial(work, self._network)), real)(blank)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(really).result()


class _Work(nn.Module):
    """Lets `with_tensors` put tensors into `network` for any work, and not only for its forward pass."""

    def __init__(self, network: nn.Module, work: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.network, self.forward = network, work
