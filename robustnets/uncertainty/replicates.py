"""Replicates that are read when they are needed, so that only one is in memory at a time."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import safetensors
from torch import nn

from robustnets.defense.bagged import network_of
from robustnets.distribution.alignment import checksums
from robustnets.distribution.networks import label_of, shapes_of
from robustnets.errors import InputError
from robustnets.storage.checkpoints import Network, Weights, read_network
from robustnets.storage.contents import State
from robustnets.storage.records import Record
from robustnets.training.designs import Design


class Replicate:
    def __init__(self, source: Weights, label: str, model: nn.Module | None, key: str | None) -> None:
        is_file = isinstance(source, str | os.PathLike)
        self.source = Path(label_of(source, "")).expanduser().absolute() if is_file else source
        self.label, self.model, self.key = label_of(source, label), model, key
        self.record: Record | None = None
        """Known once it has been read."""
        self.checksum = 0
        """Of its weights, whatever the order of their units. Known once it has been read."""
        self._checksums: dict[str, int] = {}
        self._is_as_stored = False

    @property
    def design(self) -> Design | None:
        is_replicate = self.record and self.record.kind == "replicate" and "design" in self.record.settings
        return Design(**self.record.settings["design"]) if self.record and is_replicate else None

    def network(self) -> Network:
        """Under the names of the model's tensors, if there is a model."""
        network = self._read()
        self._require_unchanged(network.parameters)
        self.checksum = hash(frozenset((name, self._checksums[name]) for name in network.parameters))
        return network

    def tensors(self, names: Collection[str]) -> State:
        """Some of its tensors, once it has been read. Of our own files, only these are read again."""
        if self._is_as_stored and Path(str(self.source)).is_file():
            with safetensors.safe_open(str(self.source), "pt") as file:
                found = {name: file.get_tensor(name) for name in names}
        else:
            held = self._read().tensors
            if absent := [name for name in names if name not in held]:
                raise InputError(f"{self.label} has no {absent[0]}")
            found = {name: held[name] for name in names}
        self._require_unchanged(found)
        return found

    def module(self) -> nn.Module:
        return network_of(self.source, self.model, self.key)

    def _read(self) -> Network:
        network = read_network(self.source, self.key)
        if network.record:
            self.record = replace(network.record, context={}, order=[])
            self._is_as_stored = True
        model = None if isinstance(self.source, nn.Module) else self.model
        if model is not None and shapes_of(network) != shapes_of(read_network(model)):
            network, self._is_as_stored = replace(read_network(self.module()), record=network.record), False
        return network

    def _require_unchanged(self, parameters: State) -> None:
        for name, tensor in parameters.items():
            if self._checksums.setdefault(name, now := int(checksums(tensor.reshape(1, -1)))) != now:
                raise InputError(f"{self.label} has changed since it was lined up; call bootstrap again")
