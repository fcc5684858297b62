"""What a verdict records for its report: examples, each attack's progress, and its checks."""

import base64
import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from toys import NoisyLinear, Wrapped

import robustnets as rn
from robustnets.evaluation import parts

EPS = 0.01


def pixels(png):
    return torch.tensor(np.atleast_3d(Image.open(io.BytesIO(base64.b64decode(png))))).permute(2, 0, 1)


def test_examples_follow_their_rule_across_parts(monkeypatch):
    model = NoisyLinear()
    images, labels = model.task(40)
    labels[:17] = 1 - labels[:17]  # so that the rule reaches into the second part
    monkeypatch.setattr(parts, "_MOST_IMAGES", 20)
    verdict = rn.evaluate(model, images, labels, EPS, attacks="fgsm", threats=["whitebox"])
    stands = model.chance(images, labels, EPS).tolist()
    fooled, withstood = ([row for row in range(17, 40) if stands[row] == outcome] for outcome in (0, 1))
    assert [one.row for one in verdict.examples] == fooled[:4] + withstood[:2] and fooled[3] >= 20
    for one in verdict.examples:
        label, adversarial = labels[one.row], verdict.adversarial[one.row]
        assert (one.clean_answer, one.adversarial_answer) == (label, model(adversarial[None]).argmax())
        assert torch.equal(pixels(one.clean), (255 * images[one.row]).round())
        assert torch.equal(pixels(one.adversarial), (255 * adversarial).round())
        if one.outcome == "fooled":
            assert torch.equal(pixels(one.difference) > 127, model.weight * (1 - 2 * label) > 0)
            assert one.largest_change == pytest.approx(EPS, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        ((1, 9, 5), (1, 9, 5)),
        ((2, 6, 6), (1, 6, 6)),
        ((7, 6, 6), (3, 6, 6)),
        ((3, 48, 192), (3, 24, 96)),
        ((12,), None),
    ],
)
def test_examples_of_any_shape_are_small(shape, kept):
    model = NoisyLinear(shape=shape)
    verdict = rn.evaluate(model, *model.task(3), 0, attacks="adaptive", threats=["whitebox"])
    assert {pixels(one.difference).shape for one in verdict.examples} == ({kept} if kept else set())


def test_an_outside_attacks_progress_is_followed_without_a_call_of_our_own():
    model = NoisyLinear()
    images, labels = model.task(40)

    def creeping(seen, images, labels, eps, shares=(0, 0.5, 1, 5)):
        """In a shuffled order, with a last look beyond the ball."""
        way, order = eps * model.weight.sign() * (1 - 2 * labels.view(-1, 1, 1, 1)), torch.randperm(len(images))
        for share in shares:
            seen((images + share * way)[order])
        return images + way

    attacks = [partial(creeping, shares=()), partial(creeping, shares=()), creeping]  # the first pays for the gradient
    _, blind, attack = rn.evaluate(model, images, labels, EPS, attacks=attacks, threats=["whitebox"]).attacks
    expected = [model.chance(images, labels, share * EPS).mean().item() for share in (0, 0.5, 1)]
    assert dict(attack.progress) == pytest.approx(dict(enumerate(expected, 1))) and len(set(expected)) == 3
    assert (attack.queries, blind.queries, blind.progress) == (4 * 40, 0, [])


def test_our_attacks_progress_ends_at_their_score_across_parts(monkeypatch):
    model = NoisyLinear()
    monkeypatch.setattr(parts, "_MOST_IMAGES", 16)
    verdict = rn.evaluate(model, *model.task(31), EPS, attacks=["adaptive", "adaptive_query"], queries=30)
    for attack in verdict.attacks:
        assert attack.progress[0] == (1, 1) and attack.progress[-1][1] == pytest.approx(attack.accuracy.value, abs=1e-3)
    assert verdict.robust.value < 1 and verdict.checks["beats_query"]


def test_only_checks_that_ran_are_recorded():
    model = NoisyLinear()
    task = model.task(20)
    assert rn.evaluate(model, *task, EPS, attacks="adaptive_query", queries=4).checks == {"above_chance": True}
    rounded = rn.evaluate(Wrapped(model, lambda images: (255 * images).round() / 255), *task, EPS).checks
    assert (rounded["own_gradient"], rounded["huge_eps"]) == (False, True) and "beats_transfer" not in rounded
