"""A verdict is made a part at a time, each on draws of its own. So its memory does not grow with the images, and the
parts can be made by different jobs."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robustnets.attacks.probing import probe
from robustnets.attacks.victim import Victim
from robustnets.errors import InputError, is_out_of_memory
from robustnets.evaluation.inputs import for_model, gathered
from robustnets.evaluation.isolation import as_module, isolated, left_unchanged
from robustnets.evaluation.request import Request
from robustnets.hardware import device_of, rows_per_call
from robustnets.seeds import all_seeded, derive_seed

Result = TypeVar("Result")

_MOST_IMAGES, _FEWEST_IMAGES = 1000, 32  # the checks need a sample
_VALUES = 10_000_000  # 40 MB for each of the dozen copies that attacks keep


def parts_of(images: Tensor) -> list[slice]:
    """The rows of each part: all about as long, and at most 1,000 images of CIFAR-10's size, or 66 of ImageNet's."""
    most = min(_MOST_IMAGES, max(_FEWEST_IMAGES, _VALUES // math.prod(images.shape[1:])))
    count = math.ceil(len(images) / most)
    return [slice(part * len(images) // count, (part + 1) * len(images) // count) for part in range(count)]


@dataclass
class Bench:
    """One part's images on the model's device, and the networks that are held while it is judged."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    rows: slice
    total: int
    """Images in all parts."""
    home: torch.device
    """Where the user keeps them."""
    request: Request
    seed: int
    batch: int
    held: ExitStack
    passed_over: str | None = None
    """Why the model's `predict` is not what is scored."""

    def hold(self, network: nn.Module, keep_mode: bool = False) -> nn.Module:
        return self.held.enter_context(left_unchanged(network, self.images.device, keep_mode))

    def probe(self, network: nn.Module, role: str) -> Victim:
        """`network` as a victim. Only the defender's `predict` is scored, so only it can be refused."""
        network = self.hold(network, self.request.keep_mode and role in ("defender", "served"))
        use_predict = self.request.use_predict if role == "defender" else False
        victim, passed_over = probe(
            network, self.images, self.labels, derive_seed(self.seed, role), self.batch, use_predict
        )
        self.passed_over = self.passed_over or passed_over
        return victim


@dataclass(frozen=True)
class Session:
    model: nn.Module
    images: Tensor
    labels: Tensor
    request: Request

    def parts(self, only: int | None = None) -> range:
        every = range(len(parts_of(self.images)))
        if only is not None and only not in every:
            raise InputError(f"part={only}: {len(self.images)} images make the parts 0 to {every[-1]}")
        return every if only is None else range(only, only + 1)

    def run(self, part: int, work: Callable[[Bench], Result]) -> Result:
        """`work` on one part. If memory runs out, it starts again with half the batch."""
        rows, request = parts_of(self.images)[part], self.request
        images, labels = for_model(self.model, self.images[rows], self.labels[rows])
        seed = derive_seed(request.seed, "part", part) if part else request.seed
        batch = request.batch_size or rows_per_call(images)
        while True:
            try:
                with ExitStack() as held, all_seeded(derive_seed(seed, "evaluation"), images.device):
                    home = self.images.device
                    return work(
                        Bench(self.model, images, labels, rows, len(self.images), home, request, seed, batch, held)
                    )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if batch == 1:
                    raise InputError(
                        "the model runs out of memory on a single image; free the device, or move the model to one "
                        "with more memory"
                    ) from error
                batch = min(batch, len(images) + 1) // 2


@contextmanager
def session_for(model: Any, images: Any, labels: Any, request: Request) -> Iterator[Session]:
    module = as_module(model)
    with isolated(derive_seed(request.seed, "loading"), device_of(module, torch.device("cpu"))):
        yield Session(module, *gathered(images, labels), request)
