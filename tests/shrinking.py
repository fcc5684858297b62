"""Makes the manual's long commands short enough for a test, and supplies the files that they expect of the reader."""

import glob
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image

import robustnets as rn
from robustnets.cli.overrides import key_of

LEFT_OUT = ("experiment", "launcher", "hydra", "device", "devices", "compile", "precision", "logger")
"""These choose hardware, a service or a whole sweep. They have tests of their own."""
OUR_MODEL = {"model": "cnn", "model.width": 0.25, "model.depth": "null", "model.widen": "null"}
BUDGET = {
    "recipe.epochs": 1,
    "recipe.batch_size": 32,
    "recipe.pgd_steps": 2,
    "replicates.count": 2,
    "replicates.workers": 1,
    "attack.names": "[square]",
    "attack.threats": "[query]",
    "attack.queries": 4,
    "attack.images": 4,
    "attack.clean_images": 8,
    "attack.draws": 2,
}
FURTHER = {
    "defense=tuned": {
        "defense.search": "draws",
        "defense.epochs": 0,
        "defense.images": 2,
        "defense.clean_images": 8,
        "defense.eps": 0.5,  # every image then falls at once, which ends tuning's attacks
    },
    "defense=hardened": {"defense.epochs": 1},
    "data=folder": {"recipe.epochs": 3},  # it has fewer images
    "recipe.keep_epochs=.*": {"recipe.keep_epochs": "[0,1]"},
}
"""By the word that calls for them."""
FILE_KEYS = ("checkpoint", "against", "attack.surrogate", "law.source", "recipe.start")
_FILE = r"[\w/.*-]+\.(?:pth?|ckpt|safetensors)\b"
MY_NETS = """from torch import nn

def Net(classes=10):
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(128, classes))
"""


@dataclass
class Shrinker:
    shared: Path
    """A folder in which all pages keep their replicates and what follows from them, so that each is made once."""
    done: set[tuple[str, ...]] = field(default_factory=set)

    def commands_for(self, words: list[str]) -> Iterator[list[str]]:
        """The command as it is written, to have its settings checked; then the shrunk one, unless that has run."""
        self._supply(words)
        verb, settings = words[0], {key_of(word): word.partition("=")[2] for word in words if "=" in word}
        if verb == "inspect" or "--help" in words:
            yield words
            return
        small = BUDGET | ({} if "model._target_" in settings else OUR_MODEL) | {"out": "shrunk"}
        small |= {"data": "digits"} if settings.get("data") != "folder" and "data._target_" not in settings else {}
        small |= {"defense.members": 2} if _is_defended(verb, settings) else {}
        if verb == "train" and "recipe" in settings:  # no other command shares these replicates
            small |= {"replicates.count": 1, "data.train_images": 200}
        for pattern, more in FURTHER.items():
            small |= more if any(re.fullmatch(pattern, word) for word in words) else {}
        if verb == "report" or (verb == "table" and "checkpoint" not in settings and all("=" in w for w in words[1:])):
            shutil.copytree("shrunk/verdicts", "gathered/verdicts", dirs_exist_ok=True)
            small = {"out": "gathered", "attack.examples": "true"}  # it only gathers the page's verdicts
        kept = [word for word in words if key_of(word) not in small and key_of(word).split(".")[0] not in LEFT_OUT]
        if kept != words:
            yield [re.sub(r"range\((\d+)\)", lambda n: f"0,{int(n[1]) - 1}", word) for word in words] + ["--cfg", "job"]
        if "-m" in words:  # its first job stands for the rest
            kept = [re.sub(r"range\(\d+\)", "0", re.sub(r"^([^[{]*?),.*", r"\1", word)) for word in kept]
            kept.remove("-m")
        shrunk = (*kept, *(f"{key}={value}" for key, value in small.items()))
        if shrunk not in self.done or verb == "evaluate":  # a later command of this page may gather its verdict
            self.done.add(shrunk)
            yield list(shrunk)

    def _supply(self, words: list[str]) -> None:
        if not Path("shrunk").exists():
            Path("shrunk/verdicts").mkdir(parents=True)
            for kind in ("replicates", "laws", "comparisons", "bootstraps", "defenses"):
                (self.shared / kind).mkdir(exist_ok=True)
                Path("shrunk", kind).symlink_to(self.shared / kind)
        if not Path("my_nets.py").exists():
            Path("my_nets.py").write_text(MY_NETS)
        is_own = any(word.startswith("model._target_=") for word in words)
        for key, _, value in (word.partition("=") for word in words[1:]):
            if key == "data.root" and not Path(value).exists():
                _photos(Path(value))
            elif key.endswith(".yaml"):
                Path(key).write_text("attack: {seed: 1}")
            elif key in FILE_KEYS or not value:
                is_folder = key == "checkpoint" and re.fullmatch(r"[\w/]+", value) and value != "self"
                for pattern in re.findall(_FILE, f"{value}/*/seed0.pt" if is_folder else value or key):
                    for name in () if glob.glob(pattern) else ("standard", "pgd"):  # noqa: PTH207
                        self._checkpoint(Path(re.sub(r"\*+", name, pattern)), is_own, name == "pgd")

    def _checkpoint(self, file: Path, is_own: bool, seed: int) -> None:
        """Of the reader's `Net`, untrained; or else one of the shared replicates."""
        file.parent.mkdir(parents=True, exist_ok=True)
        if is_own or file.suffix != ".safetensors":
            exec(MY_NETS, names := {})
            torch.manual_seed(seed)
            torch.save(names["Net"]().state_dict(), file)
        else:
            recipe = {key: value for key, value in BUDGET.items() if key.startswith("recipe.")}
            files = rn.train("cnn", "digits", replicates="seed", count=2, width=0.25, out="shrunk", **recipe)
            shutil.copy(files[seed], file)


def _is_defended(verb: str, settings: dict[str, str]) -> bool:
    """Any setting of the defense would make `evaluate` defend a checkpoint that it otherwise judges as it is."""
    return verb == "study" or "defense" in settings or (verb == "evaluate" and "checkpoint" not in settings)


def _photos(root: Path) -> None:
    digits = rn.load_dataset("digits", size=8, channels=1)
    for number, (image, label) in enumerate(zip(digits.train.images, digits.train.labels.tolist(), strict=True)):
        if label < 4:
            (root / f"class {label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(root / f"class {label}/{number}.png")
