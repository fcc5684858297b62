"""The random ensemble."""

import copy
import json
import random
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from robustnets.defense.calls import Fixed, Group, all_rows, groups, joined
from robustnets.defense.combining import log_mean_probability, log_vote_shares
from robustnets.defense.exporting import RealNetwork, is_exporting
from robustnets.defense.pixels import require_floats, require_pixels
from robustnets.defense.precision import Trials
from robustnets.defense.rounding import Rounding
from robustnets.defense.rounds import settled_labels
from robustnets.defense.sampler import Sampler
from robustnets.defense.settings import EnsembleSettings
from robustnets.defense.sites import own_copy
from robustnets.defense.sources import Source
from robustnets.defense.sources.protocol import Draw
from robustnets.defense.sources.stored import describe, restore
from robustnets.defense.workload import Workload, workload_of
from robustnets.distribution.laws import Law, Laws
from robustnets.errors import InputError
from robustnets.hardware import rows_per_call
from robustnets.outputs import logits_in
from robustnets.quantities import takes
from robustnets.seeds import derive_seed

_DRAWN_AT_ONCE = 2**16  # numbers, for each image that a call of the base may take
_EXPORT_FROZEN = "an exported graph cannot draw afresh: export defended.freeze(seed), which is one fixed ensemble"
_LOGITS_KEPT = 100  # counted with a member's draws, so that many members with tiny draws also stay within memory
_TWISTER_WORDS = slice(24, 24 + 624 * 8)  # the bytes of a CPU generator's state that hold its 624 words
_WORTH_ROUNDING = 40_000_000  # multiplications in a `predict`; with fewer, bfloat16 costs more than it saves


class _Default(float):
    """Shows in a signature as the number, and can be told from that number passed."""


_DEFAULTS = EnsembleSettings()
_DEFAULT_FRACTION = _Default(_DEFAULTS.fraction)


class RandomEnsemble(nn.Module):
    """An ensemble whose members are one network, changed at random for every image.

    It works on its own copy of `model`, always in eval mode, so `model` is never touched. Its state dict holds the
    base, the laws and the settings.
    """

    @takes(EnsembleSettings)
    def __init__(
        self,
        model: nn.Module,
        laws: Mapping[str, Law] | None = None,
        layers: int | Sequence[int] = _DEFAULTS.layers,
        fraction: float = _DEFAULT_FRACTION,
        members: int = _DEFAULTS.members,
        seed: int | None = None,
        combine: str = _DEFAULTS.combine,
        *,
        sources: Sequence[Source] | None = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            model: any module that returns logits.
            laws: from `fit_laws`, by the names of `model`'s parameters. Only redrawn weights need them.
            seed: None draws from the operating system's entropy; a number gives a reproducible stream.
            sources: the sources of randomness, applied in this order. No weights are then redrawn by default.
        """
        super().__init__()
        settings |= {"layers": layers, "members": members, "combine": combine}
        if fraction is not _DEFAULT_FRACTION:
            settings["fraction"] = fraction
        if sources is not None:
            if settings.get("source") is not None:
                raise InputError("give sources or source, not both")
            settings["source"] = sources
        checked = EnsembleSettings.parse(settings)
        if not isinstance(model, nn.Module) or not isinstance(laws, Mapping | None):
            raise InputError("give a torch.nn.Module, as from load_model, and then laws, as from fit_laws or load_laws")
        self.base = own_copy(_unwrapped(model))
        self._configure(laws or {}, checked)
        self._stream = None if seed is None else random.Random(derive_seed(seed))
        self._fixed: list[int] = []
        self._real = RealNetwork(self.base)
        self.register_load_state_dict_post_hook(_note_new_tensors)
        self._workloads: dict[tuple[torch.Size, torch.dtype, torch.device], Workload] = {}
        self._trials = Trials()
        self.eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the base stays in eval mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(N, classes): the log of the members' mean probability, or of their share of the votes.

        Ties in a vote go to the higher mean probability, which also lends the vote its gradient.
        """
        if is_exporting():
            return self._combined(self._exported_logits(images))
        if not len(images):
            return self.member(images).float()
        return torch.cat(
            [self._combined(part.logits(range(self.members), all_rows(part))) for part in self._parts(images)]
        )

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """(N,) labels. An image gets no more members once its answer is settled.

        It refuses images that are not in [0, 1]. A call of the ensemble does not, as attacks step outside.
        """
        if is_exporting():
            return self(images).argmax(1)
        require_pixels(images)
        if not len(images) or self._workload(images).mixes:  # then the open images' logits need the settled ones
            return self(images).argmax(1)
        pays = self._workload(images).work * self.members * len(images) >= _WORTH_ROUNDING
        may_round = pays and not self._fixed and not self._settings.rescale
        parts = self._parts(images, self._trials.passed(self.base, images) if may_round else None)
        return torch.cat([settled_labels(part, self.members, self.combine == "vote") for part in parts])

    def member(self, images: Tensor) -> Tensor:
        """(N, classes): the logits of one member, drawn afresh for each image. Differentiable."""
        if is_exporting():
            raise InputError(_EXPORT_FROZEN)
        require_floats(images)
        if not len(images):
            return logits_in(self.base(images))
        images = images.contiguous(memory_format=self._workload(images).layout)
        if self._fixed:
            number = (self._stream or random.SystemRandom()).getrandbits(63) % self.members
            draws = self._fixed_draws(self.base, images, number)
        else:
            draws = self._sampler.sample(self.base, images, len(images), self._generator(images))
        return self._sampler.run(self.base, images, draws)

    def freeze(self, seed: int) -> Self:
        """One fixed ensemble: the same members for every image and every call, and so a fixed target for attacks.

        It exports with `torch.export.export` and `torch.onnx.export`, with a dynamic batch.
        """
        frozen = self.with_seed(seed)
        frozen._fixed = [derive_seed(seed, "member", number) for number in range(self.members)]
        frozen._real = RealNetwork(self.base)
        return frozen

    def with_seed(self, seed: int) -> Self:
        """The same defense, with a reproducible stream of draws. It shares this one's base."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin._stream = random.Random(derive_seed(seed))
        return twin

    @property
    def frozen(self) -> bool:
        """Whether its members are fixed, as after `freeze`."""
        return bool(self._fixed)

    @property
    def sources(self) -> tuple[Source, ...]:
        """All its sources of randomness, in the order that they are applied."""
        return tuple(self._sampler.sources)

    @property
    def laws(self) -> Laws:
        """Those that its sources need."""
        return Laws(self._sampler.laws)

    @property
    def settings(self) -> dict[str, Any]:
        """As plain data, without those that are off."""
        given = list(map(describe, self._settings.given_sources))
        served = {"members": self.members, "combine": self.combine}
        return self._settings.described | served | ({"sources": given} if given else {})

    def get_extra_state(self) -> Tensor:
        """The laws, the settings and any frozen members, as bytes: a state dict of tensors alone goes anywhere."""
        laws, tensors = self.laws.to_stored()
        plain = json.dumps({"defense": self.settings, "laws": laws, "frozen": self._fixed})
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        return _as_tensor(safetensors.torch.save(tensors | {"plain": _as_tensor(plain.encode())}))

    def set_extra_state(self, state: Tensor) -> None:
        tensors = safetensors.torch.load(state.to("cpu", torch.uint8).numpy().tobytes())
        plain = json.loads(tensors["plain"].numpy().tobytes())
        self._configure(Laws.from_stored(plain["laws"], tensors), stored_settings(plain["defense"], self.sources))
        self._fixed = plain["frozen"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" not in state_dict:  # as in those of 0.2, which hold the base alone
            state_dict[prefix + "_extra_state"] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def _configure(self, laws: Mapping[str, Law], settings: EnsembleSettings) -> None:
        self._sampler, self._settings = Sampler(self.base, laws, settings), settings
        self.members, self.combine = settings.members, settings.combine

    def _combined(self, logits: Tensor) -> Tensor:
        return log_mean_probability(logits) if self.combine == "mean" else log_vote_shares(logits)

    def _parts(self, images: Tensor, rounding: Rounding | None = None) -> Iterator[Group | Fixed]:
        """The images, some at a time. All their members are drawn first, so a draw is the same whichever are run."""
        require_floats(images)
        work, batch = self._workload(images), rows_per_call(images)
        if work.classes < 2:
            raise InputError("the base must return logits for two classes or more; for a single logit z, return (0, z)")
        if self._fixed:
            for part in images.contiguous(memory_format=work.layout).split(
                len(images) if work.mixes else work.per_call
            ):
                draws_of = partial(self._fixed_draws, self.base, part)
                yield Fixed(self._sampler, self.base, part, draws_of, self.members, work)
            return
        each = self.members * (self._sampler.size(self.base, images) + _LOGITS_KEPT)
        size = max(1, min(8 * batch, _DRAWN_AT_ONCE * batch // each))  # a seed's members depend on it, so it must stay
        drawn = chain.from_iterable(
            groups(self._sampler, self.base, part, self.members, self._generator(part), work, rounding)
            for part in images.split(size)
        )
        yield from [joined(list(drawn))] if work.mixes else drawn

    def _workload(self, images: Tensor) -> Workload:
        if (kind := (images.shape[1:], images.dtype, images.device)) not in self._workloads:
            self._workloads[kind] = workload_of(self.base, images)
        return self._workloads[kind]

    def _generator(self, images: Tensor) -> torch.Generator:
        """A new one for each pass: nothing is shared between threads, or inherited by a forked process."""
        generator = torch.Generator(images.device)
        if self._stream or images.device.type != "cpu":
            return generator.manual_seed((self._stream or random.SystemRandom()).getrandbits(63))
        # A CPU generator keeps 32 bits of a seed, few enough to try them all. So its whole state is filled.
        state = generator.get_state()
        state[_TWISTER_WORDS] = _as_tensor(secrets.token_bytes(len(state[_TWISTER_WORDS])))
        return generator.set_state(state)

    def _fixed_draws(self, base: nn.Module, images: Tensor, member: int) -> list[Draw]:
        generator = torch.Generator().manual_seed(self._fixed[member])  # on the CPU, to be the same on every device
        return self._sampler.sample(base, images, 1, generator)

    def _exported_logits(self, images: Tensor) -> Tensor:
        """(members, N, classes), with the draws as constants, and no step that depends on N."""
        if not self._fixed:
            raise InputError(_EXPORT_FROZEN)
        members = self._real.untraced(
            lambda base, blank: [self._fixed_draws(base, blank, member) for member in range(self.members)], images
        )
        return torch.stack([self._sampler.run(self.base, images.clone(), draws) for draws in members]).float()


def stored_settings(described: Mapping[str, Any], sources: Sequence[Source]) -> EnsembleSettings:
    """The checked settings that `RandomEnsemble.settings` gave, with a user's sources taken from `sources`."""
    plain = {"source": restore(described.get("sources", []), sources) or None} | dict(described)
    plain.pop("sources", None)
    return EnsembleSettings.parse(plain, "defense")


def _note_new_tensors(defended: RandomEnsemble, _: object) -> None:
    """`load_state_dict(assign=True)` replaces them."""
    defended._real = RealNetwork(defended.base)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without DataParallel and torch.compile around it, which would keep draws from its layers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
