"""What `evaluate` takes, what it believes of a model, and what its verdict holds."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
import torchattacks
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import NoisyLinear, OwnNet, Wrapped

import robustnets as rn
from robustnets.attacks.ball import Ball
from robustnets.attacks.descent import Descent
from robustnets.attacks.goal import Goal
from robustnets.attacks.victim import Approximation, Victim
from robustnets.evaluation import parts

EPS = 0.008
WHITEBOX = {"threats": ["whitebox"]}
IMAGES, LABELS = NoisyLinear().task(40)
TRUTH = NoisyLinear().chance(IMAGES, LABELS, EPS)


@pytest.mark.parametrize(
    "held",
    [
        lambda x, y: [DataLoader(TensorDataset(x, y), batch_size=13)],
        lambda x, y: [TensorDataset(x, y)],
        lambda x, y: [DataLoader([{"label": label, "pixel_values": image} for image, label in zip(x, y, strict=True)])],
        lambda x, y: [list(zip(x.numpy(), y.tolist(), strict=True))],
        lambda x, y: [list(x), list(y)],
        lambda x, y: [x.flip(0).numpy()[::-1], pandas.Series(y.numpy(), index=range(100, 140))],
    ],
)
def test_images_in_whatever_holds_them(held):
    assert torch.equal(rn.evaluate(NoisyLinear(), *held(IMAGES, LABELS), eps=EPS, **WHITEBOX).per_image, TRUTH)


def test_pictures_are_read_as_they_look():
    pixels = (255 * IMAGES).byte()
    pictures = [(Image.fromarray(x.permute(1, 2, 0).numpy()), y) for x, y in zip(pixels, LABELS, strict=True)]
    assert torch.equal(rn.evaluate(NoisyLinear(), pictures, eps=0).adversarial, pixels / 255)


def plain():
    linear, weight = nn.Linear(192, 2), NoisyLinear().weight.data.flatten()
    linear.weight.data = torch.stack([-weight, weight])
    linear.bias.data = -linear.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), linear).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Wrapped(plain(), after=lambda z: (z.repeat(1, 3).flip(1), z)),
        lambda: Wrapped(plain(), after=lambda z: {"loss": z.sum(), "out": z}),
        lambda: torch.jit.freeze(torch.jit.trace(plain(), IMAGES)),
        lambda: Wrapped(plain(), after=torch.squeeze),
        lambda: torch.jit.script(plain()),
        lambda: torch.export.export(plain(), (IMAGES[:3],)),
        lambda: torch.export.export(plain(), (IMAGES,), dynamic_shapes=[{0: torch.export.Dim("n")}]).module(),
        lambda: Wrapped(torch.compile(plain())),
    ],
)
def test_any_kind_of_module_and_output(build):
    assert torch.equal(rn.evaluate(build(), IMAGES, LABELS, EPS, **WHITEBOX).per_image, TRUTH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("static", [False, True])
def test_a_quantised_network_is_attacked_in_floats(static):
    quantization = pytest.importorskip("torch.ao.quantization")
    if static:
        model = quantization.QuantWrapper(plain())
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.prepare(model, inplace=True)(IMAGES)
        model = quantization.convert(model)
    else:
        model = quantization.quantize_dynamic(plain(), {nn.Linear})
    verdict = rn.evaluate(model, IMAGES, LABELS, 0.02, queries=20, **WHITEBOX)
    assert verdict.robust.value <= NoisyLinear().chance(IMAGES, LABELS, 0.02).mean() + 0.05 and not verdict.unreliable


def test_a_failing_model_gets_its_true_cause():
    class Timed(nn.Module):
        def forward(self, images, time): ...

    with pytest.raises(rn.InputError, match=r"'time'.*wrap it"):
        rn.evaluate(Timed(), IMAGES, LABELS)
    with pytest.raises(rn.InputError, match=r"failed on images.*KeyError"):
        rn.evaluate(Wrapped(plain(), after=lambda z: {}["scores"]), IMAGES, LABELS)


@pytest.mark.parametrize(
    "predict",
    [lambda x, n, alpha, batch_size: 0, lambda x: ["cat"] * len(x), lambda x: plain()(x).softmax(1).amax(1) - 0.001],
)
def test_a_predict_that_gives_no_labels_is_named_and_passed_over(predict):
    model = Wrapped(plain())
    model.predict = predict
    verdict = rn.evaluate(model, IMAGES, LABELS, EPS, **WHITEBOX)
    assert torch.equal(verdict.per_image, TRUTH) and "predict(images) cannot be scored" in verdict.unreliable


def test_a_predict_for_other_inputs_needs_the_users_word(base, sample):
    model = Wrapped(base)
    model.predict = lambda images: base(images / 255).argmax(1)
    with pytest.raises(rn.InputError, match="use_predict=False"):
        rn.evaluate(model, *sample, 0)
    served, forward = (rn.evaluate(model, *sample, 0, use_predict=use).clean.value for use in (True, False))
    assert served < 0.3 < 0.9 < forward


class Named(nn.Module):
    """One model, whose parts happen to have the names of what a defense offers."""

    def __init__(self, scale):
        super().__init__()
        self.base, self.scale, self.members = NoisyLinear(), scale, ["a", "b"]
        self.predict = nn.Linear(2, 2)

    def member(self, images):
        return -self.base(images)

    def forward(self, images):
        return self.base(0.5 + self.scale * (images - 0.5))


@pytest.mark.parametrize("scale", [1, 4])
def test_an_attributes_name_is_no_promise(scale):
    verdict = rn.evaluate(Named(scale), IMAGES, LABELS, EPS)
    assert torch.equal(verdict.per_image, TRUTH) and verdict.undefended is None


def test_a_base_that_behaves_as_one_is_believed():
    model = Named(1)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.02 * torch.randn_like(inputs[0]))
    assert torch.equal(rn.evaluate(model, IMAGES, LABELS, EPS).undefended.per_image, TRUTH)


def test_a_model_that_writes_to_itself_is_left_as_it_was():
    class Adapting(NoisyLinear):
        def forward(self, images):
            self.calls += 1
            self.mean = self.mean * 0.9 + images.detach().mean()
            return super().forward(images)

    model = Adapting()
    for name in ("calls", "mean"):
        model.register_buffer(name, torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    rn.evaluate(model, IMAGES, LABELS, EPS, **WHITEBOX)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_eval_mode_does_to_a_model_is_undone():
    class Merging(NoisyLinear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data, self.merged = -self.weight.data, not mode
            return super().train(mode)

    model = Merging()
    verdicts = [rn.evaluate(model, IMAGES, 1 - LABELS, 0) for _ in range(2)]
    assert [verdict.clean.value for verdict in verdicts] == [1, 1] and torch.equal(model.weight, NoisyLinear().weight)


def test_two_threads_disturb_neither_each_other_nor_the_caller():
    model = NoisyLinear(sigma=1).train()

    def found(seed):
        return rn.evaluate(model, IMAGES, LABELS, EPS, seed=seed, **WHITEBOX).robust

    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(found, range(2))) == [found(0), found(1)]
    assert torch.equal(before, torch.get_rng_state()) and model.training and model.weight.requires_grad


def test_l2_has_its_own_usual_eps_and_takes_oblong_images():
    model = NoisyLinear(shape=(3, 12, 17))
    images, labels = model.task(20)
    verdict = rn.evaluate(model, images, labels, norm="l2", queries=200)
    assert verdict.eps == 0.5 and torch.equal(verdict.per_image, model.chance(images, labels, 0.5, "l2"))
    assert not verdict.warnings
    assert next(one for one in verdict.attacks if one.attack == "square").accuracy.value < 0.9
    assert "did you mean norm=linf" in rn.evaluate(model, images, labels, 8 / 255, "l2").warnings[0]


def test_a_torchattacks_object_is_aimed_at_each_threats_own_network():
    model = Wrapped(NoisyLinear(), before=nn.Dropout(0.01)).train()
    useless = Wrapped(NoisyLinear(), before=lambda images: images.flip(2))
    options = {"surrogate": useless, "keep_mode": True, "threats": ["transfer", "whitebox"]}
    verdict = rn.evaluate(model, IMAGES, LABELS, 0.05, attacks=torchattacks.PGD(model, 0.05, 0.01), **options)
    assert verdict.random and model.before.training
    assert verdict.threats["whitebox"].value < 0.1 and verdict.threats["transfer"].value > 0.5


def test_autoattack_has_its_published_budgets():
    images, labels = torch.full((1, 3, 8, 8), 0.5), torch.zeros(1).long()
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    model[1].bias.data[0] = 100
    (found,) = rn.evaluate(model, images, labels, 0.001, attacks="autoattack", **WHITEBOX).attacks
    assert found.gradients >= 100 * (1 + 3 + 3) and found.queries >= 5000


def test_square_spends_its_budget_on_a_very_noisy_model():
    (found,) = rn.evaluate(NoisyLinear(sigma=20), IMAGES, LABELS, EPS, attacks="square", queries=100).attacks
    assert found.queries == 100 * len(IMAGES)


def test_the_query_threat_is_a_check_unless_it_is_asked_for():
    default, asked = (rn.evaluate(NoisyLinear(), IMAGES, LABELS, EPS, **more) for more in ({}, {"queries": 400}))
    assert "check" in default.threats["query"] and asked.threats["query"].value < 1
    assert rn.evaluate(NoisyLinear(), IMAGES, LABELS, EPS, **WHITEBOX).queries < default.queries < asked.queries


class Detecting(Wrapped):
    def __init__(self, alarm):
        super().__init__(NoisyLinear())
        self.alarm = alarm

    @torch.no_grad()
    def predict(self, images):
        scores = self(images)
        return scores.argmax(1).masked_fill(self.alarm(images, scores), -1)


@pytest.mark.parametrize("reject", [None, -1])
def test_an_attacker_who_must_be_sure_enough_to_evade(reject):
    model, (images, labels) = Detecting(lambda _, z: z.diff().abs()[:, 0] < 0.3), NoisyLinear().task(200)
    margin, reach = model.inner.signal(images).abs(), 0.015 * model.inner.weight.abs().sum()
    verdict = rn.evaluate(model, images, labels, 0.015, reject=reject, **WHITEBOX)
    assert verdict.robust.value == pytest.approx((margin - reach > 0.3).float().mean().item(), abs=0.011)
    evading = ((margin > 0.3) & (margin - reach > -0.3)).float().mean().item()
    assert verdict.evading.value == pytest.approx(evading, abs=0.011)


@pytest.mark.parametrize(
    "exceeds",
    [
        lambda value: value > 1,
        lambda value: torch.from_numpy(value.numpy() > 1),
        lambda value: torch.tensor([one.item() > 1 for one in value]),
        lambda value: torch.stack([1 - value, value - 1], 1).argmax(1).bool(),
    ],
)
def test_a_detector_is_attacked_together_with_its_classifier(exceeds):
    """It watches the first channel, which the attacker must leave alone."""
    images, _ = NoisyLinear().task(80)
    images[:, 0] = 0.5 + (images[:, 0] - 0.5) / 1000
    model = Detecting(lambda x, _: exceeds((x[:, 0] - 0.5).square().mean((1, 2)) / 0.002**2))
    signal = model.inner.signal(images)
    verdict = rn.evaluate(model, images, (signal > 0).long(), 0.015, **WHITEBOX)
    assert verdict.evading.value <= (signal.abs() > 0.015 * model.inner.weight[1:].abs().sum()).float().mean() + 0.02
    assert not verdict.unreliable


def test_a_detector_without_a_gradient_makes_the_verdict_unreliable():
    model = Detecting(
        lambda x, _: torch.from_numpy(np.abs(x.numpy()[:, None] - IMAGES.numpy()).max((2, 3, 4)).min(1) > 0)
    )
    assert "detector" in rn.evaluate(model, IMAGES, LABELS, EPS, **WHITEBOX).unreliable


def test_a_target_class_is_reached_where_a_linear_program_says_so():
    from scipy.optimize import linprog

    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 4))
    images, eps = 0.25 + torch.rand(60, 3, 2, 2) / 2, 0.15
    scores, weight = model(images).detach(), model[1].weight.data
    labels = scores.argmax(1)
    targets = (labels + torch.randint(1, 4, (60,))) % 4
    reached = [
        linprog(np.zeros(12), (weight - weight[t]).numpy(), (z[t] - z).numpy(), bounds=(-eps, eps)).success
        for z, t in zip(scores, targets, strict=True)
    ]
    verdict = rn.evaluate(model, images, labels, eps, target=targets, **WHITEBOX)
    assert 0.1 < np.mean(reached) < 0.9 and verdict.targeted.value == pytest.approx(np.mean(reached), abs=0.02)


def test_accuracy_by_class():
    by_class = rn.evaluate(NoisyLinear(), IMAGES, LABELS, EPS, **WHITEBOX).by_class
    assert by_class["robust"].tolist() == pytest.approx([TRUTH[label == LABELS].mean().item() for label in (0, 1)])
    assert by_class["images"].tolist() == LABELS.bincount().tolist()


@pytest.mark.parametrize("name", ["verdict.json", "verdict.safetensors", "verdict"])
def test_a_saved_verdict_loads_whole_and_plots(tmp_path, name):
    model = NoisyLinear(sigma=1)
    verdict = rn.evaluate(model, IMAGES[:6], LABELS[:6], EPS, base=NoisyLinear(), curve=[0], target=1, resubmit=2)
    verdict.save(tmp_path / name)
    loaded = rn.load_verdict(tmp_path / name)
    for ours, theirs in ((verdict, loaded), (verdict.undefended, loaded.undefended)):
        assert ours.to_stored() == theirs.to_stored() and torch.equal(ours.adversarial, theirs.adversarial)
    assert loaded.plot().axes[0].patches[0].get_height() == 100 * verdict.clean.value


def test_parts_made_apart_join_to_the_same_verdict(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_IMAGES", 15)
    model = NoisyLinear(sigma=1)
    whole, *each = (rn.evaluate(model, IMAGES, LABELS, EPS, part=part, **WHITEBOX) for part in (None, 2, 1, 0))
    joined = rn.Verdict.joined(each[::-1])
    assert joined.estimates == whole.estimates and torch.equal(joined.adversarial, whole.adversarial)
    assert rn.score(model, whole.adversarial, LABELS, whole.seed, whole.draws) == whole.robust


def test_the_batch_shrinks_when_memory_runs_out():
    def limited(images):
        if len(images) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return images

    assert torch.equal(
        rn.evaluate(Wrapped(NoisyLinear(), before=limited), IMAGES, LABELS, EPS, **WHITEBOX).per_image, TRUTH
    )


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("noisy", [False, True])
def test_a_descent_never_waits_for_its_device(norm, noisy):
    """A meta tensor has no values, so any `.item()` or branch on one would raise."""
    meta = torch.device("meta")
    victim = Victim(OwnNet().eval().to(meta), 0, 4, torch.device("cpu"), torch.float32, classes=10, random=noisy)
    own = Approximation("own", lambda victim, x: victim.forward(x)[:, None], exact=True, noisy=noisy, averaged=noisy)
    images, goal = torch.empty(6, 3, 32, 32, device=meta), Goal(torch.empty(6, 11, dtype=torch.bool, device=meta))
    noise = images.new_empty(6) if noisy else None
    points, _ = Descent(own, 3, 1, watched=True)(victim, Ball(norm, 0.1), images, goal, images, noise=noise)
    assert points.shape == images.shape and victim.usage["gradients"] == 18


@pytest.mark.parametrize("function", [rn.score, rn.certify])
def test_what_runs_no_attack_refuses_an_attacks_settings(function):
    for name, value in {"eps": "8/255", "norm": "l2", "attacks": ["pgd"], "queries": 10, "target": 1}.items():
        with pytest.raises(rn.InputError, match=f"runs no attack, so {name} would have no effect"):
            function(plain(), IMAGES, LABELS, **{name: value})
    with pytest.raises(rn.InputError, match="did you mean batch_size"):
        function(plain(), IMAGES, LABELS, batchsize=4)


def test_training_images_are_refused(base, digits):
    with pytest.raises(rn.InputError, match="was trained on"):
        rn.evaluate(Wrapped(base), digits.train.images[:9], digits.train.labels[:9])


class TestCertificates:
    """A smoothed linear model is the model itself, so its true radius is the distance to its plane."""

    model = NoisyLinear(shape=(1, 2, 2))
    images, labels = model.task(60)
    distance = model.signal(images).detach().abs().double() / 10

    def test_radii_come_near_the_truth_from_below(self):
        radii = rn.certify(self.model, self.images, self.labels, sigma=0.12, samples=5000).radii
        assert (radii <= self.distance).all() and (radii - self.distance).mean() > -0.02
        assert not rn.certify(self.model, self.images, 1 - self.labels, 0.12, 1000).radii.any()

    def test_no_attack_beats_a_certificate(self):
        verdict = rn.evaluate(self.model, self.images, self.labels, 0.1, "l2", certify=0.12, batch_size=4096)
        assert (torch.tensor(verdict.certified.per_image) <= verdict.per_image).all()
        assert verdict.certified.value > verdict.robust.value - 0.04

    def test_one_radius_needs_a_tenth_of_the_samples(self):
        certificate = rn.certify(self.model, self.images, self.labels, 0.12, radius=0.15)
        assert certificate.samples.double().mean() < 10_000
        assert certificate.accuracy(0.15) == pytest.approx((self.distance > 0.15).double().mean().item(), abs=0.02)

    @pytest.mark.parametrize("radius", [None, 0.1])
    def test_they_are_wrong_no_more_often_than_alpha(self, radius):
        images = (0.5 + 0.00999 * self.model.weight.data).expand(1000, -1, -1, -1)  # just under 0.1 from the plane
        certificate = rn.certify(self.model, images, torch.ones(1000), 0.1, 800, alpha=0.1, radius=radius)
        assert 0 < certificate.accuracy(0.1) < 0.12
