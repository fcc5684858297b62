"""Each setting is changed in turn, and the key of the verdict changes unless the verdict cannot."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch
from PIL import Image
from toys import OwnNet

import robustnets as rn
from robustnets.cli.reference import declared
from robustnets.study.job import job_from_values
from robustnets.study.running import Plan
from robustnets.training.objectives.pgd import PGD


@dataclass(frozen=True)
class Still:
    def __call__(self, model, images, labels, eps, norm):
        return images


USUAL = {"data.name": "digits", "model.width": 0.125, "attack.images": 2, "attack.clean_images": 8, "defense.epochs": 1}
TUNED = {"defense.name": "tuned", "defense.fraction": 0}
FOLDER = {"data.name": "folder", "data.root": "photos"}
SPLITS = FOLDER | {"data.train_folder": "train", "data.test_folder": "test"}
OWN = {"model._target_": "toys.OwnNet", "model.width": None, "normalize.mean": 0.5, "normalize.std": 0.5}
ANY_SHAPE = SPLITS | {"model._target_": "test_keys.any_shape", "model.width": None}
FILE = OWN | {"checkpoint": "a.pt", "checkpoint_key": "model"}
START = OWN | {"recipe.start": "a.pt", "recipe.start_key": "model"}

CANNOT_MATTER = {
    "out": "elsewhere",
    "device": "cpu",
    "compile": True,
    "fused": True,
    "dry_run": True,
    "replicates.workers": 2,
    "attack.save": True,
    "attack.examples": False,
    "attack.part": 0,
    "table.names": ["ours"],
    "table.baseline": "ours",
    "table.seeds": "none",
    "table.intervals": False,
    "table.decimals": 2,
    "table.file": "other",
    "logger.name": "wandb",
    "logger.project": "other",
    "logger.group": "other",
    "logger.mode": "offline",
}
# Any other setting takes the first value of its type that is allowed. These need a value, or a case that they affect.
CASES = {
    "checkpoint": (FILE, "b.pt"),
    "checkpoint_key": (FILE, "model_ema"),
    "against": (FILE | {"verb": "fit"}, "b.pt"),
    "data.name": (SPLITS | {"data.train_folder": None, "data.test_folder": None}, "digits"),
    "data.root": (SPLITS, "others"),
    "data.size": (ANY_SHAPE, 16),
    "data.channels": (ANY_SHAPE, 1),
    "data.mirror": (SPLITS, False),
    "data.train_folder": (SPLITS, "more"),
    "data.test_folder": (SPLITS, "more"),
    "data.classes": (SPLITS, ["dog", "cat"]),
    "data.white": (SPLITS | {"data.white": 4095}, 8000),
    "data.train_images": ({}, 500),
    "model.name": ({}, "vgg16"),
    "model.depth": ({"model.name": "wide_resnet", "model.depth": 10}, 16),
    "model.widen": ({"model.name": "wide_resnet", "model.depth": 10}, 2),
    "normalize.mean": (OWN, 0.4),
    "normalize.std": (OWN, 0.4),
    "recipe.name": ({}, "mine"),
    "recipe.awp": ({"recipe.adversary": "pgd", "recipe.eps": 0.1}, 0.01),
    "recipe.clean_share": ({"recipe.adversary": "pgd", "recipe.eps": 0.1}, 0.5),
    "recipe.gce": ({"recipe.adversary": "pgd", "recipe.eps": 0.1}, 0.5),
    "recipe.adversary": ({"recipe.eps": 0.1}, "pgd"),
    "recipe.objective": ({"recipe.objective": PGD(0.1, 2)}, PGD(0.1, 3)),
    "recipe.milestones": ({"recipe.schedule": "step"}, [0.3]),
    "recipe.start": (START, "b.pt"),
    "recipe.start_key": (START, "model_ema"),
    "recipe.extra_data": (SPLITS | {"recipe.extra_data": "more.npz"}, "most.npz"),
    "recipe.extra_share": (SPLITS | {"recipe.extra_data": "more.npz"}, 0.7),
    "replicates.kinds": ({"verb": "train"}, ["bayesian"]),
    "replicates.index": ({"verb": "train"}, 7),
    "replicates.share": ({"law.source": "subsample"}, 0.5),
    "law.source": ({}, "seed"),
    "defense.name": ({}, "hardened"),
    "defense.source": ({"defense.source": rn.Shift(1)}, rn.Shift(2)),
    "defense.mirror": (SPLITS, True),
    "defense.search": (TUNED, "views"),
    "defense.budget": (TUNED, 0.02),
    "defense.images": (TUNED, 7),
    "defense.clean_images": (TUNED, 7),
    "attack.names": ({}, ["pgd"]),
    "attack.method": ({}, Still()),
    "attack.approximation": ({}, OwnNet()),
    "attack.threats": ({}, ["whitebox"]),
    "attack.surrogate": (FILE, "b.pt"),
}


def any_shape():
    return torch.nn.Sequential(torch.nn.LazyConv2d(2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    """Gives the key of a job's last step, which stands for the keys of all that it is made from."""
    folder, generator = tmp_path_factory.mktemp("keys"), torch.Generator().manual_seed(0)
    for split in ("photos/train", "photos/test", "photos/more", "others/train", "others/test"):
        for number in range(24):
            file = folder / split / ("cat", "dog")[number % 2] / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(torch.randint(4096, (8, 8), generator=generator).numpy().astype("uint16")).save(file)
    for name in ("a.pt", "b.pt"):
        torch.save({"model": OwnNet().state_dict(), "model_ema": OwnNet().state_dict()}, folder / name)
    for label, name in enumerate(("more.npz", "most.npz")):
        np.savez(folder / name, image=np.zeros((1, 32, 32, 3), "uint8"), label=[label])

    def of(words):
        words = {"data.white": 4095} | words if words.get("data.name") == "folder" else words | {"data.white": None}
        words, values = {name: value for name, value in (USUAL | words).items() if value is not None}, {}
        verb = words.pop("verb", "evaluate")
        for name, value in words.items():
            group, _, setting = name.rpartition(".")
            (values.setdefault(group, {}) if group else values)[setting] = value
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            return Plan(job_from_values(verb, values, words)).steps[-1].identity

    usual = cache(lambda: of({}))
    return lambda words: of(words) if words else usual()


def choices_in(annotation):
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [one for part in parts for one in choices_in(part)]


@pytest.mark.parametrize(("name", "field"), list(declared()), ids=lambda value: value if isinstance(value, str) else "")
def test_a_changed_setting_changes_the_key_unless_the_result_cannot_change(key, name, field):
    if name in CANNOT_MATTER:
        assert key({name: CANNOT_MATTER[name]}) == key({})
        return
    if name in CASES:
        case, value = CASES[name]
        assert key(case | {name: value}) != key(case)
        return
    now = USUAL.get(name, field.default)
    flag = bool in (field.annotation, *get_args(field.annotation))
    for value in choices_in(field.annotation) or ([not now] if flag else [0.25, 2, 4]):
        if value != now:
            try:
                changed = key({name: value})
            except rn.InputError:
                continue
            assert changed != key({})
            return
    pytest.fail(f"give {name} an entry in CASES or CANNOT_MATTER")
