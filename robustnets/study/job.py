"""From a user's words to a checked job. The command line and Python both end here, so the same words mean the same."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from robustnets.attacks.table import ALIASES, ATTACKS, resolve
from robustnets.composition import TARGET, Target, compose, preset_names, register, values_of
from robustnets.errors import InputError, require_choice
from robustnets.evaluation.request import THREATS
from robustnets.models.settings import TORCHVISION, require_model
from robustnets.quantities import Checked
from robustnets.study.settings import BUILT_IN, Settings
from robustnets.training.recipes import Recipe
from robustnets.training.settings import with_implied

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch import nn

    from robustnets.data.dataset import Dataset

VERBS = {
    "train": "train replicates",
    "fit": "fit laws, and compare bootstrap with seed replicates",
    "defend": "build or tune a random ensemble, and save it for use",
    "evaluate": "attack it, or any checkpoint=FILE, and give the verdict",
    "table": "judge several checkpoints at several eps, and write a paper's table",
    "study": "all of these, ending in one HTML report",
    "report": "gather whatever is finished under out into tables and that report",
}
OBJECTS = {
    "recipe": {"objective", "optimizer", "extra_data"},
    "defense": {"source"},
    "attack": {"method", "approximation"},
}
"""In each group, the settings that take a user's object."""
_ASK_FOR_VALIDATION = {"recipe.validation", "recipe.keep"}


@dataclass(frozen=True)
class Job:
    """One run of a verb."""

    verb: str
    settings: Settings
    own_model: "Callable[[], nn.Module] | None" = None
    """A user's, in place of `settings.model`."""
    own_data: "Dataset | Callable[[], Dataset] | None" = None
    """A user's, in place of `settings.data`."""
    progress: bool = True
    targets: Mapping[str, Any] = field(default_factory=dict)
    """By setting, each target with its arguments as it was written."""
    other_models: "Sequence[Callable[[], nn.Module]]" = ()
    """Beside `own_model`, where the checkpoints are of several classes. Each file gets the one that it fits."""

    def __post_init__(self) -> None:
        settings, verb = self.settings, self.verb
        if self.own_model is None and (settings.normalize.mean or settings.checkpoint == BUILT_IN):
            what = "normalize" if settings.normalize.mean else "checkpoint=self"
            raise InputError(
                f"{what} is for a network given by model._target_; ours normalise and load by themselves. Name your "
                f"class with model._target_=my_nets.Net, or leave {what} out"
            )
        if self.other_models and (verb not in ("evaluate", "table") or settings.checkpoint in ([], BUILT_IN)):
            raise InputError(
                f"model.{TARGET} names several classes, which is for judging files of checkpoint; to run {verb} for "
                "each class, add -m"
            )
        if settings.data.name == "folder" and settings.data.root is None:
            raise InputError("data.root must be set: it is the folder of your images")
        if settings.replicates.index is not None and verb not in ("train", "report"):
            raise InputError(f"replicates.index is for train; {verb} needs all the replicates, so leave it out")
        if settings.attack.part is not None and verb not in ("evaluate", "table", "report"):
            raise InputError(f"attack.part is for evaluate; {verb} needs all the parts, so leave it out")
        if settings.checkpoint and verb in ("train", "study"):
            raise InputError(f"{verb} trains its own replicates; to start them from a file, set only recipe.start=FILE")
        if settings.against and not (verb == "fit" and settings.checkpoint):
            raise InputError("against is for fit: it names the files that those of checkpoint are compared with")

    def on_device(self, device: str) -> "Job":
        return replace(self, settings=self.settings.model_copy(update={"device": device}))


def composed(overrides: list[str]) -> "DictConfig":
    """conf/config.yaml over the declared defaults, with these overrides."""
    register("robustnets_defaults", Settings.defaults())
    for override in overrides:
        group, _, name = (part.strip("'\"") for part in override.partition("="))
        if group == "attack" and name not in preset_names(group):  # every attack's name is a preset
            resolve(name, "linf")
            require_choice(group, name, [*preset_names(group), *ATTACKS, *ALIASES])
            register(name, {"names": [name]}, group)
        elif group == "model" and name not in preset_names(group):  # and so is that of each of torchvision's models
            require_model(name, preset_names(group))
            register(name, {"name": name}, group)
        elif preset_names(group) and (name != "null" or group not in ("experiment", "launcher")):
            require_choice(group, name, preset_names(group))
    return compose("config", overrides)


def dotted(words: Mapping[Any, Any], group: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings by their dotted names. A preset is chosen by `model: vgg16`, or by `name` inside it."""
    for key, value in words.items():
        name = f"{group}{str(key).strip()}"
        owner = name.removesuffix(".name")
        if isinstance(value, Mapping | Checked) and not group and "." not in name:
            yield from dotted(dict(value), f"{name}.")
        elif isinstance(value, str) and preset_names(name):
            yield name, value.strip()
        elif isinstance(value, str) and _names_a_preset(words, owner, value.strip()):
            yield owner, value.strip()
        elif value is not None or not preset_names(name):  # a group with nothing under it changes nothing
            yield name, value


def job_from_keywords(verb: str, keywords: Mapping[str, Any], progress: bool) -> Job:
    """Python's way in. Hydra composes the presets; the other values need not be text, and are laid over them."""
    require_choice("verb", verb, VERBS)
    words = dict(dotted(_with_whole_recipe(keywords)))
    own = {group: words.pop(group) for group in ("model", "data") if not isinstance(words.get(group, ""), str)}
    presets = {group: name for group, name in words.items() if preset_names(group)}
    values = copy.deepcopy(_preset_values(*(f"{group}={name}" for group, name in presets.items())))
    for name, value in words.items():
        if name not in presets:
            *groups, last = name.split(".")
            node = values
            for group in groups:
                if not isinstance(node.get(group), dict):
                    node[group] = {}
                node = node[group]
            node[last] = value
    return job_from_values(verb, values, words.keys(), own, progress)


def _with_whole_recipe(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """A `Recipe` takes the changes beside it itself, as it alone knows which of its fields should follow them."""
    if not isinstance(recipe := keywords.get("recipe"), Recipe):
        return keywords
    plain = {name: value for name, value in keywords.items() if not isinstance(value, Mapping)}
    changes = {
        name.removeprefix("recipe."): value for name, value in plain.items() if name.rpartition(".")[0] == "recipe"
    }
    return {**keywords, "recipe": Recipe.of(recipe, **changes)}


def job_from_values(
    verb: str, values: dict[str, Any], given: Collection[str], own: Mapping[str, Any] = {}, progress: bool = True
) -> Job:
    """`given` are the dotted names that the user set. `own` holds their model or data, if they are objects."""
    chosen, own, targets = _chosen(values, given), dict(own), {}
    _suit_the_verb(chosen, verb, given)
    for group, kept in (("model", set[str]()), ("data", {"train_images"})):
        if chosen[group].get(TARGET, "") is None:
            raise InputError(f"{group}.{TARGET} must be set: it names your class or function, as in my_file.MyName")
        if TARGET in chosen[group] or group in own:
            # A preset's values were meant for ours; what the user set is an argument of theirs.
            unmeant = {key for key in Settings.defaults()[group] if f"{group}.{key}" not in given}
            theirs = {key: value for key, value in chosen[group].items() if key not in unmeant | kept}
            if group in own and theirs:
                raise InputError(f"{group}.{next(iter(theirs))} is for ours; give your own {group} its arguments")
            own.setdefault(group, Target(group, theirs))
            chosen[group] = {key: value for key, value in chosen[group].items() if key in kept}
            targets[group] = theirs | chosen[group]
    for group, setting in ((group, setting) for group, settings in OBJECTS.items() for setting in settings):
        if isinstance(written := chosen[group].get(setting), dict | list):
            targets[f"{group}.{setting}"] = written
            chosen[group][setting] = _made(written, f"{group}.{setting}")
    in_recipe = {name.split(".")[1] for name in given if name.startswith("recipe.")}
    chosen["recipe"] = with_implied(chosen["recipe"], in_recipe)
    model, *others = _each_model(own.get("model"))
    return Job(verb, Settings.parse(chosen), model, own.get("data"), progress, targets, others)


def _each_model(own: Any) -> list[Any]:
    if isinstance(own, Target) and isinstance(names := own.config[TARGET], list):
        own = [Target(own.setting, {**own.config, TARGET: name}) for name in dict.fromkeys(map(str, names))]
    if own == []:
        raise InputError(f"model.{TARGET} is an empty list; name your class or function, as in my_file.MyName")
    return own if isinstance(own, list) else [own]


def _chosen(values: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """What the user and the presets chose. The rest is left to the settings' own defaults."""
    defaults, chosen = Settings.defaults(), dict(values)
    for group, usual in defaults.items():
        if isinstance(usual, dict):
            if not isinstance(values.get(group, {}), dict):
                raise InputError(f"{group} takes a preset's name, or settings such as {group}.{list(usual)[-1]}")
            chosen[group] = {
                key: value
                for key, value in values.get(group, {}).items()
                if f"{group}.{key}" in given or key not in usual or value != usual[key]
            }
    if chosen["model"].get("name") in TORCHVISION and "model.width" not in given:
        chosen["model"].pop("width", None)  # an experiment's was meant for ours
    return chosen


def _suit_the_verb(chosen: dict[str, Any], verb: str, given: Collection[str]) -> None:
    """Each default that depends on the verb."""
    recipe = chosen["recipe"]
    if verb == "train" and chosen.get("checkpoint") not in (None, BUILT_IN) and recipe.get("start") is None:
        key = chosen.pop("checkpoint_key", None)
        recipe |= {"start": chosen.pop("checkpoint"), "start_key": recipe.get("start_key", key)}
    if verb in ("fit", "study") and recipe.get("validation") == "auto" and not _ASK_FOR_VALIDATION & set(given):
        del recipe["validation"]  # kinds of replicate are comparable only on all their data, and at the same epoch
    if verb == "study":  # its report gives the figure under each
        chosen["attack"]["threats"] = chosen["attack"].get("threats") or THREATS
    # A checkpoint is judged as it is, and defended with laws of its own weights, unless the user says otherwise.
    if verb in ("defend", "evaluate", "table") and chosen.get("checkpoint") is not None:
        if verb != "defend" and not {name.partition(".")[0] for name in given} & {"defense", "law"}:
            chosen["defense"] = {"name": "none"}
        elif "law.source" not in given:
            chosen["law"]["source"] = "base"


@cache  # Hydra takes tens of milliseconds, which a short training would notice
def _preset_values(*presets: str) -> dict[str, Any]:
    config = composed(list(presets))
    if config.hydra.mode or any(preset.startswith("launcher=") for preset in presets):
        raise InputError("sweeps and launchers are for the command line; in Python, write a loop")
    return values_of(config)


def _names_a_preset(words: Mapping[Any, Any], group: str, name: str) -> bool:
    """Otherwise `name` is a label, or an argument of the group's target. Every attack's name is a preset."""
    has_target = TARGET in words or f"{group}.{TARGET}" in words
    return group == "attack" or (name in preset_names(group) and not has_target)


def _made(value: Any, setting: str) -> Any:
    """With each target replaced by its object."""
    if isinstance(value, list):
        return [_made(item, setting) for item in value]
    if isinstance(value, dict) and TARGET not in value:
        raise InputError(f"{setting}.{TARGET} must be set: it names your class or function")
    if not isinstance(value, dict):
        return value
    target = Target(setting, value)
    return partial(target.func, **target.keywords) if setting == "recipe.optimizer" else target.made()
