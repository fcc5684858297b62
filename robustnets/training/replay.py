"""CUDA graphs: a step of hundreds of small kernels, launched as one."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # plain calls, which make the optimiser's state and cuDNN's plans


class Replayed:
    """`work`, recorded after a few calls and replayed from then on.

    It must take tensors of unchanging shapes, never wait for the GPU, and decide nothing in Python.
    """

    def __init__(self, work: Callable[..., None], device: torch.device) -> None:
        self._work, self._calls = work, 0
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self._calls += 1
        if self._calls <= _WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._work(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._work(*self._inputs)
        for held, tensor in zip(self._inputs, inputs, strict=True):
            held.copy_(tensor)
        self._graph.replay()
