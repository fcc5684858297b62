"""Each objective against a value worked out in NumPy, on a linear model of two classes."""

import numpy as np
import pytest
import torch
from scipy.special import expit, rel_entr
from torch import nn

import robustnets as rn
from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.fast_fgsm import FastFGSM, has_collapsed
from robustnets.training.objectives.pgd import PGD
from robustnets.training.objectives.trades import TRADES

EPS = 0.1


@pytest.fixture
def task():
    """A network, images whose balls lie inside [0, 1] and their labels; each right class's lead, and |w|_1."""
    network, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), 0.25 + torch.rand(400, 3, 2, 2) / 2
    labels = torch.arange(400) % 2
    weight, bias = (np.diff(tensor.detach().double().numpy(), axis=0)[0] for tensor in network.parameters())
    margin = (images.flatten(1).numpy() @ weight + bias) * (2 * labels.numpy() - 1)
    return (network, images, labels), margin, np.abs(weight).sum()


def losses(objective, batch):
    return objective(*batch)[0].detach().numpy()


def logistic(margin):
    return np.log1p(np.exp(-margin))


def test_cross_entropy_is_the_smoothed_logistic_loss(task):
    batch, margin, _ = task
    assert losses(CrossEntropy(0.2), batch) == pytest.approx(0.9 * logistic(margin) + 0.1 * logistic(-margin), abs=1e-6)


@pytest.mark.parametrize("steps", [2, 7])
def test_pgd_is_the_loss_at_the_worst_corner(task, steps):
    batch, margin, reach = task
    assert losses(PGD(EPS, steps), batch) == pytest.approx(logistic(margin - EPS * reach), abs=1e-6)


def test_pgd_stays_in_the_range_of_images(task):
    network, images = task[0][0], torch.rand(5, 3, 2, 2).round()
    worst = (images + EPS * network[1].weight.diff(dim=0).sign().view(3, 2, 2)).clamp(0, 1)
    torch.testing.assert_close(PGD(EPS, 2).perturb(network, images, torch.zeros(5).long()), worst)


def test_fast_fgsm_goes_as_far_as_one_step_from_a_uniform_start(task):
    """The mean of min(u + 1.25, 1), for u uniform on [-1, 1], is 55/64."""
    batch, margin, reach = task
    attacked_margin = -np.log(np.expm1(losses(FastFGSM(EPS), batch)))
    assert (margin - attacked_margin).mean() / (EPS * reach) == pytest.approx(55 / 64, abs=0.012)


def test_trades_adds_beta_times_the_divergence_at_a_corner(task):
    """The divergence has a local maximum at each of two opposite corners."""
    batch, margin, reach = task
    p, corners = expit(margin), expit(margin + np.array([[-1], [1]]) * EPS * reach)
    expected = logistic(margin) + 6 * (rel_entr(p, corners) + rel_entr(1 - p, 1 - corners))
    found = losses(TRADES(EPS, 10, beta=6), batch)
    assert np.abs(found - expected).min(0).max() < 1e-5 < (found - logistic(margin)).min()


def test_the_guard_sees_a_loss_that_is_bent_against_one_step():
    class Bent(nn.Module):
        """Wrong only in a band a little way from the image, which one long step jumps over."""

        def forward(self, images):
            distance = (images.flatten(1) - 0.5).mean(1) / EPS
            return torch.stack([torch.zeros_like(distance), 0.25 - (distance - 0.4).abs()], 1)

    images, labels = torch.full((50, 3, 16, 16), 0.5), torch.zeros(50).long()
    scores = FastFGSM(EPS).guard(Bent(), images, labels)
    assert scores == {"fgsm_accuracy": 1, "pgd_accuracy": 0} and has_collapsed(scores)
    assert not has_collapsed({"fgsm_accuracy": 0.5, "pgd_accuracy": 0.4})


def test_a_radius_is_checked():
    assert PGD("8/255", 5).eps == 8 / 255
    with pytest.raises(rn.InputError, match="did you mean 8/255"):
        TRADES(8, 10, 6)
