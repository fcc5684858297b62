import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from conftest import QUICK
from joblib.externals.loky import get_reusable_executor
from toys import OwnNet

import robustnets as rn
from robustnets.cli.main import main
from robustnets.cli.sweeps import checked_jobs
from robustnets.composition import CONF, preset_names
from robustnets.storage import records
from robustnets.study import verdicts
from robustnets.study.workers import worker_devices

ROOT = Path(__file__).parents[1]
PRESETS = [f"{folder.name}={name}" for folder in sorted(CONF.iterdir()) for name in preset_names(folder.name)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Four quick replicates of each kind, trained by one job."""
    out = tmp_path_factory.mktemp("alone")
    main(["train", *QUICK.split(), "replicates.count=4", f"out={out}"])
    return out


@pytest.fixture
def trained(alone, tmp_path):
    """For a test that is not about training: the two replicates of each kind that QUICK asks for are there already."""
    shutil.copytree(alone / "replicates", tmp_path / "runs/demo/replicates", ignore=shutil.ignore_patterns("*-[23]-*"))


def test_a_verbs_help_is_about_that_verb(cli):
    printed = cli("table --help")
    assert "table.baseline" in printed and "l2:0.5" in printed and "recipe.lr" not in printed
    assert all(f"robustnets {verb} " in cli("--help") for verb in ("train", "fit", "defend", "evaluate", "table"))


def test_help_imports_nothing_heavy():
    script = "import sys; from robustnets.cli.main import main; main(['train', '--help']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "experiment=" in printed and "recipe.lr=0.1" in printed and "The peak learning rate" in printed
    assert not {"torch", "hydra", "numpy"} & set(printed.splitlines()[-1].split())


@pytest.mark.parametrize("preset", [*PRESETS, "attack=pgd", "attack=autoattack"])
def test_every_preset_composes(preset):
    needs = {"data=folder": ["data.root=."], "model=custom": ["model._target_=toys.OwnNet"]}.get(preset, [])
    if preset.startswith("normalize"):
        needs = ["model=custom", "model._target_=toys.OwnNet"]
    jobs = checked_jobs("study", [preset, *needs], sweep=True)
    assert jobs and all(job.settings.attack.images for _, job in jobs)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", ["verb 'trian'", "train, fit"]),
        ("study model=resnet", ["model 'resnet'", "cnn, custom, inception_v3,"]),
        ("study attack=pdg", ["attack 'pdg'", "pgd"]),
        ("study attack=onepixel", ["L0"]),
        ("study defense.fractoin=0.1", ["defense.fractoin", "did you mean fraction"]),
        ("study epochs=3", ["unknown setting epochs", "recipe"]),
        ("study +recipe.epoch=3", ["recipe.epoch", "epochs"]),
        ("study defense.fraction=5", ["defense.fraction=5", "write 0.05"]),
        ("study defense=tuned defense.fraction=0.1", ["chooses defense.fraction"]),
        ("study defense=tuned defense.budget=1", ["defense.budget=1", "0.01"]),
        ("study defense=tuned defense.search=best", ["best", "input_noise"]),
        ("study defense.budget=0.02", ["defense=tuned"]),
        ("study defense.adversary=pgd", ["defense.epochs"]),
        ("study defense=hardened defense.eps=8", ["defense.eps=8", "8/255"]),
        ("study defense=replicates defense.shift=1", ["draws nothing"]),
        ("study recipe.adversary=pgd", ["recipe.adversary=pgd", "recipe.eps"]),
        ("study attack.eps=8", ["attack.eps=8", "8/255"]),
        ("study attack.eps=-1", ["attack.eps", "at least 0"]),
        ("study attack.eps=1/0", ["attack.eps", "number"]),
        ("study replicates.count=0", ["replicates.count=0", "1"]),
        ("study replicates.count=true", ["replicates.count", "whole number"]),
        ("study device=gpu", ["device=gpu", "auto, cpu, cuda"]),
        ("study law.source=boot", ["law.source=boot", "bootstrap"]),
        ("study defense.fraction=0.1,0.2", ["-m"]),
        ("study -m QUICK defense.fraction=0.1,2", ["defense.fraction=2"]),
        ("study -m QUICK defense.layers=1,4", ["defense.layers=4", "3 convolutions"]),
        ("study cnn", ["key=value"]),
        ("study --fast", ["--fast"]),
        ("study data.root=absent", ["no such folder", "absent"]),
        ("study data.root=.", ["no cifar10", "parquet"]),
        ("study data=folder", ["data.root must be set"]),
        ("study QUICK attack.images=601", ["attack.images=601", "600"]),
        ("study QUICK defense=tuned attack.images=301", ["attack.images=301", "300"]),
        ("study QUICK recipe.objective.weight=1", ["recipe.objective._target_ must be set"]),
        ("study QUICK attack.method._target_=toys.Absent", ["attack.method._target_=toys.Absent", "imported"]),
        ("train data._target_=toys.OwnNet", ["Dataset", "OwnNet"]),
        ("train model=custom", ["model._target_ must be set"]),
        ("study QUICK defense.base=2", ["defense.base=2", "0 to 1"]),
        ("study QUICK law.family=cauchy", ["cauchy", "student_t"]),
        ("study QUICK device=cuda:99", ["cuda:99"]),
        ("study QUICK model=inception_v3 model.width=0.3", ["1/16"]),
        ("train data=digits model._target_=toys.Absent", ["toys.Absent", "imported"]),
        ("train data=digits model._target_=toys.OwnNet model.classes=3", ["10 classes"]),
        ("train data=digits model._target_=toys.OwnNet model.depth=3", ["depth"]),
        ("train data=digits normalize=cifar10", ["model._target_"]),
        ("evaluate checkpoint=absent.pt", ["absent.pt"]),
        ("report", ["nothing is finished"]),
        ("inspect absent.pt", ["absent.pt"]),
        ("train --settings absent.yaml", ["absent.yaml"]),
    ],
)
def test_a_wrong_setting_is_refused_briefly_before_any_work(cli, tmp_path, command, words):
    message = cli(command, status=1 if "absent.yaml" in command else 2)
    assert all(word in message for word in words), message
    assert message.count("\n") <= 2 and not list(tmp_path.iterdir())


def test_a_study_reuses_what_it_can_and_nothing_else(cli, tmp_path, monkeypatch):
    def plan(overrides=""):
        return cli(f"study QUICK dry_run=true {overrides}").splitlines()[1]

    assert "Estimated time" in cli("study QUICK dry_run=true") and not list(tmp_path.iterdir())
    assert "robust" in cli("study QUICK")
    assert "Compute: nothing" in cli("study QUICK")
    assert plan("logger=wandb device=cpu") == "Compute: nothing"
    assert plan("attack.seed=1") == plan("attack.eps=0.1") == "Compute: 2 verdicts"
    assert plan("defense.fraction=0.1") == "Compute: 1 defense, 1 verdict"
    assert plan("replicates.count=3").startswith("Compute: 2 replicates, ")
    assert plan("recipe.lr=0.01").startswith("Compute: 4 replicates, ")

    (tmp_path / "runs/demo").rename(tmp_path / "moved (1), at=last")
    assert plan("'out=moved (1), at=last'") == "Compute: nothing"
    (tmp_path / "moved (1), at=last").rename(tmp_path / "runs/demo")

    with monkeypatch.context() as patch:
        patch.setitem(records.REVISIONS, "verdict", records.REVISIONS["verdict"] + 1)
        assert plan() == "Compute: 2 verdicts"
        results = rn.load_results("runs/demo")
        assert set(results[results.outdated].kind) == {"verdict"}
        assert "older revision" in cli("report out=runs/demo")

    damaged = next(tmp_path.glob("runs/demo/replicates/*seed-1*"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert f"{damaged.name} is damaged" in cli("study QUICK", status=2)


def test_a_sweep_shares_its_work_and_makes_one_table(cli, tmp_path):
    printed = cli("evaluate QUICK defense.fraction=0.02,0.05 -m attack.eps=8/255,16/255 attack.draws=2")
    assert printed.count("cnn seed 0:") == 1 and printed.count("undefended verdict:") == 2
    results = rn.load_results("runs/demo").query("kind == 'verdict' and `defense.name` == 'plain'")
    assert sorted(zip(results["defense.fraction"], results["attack.eps"] * 255, strict=True)) == [
        (0.02, 8),
        (0.02, 16),
        (0.05, 8),
        (0.05, 16),
    ]
    assert (results.robust < results.clean).all()
    cli("report out=runs/demo")
    assert len((tmp_path / "runs/demo/tables/verdicts.csv").read_text().splitlines()) == 7
    assert (tmp_path / "runs/demo/figures/verdicts.pdf").read_bytes().startswith(b"%PDF")


def test_a_large_verdict_is_shared_out_in_parts_and_equals_one_call(cli, tmp_path, monkeypatch, replicates, digits):
    monkeypatch.setattr("robustnets.evaluation.parts._MOST_IMAGES", 10)
    judge = f"evaluate data=digits checkpoint={replicates[2]} attack=fgsm attack.images=30 attack.clean_images=30"
    assert "Compute: 1 part of a verdict" in cli(f"{judge} attack.part=1")
    assert "parts 0 to 2" in cli(f"{judge} attack.part=3", status=2)
    (part,) = tmp_path.glob("runs/parts/*.safetensors")
    took = rn.load_verdict(part).seconds
    calls = []
    monkeypatch.setattr(verdicts, "evaluate", lambda *given, **more: calls.append(more) or rn.evaluate(*given, **more))
    cli(judge)
    stored = rn.load_verdict(next(tmp_path.glob("runs/verdicts/*.json")))
    direct = rn.evaluate(rn.load_model(replicates[2]), digits.test.images[:30], digits.test.labels[:30], attacks="fgsm")
    assert [call["part"] for call in calls] == [0, 2] and stored.seconds > took and not part.exists()
    assert stored.robust == direct.robust


def test_saved_adversarial_images_give_the_recorded_score(cli, tmp_path, trained):
    cli("evaluate QUICK attack.save=true attack.seed=7")
    (file,) = tmp_path.glob("runs/demo/verdicts/*plain*.safetensors")
    with safetensors.safe_open(file, "pt") as saved:
        notes, images, labels = saved.metadata(), saved.get_tensor("adversarial"), saved.get_tensor("labels")
    defended = rn.load_model(next(tmp_path.glob("runs/demo/defenses/*.safetensors")))
    assert rn.score(defended, images, labels, int(notes["seed"]), int(notes["draws"])).value == float(notes["robust"])


def test_a_users_checkpoint_is_judged_as_it_is_and_again_when_replaced(cli, tmp_path, digits):
    own = "data=digits model._target_=toys.OwnNet model.channels=4 normalize=imagenet"
    cli(f"train {own} replicates=seed replicates.count=1 recipe.epochs=3")
    state = safetensors.torch.load_file(next(tmp_path.glob("runs/replicates/*.safetensors")))
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in state.items()}}, "net.pt")
    judge = f"evaluate {own} checkpoint=net.pt attack=whitebox attack.images=50"
    printed = cli(judge)
    assert "Compute: 1 verdict" in printed and "near chance" not in printed
    assert "Compute: nothing" in cli(judge)

    assert "base layer laws" in cli(f"defend {own} checkpoint=net.pt defense.fraction=0.01")
    defended = rn.load_model(next(tmp_path.glob("runs/defenses/*.safetensors")), OwnNet(channels=4))
    assert (defended.predict(digits.test.images / 255) == digits.test.labels).float().mean() > 0.85

    torch.save(OwnNet(channels=4).state_dict(), "net.pt")
    assert "near chance" in cli(judge)


def test_a_saved_defense_is_judged_beside_its_base(cli, base, laws):
    rn.save_defense(rn.RandomEnsemble(base, laws, members=2), "defense.safetensors")
    printed = cli("evaluate data=digits checkpoint=defense.safetensors attack=adaptive attack.images=4 attack.draws=2")
    assert "from the served ensemble" in printed and "gain, points" in printed


def test_fit_takes_a_users_checkpoints(cli, tmp_path):
    for group, scale in (("a", 1), ("b", 3)):
        (tmp_path / group).mkdir()
        for number in range(4):
            torch.save({"w": scale * torch.randn(30, 30)}, f"{group}/{number}.pth")
    assert "4 checkpoints against 4 others: different" in cli("fit checkpoint=a 'against=b/*.pth'")
    assert rn.load_laws(next(tmp_path.glob("runs/laws/*others*")))["w"].parameters["scale"] == pytest.approx(
        3, rel=0.05
    )
    assert "Report:" in cli("report")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("law=filter defense.combine=vote", "voting members"),
        ("replicates.kinds=[bayesian,subsample,crossed,seed] defense=none", "resample against seed"),
        (
            "model=vgg16 model.width=0.125 recipe.lr=0.02 recipe.batch_size=16 replicates.count=1 defense.layers=2"
            " attack.images=6 attack.draws=2",
            "first 2 convolutions",
        ),
        (
            "attack.norm=l2 attack.eps=1 attack.curve=[0.5,1] attack.resubmit=3 attack.names=[pgd,fgsm] attack.steps=2"
            " attack.images=6 attack.draws=2",
            "3 submissions",
        ),
    ],
)
def test_other_studies_run_to_their_report(cli, trained, overrides, words):
    printed = cli(f"study QUICK {overrides}")
    assert words in printed and "Report:" in printed


def test_a_failed_base_is_named(cli):
    assert "diverged or stayed at chance" in cli("study QUICK recipe.lr=1e30", status=2)
    assert "cnn seed 0, is unusable (diverged)" in cli("evaluate QUICK recipe.lr=1e30 defense=none", status=2)


@pytest.mark.parametrize(
    "content",
    [
        b"model: vgg16\nrecipe:\n  lr: 1e-2\nattack:\n  eps: 2/255\n",
        b"\xef\xbb\xbf---\r\nmodel:\r\n  name: vgg16\r\nrecipe.lr: '0.01'\r\nattack.eps: 2 / 255\r\n",
        "model: vgg16 # größer\nrecipe: {lr: .01}\nattack.eps: 2/255\ndefense:\n".encode("utf-16"),
    ],
)
def test_a_settings_file_as_people_save_it(cli, tmp_path, monkeypatch, content):
    seen = []
    monkeypatch.setattr("robustnets.cli.verbs.run", lambda job, _: seen.append(job.settings))
    (tmp_path / "mine.yaml").write_bytes(content)
    cli("train --settings mine.yaml seed=4")
    assert (seen[0].model.name, seen[0].recipe.lr, seen[0].attack.eps, seen[0].seed) == ("vgg16", 0.01, 2 / 255, 4)


@pytest.mark.parametrize("content", ["seed: 1\nseed: 2\n", "recipe:\n\tlr: 1\n", "seed=1\n", "- seed\n", "# nothing\n"])
def test_a_broken_settings_file_is_named(cli, tmp_path, content):
    (tmp_path / "mine.yaml").write_text(content)
    assert "mine.yaml" in cli("train --settings mine.yaml", status=2)


@pytest.mark.parametrize(
    ("gpus", "overrides", "devices"),
    [
        (0, [], ["auto"]),
        (2, [], ["cuda:0", "cuda:1"]),
        (2, ["replicates.workers=3"], ["cuda:0", "cuda:1", "cuda:0"]),
        (2, ["device=cuda:1"], ["cuda:1"]),
    ],
)
def test_each_gpu_gets_a_worker(monkeypatch, gpus, overrides, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert worker_devices(checked_jobs("train", overrides, sweep=False)[0][1].settings) == devices


def digests(out):
    return {file.name: records.read_header(file).digest for file in out.glob("replicates/*.safetensors")}


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_jobs_that_share_out_train_each_replicate_once_to_the_same_bits(cli, tmp_path, alone):
    command = [sys.executable, ROOT / "train.py", *QUICK.split(), "replicates.count=4", "replicates.workers=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        wait_for(lambda: job.poll() is not None or Path("runs/demo/replicates").exists())
        printed = cli("train QUICK replicates.count=4") + job.communicate()[0]
    assert job.returncode == 0, printed
    assert printed.count(": test ") == 8
    assert digests(tmp_path / "runs/demo") == digests(alone)


@pytest.mark.parametrize("launcher", ["launcher=joblib", "hydra/launcher=submitit_local"])
def test_a_launcher_spreads_replicates(cli, tmp_path, alone, launcher):
    cli(f"train QUICK -m {launcher} replicates.index=range(2)")
    get_reusable_executor(reuse=True).shutdown()  # joblib would keep its workers for minutes
    first_two = {name: digest for name, digest in digests(alone).items() if name.split("-")[2] in "01"}
    assert digests(tmp_path / "runs/demo") == first_two and len(first_two) == 4


def test_a_stopped_sweep_says_so_and_goes_on(cli, tmp_path):
    words = "recipe.epochs=16 replicates=seed"
    cli(f"train QUICK {words} replicates.index=0 out=whole")
    # A fork need not import torch again; but it cannot use a GPU that this process has used.
    start = multiprocessing.get_context(
        "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    )
    for stop, status in (("terminate", 143), ("kill", -9)):
        job = start.Process(target=main, args=[f"train {QUICK} -m {words} replicates.index=0,1 out={stop}".split()])
        job.start()
        wait_for(lambda job=job, stop=stop: not job.is_alive() or any(tmp_path.glob(f"{stop}/replicates/*.ckpt")))
        getattr(job, stop)()
        job.join()
        assert job.exitcode == status and not digests(tmp_path / stop)
        cli(f"train QUICK {words} replicates.index=0 out={stop}")
        assert digests(tmp_path / stop) == digests(tmp_path / "whole")


class TestInspect:
    @pytest.fixture
    def state(self):
        weight = torch.zeros(8, 3, 3, 3)
        weight.view(8, -1)[range(5), range(5)] = torch.tensor([4.0, 2, 2, 1, 1])
        return {"conv.weight": weight.half(), "conv.bias": torch.tensor([1, 3, torch.nan, torch.inf]).bfloat16()}

    def test_a_checkpoint_is_described(self, cli, state):
        torch.save({"model": state}, "net.pt")
        weight, bias = json.loads(cli("inspect net.pt --json --html net.html"), parse_constant=pytest.fail)["tensors"]
        assert (weight["shape"], weight["dead_filters"]) == ([8, 3, 3, 3], 3)
        assert (weight["spectral_norm"], weight["stable_rank"]) == pytest.approx((4, 26 / 16))
        assert (bias["not_finite"], bias["mean"], bias["std"]) == (2, 2, 1)
        assert "2 values are NaN or infinite" in cli("inspect net.pt")
        assert "data:image/png" in Path("net.html").read_text("utf-8")

    def test_two_are_compared(self, cli, state):
        torch.save(state, "a.pt")
        safetensors.torch.save_file(
            state | {"conv.weight": -state["conv.weight"], "new": torch.ones(2)}, "b.safetensors"
        )
        weight, bias, new = json.loads(cli("inspect a.pt b.safetensors --json"))["tensors"]
        assert (weight["change"], weight["cosine"], weight["largest_change"]) == pytest.approx((2, -1, 8))
        assert (bias["status"], new["status"]) == ("identical", "only in the second")

    def test_our_files_say_how_they_were_made(self, cli, replicates):
        assert "recipe.epochs=3" in (printed := cli(f"inspect {replicates[0]}")) and "design.kind=bootstrap" in printed

    @pytest.mark.parametrize("content", [b"", b"plain text", b"PK\x03\x04broken"])
    def test_what_is_no_checkpoint_is_named(self, cli, content):
        Path("net.pt").write_bytes(content)
        assert "net.pt is damaged or is not a checkpoint" in cli("inspect net.pt", status=2)
