"""One training shared between two processes on the CPU, which talk over loopback."""

import csv
import os
import socket
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from test_classifier import loader_of, trainer_of
from torch.nn import functional
from toys import OwnNet

import robustnets as rn
from robustnets.storage.records import read_header
from robustnets.training import resuming

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*fork")


def test_two_ranks_share_each_batch_hold_equal_weights_write_once_and_resume(digits, tmp_path, monkeypatch):
    notes, attack = str(tmp_path), rn.Classifier(OwnNet(), "trades", pgd_steps=2).objective

    def noting(network, images, labels):
        if torch.distributed.is_initialized():
            weights = sum(weight.double().sum().item() for weight in network.parameters())
            with Path(notes, f"rank-{torch.distributed.get_rank()}").open("a") as file:
                print(weights, len(images), images.sum().item(), file=file)
        return attack(network, images, labels)

    def train():
        data = rn.Dataset("few", digits.train[:232], digits.test[:100], mirror=False)
        recipe = {"objective": noting, "eps": 0.03, "epochs": 2, "batch_size": 32, "ema": 0.5, "validation": 40}
        return rn.train(OwnNet, data, replicates="seed", count=1, devices=2, device="cpu", out=tmp_path, **recipe)[0]

    saves, write, before = [], resuming.write_atomic, dict(os.environ)
    monkeypatch.setattr(resuming, "write_atomic", lambda *save: saves.append(save) or write(*save))
    whole = read_header(file := train())
    ours, theirs = ([line.split() for line in (tmp_path / f"rank-{n}").read_text().splitlines()] for n in (0, 1))
    assert len(ours) == len({weights for weights, *_ in ours}) == 12
    for mine, other in zip(ours, theirs, strict=True):
        assert mine[:2] == other[:2] and mine[1] == "16" and mine[2] != other[2]
    assert list(tmp_path.glob("replicates/[!.]*")) == [file] and whole.result["status"] == "ok"
    assert dict(os.environ) == before and not torch.distributed.is_initialized()

    file.unlink()
    write(*saves[0])
    assert read_header(train()).digest == whole.digest
    assert len((tmp_path / "rank-1").read_text().splitlines()) == 12 + 6
    (log,) = tmp_path.glob("logs/*/metrics.csv")
    assert [row["epoch"] for row in csv.DictReader(log.read_text().splitlines())] == ["1", "2", ""]


def test_a_network_that_cannot_be_sent_to_a_rank_is_refused(digits):
    network = OwnNet()
    network.lock = threading.Lock()
    with pytest.raises(rn.InputError, match="must be picklable"):
        rn.train_network(network, digits, "sgd", device="cpu", devices=2)


@pytest.mark.parametrize("recipe", [{"recipe": "fast_fgsm"}, {"recipe": "trades", "awp": 0.01, "ema": 0.5}])
def test_a_classifier_trains_under_a_users_ddp(digits, tmp_path, monkeypatch, recipe):
    def note(trainer, module):
        weights = torch.cat([weight.flatten() for weight in module.parameters()])
        torch.save((weights, trainer.callback_metrics["val_robust_accuracy"]), tmp_path / str(trainer.global_rank))

    def loss():
        return functional.cross_entropy(network.train()(digits.train.images[:64] / 255), digits.train.labels[:64])

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # which Lightning sets, and leaves
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    network, loader = OwnNet(), loader_of(digits.train[:64], 16)
    before, callbacks = loss(), [LambdaCallback(on_train_end=note)]
    trainer = trainer_of(max_epochs=2, devices=2, strategy="ddp_fork", num_sanity_val_steps=0, callbacks=callbacks)
    monkeypatch.chdir(tmp_path)
    trainer.fit(rn.Classifier(network, **recipe, pgd_steps=2, lr=0.02), loader, loader)
    torch.testing.assert_close(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), rtol=0, atol=0)
    assert loss() < before
