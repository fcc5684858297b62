import pytest
import torch
from torch import nn
from torch.nn import functional

import robustnets as rn
from robustnets.defense.drawn import Drawn
from robustnets.defense.folding import find_pairs, fold
from robustnets.models.architecture import Architecture


def on_the_boundary(base, images):
    """Blends of two images between whose classes the base cannot decide."""
    others, low, high = images.roll(1, 0), torch.zeros(len(images), 1, 1, 1), torch.ones(len(images), 1, 1, 1)
    for _ in range(8):
        middle = (low + high) / 2
        same = (base(images.lerp(others, middle)).argmax(1) == base(images).argmax(1)).view_as(low)
        low, high = torch.where(same, middle, low), torch.where(same, high, middle)
    return images.lerp(others, high)


@torch.no_grad()
@pytest.mark.parametrize("options", [{"fraction": 0.02}, {"fraction": 0.2, "combine": "vote"}, {"shift": 2}])
def test_predict_agrees_with_the_full_ensemble_on_the_same_draws(base, laws, digits, options):
    defended, clean = rn.RandomEnsemble(base, laws, members=12, **options), digits.test.images[:400] / 255
    for images in (clean, on_the_boundary(base, clean)):
        full = defended.with_seed(0)(images).argmax(1)
        assert (defended.with_seed(0).predict(images) != full).sum() <= 2
    assert (defended.with_seed(1)(images).argmax(1) != full).sum() > 20  # other draws would not agree


def test_a_clear_image_gets_few_members_and_a_tie_gets_all():
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.Flatten())
    model[0].weight.data = 10 * torch.eye(2).view(2, 2, 1, 1)
    defended, rows = rn.RandomEnsemble(model, {}, fraction=0, weight_noise=0.01, members=20, seed=0), []
    defended.predict(torch.ones(1, 2, 1, 1))
    defended.base.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    for pixels, members in (([1, 0], 2), ([0.5, 0.5], 20)):
        rows.clear()
        defended.predict(torch.tensor(pixels).float().view(1, 2, 1, 1).expand(512, -1, -1, -1))
        assert sum(rows) == 512 * members


class Tapped(nn.Module):
    """Only `plain` can be folded: `tapped` also feeds a sum, and `twice` is run without its norm too."""

    def __init__(self):
        super().__init__()
        self.plain, self.tapped, self.twice = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, images):
        tap = self.tapped(self.norms[0](self.plain(images)).relu())
        return self.twice(self.norms[2](self.twice(self.norms[1](tap) + tap))).mean((2, 3))


@torch.no_grad()
@pytest.mark.parametrize(("build", "pairs"), [(Tapped, 1), (Architecture("inception_v3", 0.125).build, 94)])
def test_folding_changes_no_output(build, pairs, sample):
    network, images = build(), sample[0][:8]
    network(images)  # gives the norms statistics of their own
    found = find_pairs(network.eval(), images)
    with Drawn({}, False, fold(network, found, [])):
        folded = network(images)
    assert len(found) == pairs
    torch.testing.assert_close(folded, network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"padding": 1}, {"ceil_mode": True}, {"stride": 1}, {"dilation": 2}])
def test_pooling_is_torchs(options):
    inputs = torch.randn(32, 16, 33, 35)
    with Drawn({}, False):
        pooled = nn.MaxPool2d(2, **options)(inputs)
    assert torch.equal(pooled, functional.max_pool2d(inputs, 2, **options))


def test_serving_follows_weights_that_are_loaded_later():
    first, second = (Tapped().eval() for _ in range(2))
    defended, images = rn.RandomEnsemble(first, {}, fraction=0, members=2), torch.rand(300, 3, 32, 32)
    defended(images)
    defended.base.load_state_dict(second.state_dict())
    torch.testing.assert_close(defended(images), second(images).log_softmax(1), atol=1e-4, rtol=1e-4)
