import csv
import gc
import math
import os
import signal
import warnings
import weakref

import pytest
import torch
from scipy.stats import kurtosis
from torch import nn
from toys import OwnNet

import robustnets as rn
from robustnets.composition import preset_names
from robustnets.data.dataset import Split
from robustnets.hardware import pick_precision
from robustnets.models.architecture import BUILDERS, Architecture
from robustnets.storage.records import read_header
from robustnets.storage.status import stored_status
from robustnets.training import resident, resuming
from robustnets.training.batches import Batches
from robustnets.training.designs import Design
from robustnets.training.fit import train_network
from robustnets.training.objectives.fast_fgsm import FastFGSM
from robustnets.training.objectives.pgd import PGD
from robustnets.training.optimiser import Optimiser
from robustnets.training.outcome import status_of
from robustnets.training.recipes import Recipe
from robustnets.training.resident import ResidentClassifier

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fewer(digits):
    """Enough for a small network to learn from."""
    return rn.Dataset("fewer", digits.train[:448], digits.test[:150], mirror=False)


def recipe_of(name="sgd", **changes):
    return Recipe.of(name, **changes)


def batches_of(split, design, device=CPU, **changes):
    return Batches(split, design.resample(len(split)), recipe_of(**changes), True, 0, device, torch.channels_last)


def train_one(data, out, model="cnn", **options):
    return rn.train(
        model,
        data,
        **{"replicates": "bootstrap", "count": 1, "width": 0.125, "epochs": 3, "batch_size": 64, "out": out} | options,
    )


def digest(files):
    return read_header(files[0]).digest


def test_replicates_learn_and_their_accuracies_can_be_checked(replicates, digits):
    def accuracy(model, split):
        return (model(split.images / 255).argmax(1) == split.labels).double().mean().item()

    model, held, resample = (
        rn.load_model(replicates[0]),
        read_header(replicates[0]).result,
        rn.load_resample(replicates[0]),
    )
    assert held["test_accuracy"] == pytest.approx(accuracy(model, digits.test)) and held["test_accuracy"] > 0.9
    assert held["oob_accuracy"] == pytest.approx(accuracy(model, digits.train[resample.out_of_bag]))
    assert not torch.isin(resample.out_of_bag, resample.rows).any()
    assert "oob_accuracy" not in read_header(replicates[2]).result
    with (replicates[0].parents[1] / "logs" / replicates[0].stem / "metrics.csv").open() as log:
        assert [row["epoch"] for row in csv.DictReader(log)] == ["1", "2", "3", ""]


def test_a_resample_never_changes():
    assert Design("bootstrap", 0, 0).resample(50_000).rows[:4].tolist() == [20277, 20050, 20089, 16657]


def test_each_design_resamples_as_it_says():
    size = 50_000
    assert len(Design("bootstrap", 0, 0).resample(size).out_of_bag) / size == pytest.approx(1 / math.e, abs=0.01)
    assert torch.equal(Design("seed", 0, 0).resample(size).rows, torch.arange(size))
    subsample = Design("subsample", 0, 0, share=0.632).resample(size).rows
    assert len(subsample) == len(subsample.unique()) == 31_600
    weights = Design("bayesian", 0, 0).resample(size).weights
    assert (weights.mean().item(), weights.std().item()) == pytest.approx((1, 1), abs=0.03)
    assert Design("paired", 4, 0, base=1).init_seed == Design("seed", 1, 0).init_seed
    assert len({Design(kind, index, 0).init_seed for kind in ("seed", "bootstrap") for index in range(50)}) == 100
    crossed = [Design("crossed", index, 0) for index in range(9)]
    cells = [(tuple(design.resample(20).rows.tolist()), design.init_seed) for design in crossed]
    assert [len(set(part)) for part in (cells, *zip(*cells, strict=True))] == [9, 3, 3]


@pytest.mark.parametrize("design", [Design("bootstrap", 0, 0), Design("subsample", 0, 0, share=0.3)])
def test_an_epoch_shows_the_resample_and_nothing_else(design):
    split = Split(torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32), torch.arange(200))
    batches = batches_of(split, design, batch_size=20)
    images, labels = map(torch.cat, zip(*(batches[picks][:2] for picks in batches.plan(0)), strict=True))
    assert len(labels) == 200 and torch.equal((images[:, 0, 0, 0] * 255).round().long(), labels)
    assert torch.equal(labels.unique(), design.resample(200).rows.unique())


def test_augmentation_is_every_shift_and_flip():
    image = torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
    image[..., 10, 5] = 255
    batches = batches_of(
        Split(image.expand(500, -1, -1, -1), torch.zeros(500).long()), Design("seed", 0, 0), batch_size=500, shift=1
    )
    assert {tuple(place) for place in batches[batches.plan(0)[0]][0][:, 0].nonzero()[:, 1:].tolist()} == {
        (y, x) for y in (9, 10, 11) for x in (4, 5, 6, 25, 26, 27)
    }


def test_our_sgd_is_torchs():
    ours, theirs = (Architecture("cnn", 0.125).build() for _ in range(2))
    groups = [
        {"params": [p for p in theirs.parameters() if (p.ndim > 1) == decays], "weight_decay": 5e-4 * decays}
        for decays in (True, False)
    ]
    optimisers = {ours: Optimiser(ours, recipe_of()), theirs: torch.optim.SGD(groups, 0.05, 0.9, nesterov=True)}
    for images in torch.rand(3, 8, 3, 32, 32):
        for network, optimiser in optimisers.items():
            optimiser.zero_grad()
            network(images).square().mean().backward()
            optimiser.step(**{"rate": torch.tensor(0.5)} if network is ours else {})
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("filters", [8, 64])
def test_a_muon_step_is_nearly_the_gradients_orthogonal_factor(filters):
    layer = nn.Conv2d(3, filters, 3, bias=False).to(memory_format=torch.channels_last)
    nn.init.zeros_(layer.weight)
    layer.weight.grad = torch.randn_like(layer.weight)
    left, _, right = torch.linalg.svd(layer.weight.grad.flatten(1), full_matrices=False)
    optimiser = Optimiser(layer, recipe_of("fast", muon_lr=1))
    optimiser.step()
    assert torch.linalg.matrix_norm(layer.weight.flatten(1) + left @ right, 2) < 0.36


@pytest.mark.parametrize(
    ("name", "recipe"),
    [(name, recipe) for name in BUILDERS for recipe in (preset_names("recipe") if name == "cnn" else ["sgd"])],
)
def test_a_step_stays_on_its_device_and_never_waits_for_it(digits, name, recipe):
    """A meta tensor has no values, so any `.item()` or branch on one would raise."""
    meta = torch.device("meta")
    batches = batches_of(digits.train[:8], Design("bayesian", 0, 0), meta, cutout=4)
    module = ResidentClassifier(Architecture(name, 0.125).build(), recipe_of(recipe, pgd_steps=2), batches).to(meta)
    optimiser = module.configure_optimizers()
    module.learn(batches.plan(0)[0], torch.ones((), device=meta))
    assert {optimiser.state[weight]["velocity"].device for weight in module.parameters()} == {meta}  # none is unused


def test_a_recorded_step_takes_all_that_varies_as_tensors(digits, monkeypatch):
    """With a stand-in for the CUDA graph, which like it copies each call's arguments into its first."""
    recorded = []

    class Replayed:
        def __init__(self, work, device):
            self.work, self.held = work, None
            recorded.append(work.__self__.collapsed)

        def __call__(self, *inputs):
            self.held = self.held or [tensor.clone() for tensor in inputs]
            self.work(*(held.copy_(tensor) for held, tensor in zip(self.held, inputs, strict=True)))

    def history(**options):
        recipe = recipe_of("fast_fgsm", epochs=3, pgd_steps=2)
        return train_network(
            Architecture("cnn", 0.125).build(), digits.with_train_images(256), recipe, **options
        ).history

    monkeypatch.setattr(FastFGSM, "guard", lambda *_: {"fgsm_accuracy": 0.9, "pgd_accuracy": 0.0})
    monkeypatch.setattr(resident, "Replayed", Replayed)
    monkeypatch.setattr(ResidentClassifier, "on_gpu", True)
    assert history(device="cpu", cuda_graph=True) == history(device="cpu")
    assert recorded == [False, True]


def test_one_network_is_trained_in_place_and_measured(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = OwnNet()
    before = network.head.weight.std(correction=0).item()
    trained = train_network(network, digits, Recipe(epochs=3), device="cpu")
    right = network(digits.test.images / 255).argmax(1) == digits.test.labels
    assert trained.status == "ok" and trained.test_accuracy == right.double().mean().item() > 0.8
    weights = network.head.weight.detach().flatten()
    moments = {"std": weights.std(correction=0).item(), "kurtosis": kurtosis(weights), "initial_std": before}
    assert trained.layers["head.weight"] == pytest.approx(moments, rel=1e-3)
    assert trained.oob_accuracy is None and len(trained.history) == 3 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"precision": "float32"}, {"device": "gpu"}])
def test_an_unknown_precision_or_device_is_refused(digits, wrong):
    with pytest.raises(rn.InputError, match="choose from auto"):
        train_network(OwnNet(), digits, "fast", **wrong)


def test_a_network_that_returns_a_dict_trains_as_its_logits_would(digits, tmp_path):
    class Named(OwnNet):
        def forward(self, images):
            return {"logits": super().forward(images), "features": images.flatten(1)}

    options = {"recipe": "fast_fgsm", "epochs": 1, "out": tmp_path}
    named, plain = (read_header(train_one(digits, model=model, **options)[0]).result for model in (Named, OwnNet))
    assert named == plain and rn.plan("evaluate", Named, digits, out=tmp_path).seconds > 0


def test_precision_follows_the_hardware(monkeypatch):
    for native, expected in ((True, "bf16"), (False, "fp32")):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        assert pick_precision("auto", CPU) == expected


@pytest.mark.parametrize(("sent", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
@pytest.mark.parametrize(
    "options", [{}, {"recipe": "fast_fgsm", "model": lambda: OwnNet(dropout=0.2)}, {"recipe": "fast"}]
)
def test_an_interrupted_replicate_goes_on_to_the_same_bits(digits, tmp_path, monkeypatch, sent, raised, options):
    digits, options = (
        digits.with_train_images(330),
        options | {"batch_size": 32, "validation": 10 * ("model" in options)},
    )
    unbroken, step, epochs = train_one(digits, tmp_path / "whole", **options), ResidentClassifier.learn, []

    def interrupted(self, *picks, **options):
        epochs.append(self.current_epoch)
        if len(epochs) == 14:
            os.kill(os.getpid(), sent)
        return step(self, *picks, **options)

    monkeypatch.setattr(ResidentClassifier, "learn", interrupted)
    previous = signal.signal(sent, signal.default_int_handler if sent == signal.SIGINT else signal.SIG_DFL)
    with pytest.raises(raised) as stop:
        train_one(digits, tmp_path, **options)
    signal.signal(sent, previous)
    assert sent == signal.SIGINT or stop.value.code == 143
    assert not list(tmp_path.glob("replicates/*.safetensors"))
    assert torch.load(next(tmp_path.glob("replicates/*.ckpt")), weights_only=True)["epoch"] == 0

    assert digest(train_one(digits, tmp_path, **options)) == digest(unbroken)
    assert epochs.count(0) == 10  # the finished epoch was not trained again
    assert not list(tmp_path.glob("replicates/*.ckpt"))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), PermissionError(13, "Permission denied")])
def test_a_failed_save_is_an_error_and_loses_one_epoch(fewer, tmp_path, monkeypatch, failure):
    write = resuming.write_atomic

    def failing(path, content):
        if path.exists():
            raise failure
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(resuming, "write_atomic", failing)
        train_one(fewer, tmp_path)
    saved = (checkpoint := next(tmp_path.glob("replicates/*.ckpt"))).read_bytes()
    checkpoint.write_bytes(saved[:5000] + b"x" + saved[5001:])
    with pytest.raises(rn.InputError, match=r"\.ckpt is damaged"):
        train_one(fewer, tmp_path)
    checkpoint.write_bytes(saved)
    assert digest(train_one(fewer, tmp_path)) == digest(train_one(fewer, tmp_path / "whole"))


def test_a_replicate_does_not_depend_on_its_company_or_on_the_global_generator(fewer, tmp_path):
    alone = train_one(fewer, tmp_path / "alone", replicates="seed")
    torch.manual_seed(99)
    before = torch.get_rng_state()
    assert digest(train_one(fewer, tmp_path, replicates="both", count=2)[2:]) == digest(alone)
    assert torch.equal(before, torch.get_rng_state())
    assert digest(train_one(fewer, tmp_path, replicates="seed", seed=1)) != digest(alone)


@pytest.mark.parametrize(("lr", "status"), [(1e30, "diverged"), (1e-9, "at chance")])
def test_a_failed_replicate_is_named_and_left_out(fewer, tmp_path, lr, status):
    def flat():
        network = OwnNet()
        nn.init.zeros_(network.head.weight)
        nn.init.constant_(network.head.bias[:1], 5)
        return network

    with pytest.warns(UserWarning, match=f"flat bootstrap . is left out .{status}") as caught:
        assert train_one(fewer, tmp_path, flat, lr=lr, count=2) == []
    assert sum("left out" in str(warning.message) for warning in caught) == 2


def test_adversarial_training_is_more_robust(digits, tmp_path):
    plain, hardened = (
        rn.evaluate(
            rn.load_model(train_one(digits, tmp_path, width=0.25, epochs=5, **options)[0]),
            digits.test.images[:200],
            digits.test.labels[:200],
            0.1,
            threats=["whitebox"],
        )
        for options in ({}, {"recipe": "fast_fgsm", "eps": 0.1})
    )
    assert hardened.robust.low > plain.robust.high


@pytest.mark.parametrize(("collapsed", "steps", "status"), [({1}, [1, 5, 5], "ok"), ({3}, [1, 1, 1], "collapsed")])
def test_a_collapse_hands_over_to_pgd_or_is_named(fewer, tmp_path, monkeypatch, collapsed, steps, status):
    used, checks = {}, []

    def perturb(self, network, images, labels):
        used[len(checks)] = self.steps
        return images

    def guard(self, *_):
        checks.append(self)
        return {"fgsm_accuracy": 0.9, "pgd_accuracy": 0.02 if len(checks) in collapsed else 0.7}

    monkeypatch.setattr(PGD, "perturb", perturb)
    monkeypatch.setattr(FastFGSM, "guard", guard)
    with warnings.catch_warnings(action="ignore"):
        train_one(fewer, tmp_path, recipe="fast_fgsm", validation=0)
    assert list(used.values()) == steps and rn.load_results(tmp_path)["status"].tolist() == [status]


def test_a_cutout_is_one_grey_square():
    split = Split(torch.zeros(300, 3, 32, 32, dtype=torch.uint8), torch.zeros(300).long())
    batches = batches_of(split, Design("seed", 0, 0), batch_size=300, cutout=6)
    covered = batches[batches.plan(0)[0]][0][:, 0] > 0
    heights, widths = covered.any(2).sum(1), covered.any(1).sum(1)
    assert torch.equal(covered.sum((1, 2)), heights * widths) and heights.unique().tolist() == [3, 4, 5, 6]


def test_no_network_outlives_its_training(digits, tmp_path):
    alive = weakref.WeakSet()

    def build():
        alive.add(network := OwnNet())
        assert len(alive) <= 2
        return network

    gc.disable()
    try:
        assert len(train_one(digits, tmp_path, build, count=5, epochs=1)) == 5
    finally:
        gc.enable()


def test_a_users_network_is_passed_in_to_be_loaded(digits, tmp_path, sample):
    (file,) = train_one(digits, tmp_path, OwnNet)
    assert (rn.load_model(file, OwnNet())(sample[0]).argmax(1) == sample[1]).float().mean() > 0.8
    assert train_one(digits, tmp_path, OwnNet) == [file]
    assert train_one(digits, tmp_path, lambda: OwnNet(dropout=0.1)) != [file]


@pytest.mark.parametrize(
    ("scale", "right", "status"),
    [(1e13, 35, "diverged"), (1e3, 35, "diverged"), (1e9, 100, "diverged"), (10, 35, "ok"), (1e3, 95, "ok")],
)
def test_huge_logits_are_a_divergence_though_finite(scale, right, status):
    labels = torch.arange(100) % 10
    answers = torch.where(torch.arange(100) < right, labels, (labels + 1) % 10)
    assert status_of(nn.Identity(), scale * torch.eye(10)[answers], labels) == status


def test_a_replicate_that_blew_up_is_left_out_though_it_beats_chance(digits, tmp_path):
    with pytest.warns(UserWarning, match="left out .diverged"):
        assert train_one(digits, tmp_path, lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), lr=500) == []
    held = read_header(next(tmp_path.glob("replicates/*.safetensors"))).result
    assert held["test_accuracy"] > 0.3
    assert stored_status({"status": "ok", "history": held["history"]}) == "diverged"  # as 0.2 stored it
