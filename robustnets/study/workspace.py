"""What the steps of one run share: the settings, the data, the device and the way to build a network."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from robustnets.data.dataset import Dataset
from robustnets.data.settings import SIDE
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.files import load_model
from robustnets.errors import InputError, first_line
from robustnets.hardware import eval_mode, layout_for, mixed, pick_device, pick_precision
from robustnets.models.architecture import Architecture
from robustnets.models.layers import Normalized
from robustnets.seeds import all_seeded
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.records import content_hash
from robustnets.study.factory import Factory
from robustnets.study.fingerprint import answers, fingerprint
from robustnets.study.keys import keyed
from robustnets.study.settings import DefenseSettings, Settings
from robustnets.study.steps import Given


@dataclass(eq=False)
class Workspace:
    settings: Settings
    load_data: Callable[[], Dataset]
    factory: Factory | None = None
    show_progress: bool = True

    @cached_property
    def data(self) -> Dataset:
        return self.load_data().with_train_images(self.settings.data.train_images)

    @cached_property
    def device(self) -> torch.device:
        return pick_device(self.settings.device)

    @cached_property
    def defense(self) -> DefenseSettings:
        return self.allowed(self.settings.defense)

    def allowed(self, defense: DefenseSettings) -> DefenseSettings:
        """Without mirroring, for data whose class it would change."""
        return defense if self.data.mirror else defense.but(mirror=False)

    @property
    def model_name(self) -> str:
        if self.factory:
            return self.factory.name
        assert self.settings.model
        return self.settings.model.name

    @cached_property
    def model_settings(self) -> dict[str, Any]:
        return self.described(lambda: self.build(0))

    def described(self, build: Callable[[], nn.Module]) -> dict[str, Any]:
        """The model's part of a key. For a user's, `build` gives the network whose behaviour is fingerprinted."""
        if not (factory := self.factory):
            assert self.settings.model
            return keyed("model", self.settings.model)

        def observe() -> object:
            network = build()
            network = network.base if isinstance(network, RandomEnsemble) else network
            return factory.maker, factory.arguments, network, answers(network, self.data.test.images.shape[1:])

        plain = {name: value for name, value in factory.arguments.items() if isinstance(value, int | float | str)}
        described = {"name": factory.name, "code": fingerprint(observe), "arguments": plain}
        return described | {"normalize": keyed("normalize", self.settings.normalize)}

    def build(self, seed: int) -> nn.Module:
        """A new network, initialised from `seed`."""
        if self.settings.model:
            if self.data.train.images.shape[2:] != (SIDE, SIDE):
                raise InputError(
                    f"{self.model_name} takes {SIDE}x{SIDE} images; other sizes need your own model._target_"
                )
            mean, std = map(tuple, self.data.train.channel_moments)
            return Architecture(self.model_name, self.settings.model.width, len(self.data.classes), mean, std).build(
                seed
            )
        assert self.factory
        with all_seeded(seed, torch.device("cpu")):
            network = self.factory.build()
            if not isinstance(network, nn.Module):
                raise InputError(f"the model's target must give a torch.nn.Module, not a {type(network).__name__}")
            if any(map(is_lazy, network.parameters())):  # lazy layers take their shapes from a first call
                with torch.no_grad(), eval_mode(network):
                    network(self.data.test.images[:2] / 255)
        normalize = self.settings.normalize
        return Normalized(network, normalize.mean, normalize.std) if normalize.mean and normalize.std else network

    def load(self, path: Path | None, device: str | None = None) -> nn.Module:
        """A stored network or defense, by default on the run's device; with no path, the factory's own."""
        model = self.build(0) if self.factory else None
        model = load_model(path, model) if path else model
        assert model is not None
        return model.to(device or self.device)

    def check(self, network: nn.Module) -> None:
        """Refuse a network that cannot classify this data, before any time is spent on it."""
        try:
            with torch.no_grad(), eval_mode(network):
                answer = network.to(self.device)(self.data.test.images[:2].to(self.device) / 255)
        except RuntimeError as error:
            raise InputError(f"the model cannot take {self.data.name}'s images: {first_line(error)}") from None
        shape = tuple(getattr(getattr(answer, "logits", answer), "shape", ()))
        if len(shape) != 2 or shape[1] < len(self.data.classes):
            found = f"shape {shape}" if shape else f"a {type(answer).__name__}"
            raise InputError(
                f"the model must score {self.data.name}'s {len(self.data.classes)} classes, and returns {found}"
            )

    def pass_seconds(self, network: nn.Module) -> float:
        """The time that an image takes forward and backward, measured."""
        images = self.data.test.images[: 512 if self.device.type == "cuda" else 64].to(self.device) / 255
        network = network.to(self.device).eval()
        images = images.contiguous(memory_format=layout_for(network, images[:2])).requires_grad_()
        for _ in range(3):  # the first passes warm up
            began = time.perf_counter()
            with mixed(pick_precision(self.settings.precision, self.device), self.device):
                answer = network(images)
            total = getattr(answer, "logits", answer).float().sum()
            if total.requires_grad:
                total.backward()
            total.item()
        return (time.perf_counter() - began) / len(images)

    @cached_property
    def seconds_per_image(self) -> float:
        given = self.settings.checkpoint
        return self.pass_seconds(self.load(given[0]) if given and isinstance(given, list) else self.build(0))


def given_checkpoint(path: Path) -> Given:
    record, tensors = read_checkpoint(path)
    return Given(record.digest if record else content_hash(None, tensors), path)
