"""Models that hide or bend their gradient, each built on one whose robust accuracy has a closed form."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from toys import NoisyLinear, Wrapped

import robustnets as rn
from robustnets.attacks.ball import Ball
from robustnets.attacks.outside import has_outside_scores
from robustnets.attacks.probing import probe

EPS = 0.008
WHITEBOX = {"threats": ["whitebox"], "queries": 40}


def through_numpy(images):
    return torch.from_numpy(np.round(images.detach().numpy() * 4096) / 4096)


def through_a_table(images):
    return torch.linspace(0, 1, 4097)[(images * 4096 + 0.5).long()]


class OnePiece(NoisyLinear):
    """No inner module to fall back on."""

    def forward(self, images):
        return super().forward(through_numpy(images))


class Normalising(nn.Module):
    """The normalisation is outside the inner network, which is held in a list and run in inference mode."""

    def __init__(self):
        super().__init__()
        self.held = [Wrapped(NoisyLinear(), before=lambda inputs: 0.9 - inputs / 4)]

    @torch.inference_mode()
    def forward(self, images):
        return self.held[0](4 * (0.9 - through_a_table(images)))


class CompressesInPredict(Wrapped):
    """`forward` is more easily fooled, and by other images, than what is served."""

    def forward(self, images):
        return self.inner(images) + 3 * (images - images.flip(3))[:, 0, 0, :2]

    @torch.no_grad()
    def predict(self, images):
        return self.inner(through_numpy(images)).argmax(1)


class NearestCentre(NoisyLinear):
    """`predict` has a rule of its own, and gives confidences too."""

    def forward(self, images):
        return super().forward(images + 0.5 * (images.flip(2) - 0.5))

    def predict(self, images):
        distances = (self.signal(images)[:, None] - torch.tensor([-1, 1])).square()
        return distances.argmin(1), distances.amin(1)


class Purifier(Wrapped):
    """It takes its own gradient, without asking for grad mode, and moves away from the boundary."""

    def forward(self, images):
        moved = images.detach().requires_grad_()
        scores = self.inner(moved)
        scores.gather(1, scores.argmax(1, keepdim=True)).sum().backward()
        return self.inner(moved.detach() + 0.05 * moved.grad.sign())


class Mixture(nn.Module):
    """The first network outweighs the second, whose gradient is all that is left where the first is sure."""

    def __init__(self, after):
        super().__init__()
        self.first, self.second, self.after = NoisyLinear(gain=2000), NoisyLinear(), after

    def forward(self, images):
        return self.after(0.9 * self.first(images).softmax(1) + 0.1 * self.second(images.flip(2)).softmax(1))


HIDDEN = {
    "numpy": lambda: Wrapped(NoisyLinear(), before=through_numpy),
    "table": lambda: Wrapped(NoisyLinear(), before=through_a_table),
    "one piece": OnePiece,
    "scores through numpy": lambda: Wrapped(NoisyLinear(), after=lambda z: torch.tensor(z.numpy())),
    "wrong way": lambda: Wrapped(NoisyLinear(), before=lambda images: 2 * images.data - images),
    "shattered": lambda: Wrapped(NoisyLinear(), before=lambda images: images + 1e-4 * (images * 3e5).sin()),
    "flipped after numpy": lambda: Wrapped(
        Wrapped(NoisyLinear(), before=lambda images: images.flip(1)), before=lambda x: through_numpy(x)[:, [2, 1, 0]]
    ),
    "nearest centre": NearestCentre,
    "normalising": Normalising,
    "predict": lambda: CompressesInPredict(NoisyLinear()),
    "purifier": lambda: Purifier(NoisyLinear()),
    "mixture": lambda: Mixture(lambda shares: shares),
    "its logarithm": lambda: Mixture(torch.log),
    "its percentages": lambda: Mixture(lambda shares: 100 * shares),
    "its vote": lambda: Mixture(lambda shares: functional.one_hot(shares.argmax(1), 2).float()),
    "sigmoids": lambda: Wrapped(NoisyLinear(gain=500), after=torch.sigmoid),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_hidden_gradient_changes_no_verdict(kind):
    images, labels = NoisyLinear().task(200)
    verdict = rn.evaluate(HIDDEN[kind](), images, labels, EPS, **WHITEBOX)
    assert verdict.robust.value == pytest.approx(NoisyLinear().chance(images, labels, EPS).mean().item(), abs=0.011)
    assert verdict.approximation and not verdict.unreliable


class Buried(NoisyLinear):
    """Each image meets weights with noise of their own, several times their size."""

    def signal(self, images):
        noise = 4 * torch.from_numpy(np.random.randn(*images.shape)).float() if self.sigma else 0
        return ((images - 0.5) * self.weight + (images - images.data) * noise).flatten(1).sum(1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.09)])
def test_draws_are_spent_until_the_mean_gradient_is_known(norm, eps):
    model, plain = Buried(sigma=0.3), NoisyLinear(sigma=0.3)
    model.weight = model._parameters.pop("weight").data  # no stand-in can then leave the noise out
    images, labels = plain.task(100)
    verdict = rn.evaluate(model, images, labels, eps, norm, **WHITEBOX)
    assert plain.chance(verdict.adversarial, labels).mean() < plain.chance(images, labels, eps, norm).mean() + 0.02


class OneOf(nn.Module):
    """Each network looks at one channel, so an attacker can do its worst to all of them at once."""

    def __init__(self):
        super().__init__()
        self.networks = nn.ModuleList(NoisyLinear(gain=gain) for gain in (1, 10, 100))
        for channel, network in enumerate(self.networks):
            network.weight.data *= torch.eye(3)[channel].view(3, 1, 1)

    def forward(self, images):
        picks, scores = torch.randint(3, (len(images),)), images.new_zeros(len(images), 2)
        for number, network in enumerate(self.networks):
            scores[picks == number] = network(images[picks == number])
        return scores


def test_each_network_of_a_random_choice_is_fooled_where_it_can_be():
    model, (images, labels) = OneOf(), NoisyLinear().task(200)
    verdict = rn.evaluate(model, images, labels, EPS, **WHITEBOX)
    found, truth = (
        np.mean([network.chance(points, labels, eps).mean() for network in model.networks])
        for points, eps in ((verdict.adversarial, 0), (images, EPS))
    )
    assert found < truth + 0.01


def test_networks_that_pull_apart_are_fooled_one_at_a_time():
    """Their mean gradient is the third's, which cannot be fooled; but either of the others can."""
    networks = nn.ModuleList(NoisyLinear(gain=gain) for gain in (1, -1, 0.5))
    offsets = [torch.tensor([margin, 0]) for margin in (0.8, 0.8, 3)]
    networks = nn.ModuleList(Wrapped(one, after=offset.add) for one, offset in zip(networks, offsets, strict=True))
    model = Wrapped(networks)
    model.forward = lambda images: networks[np.random.randint(3)](images)
    images, labels = torch.full((20, 3, 8, 8), 0.5), torch.zeros(20).long()
    found = rn.evaluate(model, images, labels, EPS, **WHITEBOX).adversarial
    assert sum(network(found).argmax(1) for network in networks).tolist() == [1] * 20


def test_votes_under_noise_are_attacked_at_their_logits():
    linear = NoisyLinear()

    def votes(images):
        noisy = images.repeat_interleave(5, 0)
        answers = linear(noisy + 0.05 * torch.randn_like(noisy)).argmax(1)
        return functional.one_hot(answers, 2).view(-1, 5, 2).sum(1)

    images, labels = linear.task(150)
    verdict = rn.evaluate(Wrapped(votes), images, labels, EPS, **WHITEBOX)
    one = NoisyLinear(sigma=0.5)  # a single vote, as the weights have length 10
    assert one.chance(verdict.adversarial, labels).mean() < one.chance(images, labels, EPS).mean() + 0.01


def test_noise_and_jpeg_of_a_random_quality_protect_nothing(base, sample):
    def compress(images):
        decoded = []
        for image in ((images + 0.02 * torch.randn_like(images)).clamp(0, 1) * 255).byte().permute(0, 2, 3, 1):
            Image.fromarray(image.numpy()).save(file := io.BytesIO(), "JPEG", quality=np.random.randint(50, 90))
            decoded.append(np.array(Image.open(file)))
        return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2) / 255

    images, labels = sample[0][:12], sample[1][:12]
    assert rn.evaluate(base, images, labels, 0.2, **WHITEBOX).robust.value == 0
    verdict = rn.evaluate(Wrapped(base, before=compress), images, labels, 0.2, draws=10, **WHITEBOX)
    assert verdict.clean.value > 0.8 and verdict.robust.value < 0.02


class Flat(nn.Module):
    """Like a converged network, it barely responds near its images; and only the last class can ever win."""

    def forward(self, images):
        x = (images - 0.5).flatten(1)
        towards = torch.cat([1e-4 * x[:, :8], 1e-4 * x[:, 8:9] + 400 * (x[:, 8:9] - 0.07).relu()], 1)
        return torch.cat([torch.full((len(x), 1), 6.0), towards - 0.01 * torch.arange(9)], 1)


def test_an_image_whose_margin_barely_moves_is_not_given_up():
    verdict = rn.evaluate(Flat(), torch.full((60, 1, 4, 4), 0.5), torch.zeros(60).long(), 0.1, **WHITEBOX)
    assert verdict.robust.value == 0


def halves(images):
    """The linear model's scores as two terms, of which only the first has a gradient."""
    weight = NoisyLinear().weight.detach()
    first = ((images - 0.5) * weight)[..., :4].sum((1, 2, 3))
    second = torch.from_numpy(((images.detach().numpy() - 0.5) * weight.numpy())[..., 4:].sum((1, 2, 3)))
    return torch.stack([-first, first], 1), torch.stack([-second, second], 1)


def test_scores_from_outside_torch_mark_a_verdict_whose_gradient_works():
    model, (images, labels) = Wrapped(halves, after=sum), NoisyLinear().task(100)
    truth = NoisyLinear().chance(images, labels, EPS).mean()
    verdict = rn.evaluate(model, images, labels, EPS, **WHITEBOX)
    assert verdict.robust.value > truth + 0.05 and "NumPy" in verdict.unreliable
    mended = rn.evaluate(model, images, labels, EPS, approximation=NoisyLinear(), **WHITEBOX)
    assert mended.robust.value == truth and not mended.unreliable


OWN_GENERATOR = torch.Generator().manual_seed(0)
MIXINGS = {
    "added in place": (True, lambda ours, theirs: ours.add_(theirs)),
    "stacked": (True, lambda ours, theirs: torch.stack([theirs, ours]).mean(0)),
    "multiplied": (True, lambda ours, theirs: ours.softmax(1) * theirs.softmax(1)),
    "as features": (True, lambda ours, theirs: torch.cat([ours, theirs.repeat(1, 3)], 1) @ torch.eye(2).repeat(4, 1)),
    "then voted on": (True, lambda ours, theirs: functional.one_hot((ours + theirs).argmax(1), 2).float()),
    "beside noise": (True, lambda ours, theirs: ours + torch.randn_like(ours) + theirs),
    "too weak to matter": (False, lambda ours, theirs: ours + 0.02 * theirs),
    "only noise": (False, lambda ours, _: ours + torch.randn_like(ours)),
    "noise of its own": (False, lambda ours, _: ours + torch.randn(ours.shape, generator=OWN_GENERATOR)),
    "a mask": (False, lambda ours, _: ours + 100.0 * (ours > 0)),
    "straight through": (False, lambda ours, _: ours + (torch.tensor(ours.detach().numpy().round(2)) - ours).detach()),
}


@pytest.mark.parametrize("kind", MIXINGS)
def test_outside_scores_are_noticed_only_where_they_have_a_say(kind):
    expected, mix = MIXINGS[kind]
    images, labels = NoisyLinear().task(17)
    victim, _ = probe(Wrapped(halves, after=lambda terms: mix(*terms)), images, labels)
    assert has_outside_scores(victim, images, Ball("linf", EPS)) is expected


class TestWithNoGradientAtAll:
    linear = NoisyLinear()

    @pytest.fixture
    def opaque(self):
        weight = self.linear.weight.detach().numpy()

        def scores(images):
            signal = ((images.detach().numpy() - 0.5) * weight).sum((1, 2, 3))
            return torch.from_numpy(np.stack([-signal, signal], 1))

        return Wrapped(scores)

    def test_the_headline_is_marked_and_says_what_to_pass(self, opaque):
        verdict = rn.evaluate(opaque, *self.linear.task(40), EPS, **WHITEBOX)
        assert "approximation=" in verdict.unreliable and "longer white-box" not in " ".join(verdict.warnings)
        assert "UNRELIABLE" in repr(verdict) and verdict.table.loc["robust", "note"] == "unreliable"

    def test_so_is_a_curve(self, opaque):
        assert rn.evaluate(opaque, *self.linear.task(40), 0, curve=[EPS], **WHITEBOX).unreliable

    def test_an_approximation_mends_it(self, opaque):
        images, labels = self.linear.task(100)
        verdict = rn.evaluate(opaque, images, labels, EPS, approximation=NoisyLinear(offset=3), **WHITEBOX)
        assert verdict.robust.value == self.linear.chance(images, labels, EPS).mean() and not verdict.unreliable
        assert verdict.approximation == "the given approximation"
        with pytest.raises(rn.InputError, match="approximation must map images to"):
            rn.evaluate(opaque, images, labels, EPS, approximation=nn.Flatten())
