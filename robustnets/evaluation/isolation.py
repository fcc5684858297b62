"""Using a user's model, whatever kind of module it is, and leaving it and the process as they were."""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from robustnets.errors import InputError
from robustnets.hardware import device_of
from robustnets.seeds import all_seeded

# Users' models draw from the global generators, which all threads share. So evaluations take turns.
_TURN = threading.RLock()


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """With gradients on, seeded global generators, and no other evaluation under way."""
    # A compiled model would be compiled again for each batch size, and hides its layers.
    eager: Any = torch.compiler.set_stance if "torch._dynamo" in sys.modules else nullcontext
    with _TURN, eager("force_eager"), torch.inference_mode(False), torch.enable_grad(), all_seeded(seed, device):
        yield


def as_module(model: Any, what: str = "the model") -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        advice = "; pass the network itself. For a file of weights, robustnets.load_model(file, Net()) gives it"
        raise InputError(f"{what} must be a torch.nn.Module, not a {type(model).__name__}{advice}")
    if any(map(is_lazy, model.parameters())):
        raise InputError(f"{what} has lazy layers that have never run, and so no weights; load its weights first")
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.fx.GraphModule):
        example = next(iter(model.graph.find_nodes(op="placeholder"))).meta.get("val")
        if isinstance(example, Tensor) and type(example.shape[0]) is int:
            return _AnyBatch(model, example.shape[0])
    return model


@contextmanager
def left_unchanged(model: nn.Module, device: torch.device, keep_mode: bool) -> Iterator[nn.Module]:
    """`model` on `device` with frozen parameters, in eval mode unless `keep_mode`. Afterwards its modes and its
    tensors are as they were, even if its forward pass writes to them."""
    if device_of(model, device) != device or any(t.is_inference() for t in chain(model.parameters(), model.buffers())):
        model = copy.deepcopy(model).to(device)
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held: list[tuple[Any, str, Any, Tensor | None]] = [
        (holder, name, value, _state_of(value))
        for module in model.modules()
        for holder in (module._parameters, module._buffers, vars(module))
        for name, value in holder.items()
        if isinstance(value, Tensor | torch.Generator) or (value is None and holder is module._buffers)
    ]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        if not keep_mode:
            with suppress(NotImplementedError):  # an exported module keeps the mode that it was exported in
                model.eval()
        yield model
    finally:
        for module, training in modes.items():
            if module.training != training:
                with suppress(NotImplementedError):
                    module.train(training)  # which may do more than set the flag, as LoRA's does
                module.training = training
        for holder, name, value, saved in held:
            holder[name] = value
            if saved is not None and isinstance(value, torch.Generator):
                value.set_state(saved)
            elif saved is not None and not torch.equal(value, saved):
                value.data = saved
        for parameter in learning:
            parameter.requires_grad_(True)


def _state_of(value: Tensor | torch.Generator | None) -> Tensor | None:
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.detach().clone() if value is not None and value.layout == torch.strided else None


class _AnyBatch(nn.Module):
    """A module that was exported for one batch size."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.module, self.size = module, size

    def forward(self, images: Tensor) -> Any:
        padded = torch.cat([images, images[:1].detach().expand(-len(images) % self.size, *images.shape[1:])])
        answers = [self.module(part.contiguous()) for part in padded.split(self.size)]
        return tree_map(lambda *parts: torch.cat(parts)[: len(images)], *answers)
