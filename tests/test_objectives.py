"""Each objective against a value worked out in NumPy, on a linear model of two classes."""

import copy

import lightning
import numpy as np
import pytest
import torch
from scipy.special import expit, rel_entr, softmax
from scipy.stats import kstest, uniform
from test_classifier import trainer_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import robustnets as rn
from robustnets.defense.settings import DrawSettings
from robustnets.training.members import Members
from robustnets.training.objectives.awp import AWP
from robustnets.training.objectives.chosen import objective_of
from robustnets.training.objectives.cross_entropy import CrossEntropy
from robustnets.training.objectives.fast_fgsm import FastFGSM, has_collapsed
from robustnets.training.objectives.gaussian import Gaussian
from robustnets.training.objectives.generalised import Generalised
from robustnets.training.objectives.mart import MART
from robustnets.training.objectives.noisy_fgsm import NoisyFGSM
from robustnets.training.objectives.pgd import PGD
from robustnets.training.objectives.trades import TRADES
from robustnets.training.objectives.validation import validation_attack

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


def test_generalised_cross_entropy_at_the_worst_corner(task):
    batch, margin, reach = task
    expected = (1 - expit(margin - EPS * reach) ** 0.6) / 0.6
    assert losses(Generalised(PGD(EPS, 2), 0.6), batch) == pytest.approx(expected, abs=1e-6)


def test_pgd_stays_in_the_range_of_images(task):
    network, images = task[0][0], torch.rand(5, 3, 2, 2).round()
    worst = (images + EPS * network[1].weight.diff(dim=0).sign().view(3, 2, 2)).clamp(0, 1)
    torch.testing.assert_close(PGD(EPS, 2).perturb(network, images, torch.zeros(5).long()), worst)


def test_fast_fgsm_goes_as_far_as_one_step_from_a_uniform_start(task):
    """The mean of min(u + 1.25, 1), for u uniform on [-1, 1], is 55/64."""
    batch, margin, reach = task
    attacked_margin = -np.log(np.expm1(losses(FastFGSM(EPS), batch)))
    assert (margin - attacked_margin).mean() / (EPS * reach) == pytest.approx(55 / 64, abs=0.012)


def test_noisy_fgsm_takes_a_whole_step_from_noise_twice_as_wide(task):
    (network, images, labels), _, _ = task
    step = EPS * (1 - 2 * labels[:, None]) * weight_of(network).sign()
    noise = (NoisyFGSM(EPS).perturb(network, images, labels) - images).flatten(1) - step
    assert kstest(noise.flatten(), uniform(-2 * EPS, 4 * EPS).cdf).pvalue > 0.01


@pytest.mark.parametrize("own_trainer", [False, True])
def test_the_first_steps_of_a_clean_share_take_no_gradient_of_the_images(digits, own_trainer):
    network, attacked = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), []
    network.register_forward_pre_hook(lambda own, x: attacked.append(x[0].requires_grad) if own.training else None)
    recipe = rn.Recipe.of("fast_robust", clean_share=0.75, batch_size=16, validation=0)
    if own_trainer:
        loader = DataLoader(TensorDataset(digits.train.images[:32], digits.train.labels[:32]), 16)
        trainer_of(max_epochs=2).fit(rn.Classifier(network, recipe), loader)
    else:
        history = rn.train_network(network, digits.with_train_images(32), recipe, device="cpu").history
        assert ["pgd_accuracy" in row for row in history] == [False, True]  # an undefended network is no collapse
    assert attacked == [False, False, False, True, False]


def test_trades_adds_beta_times_the_divergence_at_a_corner(task):
    """The divergence has a local maximum at each of two opposite corners."""
    batch, margin, reach = task
    p, corners = expit(margin), expit(margin + np.array([[-1], [1]]) * EPS * reach)
    expected = logistic(margin) + 6 * (rel_entr(p, corners) + rel_entr(1 - p, 1 - corners))
    found = losses(TRADES(EPS, 10, beta=6), batch)
    assert np.abs(found - expected).min(0).max() < 1e-5 < (found - logistic(margin)).min()


def test_mart_at_the_worst_corner(task):
    """With two classes, 1 - p of the wrong class is p of the right one, so the boosted loss is twice the plain one."""
    batch, margin, reach = task
    p, q = expit(margin), expit(margin - EPS * reach)
    expected = -2 * np.log(q) + 5 * (rel_entr(p, q) + rel_entr(1 - p, 1 - q)) * (1 - p)
    assert losses(MART(EPS, 4, beta=5), batch) == pytest.approx(expected, abs=1e-5)


def test_mart_takes_the_likeliest_wrong_class_and_stays_finite():
    clean, attacked = np.array([[2.0, 0, 1], [0, 1, 2]]), np.array([[1.0, 0.5, -1], [0, 200, 2]])
    p, q = softmax(clean, 1), softmax(attacked, 1)
    expected = -np.log(q[:, 0]) - np.log(q[:, 0] + q[:, 2]) + 3 * rel_entr(p, q).sum(1) * (1 - p[:, 0])
    found, _ = MART(EPS, 2, 3).loss(nn.Identity(), torch.tensor(clean), torch.tensor(attacked), torch.zeros(2).long())
    assert found.numpy() == pytest.approx(expected, rel=1e-5)


def weight_of(network):
    return network[1].weight.detach().diff(dim=0)[0]


@pytest.mark.parametrize("adversary", ["pgd", "mart", "trades"])
def test_under_l2_the_worst_image_lies_along_the_weights(task, adversary):
    (network, images, labels), _, _ = task
    objective = objective_of(rn.Recipe(adversary=adversary, norm="l2", eps=0.2, pgd_steps=20))
    change = (objective.perturb(network, images, labels) - images).flatten(1)
    along = change @ weight_of(network) / weight_of(network).norm() * (1 - 2 * labels)
    assert change.norm(dim=1).numpy() == pytest.approx(0.2, abs=1e-6)
    along = along.abs() if adversary == "trades" else along  # the divergence grows both ways
    assert along.min() > 0.18 and along.mean() == pytest.approx(0.2, rel=0.015)


def test_under_l2_fast_fgsm_takes_one_step_along_the_weights(task):
    """Its start is at most eps away, so a step of 1.25 eps ends at an angle whose sine is at most 0.8."""
    (network, images, labels), _, _ = task
    change = (FastFGSM(0.2, norm="l2").perturb(network, images, labels) - images).flatten(1)
    cosines = torch.cosine_similarity(change, weight_of(network)[None]) * (1 - 2 * labels)
    assert change.norm(dim=1).max() < 0.2 + 1e-6 and cosines.min() > 0.6 and cosines.mean() > 0.85


def test_validation_and_the_guard_attack_in_the_training_norm():
    """Only the mean pixel counts. An L2 change of 2 moves it by 1/8, and one of 2 in L-infinity would by far more."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    network[1].load_state_dict(
        {"weight": torch.tensor([[0], [1 / 256]]).expand(2, 256), "bias": torch.tensor([0.5, 0])}
    )
    images, labels = torch.tensor([0.3, 0.45]).view(2, 1, 1, 1).expand(2, 1, 16, 16), torch.zeros(2).long()
    recipe = rn.Recipe.of("fast_fgsm", norm="l2", eps=2)
    objective = objective_of(recipe)
    assert objective.guard(network, images, labels) == {"fgsm_accuracy": 0.5, "pgd_accuracy": 0.5}
    for attack in (validation_attack(objective, recipe), objective.fallback):
        assert network(attack.perturb(network, images, labels)).argmax(1).tolist() == [0, 1]


def test_awp_takes_the_gradient_at_the_perturbed_weights(task):
    (network, images, labels), _, _ = task
    weight, bias = (tensor.detach().double().numpy() for tensor in network.parameters())
    targets, signs = np.eye(2)[labels], 2 * labels.numpy()[:, None] - 1
    attacked = images.flatten(1).numpy() - EPS * signs * np.sign(weight[1] - weight[0])

    def gradient(at):
        return (softmax(attacked @ at.T + bias, 1) - targets).T @ attacked / len(labels)

    perturbed = weight + 0.3 * np.linalg.norm(weight) * gradient(weight) / np.linalg.norm(gradient(weight))
    found, _ = AWP(PGD(EPS, 2), 0.3)(network, images, labels)
    found.mean().backward()
    expected = -np.log((softmax(attacked @ perturbed.T + bias, 1) * targets).sum(1))
    assert found.detach().numpy() == pytest.approx(expected, abs=1e-5)
    assert network[1].weight.grad.numpy() == pytest.approx(gradient(perturbed), abs=1e-5)
    assert np.array_equal(network[1].weight.detach(), weight)


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize("draws", [False, True])
def test_awp_counts_no_batch_twice_and_writes_no_weight_even_if_it_fails(task, draws):
    (_, images, labels), network = task[0], convolutional()
    weights = copy.deepcopy(dict(network.named_parameters()))
    learner = Members(network, {}, DrawSettings(fraction=0, weight_noise=0.1)) if draws else network
    with torch.autocast("cpu", torch.bfloat16):
        AWP(TRADES(EPS, 2, 6), 0.1)(learner, images, labels)[0].mean().backward()
    assert network[1].num_batches_tracked == 2  # the clean and the adversarial images
    assert network[0].weight.grad.abs().sum() > 0
    network.register_forward_hook(lambda *_: 1 / (4 - network[1].num_batches_tracked.item()) and None)
    with pytest.raises(ZeroDivisionError):
        AWP(TRADES(EPS, 2, 6), 0.1)(learner, images, labels)
    torch.testing.assert_close(dict(network.named_parameters()), weights, rtol=0, atol=0)


@pytest.mark.parametrize("tied", ["layer", "weight"])
def test_awp_perturbs_a_tied_weight_everywhere_and_leaves_it_in_place(tied):
    class Twice(nn.Linear):
        def forward(self, inputs):
            return super().forward(super().forward(inputs))

    once, first, second = Twice(2, 2, bias=False), nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    first.weight = second.weight = weight = copy.deepcopy(once.weight)
    batch = torch.rand(8, 2), torch.arange(8) % 2
    for network in (once, nn.Sequential(first, first if tied == "layer" else second)):
        AWP(PGD(0, 2), 0.5)(network, *batch)[0].sum().backward()
    assert first.weight is second.weight is weight
    torch.testing.assert_close(weight.grad, once.weight.grad)


def test_a_network_that_gives_its_input_no_gradient_is_refused(task):
    (network, images, labels), _, _ = task
    with pytest.raises(rn.InputError, match="not with no_grad or detach"):
        PGD(EPS, 2)(lambda x: network(x.detach()), images, labels)


def test_awp_accumulates_gradients_in_a_users_trainer(task):
    """PGD ends at a corner whatever its start, so the same batch twice must give the step that it gives once."""
    (network, images, labels), trained = task[0], []
    for times, awp in [(1, 0.3), (2, 0.3), (1, 0)]:
        module = rn.Classifier(copy.deepcopy(network), "pgd", eps=EPS, awp=awp)
        loader = DataLoader(TensorDataset(images[:8].repeat(times, 1, 1, 1), labels[:8].repeat(times)), 8)
        options = {"accelerator": "cpu", "precision": "bf16-mixed", "accumulate_grad_batches": times}
        lightning.Trainer(max_epochs=2, barebones=True, enable_checkpointing=False, **options).fit(module, loader)
        trained.append(module.network[1].weight.detach())
    torch.testing.assert_close(trained[0], trained[1])
    assert (trained[0] - trained[2]).abs().max() > 1e-3


def test_awp_refuses_layers_that_would_run_again_unperturbed(task):
    class Checkpointed(nn.Sequential):
        def forward(self, images):
            return checkpoint(super().forward, images, use_reentrant=False)

    network, images, labels = task[0]
    with pytest.raises(rn.InputError, match="activation checkpointing"):
        AWP(PGD(EPS, 2), 0.01)(Checkpointed(*network), images, labels)


def test_gaussian_noise_is_not_clipped_and_an_attack_sees_the_same_noise(task):
    """The lead of the right class moves by a normal variable with deviation sigma |w|_2."""
    batch, margin, reach = task
    found = []
    for objective in (Gaussian(1.0), Gaussian(1.0, PGD(EPS, 2))):
        torch.manual_seed(1)
        found.append(-np.log(np.expm1(losses(objective, batch))))
    assert (found[0] - margin).std() == pytest.approx(weight_of(batch[0]).norm().item(), rel=0.1)
    assert found[0] - found[1] == pytest.approx(EPS * reach, abs=1e-4)


def test_a_presets_radius_follows_its_norm():
    assert [rn.Recipe.of(name).eps for name in ("fast_fgsm", "pgd", "trades", "mart", "awp")] == [8 / 255] * 5
    assert rn.Recipe.of("mart", norm="L2").eps == rn.Recipe.of(rn.Recipe.of("pgd"), norm="l2").eps == 0.5
    assert rn.Recipe.of("pgd", norm="l2", eps=3).against("pgd", 0.1).norm == "linf"
    for wrong, cause in [({"eps": 3}, "3/255"), ({"norm": "l1"}, "linf, l2"), ({"adversary": "none"}, "recipe.awp")]:
        with pytest.raises(rn.InputError, match=cause):
            rn.Recipe.of("awp", **wrong)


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
