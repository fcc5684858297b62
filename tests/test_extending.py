"""The examples of docs/extending.md, as they are printed."""

import shlex
import sys
from pathlib import Path

import pytest
from manual import ROOT, examples_on, run_command, run_python, working_in

import robustnets as rn

EXAMPLES = list(examples_on(ROOT / "docs/extending.md"))
FILES = {example.file: example.source for example in EXAMPLES if example.file}


@pytest.fixture
def examples(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with working_in(tmp_path):
        yield


def stored():
    return sorted(rn.load_results("runs/demo").file)


def test_each_example_runs_from_the_command_line_and_python_reuses_its_result(cli, examples):
    assert len(FILES) == 5 and all(len(text.splitlines()) < 25 for text in FILES.values())
    commands = []
    for example in (example for example in EXAMPLES if example.language != "python"):
        example.printed = run_command(example.words[1:])
        assert not example.is_outdated, example
        commands.append(shlex.join(example.words[1:]))
    before, names = stored(), {"__name__": "__main__"}
    for example in (example for example in EXAMPLES if example.language == "python"):
        run_python(example, names)
    assert stored() == before

    (own,) = (result for result in names["verdict"].attacks if result.attack == "Iterated")
    assert names["verdict"].robust.value <= own.accuracy.value < names["verdict"].clean.value
    assert names["defended"].sources == (names["Brightness"](0.1),)
    page = rn.report("runs/demo").read_text("utf-8")
    assert all(word in page for word in ("Iterated", "Brightness", "Squeezed", "shallow", "stripes"))
    assert sorted(rn.load_results("runs/demo")["attack.method.arguments.steps"].dropna()) == [1, 5]

    edits = [("gradient.sign()", "-gradient.sign()"), ("2 * draw", "3 * draw"), ("square()", "abs()")]
    edits += [("ReLU", "Tanh"), ("// 4", "// 2")]
    for (name, text), edit, command in zip(FILES.items(), edits, commands, strict=True):
        Path(name).write_text(text.replace(*edit))
        del sys.modules[name.removesuffix(".py")]
        assert "not reused" in cli(f"{command} dry_run=true"), name


def test_a_plain_function_is_a_target_too(cli, examples):
    Path("my_attack.py").write_text(
        "def brighter(model, images, labels, eps, norm, share=1): return images + share * eps"
    )
    command = "evaluate QUICK defense=none attack.names=[] attack.method._target_=my_attack.brighter"
    assert "brighter" in cli(f"{command} attack.method.share=0.5")
    assert "shore" in cli(f"{command} attack.method.shore=0.5", status=2)


def test_a_sweep_over_the_arguments_of_a_plain_class_shows_them(cli, examples):
    Path("my_attack.py").write_text(
        "class Tinted:\n"
        "    def __init__(self, tint): self.tint = tint\n"
        "    def __call__(self, model, images, labels, eps): return images + eps * sum(self.tint) / 9"
    )
    attack = "attack.names=[] attack.method._target_=my_attack.Tinted attack.method.tint=[1,2],[3,4]"
    cli(f"evaluate -m QUICK defense=none {attack}")
    assert "[3,4]" in cli("report QUICK")


def test_a_defense_saved_with_a_users_source_is_judged_with_it(cli, examples):
    source = "defense.source._target_=my_source.Brightness"
    cli(f"defend QUICK {source}")
    (file,) = Path("runs/demo/defenses").glob("*.safetensors")
    judge = f"evaluate data=digits checkpoint={file} attack=fgsm attack.threats=[whitebox] attack.images=5"
    assert "defense.source._target_" in cli(judge, status=2)
    assert "Compute: 1 verdict" in cli(f"{judge} {source} attack.clean_images=5")
