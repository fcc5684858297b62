"""A moving average of the weights (Gowal et al., 2020, section 4.4: https://arxiv.org/abs/2010.03593)."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from torch import Tensor, nn

_STATISTICS = ("running_mean", "running_var")
_WARM_UP = 10  # after t steps the decay is at most (1 + t) / (10 + t), so that the first weights are soon forgotten


class MovingAverage(lightning.Callback):
    """After each step, average = decay * average + (1 - decay) * weights.

    BatchNorm's running statistics are averaged alike, so that they belong to the same stretch of training as the
    weights. The network holds the average while it is validated, in a checkpoint's `state_dict`, and after training.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self._network, self._decay = network, decay
        self._steps = self._global_step = 0
        self.tensors: list[Tensor] = []
        """The average; empty until training starts."""
        self._set_aside: list[Tensor] | None = None
        """The weights that learn, while the network holds the average in their place."""
        self._resumed = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The network holds the average inside the block."""
        held_already = self._set_aside is not None
        self._apply()
        try:
            yield
        finally:
            if not held_already:
                self._restore()

    def write_into(self, checkpoint: dict[str, Any], module: nn.Module) -> None:
        """The weights that learn go with the optimiser's state, so that the file holds one network: the average."""
        with self.applied():
            checkpoint["state_dict"] = copy.deepcopy(module.state_dict())
            if self._set_aside is not None and checkpoint.get("optimizer_states"):
                checkpoint["optimizer_states"][0]["averaging_state"] = {
                    "steps": self._steps,
                    "learning": self._set_aside,
                }

    def on_load_checkpoint(self, trainer: lightning.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (held := checkpoint.get("optimizer_states", [{}])[0].get("averaging_state")):
            self._steps, self._set_aside, self._resumed = held["steps"], held["learning"], True

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        # In half precision, a step's share of the average would be rounded away.
        self.tensors = [one.to(torch.promote_types(one.dtype, torch.float32), copy=True) for one in self._own()]
        if not self._resumed:
            self._steps, self._set_aside = 0, None
        self._restore()
        self._global_step, self._resumed = trainer.global_step, False

    def on_train_batch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any) -> None:
        if module.automatic_optimization and trainer.global_step == self._global_step:
            return  # the gradients are still being accumulated
        decay = min(self._decay, (1 + self._steps) / (_WARM_UP + self._steps))
        weights = [own.to(average.dtype) for own, average in zip(self._own(), self.tensors, strict=True)]
        torch._foreach_lerp_(self.tensors, weights, 1 - decay)
        self._steps, self._global_step = self._steps + 1, trainer.global_step

    def on_validation_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if _is_in_training(trainer):
            self._apply()

    def on_validation_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if _is_in_training(trainer):
            self._restore()

    def on_train_end(self, *_: Any) -> None:
        self._apply()

    def _own(self) -> list[Tensor]:
        statistics = [buffer for name, buffer in self._network.named_buffers() if name.endswith(_STATISTICS)]
        learned = [one for one in self._network.parameters() if one.is_floating_point() or one.is_complex()]
        return [tensor.detach() for tensor in (*learned, *statistics)]

    def _apply(self) -> None:
        if self.tensors and self._set_aside is None:
            self._set_aside = [tensor.clone() for tensor in self._own()]
            self._put(self.tensors)

    def _restore(self) -> None:
        if self._set_aside is not None:
            self._put(self._set_aside)
            self._set_aside = None

    def _put(self, values: list[Tensor]) -> None:
        """In place, as the optimiser and a recorded step know the network's tensors by their addresses."""
        for own, value in zip(self._own(), values, strict=True):
            own.copy_(value)


def _is_in_training(trainer: lightning.Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
