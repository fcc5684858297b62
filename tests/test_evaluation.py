import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import NoisyLinear, OwnNet, Wrapped

import robustnets as rn
from robustnets.evaluation.estimates import estimate_accuracy, paired_difference

WHITEBOX = {"threats": ["whitebox"]}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.008), ("l2", 0.09)])
@pytest.mark.parametrize(
    "kind",
    [{"sigma": 0}, {"sigma": 0.5}, {"sigma": 2}, {"sigma": 0.5, "shared": True}, {"sigma": 0.5, "own_generator": True}],
)
def test_the_verdict_matches_the_closed_form(kind, norm, eps):
    model = NoisyLinear(**kind)
    images, labels = model.task(300)
    verdict = rn.evaluate(model, images, labels, eps, norm, draws=40, **WHITEBOX)
    truth = model.chance(images, labels, eps, norm).mean().item()
    assert verdict.random == bool(kind["sigma"])
    assert model.chance(verdict.adversarial, labels).mean().item() == pytest.approx(truth, abs=0.012)
    assert verdict.robust.value == pytest.approx(truth, abs=0.04 if "shared" in kind else 0.02)
    assert verdict.robust.low < truth < verdict.robust.high
    assert verdict.per_image.mean().item() == pytest.approx(verdict.robust.value)
    assert not verdict.warnings


@pytest.mark.parametrize("shared", [False, True])
def test_intervals_cover_images_and_draws(shared):
    model = NoisyLinear(sigma=3, shared=shared, shape=(1, 4, 4))

    def task(count, seed):  # one class only, so that a shared draw moves every image the same way
        images, labels = model.task(3 * count, seed)
        return images[labels == 1][:count], labels[labels == 1][:count]

    truth = model.chance(*task(100_000, 999)).mean().item()
    scores = [rn.score(model, *task(400, seed), seed=seed, draws=4) for seed in range(200)]
    assert sum(score.low < truth < score.high for score in scores) >= 183
    spread = np.std([score.value for score in scores])
    assert np.mean([score.high - score.low for score in scores]) < 1.3 * 2 * 1.96 * spread


def test_a_binary_interval_is_agresti_and_coulls():
    found = estimate_accuracy([1] * 81 + [0] * 182)  # Newcombe's example, 81 of 263
    assert (found.low, found.high) == pytest.approx((0.2552, 0.3663), abs=1e-4)
    assert estimate_accuracy([0] * 20).high == pytest.approx(0.1898, abs=1e-4)


def test_paired_intervals_cover_and_are_narrower_than_unpaired_ones():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(400):
        hardness = generator.random(100)
        first, second = estimate_accuracy(hardness < 0.55), estimate_accuracy(hardness < 0.5)
        difference = paired_difference(first, second)
        covered += difference.low < 0.05 < difference.high
        assert difference.high - difference.low < first.high - first.low
    assert covered >= 372


def test_at_eps_zero_robust_is_clean():
    model = NoisyLinear(sigma=1)
    verdict = rn.evaluate(model, *model.task(100), eps=0)
    assert verdict.robust == verdict.clean == verdict.threats["query"]


def test_choosing_among_many_equal_candidates_does_not_bias_the_score():
    model = NoisyLinear(sigma=2)
    images, labels = model.task(400)
    jitters = [lambda model, images, labels: images + 1e-6 * torch.rand_like(images) for _ in range(12)]
    verdict = rn.evaluate(model, images, labels, 1e-5, attacks=jitters)
    assert verdict.robust.value == pytest.approx(model.chance(images, labels).mean().item(), abs=0.02)


def test_two_attacks_that_fool_disjoint_halves_leave_nothing():
    model = NoisyLinear()
    images, labels = model.task(100)

    def fooling(wanted):
        return lambda _, images, labels, eps: (
            images + (eps * (1 - 2 * labels) * (labels == wanted)).view(-1, 1, 1, 1) * model.weight.sign()
        )

    verdict = rn.evaluate(model, images, labels, 0.1, attacks=[fooling(0), fooling(1)])
    assert sum(found.accuracy.value for found in verdict.attacks) == pytest.approx(1)
    assert verdict.robust.value == 0


def test_an_attack_that_cheats_is_brought_back_inside():
    model = NoisyLinear()
    images, labels = model.task(100)
    cheats = [lambda _, images, labels: 1 - images, lambda _, images, labels: images * torch.nan]
    verdict = rn.evaluate(model, images, labels, 0.002, attacks=cheats)
    assert verdict.robust.value >= model.chance(images, labels, 0.002).mean()
    assert (verdict.adversarial - images).abs().max() <= 0.002 + 1e-7
    assert "outside the ball" in verdict.warnings[0]


def test_no_draw_repeats_between_attack_selection_and_scoring():
    draws = {"attack": [], "elsewhere": []}
    phase = ["elsewhere"]

    def noise(scores):
        draws[phase[0]].append((value := torch.randn_like(scores))[0, 0].item())
        return scores + value

    def reseeding(model, images, labels):
        phase[0] = "attack"
        for _ in range(20):
            torch.manual_seed(0)
            model(images)
        phase[0] = "elsewhere"
        return images + 0.001

    rn.evaluate(Wrapped(NoisyLinear(), after=noise), *NoisyLinear().task(20), 0.01, attacks=[reseeding])
    assert len(set(draws["attack"])) == len(draws["attack"]) > 20
    assert not set(draws["attack"]) & set(draws["elsewhere"])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("keep_mode", [False, True])
def test_the_model_and_the_generators_are_left_as_found(sample, context, keep_mode):
    model = OwnNet(dropout=0.5).train()
    model.first.requires_grad_(False).eval()
    model.head.weight.grad = torch.ones_like(model.head.weight)
    before, states = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate(), np.random.get_state()[2]),
    )
    with context():
        verdict = rn.evaluate(
            model,
            sample[0][:8].clone(),
            sample[1][:8],
            attacks=["adaptive", "cw"],
            steps=2,
            draws=2,
            queries=10,
            keep_mode=keep_mode,
        )
    assert verdict.random == keep_mode
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True] * 5 + [False]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True] * 6 + [False] * 2
    assert model.head.weight.grad.eq(1).all() and model.second.weight.grad is None
    assert torch.equal(states[0], torch.get_rng_state()) and states[1:] == (random.getstate(), np.random.get_state()[2])


def test_a_model_made_in_inference_mode_is_attacked():
    with torch.inference_mode():
        model = NoisyLinear()
        assert rn.evaluate(model, *model.task(10), 0.1, **WHITEBOX).robust.value == 0


def test_a_seed_repeats_a_verdict_and_its_images_repeat_its_score(base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, members=2)
    first, again, other = (rn.evaluate(defended, *sample, 0.1, seed=seed, draws=5, **WHITEBOX) for seed in (3, 3, 4))
    assert torch.equal(first.adversarial, again.adversarial) and first.robust == again.robust
    assert not torch.equal(first.adversarial, other.adversarial)
    assert rn.score(defended, first.adversarial, sample[1], first.seed, first.draws) == first.robust


def test_every_threat_runs_on_an_ensemble(replicates, base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, members=2)
    verdict = rn.evaluate(defended, *sample, 0.15, surrogate=rn.load_model(replicates[3]), queries=60, draws=5)
    assert set(verdict.graybox) == {"base", "served"}
    assert all(verdict.robust.value - 0.05 <= found.value < verdict.clean.value for found in verdict.threats.values())
    gain = verdict.difference()["robust"]
    assert gain.value == pytest.approx(verdict.robust.value - verdict.undefended.robust.value)
    assert list(verdict.table.index) == ["clean", "query", "transfer", "graybox", "whitebox", "robust"]
    assert rn.Verdict.from_stored(verdict.to_stored()).estimates == verdict.estimates
    with pytest.raises(rn.InputError, match="same images"):
        verdict.difference(rn.evaluate(base, sample[0][1:], sample[1][1:], 0))


def test_a_skipped_threat_says_why():
    model = NoisyLinear()
    threats = rn.evaluate(model, *model.task(5), attacks=["pgd"]).threats
    assert "surrogate" in threats["transfer"] and "base" in threats["graybox"] and "attacks" in threats["query"]


def test_what_is_served_is_what_is_scored():
    model = NoisyLinear()
    model.predict = lambda images: torch.zeros(len(images)).long()
    images, labels = model.task(50)
    assert rn.evaluate(model, images, labels, 0).clean.value == (labels == 0).double().mean()


def test_a_model_whose_predict_alone_is_random_is_pushed_all_the_way():
    model, served = NoisyLinear(), NoisyLinear(sigma=1)
    model.predict = lambda images: served(images).argmax(1)
    images, labels = model.task(300)
    verdict = rn.evaluate(model, images, labels, 0.008, **WHITEBOX)
    assert served.chance(verdict.adversarial, labels).mean() < served.chance(images, labels, 0.008).mean() + 0.012


def test_randomness_that_shows_only_near_the_boundary_is_seen():
    linear = NoisyLinear()
    model = Wrapped(linear, after=lambda z: z + (z[:, 1:].abs() < 0.02) * torch.randn_like(z))
    images, labels = linear.task(300)
    assert (linear(images[:7])[:, 1].abs() > 0.02).all()
    assert rn.evaluate(model, images, labels, 0.005, **WHITEBOX).random


def test_resubmission_is_unbiased_and_the_curve_is_the_closed_forms():
    model = NoisyLinear(sigma=1)
    images, labels = model.task(600)
    verdict = rn.evaluate(model, images, labels, 0.002, resubmit=[1, 5], curve=[0, "2/255", 0.02], **WHITEBOX)
    assert verdict.resubmitted[1].value == pytest.approx(verdict.robust.value)
    assert verdict.resubmitted[5].value == pytest.approx(
        model.chance(verdict.adversarial, labels).pow(5).mean().item(), abs=0.025
    )
    assert [eps for eps, _ in verdict.curve] == [0, 2 / 255, 0.02]
    assert [found.value for _, found in verdict.curve] == pytest.approx(
        [model.chance(images, labels, eps).mean().item() for eps, _ in verdict.curve], abs=0.02
    )


@pytest.mark.parametrize("shape", [(1, 5, 9), (3, 64, 48), (12,)])
def test_a_thousand_classes_and_any_shape(shape):
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 1000))
    images = torch.randint(256, (6, *shape), dtype=torch.uint8)
    verdict = rn.evaluate(model, images.numpy(), model(images / 255).argmax(1).tolist(), 0.3, queries=100)
    assert (verdict.clean.value, verdict.threats["whitebox"].value) == (1, 0)


class TestChecks:
    def test_saturation_is_named_and_defeated(self):
        model = NoisyLinear(gain=100)
        images, labels = model.task(100)
        verdict = rn.evaluate(model, images, labels, 0.01, **WHITEBOX)
        assert verdict.robust.value == model.chance(images, labels, 0.01).mean()
        assert "saturated" in verdict.warnings[0]

    def test_with_no_gradient_the_query_attacks_step_in(self):
        linear = NoisyLinear()
        model = Wrapped(linear, before=lambda images: (images * 255).long() / 255)
        verdict = rn.evaluate(model, *linear.task(40), 0.1, **WHITEBOX)
        assert verdict.robust.value == 0
        assert "gradient is missing" in verdict.warnings[0]

    def test_a_misleading_gradient_fails_the_huge_eps_check(self):
        linear = NoisyLinear()
        weight = linear.weight.data  # no module and no parameter, so that no stand-in can be built

        def misleading(images):
            signal = ((2 * images.data - images - 0.5) * weight).sum((1, 2, 3))
            return torch.stack([-signal, signal], 1)

        model = Wrapped(misleading)
        verdict = rn.evaluate(model, *linear.task(40), 0.1, **WHITEBOX)
        assert verdict.attacks[0].accuracy.value > 0.3 and verdict.robust.value == 0
        assert "huge" in verdict.warnings[0]

    def test_another_threat_beating_whitebox_is_called_out(self):
        model = NoisyLinear()
        images, labels = model.task(60)
        verdict = rn.evaluate(model, images, labels, 0.01, attacks=[lambda _, images, labels: images, "square"])
        assert "query threat beat the white-box attack" in verdict.warnings[0]
        assert verdict.threats["whitebox"].value == model.chance(images, labels, 0.01).mean()

    def test_an_attack_stopped_too_soon_is_continued(self, base, digits):
        images, labels = digits.test.images[:100], digits.test.labels[:100]
        verdict = rn.evaluate(base, images, labels, 0.12, attacks=["pgd"], steps=1)
        assert "pgd was still improving" in verdict.warnings[0]
        assert verdict.robust.value < verdict.attacks[0].accuracy.value - 0.05

    def test_clean_accuracy_near_chance_is_called_out(self, digits):
        verdict = rn.evaluate(OwnNet(), digits.test.images[:200], digits.test.labels[:200], 0)
        assert "near chance" in verdict.warnings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"images": (x - 0.5) * 8}, r"span \[-2, 1.999\]: normalise inside"),
        (lambda x, y: {"images": x * 255}, "divide by 255"),
        (lambda x, y: {"images": x * torch.nan}, "nan"),
        (lambda x, y: {"images": x.permute(0, 2, 3, 1)}, r"cannot take images of shape \(8, 8, 3\)"),
        (lambda x, y: {"images": x[:0], "labels": y[:0]}, "must be a batch"),
        (lambda x, y: {"labels": y[1:]}, "10 images need as many"),
        (lambda x, y: {"labels": y + 1}, "has 2 classes"),
        (lambda x, y: {"eps": 8}, "did you mean 8/255"),
        (lambda x, y: {"eps": -0.1}, "at least 0"),
        (lambda x, y: {"eps": float("nan")}, "must be a number"),
        (lambda x, y: {"norm": "l1"}, "linf, l2"),
        (lambda x, y: {"attacks": ["pdg"]}, "unknown attack 'pdg'.*pgd"),
        (lambda x, y: {"attacks": ["fgsm"], "norm": "l2"}, "fgsm cannot run with norm=l2"),
        (lambda x, y: {"attacks": ["apgdt"]}, "needs 4 classes"),
        (lambda x, y: {"threats": ["transfer"]}, "no surrogate"),
        (lambda x, y: {"threats": ["blackbox"]}, "query, transfer, graybox, whitebox"),
        (lambda x, y: {"model": Wrapped(NoisyLinear(), after=lambda z: z[:, 0])}, r"returned shape \(\d+,\)"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    images, labels = NoisyLinear().task(10)
    with pytest.raises(rn.InputError, match=message):
        rn.evaluate(**{"model": NoisyLinear(), "images": images, "labels": labels} | change(images, labels))
