"""A result is reused when, and only when, all that determines it is unchanged."""

import importlib
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import robustnets as rn
from robustnets.training.recipes import Recipe

NET = """
import os, random, logging, functools, pathlib, numpy, torch
import helpers
from helpers import noisy, Parent, OPTIONS
LOG, CALLS = logging.getLogger("net"), []

def scaled(gain):
    return lambda x: gain * x

class Net(Parent):
    def __init__(self, slope=0.1):
        super().__init__()
        self.head, self.act, self.gain = torch.nn.Linear(3072, 10), torch.nn.LeakyReLU(slope), scaled(2.0)
        self.head.register_forward_hook(lambda module, given, out: out + 0.0)

    @torch.enable_grad()
    def forward(self, x):
        CALLS.append(len(x))
        LOG.debug("forward")
        if len(x) == 77:  # no fixed input comes this way
            from rare import LEVEL
            x = helpers.late(x) * LEVEL * OPTIONS["late"] * float(pathlib.Path("late.txt").read_text())
        if x.ndim in {2, 3} or "a" in {"b", "c", "d"}:
            raise ValueError
        x = x * float(open("".join(["gain", ".txt"])).read()) * float(os.environ.get("NET_GAIN", 1))
        return self.gain(self.act(self.head(noisy(self.before(x)).flatten(1))))

    def predict(self, x):
        return (self(x) * float(open("".join(["sign", ".txt"])).read())).argmax(1)
"""
HELPERS = """
import torch
SIGMA = 0.0
OPTIONS = {"late": 1}
def noisy(x): return x + SIGMA * torch.randn_like(x)
def late(x, times=1): return x * times
class Parent(torch.nn.Module):
    def before(self, x): return x - 0.5 if not self.training else x - 0.25
"""
FILES = {
    "net.py": NET,
    "helpers.py": HELPERS,
    "rare.py": "LEVEL = 1",
    "late.txt": "1",
    "gain.txt": "1",
    "sign.txt": "1",
}
TINY = {"replicates": "seed", "count": 1, "epochs": 1, "batch_size": 512}
OWN = "data=digits model._target_=net.Net replicates=seed replicates.count=1 recipe.epochs=1 recipe.batch_size=512"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a user's files, and gives a function that edits one as if between two runs."""

    def forget():
        for module in ("net", "helpers", "rare"):
            sys.modules.pop(module, None)
        importlib.invalidate_caches()

    def edit(file, old, new):
        assert old in FILES[file]
        (tmp_path / file).write_text(FILES[file].replace(old, new))
        forget()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for file in FILES:
        edit(file, "", "")
    yield edit
    forget()


def test_an_edit_anywhere_in_a_users_model_trains_it_again(cli, project, monkeypatch):
    cli(f"train {OWN}")
    for file, old, new in [
        ("helpers.py", "SIGMA = 0.0", "SIGMA = 1.5"),
        ("helpers.py", "x - 0.25", "x - 0.3"),
        ("helpers.py", "times=1", "times=2"),
        ("helpers.py", '"late": 1', '"late": 2'),
        ("net.py", "slope=0.1", "slope=0.2"),
        ("net.py", "scaled(2.0)", "scaled(3.0)"),
        ("net.py", "out + 0.0", "out + 1.0"),
        ("rare.py", "1", "2"),
        ("late.txt", "1", "2"),
        ("gain.txt", "1", "1.0001"),
        ("sign.txt", "1", "-1"),
    ]:
        project(file, old, new)
        assert "the code, weights or outputs of model differ" in cli(f"train {OWN} dry_run=true"), (file, new)
        project(file, "", "")
    project("net.py", "class Net(Parent):", '# A comment moves every line.\nclass Net(Parent):\n    """And so on."""')
    assert "Compute: nothing" in cli(f"train {OWN}")
    monkeypatch.setenv("NET_GAIN", "2")
    assert "Compute: 1 replicate" in cli(f"train {OWN} dry_run=true")


def test_an_unchanged_model_is_reused_by_another_process_and_by_python(cli, project, digits):
    cli(f"train {OWN}")
    (file,) = Path("runs/replicates").glob("*.safetensors")
    elsewhere = os.environ | {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "2", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    command = [sys.executable, "-m", "robustnets", "train", *OWN.split()]
    assert "Compute: nothing" in subprocess.check_output(command, env=elsewhere, text=True)
    assert rn.train(importlib.import_module("net").Net, digits, **TINY) == [file]


def test_a_notebooks_globals_and_a_partials_arguments_are_keyed(tmp_path):
    cell = {"__name__": "__main__", "nn": nn, "BIAS": 0, "data": rn.load_dataset("digits")}
    source = """def make(std):
        layer = nn.Linear(3072, len(data.classes))
        nn.init.normal_(layer.weight, std=std), nn.init.constant_(layer.bias, BIAS)
        return nn.Sequential(nn.Flatten(), layer)"""

    def trained(std):
        exec(source, cell)
        return rn.train(partial(cell["make"], std), cell["data"], out=tmp_path, lr=0.01, **TINY)[0]

    first = trained(0.001)
    assert trained(0.002) != first == trained(0.001)
    cell["BIAS"] = 1
    assert trained(0.001) != first


def test_behaviour_that_only_a_checkpoints_weights_show_is_keyed(cli, project):
    gated = "x = x * (1 + self.gate * float(open(''.join(['gate', '.txt'])).read())) * float("
    text = NET.replace("x = x * float(", gated)
    gate = "super().__init__()\n        self.gate = torch.nn.Parameter(torch.zeros(()))"
    Path("net.py").write_text(text.replace("super().__init__()", gate))
    Path("gate.txt").write_text("1")
    torch.save(importlib.import_module("net").Net().state_dict() | {"gate": torch.ones(())}, "net.pt")
    judge = "evaluate data=digits model._target_=net.Net checkpoint=net.pt attack=fgsm attack.images=5"
    cli(f"{judge} attack.clean_images=5")
    assert "Compute: nothing" in cli(f"{judge} attack.clean_images=5 dry_run=true")
    Path("gate.txt").write_text("2")
    assert "Compute: 1 verdict" in cli(f"{judge} attack.clean_images=5 dry_run=true")


def test_a_changed_default_is_keyed_and_stored_replicates_keep_their_names(digits, tmp_path, monkeypatch):
    def trained(**changes):
        options = {"replicates": "seed", "count": 1, "width": 0.25, "epochs": 2, "batch_size": 64} | changes
        return rn.train("cnn", digits, out=tmp_path, **options)[0].name

    # The name that release 0.2 gave it. If a new setting changes it, enter that setting in keys.ADDED_LATER.
    assert trained() == "cnn-seed-0-adb93b1c7ad9.safetensors"
    monkeypatch.setattr(Recipe.model_fields["cutout"], "default", 4)
    Recipe.model_rebuild(force=True)
    try:
        assert trained(cutout=4) != "cnn-seed-0-adb93b1c7ad9.safetensors"
    finally:
        monkeypatch.undo()
        Recipe.model_rebuild(force=True)


def test_asking_for_the_images_of_a_finished_verdict_says_why_and_keeps_the_verdict(cli, tmp_path):
    judge = "evaluate QUICK defense=none"
    cli(judge)
    (file,) = tmp_path.glob("runs/demo/verdicts/*.json")
    before = file.read_bytes()
    assert "its adversarial images were not kept" in cli(f"{judge} attack.save=true")
    assert file.read_bytes() == before and file.with_suffix(".safetensors").exists()
    assert "Compute: nothing" in cli(f"{judge} attack.save=true") and "Compute: nothing" in cli(judge)
    assert "attack.eps was 16/255, not 0.1" in cli(f"{judge} attack.eps=0.1 dry_run=true")


def test_a_studys_verdicts_serve_evaluate_unless_it_asks_for_something_else(cli):
    words = "QUICK attack.threats=null attack.images=4 attack.draws=2 replicates.count=1"
    cli(f"study {words}")
    printed = cli(f"evaluate {words}")
    assert "Compute: nothing" in printed and "gain, points" in printed
    for other in ("attack.eps=0.1", "attack.threats=[whitebox]", "defense.fraction=0.1", "attack.save=true"):
        assert "Compute: nothing" not in cli(f"evaluate {words} {other} dry_run=true")


def test_a_gpu_job_is_submitted_from_a_machine_with_no_gpu(cli, monkeypatch):
    def submit(executor, function, overrides, *others):
        print(f"submitted {len(overrides)} to {executor.cluster}")
        return []

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", classmethod(lambda executor: 2))  # as if srun were here
    monkeypatch.setattr("submitit.AutoExecutor.map_array", submit)
    assert "submitted 2 to slurm" in cli("train QUICK -m launcher=slurm device=cuda replicates.index=0,1")


def test_python_has_every_verb_and_shares_the_command_lines_files(cli, digits):
    words = {"experiment": "demo", "recipe": {"epochs": 2}, "replicates": {"count": 2}, "defense": {"members": 3}}
    words["attack"] = {"name": "fgsm", "threats": ["whitebox"], "images": 20, "clean_images": 40}
    page = rn.run_study(data=digits, **words)
    assert "Compute: nothing" in cli("study QUICK") and rn.report("runs/demo") == page and page.exists()
    fitted, verdict = rn.fit(**words), rn.judge(**words)
    assert list(fitted.laws) == ["bootstrap", "seed"] and list(fitted.comparisons["bootstrap", "seed"].sizes) == [2, 2]
    assert rn.defend(**words).members == 3 and verdict.random and not verdict.undefended.random


def test_a_network_in_memory_is_judged_again_once_it_has_changed(base, digits, tmp_path):
    words = {"out": tmp_path, "attack": {"name": "fgsm", "images": 10, "clean_images": 10}}
    assert rn.judge(base, digits, **words).clean.value > 0.8
    assert "Compute: nothing" in str(rn.plan("evaluate", base, digits, **words))
    base.register_forward_hook(lambda module, images, logits: -logits)
    assert rn.judge(base, digits, **words).clean.value == 0


def test_a_class_with_no_images_widens_the_network(digits, tmp_path):
    for classes in (10, 11):
        data = rn.Dataset("mine", digits.train[:64], digits.test[:64], [str(label) for label in range(classes)])
        with warnings.catch_warnings(action="ignore"):  # it may stay at chance
            rn.train("cnn", data, width=0.125, out=tmp_path, **TINY)
    networks = map(rn.load_model, tmp_path.glob("replicates/*.safetensors"))
    assert {network(digits.test.images[:1] / 255).shape[1] for network in networks} == {10, 11}


def test_an_endless_predict_does_not_hold_up_the_plan(digits, tmp_path):
    class Smoothed(nn.Sequential):
        def predict(self, images):
            while True:
                self(images.repeat(100, 1, 1, 1))

    plan = rn.plan("train", lambda: Smoothed(nn.Flatten(), nn.Linear(3072, 10)), digits, out=tmp_path)
    assert "Compute: 6 replicates" in str(plan)
