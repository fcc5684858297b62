import pytest
import torch
import torchattacks
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import NoisyLinear, Voters, Wrapped

import robustnets as rn
from robustnets.attacks.ball import Ball
from robustnets.attacks.table import ATTACKS, resolve

CASES = [(name, norm) for name, entry in ATTACKS.items() for norm in entry.norms]


def own_figure(model, images, labels, name, **options):
    """What one attack achieves by itself, whatever the checks add."""
    verdict = rn.evaluate(model, images, labels, attacks=[name], **options)
    assert verdict.attacks[0].attack == name
    return verdict.attacks[0]


@pytest.fixture(scope="module")
def five_classes():
    """Noisy log-probabilities with a saturated softmax, and images permuted from NHWC."""
    torch.manual_seed(0)
    linear = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(75, 5))
    images = (0.25 + torch.rand(24, 10, 10, 3) / 2).permute(0, 3, 1, 2)
    model = Wrapped(
        linear, lambda x: x - 0.5 + 0.002 * torch.randn_like(x), lambda z: (3000 * (z - linear[2].bias)).log_softmax(1)
    )
    return model, images, model(images).argmax(1)


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_every_attack_bites_stays_in_the_ball_and_leaves_the_generator_alone(five_classes, name, norm):
    model, images, labels = five_classes
    # A minimal attack stops at the boundary, where noise rights half the draws; TPGD ignores the labels.
    most = 0.65 if ATTACKS[name].kind == "minimal" or name == "tpgd" else 0.3
    eps, before = 0.1 if norm == "linf" else 1.2, torch.get_rng_state()
    verdict = rn.evaluate(model, images, labels, eps, norm, attacks=[name], steps=10, queries=300, draws=8)
    assert verdict.attacks[0].attack == name
    assert verdict.clean.value > 0.9 and verdict.attacks[0].accuracy.value < most
    assert (verdict.adversarial - images).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-6
    assert not any("outside the ball" in warning for warning in verdict.warnings)
    assert torch.equal(before, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_every_attack_of_torchattacks_is_offered_or_refused_with_a_reason():
    refused = set()
    for name in torchattacks.__all__:
        try:
            resolve(name, "linf")
        except rn.InputError as error:
            assert "is not offered: " in str(error)
            refused.add(name)
    assert refused == {"VANILA", "GN", "EADL1", "SparseFool", "OnePixel", "Pixle", "JSMA", "MultiAttack", "LGV"}


@pytest.mark.parametrize("name", ["adaptive", "pgd", "mifgsm", "upgd", "apgd", "cw", "square", "adaptive_query"])
def test_neither_a_constant_nor_a_scale_changes_a_verdict(name):
    images, labels = NoisyLinear().task(60)
    plain, *others = (
        own_figure(
            NoisyLinear(**change), images, labels, name, eps=0.1, norm="l2" if name == "cw" else "linf"
        ).accuracy.value
        if name == "cw"
        else own_figure(NoisyLinear(**change), images, labels, name, eps=0.01, queries=300).accuracy.value
        for change in ({}, {"offset": -50}, {"gain": 100})
    )
    assert plain < 0.8
    assert others == pytest.approx([plain, plain], abs=0.1 if name == "cw" else 0.02)


@pytest.mark.parametrize("name", ["apgd", "square", "pgd"])
def test_a_lucky_draw_does_not_end_an_attack_or_flatter_it(name):
    model = NoisyLinear(sigma=1.0)
    images, labels = model.task(200)
    verdict = rn.evaluate(model, images, labels, 1e-7, attacks=[name], queries=50)
    assert verdict.robust.value == pytest.approx(model.chance(images, labels).mean().item(), abs=0.025)


def test_the_step_follows_a_large_eps():
    model = NoisyLinear(offset=0)
    images = torch.where(model.weight > 0, 1.0, 0.0).expand(4, -1, -1, -1)
    assert own_figure(model, images, torch.ones(4).long(), "pgd", eps=0.55).accuracy.value == 0


@pytest.mark.parametrize("name", ["deepfool", "fab", "cw"])
def test_minimal_attacks_find_the_distance_to_a_plane_and_count_only_inside_the_ball(name):
    model = NoisyLinear()
    images, labels = model.task(30)
    found = own_figure(model, images, labels, name, eps=0.05, norm="l2", steps=60)
    exact = (model.signal(images).abs() / 10).tolist()
    assert all(ours >= true - 1e-5 for ours, true in zip(found.distances, exact, strict=True))
    assert found.median_distance == pytest.approx(sorted(exact)[14], rel=0.1)
    assert found.accuracy.value >= model.chance(images, labels, 0.05, "l2").mean()


@pytest.mark.parametrize("name", ["adaptive_query", "square", "spsa"])
def test_a_query_attack_keeps_its_budget_and_takes_no_gradient(name):
    model = NoisyLinear(sigma=0.3)
    found = own_figure(model, *model.task(10), name, eps=1e-4, queries=100)
    assert 0 < found.queries <= 10 * 100 and found.gradients == 0


def test_our_query_attack_beats_square_under_noise():
    model = NoisyLinear(sigma=0.5)
    images, labels = model.task(100)
    ours, square = (
        own_figure(model, images, labels, name, eps=0.02).accuracy.value for name in ("adaptive_query", "square")
    )
    assert ours < square - 0.2


def test_a_vote_is_attacked_through_its_members_and_scored_as_it_is():
    model = Voters([NoisyLinear(gain=gain) for gain in (1, 5, 50)])
    images, labels = model.voters[0].task(100)
    verdict = rn.evaluate(model, images, labels, 0.01, attacks=["adaptive", "pgd"], queries=20)
    truth = model.voters[0].chance(images, labels, 0.01).mean().item()
    assert [found.accuracy.value for found in verdict.attacks[:2]] == pytest.approx([truth, truth])
    assert "stand-in" in verdict.warnings[0]


@pytest.mark.parametrize(
    "hiding",
    [
        {"before": lambda images: (images * 4096).round() / 4096},
        {"after": lambda scores: scores.detach()},
        {"after": torch.no_grad()(lambda scores: 2 * scores)},
        {"after": lambda scores: (1000 * scores).softmax(1)},
        {"after": lambda scores: (1000 * scores).softmax(1).log()},
    ],
)
def test_a_hidden_gradient_is_found(hiding):
    model = NoisyLinear()
    images, labels = model.task(100)
    found = own_figure(Wrapped(model, **hiding), images, labels, "adaptive", eps=0.01, queries=20)
    assert found.accuracy.value == pytest.approx(model.chance(images, labels, 0.01).mean().item(), abs=0.011)


class Opposed(nn.Module):
    """One of two members, whose gradients cancel: either can be fooled within 0.1, but never both."""

    def forward(self, images):
        side = torch.randint(2, (len(images),)) * 2 - 1
        margin = 1 + side * 12 * (images - 0.5).flatten(1).mean(1)
        return torch.stack([margin, torch.zeros_like(margin)], 1)


def test_members_whose_gradients_cancel_lose_half():
    images, labels = torch.full((50, 1, 8, 8), 0.5), torch.zeros(50).long()
    assert own_figure(Opposed(), images, labels, "adaptive", eps=0.1, draws=40).accuracy.value == pytest.approx(
        0.5, abs=0.04
    )


class Decoy(nn.Module):
    """The nearest rival class cannot be reached, and the third can."""

    def forward(self, images):
        x = (images - 0.5).flatten(1)
        return torch.stack([torch.ones(len(x)), 0.9 + 0.5 * x[:, 0], 0.8 + 0.5 * x[:, 1], 0.5 + 10 * x[:, 2]], 1)


def test_rival_classes_beyond_the_nearest_are_tried():
    assert (
        own_figure(Decoy(), torch.full((4, 1, 2, 2), 0.5), torch.zeros(4).long(), "adaptive", eps=0.1).accuracy.value
        == 0
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.floats(0, 100))
def test_projection_ends_inside_and_keeps_what_was_inside(norm, eps, scale):
    ball, clean = Ball(norm, eps), torch.rand(5, 3, 4, 4).round(decimals=1)
    projected = ball.project(clean + scale * torch.randn_like(clean), clean)
    assert ball.contains(projected, clean).all()
    inside = clean.lerp(projected, 0.5).clamp(0, 1)
    torch.testing.assert_close(ball.project(inside, clean), inside, atol=2e-7, rtol=0)


def test_an_ensemble_is_attacked_as_well_when_its_outputs_saturate(base, laws, digits):
    def robust(attack, network):
        defended = rn.RandomEnsemble(network, laws, fraction=0.01, members=4)
        test = digits.test[:60]
        return own_figure(
            defended, test.images / 255, test.labels, attack, eps=0.05, threats=["whitebox"]
        ).accuracy.value

    stock = robust("upgd", base)
    assert 0.1 < robust("adaptive", base) <= stock + 0.02
    base.fc.weight.data *= 1000
    base.fc.bias.data *= 1000
    assert 0.1 < robust("adaptive", base) <= stock + 0.02
