"""Format 1, written out by hand. These files must open in every later release."""

import hashlib
import json

import pytest
import safetensors.torch
import torch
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
