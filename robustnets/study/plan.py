"""Which steps each verb needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from robustnets.defense.committee import Committee
from robustnets.defense.ensemble import RandomEnsemble
from robustnets.distribution.fitting import families_for
from robustnets.errors import InputError, require_choice
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.records import content_hash
from robustnets.study.defenses import committee_step, defense_step
from robustnets.study.laws import comparison_step, laws_step, variance_step
from robustnets.study.replicates import replicate_step, training_settings
from robustnets.study.retraining import retraining_step
from robustnets.study.searches import SEARCHES
from robustnets.study.settings import BUILT_IN, DefenseSettings
from robustnets.study.steps import Given, Step, with_inputs
from robustnets.study.tuning import tuning_step
from robustnets.study.verdicts import verdict_step
from robustnets.study.workspace import Workspace, given_checkpoint


class Plan:
    """The steps of one run. A step that two others need is the same object in both."""

    def __init__(self, space: Workspace) -> None:
        self.space, self.settings = space, space.settings
        self._replicates: dict[tuple[str, int], Step] = {}
        self._laws: dict[tuple[str, str], Step] = {}
        self._retrainings: dict[str, Step] = {}

    def steps(self, verb: str) -> list[Step]:
        """In the order to run them. Everything that can be found wrong without running them is refused here."""
        settings = self.settings
        require_choice("law.family", settings.law.family, families_for(settings.law.scope))
        if settings.replicates.index is not None and verb != "train":
            raise InputError(f"replicates.index is for train; {verb} needs all the replicates")
        if settings.checkpoint and verb in ("train", "study"):
            raise InputError(f"{verb} trains its own replicates; checkpoint is for fit, defend and evaluate")
        if settings.against and not (verb == "fit" and settings.checkpoint):
            raise InputError("against is for fit: it names the files that those of checkpoint are compared with")
        parts = {"train": [self._train], "fit": [self._fit], "defend": [self._defend], "evaluate": [self._evaluate]}
        chosen = [self._train, self._fit, self._evaluate] if verb == "study" else parts[verb]
        steps = with_inputs(step for part in chosen for step in part())
        _ = self.space.device
        if any(step.kind == "replicate" and not step.done for step in steps):
            self.space.check(self.space.build(0))
        return steps

    def _train(self) -> list[Step]:
        index = self.settings.replicates.index
        kinds = self.settings.replicates.kinds
        return [
            step for kind in kinds for step in (self._group(kind) if index is None else [self._replicate(kind, index)])
        ]

    def _fit(self) -> list[Step]:
        settings = self.settings
        if settings.checkpoint:
            files = {"checkpoints": self._checkpoints, "others": list(map(given_checkpoint, settings.against))}
            groups = {name: group for name, group in files.items() if group}
            steps = [self._laws_of(name, group, settings.law.scope, None) for name, group in groups.items()]
            return steps + ([comparison_step(self.space, self._lineage, dict(groups))] if settings.against else [])
        kinds = dict.fromkeys(settings.replicates.kinds)
        steps = [self._laws_of(kind, self._group(kind), "layer", None) for kind in kinds]
        if settings.law.scope != "layer":
            steps.append(self._defense_laws())
        *others, control = sorted(kinds, key=lambda kind: kind == "seed")
        for kind in others:
            steps.append(
                comparison_step(self.space, self._lineage, {name: self._group(name) for name in (kind, control)})
            )
        if "crossed" in kinds and settings.replicates.count > 1:
            steps.append(variance_step(self.space, self._lineage, self._group("crossed")))
        return steps

    def _defend(self) -> list[Step]:
        defense, base = self.settings.defense, self._base
        if defense.name == "none":
            raise InputError("defense=none leaves nothing to build")
        if defense.name == "replicates":
            others = [index for index in range(defense.members) if index != defense.base][: defense.members - 1]
            networks = [self._retrained(self._replicate("seed", index), defense) for index in (defense.base, *others)]
            return [committee_step(self.space, self._lineage, networks)]
        network = self.space.build(0) if isinstance(base, Step) else self.space.load(base.path)
        if isinstance(network, RandomEnsemble | Committee):
            raise InputError(f"{base.path} is a defense already; give its base as the checkpoint")
        convolutions = sum(parameter.ndim > 2 for parameter in network.parameters())
        candidates = self._candidates(convolutions) if defense.name == "tuned" else [defense]
        for candidate in candidates:
            if candidate.deepest > convolutions:
                raise InputError(f"defense.layers={defense.layers}: the model has {convolutions} convolutions")
        laws = self._defense_laws() if any(candidate.fraction for candidate in candidates) else None
        lineage = laws.settings if laws else self._lineage
        if defense.name != "tuned":
            return [defense_step(self.space, lineage, self._retrained(base, defense), laws)]
        trained = {one: self._retrained(base, one) if one.epochs else self._control for one in candidates}
        return [tuning_step(self.space, lineage, self._control, laws, trained)]

    def _candidates(self, convolutions: int) -> list[DefenseSettings]:
        """Those of the search that this network and this data allow."""
        search = SEARCHES[self.settings.defense.search]
        candidates = [self.space.allowed(self.settings.defense.but(**changes)) for changes in search]
        return [one for one in candidates if one.layers == self.settings.defense.layers or one.deepest <= convolutions]

    def _retrained(self, base: Step | Given, defense: DefenseSettings) -> Step | Given:
        if not defense.epochs:
            return base
        step = retraining_step(
            self.space, self._lineage, base, self._defense_laws() if defense.fraction else None, defense
        )
        return self._retrainings.setdefault(step.identity, step)

    @property
    def _control(self) -> Step | Given:
        """The undefended network that a defense is measured against: trained as long and in the same way, without
        draws. A user's own is left as it is, unless an adversary is asked for."""
        defense = self.settings.defense
        if isinstance(self._base, Given) and not defense.adversary:
            return self._base
        return self._retrained(self._base, defense.but(fraction=0, weight_noise=0, input_noise=0))

    def _evaluate(self) -> list[Step]:
        base, surrogate, defense = self._control, self._surrogate(), self.settings.defense
        own: dict[str, Any] = {"name": "none"}
        if isinstance(base, Given):
            model = self.space.load(base.path)
            self.space.check(model)
            own = {"name": "saved", **model.settings} if isinstance(model, RandomEnsemble) else own
        else:
            own |= {"base": defense.base} | defense.training
        undefended = verdict_step(self.space, self._lineage | {"defense": own}, base, surrogate)
        if defense.name == "none":
            return [undefended]
        (built,) = self._defend()
        return [undefended, verdict_step(self.space, built.settings, built, surrogate, undefended)]

    def _replicate(self, kind: str, index: int) -> Step:
        if (kind, index) not in self._replicates:
            self._replicates[kind, index] = replicate_step(self.space, kind, index)
        return self._replicates[kind, index]

    def _group(self, kind: str) -> list[Step]:
        count = self.settings.replicates.count
        return [self._replicate(kind, index) for index in range(count * count if kind == "crossed" else count)]

    def _laws_of(self, source: str, group: Sequence[Step | Given], scope: str, reference: Step | Given | None) -> Step:
        if (source, scope) not in self._laws:
            self._laws[source, scope] = laws_step(self.space, self._lineage, source, group, scope, reference)
        return self._laws[source, scope]

    def _defense_laws(self) -> Step:
        law = self.settings.law
        reference = None if law.scope == "layer" else self._base
        if isinstance(law.source, list):
            return self._laws_of("checkpoints", list(map(given_checkpoint, law.source)), law.scope, reference)
        return self._laws_of(
            law.source, [self._base] if law.source == "base" else self._group(law.source), law.scope, reference
        )

    @cached_property
    def _checkpoints(self) -> list[Given]:
        if self.settings.checkpoint == BUILT_IN:
            return [Given(content_hash(None, self.space.build(0).state_dict()))]
        return [given_checkpoint(path) for path in self.settings.checkpoint if not isinstance(path, str)]

    @property
    def _base(self) -> Step | Given:
        if self.settings.checkpoint:
            if len(self._checkpoints) > 1:
                raise InputError(
                    f"checkpoint names {len(self._checkpoints)} files; name one, or sweep over them with -m"
                )
            return self._checkpoints[0]
        base, count = self.settings.defense.base, self.settings.replicates.count
        if base >= count:
            raise InputError(f"defense.base={base}: with replicates.count={count}, choose from 0 to {count - 1}")
        return self._replicate("seed", base)

    def _surrogate(self) -> Step | Given | None:
        """An independently trained network: another seed replicate, or failing that a bootstrap one."""
        settings = self.settings
        if "transfer" not in settings.attack.threats:
            return None
        if settings.attack.surrogate or settings.checkpoint:
            return next(map(given_checkpoint, settings.attack.surrogate), None)
        if settings.replicates.count == 1 or settings.defense.name == "replicates":
            return self._replicate("bootstrap", 0)
        return self._replicate("seed", 0 if settings.defense.base else 1)

    @cached_property
    def _lineage(self) -> dict[str, Any]:
        """The settings behind the networks, which every later result carries on."""
        if not self.settings.checkpoint:
            return training_settings(self.space)
        path = self._checkpoints[0].path
        record = read_checkpoint(path)[0] if path else None
        lineage = {
            key: value for key, value in (record.settings if record else {}).items() if key in ("model", "recipe")
        }
        if self.space.factory:
            lineage["model"] = self.space.described(lambda: self.space.load(path, "cpu"))
        lineage.setdefault("model", {"name": "checkpoint"})
        return lineage | {"checkpoint": content_hash([given.digest for given in self._checkpoints])[:8]}
