"""wandb, Slurm and signals. Nothing here goes online."""

import csv
import json
import os
import signal
import struct
import sys
from contextlib import nullcontext

import pytest
import wandb
from lightning.pytorch.utilities import rank_zero_only
from toys import OwnNet

import robustnets as rn
from robustnets.training.logs import LoggerSettings, wandb_run

KEY = "a" * 40


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Starts a run for a user with no wandb settings, and returns the arguments of a `wandb.init` that does nothing."""
    wandb.teardown()
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost")
    for name, place in {"HOME": "", "NETRC": "netrc", "WANDB_CONFIG_DIR": ""}.items():
        monkeypatch.setenv(name, str(tmp_path / place))
    monkeypatch.setattr(wandb, "init", lambda **arguments: nullcontext(arguments))

    def start(**settings):
        with wandb_run(LoggerSettings(name="wandb", **settings), tmp_path / "runs", "train", "one", {}) as run:
            return run.enter_result

    yield start
    wandb.teardown()


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("where", ["wandb/settings", "settings", "environment", "environment, later", "setup"])
def test_a_user_who_chose_offline_stays_so(started, tmp_path, monkeypatch, where, mode):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    if where.endswith("later"):
        assert started()["mode"] == "online"
    if where.endswith("settings"):  # the first is what `wandb offline` and `wandb disabled` write
        write(tmp_path / where, f"[default]\nmode = {mode}\n")
    elif where == "setup":
        wandb.setup(wandb.Settings(mode=mode))
    else:
        monkeypatch.setenv("WANDB_MODE", mode)
    assert started()["mode"] == started(mode="offline")["mode"] == mode


@pytest.mark.parametrize("where", ["netrc", "settings", "token"])
def test_wandb_finds_its_own_key(started, tmp_path, monkeypatch, where):
    texts = {"netrc": f"machine localhost\nlogin user\npassword {KEY}\n", "settings": f"[default]\napi_key = {KEY}\n"}
    write(tmp_path / where, texts.get(where, "token"))
    if where == "token":
        monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", str(tmp_path / where))
    assert (started()["mode"], started(mode="offline")["mode"]) == ("online", "offline")


def test_without_a_key_wandb_stays_offline(started, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    assert started()["mode"] == "offline"
    with pytest.raises(rn.InputError, match="wandb has no key"):
        started(mode="online")


def test_wandbs_own_project_and_group_hold_unless_ours_are_set(started, monkeypatch):
    assert (started()["project"], started()["group"]) == ("robustnets", "runs")
    wandb.teardown()
    monkeypatch.setenv("WANDB_PROJECT", "thesis")
    monkeypatch.setenv("WANDB_RUN_GROUP", "monday")
    assert (started()["project"], started()["group"], started(project="ours")["project"]) == (
        "thesis",
        "monday",
        "ours",
    )


def test_a_wrong_wandb_setting_is_named(started, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(rn.InputError, match="wandb refuses its setting mode"):
        started()


def leveldb_records(log):
    """wandb's offline file: after a header, records in pieces that never cross a block of 32 KiB."""
    place, record = 7, b""
    while place + 7 <= len(log):
        length, kind = struct.unpack_from("<HB", log, place + 4)
        record, place = record + log[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""
        place += -place % 32768 if -place % 32768 < 7 else 0


def test_wandb_gets_a_run_for_each_replicate_and_one_for_the_study(cli, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    cli("study QUICK logger=wandb replicates.count=1")
    runs = {}
    for file in tmp_path.glob("runs/demo/wandb/offline-run-*/*.wandb"):
        records = [Record.FromString(data) for data in leveldb_records(file.read_bytes())]
        (run,) = (record.run for record in records if record.HasField("run"))
        logged = {item.key or item.nested_key[0] for record in records for item in record.history.item}
        runs[run.display_name.rsplit("-", 1)[0].split()[0]] = logged
        assert run.run_group == "demo"
        assert next(json.loads(item.value_json) for item in run.config.update if item.key == "recipe")["epochs"] == 2
    assert set(runs) == {"cnn-bootstrap-0", "cnn-seed-0", "study"}
    assert {"train_loss", "test_accuracy", "oob_accuracy"} <= runs["cnn-bootstrap-0"]
    assert {"laws", "verdicts", "report"} <= runs["study"]


def test_a_clusters_variables_and_checkpoints_are_ignored(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("someone else's")
    ranks = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "RANK", "LOCAL_RANK", "NODE_RANK"), "1")
    job = {"SLURM_NTASKS": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "WORLD_SIZE": "2"}
    for name, value in (ranks | job).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # as Lightning reads it from those when it is imported
    rn.train("cnn", digits, replicates="seed", count=1, width=0.125, epochs=2)
    assert (os.environ["WORLD_SIZE"], rank_zero_only.rank) == ("2", 1)
    with next(tmp_path.glob("runs/logs/*/metrics.csv")).open() as log:
        assert [row["epoch"] for row in csv.DictReader(log)] == ["1", "2", ""]
    assert (tmp_path / "hpc_ckpt_1.ckpt").read_text() == "someone else's"


def test_a_preempted_job_lives_to_be_requeued(digits, tmp_path):
    """With handlers like submitit's: it lets SIGTERM pass, and requeues and exits on SIGUSR2."""
    seen = []

    class Preempted(OwnNet):
        steps = 0

        def forward(self, images):
            self.steps += self.training and len(images) == 64
            if self.steps in (20, 40):
                os.kill(os.getpid(), signal.SIGTERM if self.steps == 20 else signal.SIGUSR2)
            return super().forward(images)

    handlers = {signal.SIGTERM: lambda *_: seen.append("bypassed"), signal.SIGUSR2: lambda *_: sys.exit(-1)}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(SystemExit) as stop:
            rn.train(Preempted, digits, replicates="seed", count=1, batch_size=64, out=tmp_path)
        assert (seen, stop.value.code) == (["bypassed"], -1)
        assert {number: signal.getsignal(number) for number in handlers} == handlers
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert list(tmp_path.glob("replicates/*.ckpt"))
