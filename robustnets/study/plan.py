"""Which steps each verb needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import nn

from robustnets.defense.bagged import Bagged
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.distribution.laws import Laws
from robustnets.errors import InputError
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.records import checkpoint_name
from robustnets.study.defenses import committee_step, ensemble_step, retraining_step, tuning_step
from robustnets.study.files import for_each_file
from robustnets.study.keys import keyed
from robustnets.study.laws import bootstrap_step, comparison_step, laws_step, variance_step
from robustnets.study.replicates import replicate_step
from robustnets.study.steps import Given, Step, with_inputs
from robustnets.study.verdicts import under_every_threat, verdict_step
from robustnets.study.workspace import Network, Workspace
from robustnets.tuning.search import candidates_for
from robustnets.tuning.settings import TuningSettings


def steps_for(space: Workspace) -> list[Step[Any]]:
    """A job's steps, in the order to run them. All that can be found wrong without running them is refused here."""
    verb, files = space.job.verb, space.settings.checkpoint
    _ = space.device
    if verb in ("evaluate", "table") and isinstance(files, list) and (files[1:] or space.job.other_models):
        made: dict[str, Step[Any]] = {}
        return with_inputs(for_each_file(space.job, lambda own: _Planner(own, made).evaluate()))
    planner = _Planner(space, {})
    parts = {"train": planner.train, "fit": planner.fit, "defend": planner.defend, "evaluate": planner.evaluate}
    chosen = {"study": ["train", "fit", "evaluate"], "table": ["evaluate"] * bool(files), "report": []}.get(
        verb, [verb]
    )
    return with_inputs(step for part in chosen for step in parts[part]())


class _Planner:
    def __init__(self, space: Workspace, steps: dict[str, Step[Any]]) -> None:
        self.space, self.settings, self._steps = space, space.settings, steps

    def train(self) -> Sequence[Step[Any]]:
        kinds, index = self.settings.replicates.kinds, self.settings.replicates.index
        if index is not None:
            return [self._replicate(kind, index) for kind in kinds]
        return [step for kind in kinds for step in self._group(kind)]

    def fit(self) -> Sequence[Step[Any]]:
        settings, space = self.settings, self.space
        steps: list[Step[Any]]
        if settings.checkpoint:
            files = {"checkpoints": space.checkpoints, "others": [space.given(one, True) for one in settings.against]}
            steps = [self._laws(name, group, settings.law.scope) for name, group in files.items() if group]
            if len(space.checkpoints) > 1:
                steps.append(bootstrap_step(space, self._lineage, "checkpoints", space.checkpoints))
            return steps + ([comparison_step(space, self._lineage, files)] if settings.against else [])
        kinds = dict.fromkeys(settings.replicates.kinds)
        steps = [self._laws(kind, self._group(kind), "layer") for kind in kinds]
        if settings.law.scope != "layer":
            steps.append(self._defense_laws())
        *others, control = sorted(kinds, key=lambda kind: kind == "seed")
        for kind in others:
            steps.append(comparison_step(space, self._lineage, {name: self._group(name) for name in (kind, control)}))
        if "crossed" in kinds and settings.replicates.count > 1:
            steps.append(variance_step(space, self._lineage, self._group("crossed")))
        for kind in kinds if settings.replicates.count > 1 else ():
            if kind != "seed":
                seeds = self._group("seed") if "seed" in kinds and kind in ("bootstrap", "bayesian") else []
                steps.append(bootstrap_step(space, self._lineage, kind, self._group(kind), seeds))
        return steps

    def defend(self) -> Sequence[Step[nn.Module]]:
        space, base = self.space, self._base
        defense = self.settings.defense.but(mirror=self.settings.defense.mirror and space.data.mirror)
        if defense.name == "none":
            raise InputError("defense=none leaves nothing to build; leave it out, or choose plain, tuned or hardened")
        if defense.name == "replicates":
            others = [index for index in range(defense.members) if index != defense.base][: defense.members - 1]
            networks = [self._retrained(self._replicate("seed", index), defense) for index in (defense.base, *others)]
            return [committee_step(space, self._lineage, defense, networks)]
        network = space.build(0) if isinstance(base, Step) else base.load()
        if isinstance(network, RandomEnsemble | Bagged):
            raise InputError(f"{base.path} is a defense already; give its base as the checkpoint")
        convolutions = sum(parameter.ndim > 2 for parameter in network.parameters())
        if defense.deepest > convolutions:
            raise InputError(
                f"defense.layers={defense.layers}: the model has {convolutions} convolutions, and the defense changes "
                "only those; choose among them"
            )
        candidates = candidates_for(defense, network, space.data) if defense.name == "tuned" else [defense]
        laws = self._defense_laws() if any(candidate.needs_laws for candidate in candidates) else None
        lineage = laws.settings if laws else self._lineage
        if defense.name != "tuned":
            return [ensemble_step(space, lineage, defense, self._retrained(base, defense), laws)]
        undefended = defense.control(replicate=isinstance(base, Step))
        control = self._retrained(base, undefended)
        tried = [(one, self._retrained(base, one) if one.epochs else control) for one in candidates]
        return [tuning_step(space, lineage, defense, [(undefended, control), *tried], laws)]

    def evaluate(self) -> Sequence[Step[Any]]:
        defense, surrogate = self.settings.defense, self._surrogate()
        base = self._retrained(self._base, defense.control(replicate=isinstance(self._base, Step)))
        own: dict[str, Any] = {"name": "none"}
        if isinstance(base, Step):
            own |= {"base": defense.base} | defense.training
        elif isinstance(model := base.load(), RandomEnsemble):
            own = {"name": "saved", **model.settings}
            if defense.given_sources:  # they only serve to load it
                own["source"] = keyed("defense", defense)["source"]
        built = self.defend() if defense.name != "none" and "source" not in own else []
        steps: list[Step[Any]] = []
        for attack in self.settings.attack.each_ball:
            verdicts = [verdict_step(self.space, attack, self._lineage | {"defense": own}, base, surrogate)]
            verdicts += [
                verdict_step(self.space, attack, one.settings, one, surrogate, verdicts[0][0]) for one in built
            ]
            steps += self._to_make(verdicts)
        return steps

    def _to_make(self, verdicts: Sequence[tuple[Step[Any], Sequence[Step[Any]]]]) -> Sequence[Step[Any]]:
        """Of a base's verdict and its defense's, each with its parts: the wholes, or the one part that is asked for."""
        wholes, part = [whole for whole, _ in verdicts], self.settings.attack.part
        if self.settings.attack.threats is None and not all(whole.done for whole in wholes):
            wider = under_every_threat(wholes)  # a study has run these attacks already, and the query attacks too
            if all(step.done for step in wider):
                return wider
        return [whole if part is None or not parts or whole.done else parts[part] for whole, parts in verdicts]

    def _once(self, step: Step[Any]) -> Step[Any]:
        """A step that two others need is the same object in both."""
        return self._steps.setdefault(step.identity, step)

    def _replicate(self, kind: str, index: int) -> Step[nn.Module]:
        return self._once(replicate_step(self.space, kind, index))

    def _group(self, kind: str) -> list[Step[nn.Module]]:
        count = self.settings.replicates.count
        return [self._replicate(kind, index) for index in range(count * count if kind == "crossed" else count)]

    def _retrained(self, base: Network, defense: TuningSettings) -> Network:
        if not defense.epochs:
            return base
        laws = self._defense_laws() if defense.needs_laws else None
        return self._once(retraining_step(self.space, self._lineage, base, laws, defense))

    def _laws(self, source: str, group: Sequence[Network], scope: str, reference: Network | None = None) -> Step[Laws]:
        return self._once(laws_step(self.space, self._lineage, source, group, scope, reference))

    def _defense_laws(self) -> Step[Laws]:
        law = self.settings.law
        reference = None if law.scope == "layer" else self._base
        if isinstance(law.source, list):
            return self._laws("checkpoints", list(map(self.space.given, law.source)), law.scope, reference)
        group: Sequence[Network] = [self._base] if law.source == "base" else self._group(law.source)
        return self._laws(law.source, group, law.scope, reference)

    @property
    def _base(self) -> Network:
        if self.settings.checkpoint:
            if len(files := self.space.checkpoints) > 1:
                raise InputError(f"checkpoint names {len(files)} files, and a defense is built on one; name that one")
            return files[0]
        base, count = self.settings.defense.base, self.settings.replicates.count
        if base >= count:
            raise InputError(f"defense.base={base}: with replicates.count={count}, choose from 0 to {count - 1}")
        return self._replicate("seed", base)

    def _surrogate(self) -> Network | None:
        """An independently trained network: another seed replicate, or failing that a bootstrap one."""
        settings = self.settings
        if "transfer" not in (settings.attack.threats or ["transfer"]):
            return None
        if settings.attack.surrogate or settings.checkpoint:
            return next(map(self.space.given, settings.attack.surrogate), None)
        if settings.replicates.count == 1 or settings.defense.name == "replicates":
            return self._replicate("bootstrap", 0)
        return self._replicate("seed", 0 if settings.defense.base else 1)

    @cached_property
    def _lineage(self) -> dict[str, Any]:
        """The settings behind the networks, which every later result carries on."""
        if not self.settings.checkpoint:
            return self.space.training_settings
        files: list[Given[nn.Module]] = self.space.checkpoints
        key = self.settings.checkpoint_key
        record = read_checkpoint(files[0].path, key)[0] if files[0].path else None
        lineage = {name: record.settings[name] for name in ("model", "recipe") if record and name in record.settings}
        if self.space.job.own_model is not None:  # laws depend on the tensors alone, and need no data to run it on
            lineage["model"] = self.space.model_settings(files[0].load, run=self.space.job.verb != "fit")
        lineage.setdefault("model", {"name": "checkpoint"})
        return lineage | {"checkpoint": checkpoint_name([file.digest for file in files], key)}
