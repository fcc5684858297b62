import pytest
import torch
from toys import NoisyLinear, OwnNet

import robustnets as rn
from robustnets.attacks.table import ATTACKS
from robustnets.distribution.laws import FAMILIES
from robustnets.storage.records import read_header
from robustnets.training import resident

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["sgd", "fast", "fast_fgsm", "pgd", "trades"])
def test_a_replicate_trains_on_the_gpu_and_loads_on_the_cpu(digits, sample, tmp_path, recipe):
    (file,) = rn.train("cnn", digits, replicates="seed", count=1, recipe=recipe, epochs=5, device="cuda", out=tmp_path)
    assert (rn.load_model(file)(sample[0]).argmax(1) == sample[1]).float().mean() > 0.85


@pytest.mark.parametrize("recipe", ["sgd", "fast"])
def test_a_replayed_step_learns_what_a_plain_one_does(digits, tmp_path, monkeypatch, recipe):
    def losses(out):
        options = {"recipe": recipe, "epochs": 2, "lr": 0.003, "muon_lr": 0.003 * (recipe == "fast"), "batch_size": 64}
        (file,) = rn.train("cnn", digits, replicates="bayesian", count=1, precision="fp32", out=out, **options)
        return [row["train_loss"] for row in read_header(file).result["history"]]

    replayed = losses(tmp_path / "replayed")
    monkeypatch.setattr(resident, "Replayed", lambda work, device: work)
    assert replayed == pytest.approx(losses(tmp_path / "plain"), rel=0.02)


@pytest.mark.parametrize("recipe", ["sgd", "fast", "pgd"])
@pytest.mark.parametrize("faster", [{"compile": True}, {"fused": True}, {"compile": True, "fused": True}])
def test_a_compiled_or_fused_step_learns_what_a_plain_one_does(digits, tmp_path, recipe, faster):
    def losses(out, **options):
        options |= {"recipe": recipe, "epochs": 2, "lr": 0.003, "muon_lr": 0.003 * (recipe == "fast"), "ema": 0.9}
        files = rn.train("cnn", digits, replicates="seed", count=2, precision="fp32", batch_size=64, out=out, **options)
        return [row["train_loss"] for file in files for row in read_header(file).result["history"]]

    plain = losses(tmp_path / "plain")
    assert len(plain) == 4 and losses(tmp_path / "faster", **faster) == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize("options", [{"optimizer": "adamw", "fused": True}, {"devices": 2}])
def test_adam_and_several_gpus_train_with_validation_and_an_average(digits, sample, tmp_path, options):
    if options.get("devices", 1) > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    (file,) = rn.train("cnn", digits, replicates="seed", count=1, recipe="pgd", ema=0.9, out=tmp_path, **options)
    assert read_header(file).result["best_epoch"]
    assert (rn.load_model(file)(sample[0]).argmax(1) == sample[1]).float().mean() > 0.85


def test_a_users_network_trains_in_fp16(digits, sample, tmp_path):
    (file,) = rn.train(OwnNet, digits, replicates="seed", count=1, epochs=10, precision="fp16", out=tmp_path)
    assert (rn.load_model(file, OwnNet())(sample[0]).argmax(1) == sample[1]).float().mean() > 0.5


@pytest.mark.parametrize(
    "overrides",
    [
        "defense=tuned defense.images=20 law.family=mixture",
        "defense=hardened defense.epochs=3 law=filter defense.biases=true defense.layers=2 defense.rescale=true",
    ],
)
def test_a_defense_is_trained_with_its_draws(cli, tmp_path, overrides):
    cli(f"evaluate QUICK attack=whitebox device=cuda {overrides}")
    assert rn.load_results(tmp_path / "runs/demo").query("kind == 'verdict'")["clean"].min() > 0.7


@pytest.mark.parametrize("family", FAMILIES)
def test_laws_sample_on_the_gpu(family):
    law = rn.fit_laws([{"w": torch.randn(5000)}], family=family)["w"]
    drawn = law.sample(50_000, torch.Generator("cuda").manual_seed(0))
    assert drawn.is_cuda and drawn.std().item() == pytest.approx(1, rel=0.2)


def test_a_frozen_ensemble_is_the_same_on_both_devices(base, laws, sample):
    frozen = rn.RandomEnsemble(base, laws, layers=2).freeze(0)
    on_cpu = frozen(sample[0])
    torch.testing.assert_close(frozen.cuda()(sample[0].cuda()).cpu(), on_cpu, atol=0.05, rtol=0.02)


def test_the_verdict_matches_the_closed_form():
    model = NoisyLinear()
    images, labels = model.task(200)
    truth, before = model.chance(images, labels, 0.008).mean().item(), torch.cuda.get_rng_state()
    assert rn.evaluate(model.cuda(), images, labels, 0.008).robust.value == pytest.approx(truth, abs=0.011)
    assert torch.equal(before, torch.cuda.get_rng_state())


def test_every_attack_runs_on_an_ensemble(base, laws, sample):
    names = [name for name, entry in ATTACKS.items() if "linf" in entry.norms]
    verdict = rn.evaluate(
        rn.RandomEnsemble(base, laws, members=2).cuda(), *sample, 0.3, attacks=names, steps=3, queries=50
    )
    assert {found.attack for found in verdict.attacks} >= set(names) and verdict.robust.value < 0.1
