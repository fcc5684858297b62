import argparse
import errno
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from filelock import Timeout
from toys import OwnNet

import robustnets as rn
from robustnets.storage.atomic import locked, write_atomic
from robustnets.storage.checkpoints import read_network
from robustnets.storage.records import Record, read_record, write_record


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomic(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*file"):
        write_atomic(tmp_path / "file", b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_without_locks_works(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    with locked(tmp_path / "file"), pytest.raises(Timeout), locked(tmp_path / "file", wait=False):
        pass
    monkeypatch.setattr("fcntl.flock", unsupported)
    with locked(tmp_path / "file", wait=False):
        write_atomic(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x01", lambda data: b"", lambda data: data[:40]]
)
def test_a_damaged_file_is_named(replicates, tmp_path, damage):
    (file := tmp_path / "copy.safetensors").write_bytes(damage(replicates[0].read_bytes()))
    with pytest.raises(rn.InputError, match=r"copy\.safetensors is damaged"):
        rn.load_model(file)


def test_an_edited_result_and_a_newer_format_are_refused(tmp_path):
    write_record(file := tmp_path / "a.json", Record("comparison", {"p_value": 0.5}))
    stored = json.loads(file.read_text())
    assert read_record(file)[0].result == {"p_value": 0.5}
    for change, message in (({"result": {"p_value": 0.01}}, "damaged"), ({"format": 99}, "upgrade")):
        file.write_text(json.dumps(stored | change))
        with pytest.raises(rn.InputError, match=message):
            read_record(file)


@pytest.mark.parametrize(
    "save",
    [
        lambda state, file: torch.save(state, file),
        lambda state, file: torch.save(state, file, _use_new_zipfile_serialization=False),
        lambda state, file: torch.save(
            {"model": state, "args": argparse.Namespace(lr=np.float64(1)), "torch": torch.__version__}, file
        ),
        lambda state, file: safetensors.torch.save_file(state, file),
        lambda state, file: torch.save({"epoch": 3, "net": {f"module.{k}": v for k, v in state.items()}}, file),
        lambda state, file: torch.save({"state_dict": {f"model._orig_mod.{k}": v for k, v in state.items()}}, file),
        lambda state, file: torch.save({"model": {"state_dict": state}, "best": torch.tensor(0.9)}, file),
    ],
)
def test_other_peoples_checkpoints_load(tmp_path, save):
    original, images = OwnNet().eval(), torch.rand(2, 3, 32, 32)
    save(original.state_dict(), tmp_path / "net.th")
    assert torch.equal(rn.load_model(tmp_path / "net.th", OwnNet())(images), original(images))
    assert len(read_network(tmp_path / "net.th").parameters) == 8


def test_a_checkpoint_saved_on_a_gpu_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save({"weight": torch.ones(2, 2)}, tmp_path / "gpu.pt")
    assert read_network(tmp_path / "gpu.pt").parameters["weight"].sum() == 4


def test_no_code_in_a_checkpoint_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Trap(), tmp_path / "net.pt")
    with pytest.raises(rn.InputError, match=r"could run code.*\n.*state dict"):
        rn.load_model(tmp_path / "net.pt", OwnNet())
    original, images = OwnNet().eval(), torch.rand(2, 3, 32, 32)
    for content in (original, {"args": argparse.Namespace(hook=Trap()), "model": original.state_dict()}):
        torch.save(content, tmp_path / "net.pt")
        assert torch.equal(rn.load_model(tmp_path / "net.pt", OwnNet())(images), original(images))
    assert not (tmp_path / "ran").exists()


def test_weights_of_another_network_are_refused(tmp_path):
    torch.save(OwnNet(channels=4).state_dict(), tmp_path / "net.pt")
    with pytest.raises(rn.InputError, match="does not fit OwnNet: size mismatch"):
        rn.load_model(tmp_path / "net.pt", OwnNet())
    with pytest.raises(rn.InputError, match="model="):
        rn.load_model(tmp_path / "net.pt")
