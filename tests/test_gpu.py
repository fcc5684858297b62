import pytest
import torch
from toys import NoisyLinear

import robustnets as rn
from robustnets.attacks.table import ATTACKS
from robustnets.distribution.laws import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["sgd", "fast", "fast_fgsm"])
def test_a_replicate_trains_on_the_gpu_and_loads_on_the_cpu(digits, sample, tmp_path, recipe):
    (file,) = rn.train("cnn", digits, replicates="seed", count=1, recipe=recipe, epochs=5, device="cuda", out=tmp_path)
    assert (rn.load_model(file)(sample[0]).argmax(1) == sample[1]).float().mean() > 0.85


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
