"""Other people's checkpoints, as they save them."""

import argparse
import bz2
import collections
import copy
import datetime
import enum
import functools
import gzip
import json
import lzma
import os
import pickle
import tarfile
import time
import zipfile
from pathlib import Path

import lightning
import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import robustnets as rn
from robustnets.storage.locating import find_checkpoints

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]
IMAGES = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def net(seed=9):
    torch.manual_seed(seed)
    layers = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "flat": nn.Flatten(), "score": nn.Linear(16, 5)}
    return nn.Sequential(collections.OrderedDict(layers)).eval()


RAW, EMA = net(0).state_dict(), net(1).state_dict()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def is_network(model, seed):
    return torch.equal(model(IMAGES), net(seed)(IMAGES))


def parameters(file, **keywords):
    return sum(np.prod(row["shape"]) for row in rn.inspect(file, **keywords).rows)


@pytest.fixture
def saved(tmp_path):
    def save(content, **keywords):
        torch.save(content, tmp_path / "net.pt", **keywords)
        return tmp_path / "net.pt"

    return save


class Normalize(nn.Module):
    def __init__(self, mean=MEAN, std=STD, persistent=True):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1), persistent)
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1), persistent)

    def forward(self, images):
        return (images - self.mean) / self.std


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


def adam_state():
    optimiser = torch.optim.Adam((model := net()).parameters())
    model(IMAGES).sum().backward()
    optimiser.step()
    return optimiser


@pytest.mark.parametrize(
    ("content", "raw", "ema"),
    [
        ({"state_dict": RAW, "state_dict_ema": EMA}, "state_dict", "state_dict_ema"),
        ({"model": RAW, "model_ema": under("module.", EMA) | {"n_averaged": torch.tensor(3)}}, "model", "model_ema"),
        ({"state_dict": under("student.", RAW) | under("teacher.", EMA)}, "student", "teacher"),
        (under("online.", RAW) | under("averaged.module.", EMA), "online", "averaged"),
        (RAW | under("ema_", EMA), ".", "ema_"),
        (RAW | {"shadow": EMA}, ".", "shadow"),
        ({"state_dict": RAW | under("swa.", EMA)}, "state_dict", "swa"),
        ({"state_dict": RAW, "callbacks": {"EMA": {"weights": EMA}}}, "state_dict", "weights"),
        ({"net": RAW, "ema": {"decay": 0.9, "shadow_params": list(net(1).parameters())}}, "net", "shadow_params"),
        ({"net": RAW, "shadow": dict(net(1).named_parameters())}, "net", "shadow"),
        ([RAW, EMA], "0", "1"),
        ({"model": net(0), "ema": net(1)}, "model", "ema"),
    ],
)
def test_the_user_chooses_among_several_networks(saved, content, raw, ema):
    file = saved(content)
    for read in (functools.partial(rn.load_model, model=net()), rn.inspect, rn.fit_laws):
        with pytest.raises(rn.InputError, match=r"several networks.*checkpoint_key") as refusal:
            read(file)
        assert raw in str(refusal.value) and ema in str(refusal.value)
    assert is_network(rn.load_model(file, net(), key=raw), 0) and is_network(rn.load_model(file, net(), key=ema), 1)
    mean = rn.fit_laws(file, key=ema)["conv.weight"].evidence["mean"]
    assert mean == pytest.approx(EMA["conv.weight"].mean().item(), abs=1e-6)
    with pytest.raises(rn.InputError, match="nothing under absent"):
        rn.load_model(file, net(), key="absent")


@pytest.mark.parametrize(
    "content",
    [
        under("model.", RAW) | under("attacker.model.", RAW),
        {"model": RAW, "model_ema": copy.deepcopy(RAW)},
        {"best_acc": torch.tensor(0.9), "student": RAW},
        {"best_model": RAW, "loss": torch.tensor(0.1, requires_grad=True), "val_losses": torch.rand(30)},
        {"net": RAW, "adam": adam_state().state_dict(), "rng": torch.get_rng_state(), "confusion": torch.rand(5, 5)},
        {"net": RAW, "history": {"loss": list(torch.rand(9)), "acc_mean": torch.tensor(0.5)}, "best": np.bool_(True)},
        {"state_dict": under("net.", RAW) | {"criterion.weight": torch.ones(5)}},
        RAW | {"best_acc1": torch.tensor(0.9), "loss_fn.pos_weight": torch.ones(5), "conv.total_ops": torch.zeros(1)},
        {"net": RAW, "class_weights": torch.ones(5), "hparams": {"weight": torch.ones(5)}, "top5": torch.ones(1)},
        torch.optim.swa_utils.AveragedModel(net(0)).state_dict(),
        {name: tensor.numpy() for name, tensor in RAW.items()},
        (RAW, adam_state().state_dict(), 7),
        net(0),
    ],
)
def test_one_network_among_other_things_loads(saved, content):
    assert is_network(rn.load_model(file := saved(content), net()), 0)
    assert parameters(file) == 205


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_objects_beside_the_weights_are_never_built(saved, tmp_path, protocol, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = [
        *(Trap(), OmegaConf.create({"a": {"b": [1, "${a}"]}}), Path("data"), Colour.RED, Settings(a=1), {1, 2}, b""),
        *(collections.defaultdict(list, a=[1]), collections.deque([1]), datetime.datetime.now(datetime.UTC), 10**30),
        *(
            {np.int64(1): 2, Colour.RED: frozenset("a")},
            np.random.get_state(),
            functools.partial(torch.optim.SGD, lr=1),
        ),
        *(pandas.DataFrame({"a": [0.5]}), torch.device("cpu"), torch.float16, range(3), adam_state()),
    ]
    content = {"args": argparse.Namespace(objects=objects), "model": Settings(RAW)}
    file = saved(content, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert is_network(rn.load_model(file, net()), 0) and not (tmp_path / "ran").exists()
    with pytest.raises(rn.InputError, match=r"could run code.*\n.*state dict"):
        rn.load_model(saved(Trap(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped), net())
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_file_with_hydras_config_loads(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self, net, config, root, optimiser):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = net

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).sum())
            return loss

        def configure_optimizers(self):
            return self.hparams.optimiser(self.parameters())

    module = Module(net(0), OmegaConf.create({"lr": 1}), Path("data"), functools.partial(torch.optim.Adam, lr=0.1))
    best = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[best], **quiet).fit(
        module, DataLoader(IMAGES, batch_size=2)
    )
    assert torch.equal(rn.load_model(best.best_model_path, net())(IMAGES), module.net.eval()(IMAGES))
    assert parameters(best.best_model_path) == 205


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (under("normalize.", Normalize().state_dict()) | under("model.", RAW), "normalize.mean, normalize.std"),
        ({"best_model": nn.Sequential(Normalize(), net(0)).state_dict()}, "0.mean, best_model.0.std"),
        (RAW | {"mu": torch.tensor(MEAN), "sigma": torch.tensor(STD)}, "mu, sigma"),
        ({"net": RAW, "mean": MEAN, "std": tuple(STD)}, "mean, std"),
        ({"net": RAW, "normalization": {"mean": np.array(MEAN), "std": np.array(STD)}}, "normalization.std"),
        (nn.Sequential(Normalize(persistent=False), net(0)), "0.mean, 0.std"),
    ],
)
def test_a_normalisation_is_never_dropped(saved, content, named):
    def behind(normalize):
        model = net()
        model.add_module("normalize", normalize)  # held, and not in the state dict
        return model

    file = saved(content)
    for model in (net(), behind(Normalize(STD, MEAN, persistent=False))):
        with pytest.raises(rn.InputError, match=rf"{named}\.\n.*normalize.mean=\[0.4914,0.4822,0.4465\]"):
            rn.load_model(file, model)
    assert torch.equal(rn.load_model(file, behind(Normalize(persistent=False))).conv.weight, RAW["conv.weight"])


def test_a_normalisation_of_plain_numbers(saved):
    with pytest.raises(rn.InputError, match=r"normalize.mean=\[0.1307\]"):
        rn.load_model(saved({"model": RAW, "mean": 0.1307, "std": 0.3081}), net())
    assert is_network(rn.load_model(saved({"model": RAW, "mean": 0.9, "sigma": 0.25}), net()), 0)


def test_choosing_a_network_keeps_the_shared_normalisation(saved):
    with pytest.raises(rn.InputError, match="unused: mean, std"):
        rn.load_model(saved({"model": RAW, "ema": EMA, "mean": MEAN, "std": STD}), net(), key="ema")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"state_dict": under("model.", RAW) | {"temperature": torch.tensor(2.0)}}, "temperature"),
        ({"model": RAW, "temperature": nn.Parameter(torch.tensor(2.0))}, "temperature"),
        ({"model": RAW, "head": nn.Linear(5, 2).state_dict()}, "head.weight, head.bias"),
        (under("model.", RAW) | {"_extra_state": torch.ones(9, dtype=torch.uint8)}, "_extra_state"),
        ({"model": RAW, "offset": torch.ones(5)}, "offset"),
        ({"state_dict": under("model.", RAW) | {"step_size": torch.ones(5)}}, "step_size"),
        (under("model.", RAW) | under("top_norm.", nn.LayerNorm(5).state_dict()), "top_norm.bias"),
        ({"model": RAW, "lr": nn.Parameter(torch.ones(1))}, "lr"),
        ({"model": RAW, "score_bias": torch.ones(5)}, "score_bias"),
        ({"model": RAW, "time_embedding": torch.ones(5, 4)}, "time_embedding"),
        ({"model": RAW, "train_mean": torch.ones(3, 4, 4)}, "train_mean"),
    ],
)
def test_a_learned_tensor_is_loaded_or_named(saved, content, named):
    with pytest.raises(rn.InputError, match=rf"unused: .*{named}\.\n.*checkpoint_key=\S*model "):
        rn.load_model(file := saved(content), net())
    assert is_network(rn.load_model(file, net(), key="model"), 0)


def test_a_key_does_not_cut_a_network_short(saved):
    with pytest.raises(rn.InputError, match=r"unused: more\.weight"):
        rn.load_model(saved({"model": RAW | {"more.weight": torch.ones(5, 5)}}), net(), key="model")


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64])
def test_a_weight_is_not_cast_to_another_kind_of_number(saved, dtype):
    with pytest.raises(rn.InputError, match=f"conv.weight is {dtype}"):
        rn.load_model(saved(RAW | {"conv.weight": RAW["conv.weight"].to(dtype)}), net())


def test_the_parts_of_one_model_load_together(saved):
    both = rn.load_model(saved({"a": RAW, "b": EMA}), nn.ModuleDict({"a": net(), "b": net()}))
    assert is_network(both["a"], 0) and is_network(both["b"], 1)


def test_tied_weights(tmp_path, saved):
    def pair(tied):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    safetensors.torch.save_model(original := pair(True), file := str(tmp_path / "tied.safetensors"))
    assert torch.equal(rn.load_model(file, pair(True))(IMAGES), original(IMAGES))
    with pytest.raises(rn.InputError, match="the model ties them"):
        rn.load_model(saved(pair(False).state_dict()), pair(True))


@pytest.mark.parametrize(
    ("name", "save"), [("model{}.safetensors", safetensors.torch.save_file), ("pytorch_model{}.bin", torch.save)]
)
def test_shards_are_one_checkpoint(tmp_path, name, save):
    homes = {tensor: name.format(f"-0000{1 + number % 2}-of-00002") for number, tensor in enumerate(RAW)}
    for shard in set(homes.values()):
        save({tensor: RAW[tensor] for tensor in RAW if homes[tensor] == shard}, tmp_path / shard)
    (index := tmp_path / f"{name.format('')}.index.json").write_text(json.dumps({"weight_map": homes}))
    torch.save(adam_state().state_dict(), tmp_path / "optimizer.pt")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    for path in (tmp_path, index, tmp_path / shard):
        assert is_network(rn.load_model(path, net()), 0) and find_checkpoints(path) == [index]
    (tmp_path / shard).unlink()
    with pytest.raises(rn.InputError, match=f"shard {shard}, which is not in its folder"):
        rn.inspect(tmp_path)


def archive(opened):
    with opened as file:
        (file.write if isinstance(file, zipfile.ZipFile) else file.add)(__file__, "net.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "named"),
    [
        (lambda file: torch.jit.save(torch.jit.trace(net(), IMAGES), file), "TorchScript"),
        (lambda file: torch.export.save(torch.export.export(net(), (IMAGES,)), file), "torch.export"),
        (lambda file: np.savez(file, weight=np.ones(3)), "npz"),
        (lambda file: np.save(file, np.ones(3)), "NumPy array"),
        (lambda file: pickle.dump(RAW, file), "plain pickle"),
        (lambda file: torch.save(net(), file, _use_new_zipfile_serialization=False), "whole pickled module"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
        (lambda file: file.write(b"\x08\x08\x12\x07pytorch"), "ONNX"),
        (lambda file: file.write(b"\x89HDF\r\n\x1a\n"), "Keras"),
        (lambda file: file.write(b"<!DOCTYPE html>"), "web page"),
        (lambda file: file.write(gzip.compress(b"a")), "gzip"),
        (lambda file: file.write(bz2.compress(b"a")), "bzip2"),
        (lambda file: file.write(lzma.compress(b"a")), "xz"),
        (lambda file: archive(zipfile.ZipFile(file, "w")), "zip archive"),
        (lambda file: archive(tarfile.open(fileobj=file, mode="w")), "tar archive"),  # noqa: SIM115
        (lambda file: torch.save(adam_state().state_dict(), file), "optimiser state"),
    ],
)
def test_a_healthy_file_is_named_for_what_it_is(tmp_path, monkeypatch, save, named):
    monkeypatch.chdir(tmp_path)
    with Path("net.safetensors").open("wb") as file:
        save(file)
    with pytest.raises(rn.InputError, match=named) as refusal:
        rn.inspect("net.safetensors")
    assert "damaged" not in str(refusal.value) and "delete" not in str(refusal.value)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_short_is_damaged(saved, zipped):
    file = saved(RAW, _use_new_zipfile_serialization=zipped)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(rn.InputError, match="is damaged"):
        rn.inspect(file)


def nested(depth, copies=1):
    return functools.reduce(lambda inner, _: dict.fromkeys(range(copies), inner), range(depth), RAW)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"weight": torch.ones(1).expand(60_000, 60_000)}, "expanded tensor of 3,600,000,000 values"),
        (lambda: {"weight": torch.empty(10**5, 10**5, layout=torch.sparse_coo)}, "sparse or expanded"),
        (lambda: dict.fromkeys(map(str, range(1000)), torch.ones(300, 300)), "repeats"),
        (lambda: dict.fromkeys(map(str, range(30_000)), torch.ones(1, 1)), "limit is 20,000"),
        (lambda: {"weight": torch.ones(3, 3, device="meta")}, "no values for weight"),
        (lambda: {"weight": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])}, "nested"),
        (lambda: nested(250), "over 200 deep"),
    ],
)
def test_what_is_past_a_limit_is_refused_quickly(saved, make, message):
    file, began = saved(content := make()), time.process_time()
    for read, given in (
        (rn.inspect, file),
        (functools.partial(rn.load_model, model=net()), file),
        (rn.fit_laws, content),
    ):
        with pytest.raises(rn.InputError, match=message):
            read(given)
    assert time.process_time() - began < 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda tensor: tensor.to(torch.float8_e4m3fn),
        lambda tensor: torch.quantize_per_tensor(tensor, 0.5, 0, torch.qint8),
        lambda tensor: torch.view_as_complex(tensor.view(2, 1, 2)),
        lambda tensor: tensor[:1].expand(2, 2),
    ],
)
def test_unusual_tensors_are_described(saved, convert):
    (row,) = rn.inspect(saved({"weight": convert(torch.tensor([[0.0, 3], [1, 2]])), "p": Path()})).rows
    assert row["mean"] == 1.5


def test_cycles_and_repeated_dicts_end(saved):
    cyclic = {"model": RAW, "all": [nested(60, copies=2)]}
    cyclic["self"] = cyclic
    assert is_network(rn.load_model(file := saved(cyclic), net()), 0) and parameters(file) == 205
