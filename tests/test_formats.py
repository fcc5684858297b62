"""Format 1, written out by hand. These files must open in every later release."""

import hashlib
import json

import pytest
import safetensors.torch
import torch
from scipy import stats
from torch import nn

import robustnets as rn
from robustnets.models.architecture import Architecture

ESTIMATE = {"value": 0.5, "low": 0.1, "high": 0.9, "per_image": [1.0, 0.0], "shared_variance": 0.0}


def record(kind, result, settings, tensors):
    digest = hashlib.sha256(json.dumps(result, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode() + tensor.numpy().tobytes())
    fields = {"format": 1, "kind": kind, "result": result, "settings": settings, "inputs": {}, "context": {}}
    return json.dumps(fields | {"revision": 1, "order": list(tensors), "digest": digest.hexdigest()})


def test_a_defense(tmp_path):
    law = {"family": "student_t", "parameters": {"loc": 3.0, "scale": 1e-9, "df": 5.0}, "shape": [2, 1, 1, 1]}
    result = {
        "defense": {"layers": 1, "fraction": 1.0, "members": 2, "combine": "mean"},
        "laws": {"0.weight": law | {"dead": 0.0, "dead_width": 0.0, "evidence": {}}},
        "architecture": None,
        "normalize": {"mean": [0.5], "std": [0.25]},
    }
    tensors = {"0.weight": torch.zeros(2, 1, 1, 1), "0.bias": torch.tensor([0.0, 1.0])}
    safetensors.torch.save_file(
        tensors, tmp_path / "d.safetensors", {"robustnets": record("defense", result, {}, tensors)}
    )
    defended = rn.load_model(tmp_path / "d.safetensors", nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten()))
    assert defended.member(torch.ones(1, 1, 1, 1))[0].tolist() == pytest.approx([6, 7])


def written(path, kind, result, tensors):
    safetensors.torch.save_file(tensors, path, {"robustnets": record(kind, result, {}, tensors)})
    return path


@pytest.mark.parametrize(
    ("family", "parameters", "density"),
    [
        ("constant", {"loc": 0.5}, 1),
        ("normal", {"loc": 1.0, "scale": 2.0}, stats.norm.pdf(0.5, 1, 2)),
        ("laplace", {"loc": 1.0, "scale": 2.0}, stats.laplace.pdf(0.5, 1, 2)),
        ("student_t", {"loc": 1.0, "scale": 2.0, "df": 3.0}, stats.t.pdf(0.5, 3, 1, 2)),
        ("generalised_normal", {"loc": 1.0, "scale": 2.0, "beta": 3.0}, stats.gennorm.pdf(0.5, 3, 1, 2)),
        ("johnson_su", {"loc": 1.0, "scale": 2.0, "a": -1.0, "b": 3.0}, stats.johnsonsu.pdf(0.5, -1, 3, 1, 2)),
        ("mixture", {"shares": [0.25, 0.75], "locs": [0.5, 99.0], "scales": [1.0, 2.0]}, stats.norm.pdf(0) / 4),
        ("empirical", {"knots": [-1.0, 0.0, 2.0], "ranks": [0.1, 0.5, 0.9], "tails": [1.0, 1.0]}, 0.4 / 2),
    ],
)
def test_a_layer_law(tmp_path, family, parameters, density):
    law = {"family": family, "parameters": parameters, "shape": [9], "dead": 0.25, "dead_width": 1e-6, "evidence": {}}
    laws = rn.load_laws(written(tmp_path / "l.safetensors", "laws", {"laws": {"w": law}}, {}))
    assert laws["w"].log_prob(torch.tensor([0.5])).exp().item() == pytest.approx(0.75 * density)


def test_weight_and_filter_laws(tmp_path):
    described = {"b": {"family": "normal", "evidence": {}}, "w": {"family": "multivariate_normal", "evidence": {}}}
    tensors = {
        "law/centre/b": torch.tensor([1.0]),
        "law/scale/b": torch.tensor([2.0]),
        "law/centre/w": torch.tensor([[[1.0, 2.0]]]),
        "law/scale/w": torch.tensor([[[2.0]]]),
        "law/factor/w": torch.tensor([[1.0, 0.0], [0.5, 1.0]]),
    }
    laws = rn.load_laws(written(tmp_path / "l.safetensors", "laws", {"laws": described}, tensors))
    assert laws["b"].log_prob(torch.zeros(1)).item() == pytest.approx(stats.norm.logpdf(0, 1, 2))
    joint = stats.multivariate_normal.logpdf([0, 0], [1, 2], [[4, 2], [2, 5]])
    assert laws["w"].log_prob(torch.zeros(1, 1, 2)).sum().item() == pytest.approx(joint)


def test_a_replicate(tmp_path):
    architecture = {"name": "cnn", "width": 0.125, "classes": 10, "mean": [0.5] * 3, "std": [0.25] * 3}
    original, images = Architecture(**architecture).build().eval(), torch.rand(2, 3, 32, 32)
    tensors = {name: tensor.contiguous() for name, tensor in original.state_dict().items()}
    file = written(tmp_path / "r.safetensors", "replicate", {"architecture": architecture, "normalize": None}, tensors)
    torch.testing.assert_close(rn.load_model(file)(images), original(images))
    assert rn.inspect(file).rows[0]["tensor"] == "conv1.weight"


def test_a_verdict(tmp_path):
    verdict = dict.fromkeys(("clean", "robust"), ESTIMATE) | {
        "threats": {"whitebox": ESTIMATE, "query": "not asked for"},
        "graybox": {},
        "attacks": [
            {"source": "whitebox", "attack": "pgd", "accuracy": ESTIMATE, "seconds": 1, "queries": 0, "gradients": 4}
        ],
        "warnings": [],
        "curve": [[0.1, ESTIMATE]],
        "resubmitted": {"2": ESTIMATE},
    }
    verdict |= {
        "eps": 0.1,
        "norm": "linf",
        "seed": 0,
        "random": False,
        "draws": 1,
        "images_digest": "",
        "seconds": 1,
        "queries": 4,
        "gradients": 4,
    }
    (tmp_path / "verdicts").mkdir()
    (tmp_path / "verdicts/v.json").write_text(
        record("verdict", {"verdict": verdict, "clean": ESTIMATE}, {"attack": {"eps": 0.1}}, {})
    )
    assert rn.load_results(tmp_path).loc[0, ["whitebox", "robust_high", "attack.eps"]].tolist() == [0.5, 0.9, 0.1]


@pytest.mark.parametrize(("name", "pinned"), [("cnn", "6e955096"), ("vgg16", "a51b8d28"), ("inception_v3", "dc4f3253")])
def test_an_architecture_keeps_its_tensors(name, pinned):
    state = Architecture(name, width=0.125, classes=10, mean=[0.5] * 3, std=[0.25] * 3).build().state_dict()
    assert (
        hashlib.sha256(str([(key, list(value.shape)) for key, value in state.items()]).encode()).hexdigest()[:8]
        == pinned
    )
