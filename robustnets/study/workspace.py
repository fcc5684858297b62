"""What the steps of one job share: the data, the device, and the way to build and load a network."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from robustnets.data.dataset import Dataset, Split
from robustnets.data.extra import extra_images
from robustnets.data.loading import load_dataset
from robustnets.data.matching import matched
from robustnets.data.settings import DATA_SETS, DataSettings
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.files import load_model
from robustnets.errors import InputError
from robustnets.hardware import eval_mode, layout_for, mixed, pick_device, pick_precision
from robustnets.models.architecture import Architecture
from robustnets.models.layers import Normalized
from robustnets.outputs import tensors_in
from robustnets.seeds import all_seeded
from robustnets.storage.checkpoints import key_if_held, read_checkpoint
from robustnets.storage.records import content_hash, digest_of
from robustnets.storage.status import refuse_if_failed
from robustnets.study.fingerprint import answers, described, name_of
from robustnets.study.job import Job
from robustnets.study.keys import keyed
from robustnets.study.settings import BUILT_IN, Settings
from robustnets.study.steps import Given, Step
from robustnets.training.optimiser import optimiser_for
from robustnets.training.recipes import Recipe
from robustnets.training.starting import started
from robustnets.training.workable import workable_devices

Network = Step[nn.Module] | Given[nn.Module]
_CPU = torch.device("cpu")


@lru_cache(maxsize=1)
def shared_dataset(settings: DataSettings) -> Dataset:
    """The jobs of a sweep share it. Each command clears it, as files may have changed."""
    return load_dataset(**dict(settings))


def given_images(split: Split) -> Given[Split]:
    return Given(split.digest, lambda: split)


@dataclass(eq=False)
class Workspace:
    job: Job

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @cached_property
    def device(self) -> torch.device:
        return pick_device(self.settings.device)

    @cached_property
    def data(self) -> Dataset:
        """At the shape, and with the labels, that the network expects. One that cannot classify it is refused."""
        if self.job.own_model is None and not self.settings.checkpoint:
            return self._loaded
        network = self._network()
        with all_seeded(0, self.device):
            return matched(self._loaded, network, trained=bool(self.settings.checkpoint))

    @cached_property
    def _loaded(self) -> Dataset:
        if (own := self.job.own_data) is None:
            return shared_dataset(self.settings.data).with_train_images(None)
        with all_seeded(0, _CPU):
            data = own() if callable(own) else own
        if not isinstance(data, Dataset):
            raise InputError(
                f"the data must be a robustnets.Dataset, not a {type(data).__name__}; build one with Dataset(name, "
                "Split(images, labels), Split(test_images, test_labels))"
            )
        return data.with_train_images(self.settings.data.train_images)

    @cached_property
    def recipe(self) -> Recipe:
        """With its extra images read, once for all the steps."""
        recipe = self.settings.recipe
        if recipe.extra_data is None:
            return recipe
        return recipe.model_copy(update={"extra_data": extra_images(recipe.extra_data, self.data)})

    @cached_property
    def checkpoints(self) -> list[Given[nn.Module]]:
        """The networks that `checkpoint` names."""
        if self.settings.checkpoint == BUILT_IN:
            state = {name: part for name, part in self.build(0).state_dict().items() if torch.is_tensor(part)}
            return [Given(content_hash(None, state), lambda: self.build(0).to(self.device))]
        return [self.given(Path(path), strict=True) for path in self.settings.checkpoint]

    def given(self, path: Path, strict: bool = False) -> Given[nn.Module]:
        """A user's file. Unless `strict`, it need not hold `checkpoint_key`."""
        key = self.settings.checkpoint_key if strict else key_if_held(path, self.settings.checkpoint_key)
        record, tensors = read_checkpoint(path, key)
        if self.job.verb in ("fit", "defend"):
            refuse_if_failed(record, path)
        return Given(digest_of(record, tensors), lambda: self.load(path, key), path)

    @property
    def model_name(self) -> str:
        return self.settings.model.name if self.job.own_model is None else name_of(self.job.own_model)

    def model_settings(self, build: Callable[[], nn.Module], run: bool = True) -> dict[str, Any]:
        """The model's part of a key. A user's is fingerprinted as `build` gives it, with its outputs if `run`."""
        if self.job.own_model is None:
            return keyed("model", self.settings.model)
        shape = self.data.test.images.shape[1:] if run else None

        def trial(_: object) -> object:
            network = build().cpu()
            return network, shape and answers(network.base if isinstance(network, RandomEnsemble) else network, shape)

        return described(self.job.own_model, trial) | {"normalize": keyed("normalize", self.settings.normalize)}

    @cached_property
    def training_settings(self) -> dict[str, Any]:
        """What all replicates of a study have in common."""
        self.data.require_training()
        if self.job.own_model is None:
            self.build(0)  # refuses images of another shape
        self._refuse_unworkable()
        data = {"name": self.data.name, "train_images": len(self.data.train), "mirror": self.data.mirror}
        if self.data.alphabetical or self.data.name not in DATA_SETS:  # a network learns their number, and keeps names
            data["classes"] = content_hash(list(self.data.classes))[:8]
        return {
            "data": data,
            "model": self.model_settings(lambda: self.build(0)),
            "recipe": keyed("recipe", self.recipe),
            "precision": self.settings.precision,
            "seed": self.settings.seed,
        } | ({"devices": self.settings.devices} if self.settings.devices > 1 else {})  # each has its own BatchNorm

    def _refuse_unworkable(self) -> None:
        """Now, and not once earlier replicates or jobs have taken their time."""
        recipe = self.settings.recipe
        workable_devices(recipe, self.data, self.device, self.settings.devices)
        if recipe.eps and recipe.adversary == "none" and not (recipe.objective or recipe.validation):
            warnings.warn(
                f"recipe.eps has no effect, as {recipe.name} trains with no attack: try recipe=pgd", stacklevel=2
            )
        if recipe.start or recipe.optimizer:
            optimiser_for(self.untrained(0), recipe)

    def untrained(self, seed: int) -> nn.Module:
        """What a replicate is trained from: a new network, or one with the weights of `recipe.start`."""
        network, file, key = self.build(seed), self.settings.recipe.start, self.settings.recipe.start_key
        if file is None:
            return network
        record, _ = read_checkpoint(file, key)
        if self.job.own_model is None and record and (held := record.result.get("architecture")):
            theirs, classes = Architecture(**held), len(self.data.classes)
            model = {name: getattr(theirs, name) for name, _ in self.settings.model}
            if model != dict(self.settings.model):
                words = [f"model.{name}={value}" for name, value in model.items() if value is not None]
                raise InputError(f"{file} holds another model: set {' '.join(words).replace('model.name', 'model')}")
            if theirs.classes != classes:
                raise InputError(
                    f"{file} scores {theirs.classes} classes, and {self.data.name} has {classes}; start from a file "
                    "that was trained on these classes"
                )
            network = theirs.build(seed)  # which normalises its input as those weights expect
        return started(network, file, key)

    def build(self, seed: int) -> nn.Module:
        """A new network, initialised from `seed`."""
        if self.job.own_model is None:
            # A grey image less three means is the three channels that the networks take.
            mean, std = (tuple(one * 3 if len(one) == 1 else one) for one in self.data.train.channel_moments)
            ours = Architecture(**dict(self.settings.model), classes=len(self.data.classes), mean=mean, std=std)
            return ours.build_for(self.data.train.images.shape[1:], seed)
        if isinstance(self.job.own_model, nn.Module) or not callable(self.job.own_model):
            raise InputError("each replicate needs its own initialisation: pass a function that builds the network")
        with all_seeded(seed, _CPU):
            network = self.job.own_model()
            if not isinstance(network, nn.Module):
                raise InputError(f"the model's target must give a torch.nn.Module, not a {type(network).__name__}")
            if any(map(is_lazy, network.parameters())):  # lazy layers take their shapes from a first call
                with torch.no_grad(), eval_mode(network):
                    network(self._loaded.test.images[:2] / 255)
        normalize = self.settings.normalize
        return Normalized(network, normalize.mean, normalize.std) if normalize.mean and normalize.std else network

    def load(self, path: Path, key: str | None = None) -> nn.Module:
        """A stored network or defense, on the device."""
        network = None if self.job.own_model is None else self.build(0)
        return load_model(path, network, key=key, sources=self.settings.defense.given_sources).to(self.device)

    def pass_seconds(self, network: nn.Module, precision: str) -> float:
        """The time that an image takes forward and backward, measured."""
        images = self.data.test.images[: 512 if self.device.type == "cuda" else 64].to(self.device) / 255
        network = network.to(self.device).eval()
        images = images.contiguous(memory_format=layout_for(network, images[:2])).requires_grad_()
        for _ in range(3):  # the first passes warm up
            began = time.perf_counter()
            with mixed(pick_precision(precision, self.device), self.device):
                answer = network(images)
            total = tensors_in(answer)[0].float().sum()
            if total.requires_grad:
                total.backward()
            total.item()
        return (time.perf_counter() - began) / len(images)

    @cached_property
    def training_pass_seconds(self) -> float:
        return self.pass_seconds(self._network(), self.settings.precision)

    @cached_property
    def attack_pass_seconds(self) -> float:
        """Of one member, if the checkpoint is a defense."""
        network = self._network()
        return self.pass_seconds(network.base if isinstance(network, RandomEnsemble) else network, "fp32")

    def _network(self) -> nn.Module:
        return self.checkpoints[0].load() if self.settings.checkpoint else self.build(0)
