import pytest
import torch
from scipy import stats
from torch import nn

import robustnets as rn
from robustnets.models.architecture import Architecture
from robustnets.training.convergence import LawCourse, convergence


def test_the_course_of_a_law_is_what_scipy_measures():
    layer = nn.Linear(40, 50)
    first, course = layer.weight.detach().flatten().clone(), LawCourse(layer)
    layer.weight.data = torch.distributions.Laplace(0, 0.1).sample((50, 40))
    now = layer.weight.detach().flatten()
    expected = {
        "weight_spread": now.std() / first.std(),
        "weight_kurtosis": stats.kurtosis(now),
        "law_change": stats.wasserstein_distance(first, now) / now.std(correction=0),
    }
    assert course.measure() == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-4)
    course.mark()
    layer.weight.data = layer.weight.data.flip(0)  # other weights, and the same law
    assert course.measure()["law_change"] == 0


def test_a_layer_that_starts_at_zero_does_not_spoil_the_course():
    network = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 2))
    nn.init.zeros_(network[1].weight)
    course = LawCourse(network)
    network[0].weight.data *= 3
    assert course.measure()["weight_spread"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("error", "losses", "moves", "met"),
    [
        (0.01, [0.3, 0.25, 0.22], [0.5, 0.005, 0.005], True),
        (0.03, [0.3, 0.25, 0.22], [0.5, 0.005, 0.005], False),
        (0.01, [0.3, 0.45, 0.3], [0.5, 0.005, 0.005], False),
        (0.01, [0.3, 0.25, 0.22], [0.0, 0.015, 0.015], False),
    ],
)
def test_each_part_of_the_rule_can_fail_it(error, losses, moves, met):
    rows = [
        {"train_loss": loss, "law_change": move} for loss, move in zip([2] * 17 + losses, [1] * 17 + moves, strict=True)
    ]
    assert convergence(rows, error)["met"] is met


def test_a_long_training_converges_and_a_single_epoch_does_not(digits):
    data = digits.with_train_images(300)
    for epochs, met in ((1, False), (12, True)):
        network = Architecture("cnn", 0.25).build()
        trained = rn.train_network(network, data, rn.Recipe(epochs=epochs, batch_size=50, lr=0.02, shift=0))
        error = (network(data.train.images / 255).argmax(1) != data.train.labels).double().mean().item()
        assert trained.convergence["training_error"] == pytest.approx(error)
        assert trained.convergence["met"] is met
