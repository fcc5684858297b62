"""Serving in bfloat16. Where that is not native it is emulated, so these run on any CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import robustnets as rn
from robustnets.defense.calls import all_rows


@pytest.fixture(autouse=True)
def always_rounding(monkeypatch):
    monkeypatch.setattr("robustnets.defense.precision.has_fast_bf16", lambda _: True)
    monkeypatch.setattr("robustnets.defense.ensemble._WORTH_ROUNDING", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def plain(net, images):
    return net.norm(net.first(images)).relu()


class Net(nn.Module):
    """`stem` runs its first layers. `last_types` are those of the activations of its latest calls."""

    def __init__(self, stem=plain, **geometry):
        super().__init__()
        self.first, self.norm = nn.Conv2d(4, 6, **{"kernel_size": (3, 2)} | geometry), nn.BatchNorm2d(6)
        self.rest = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.stem, self.last_types = stem, []
        for norm in (self.norm, self.rest[1]):
            norm.weight.data.normal_(0, 3), norm.bias.data.normal_(), norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 2)
        self.head = nn.Linear(self.eval().rest(stem(self, torch.zeros(1, 4, 7, 6))).numel(), 5)

    def forward(self, images):
        features = self.rest(self.stem(self, images))
        self.last_types.append(features.dtype)
        return self.head(features.view(len(images), -1))


def defense(base, **options):
    laws = rn.fit_laws([{name: torch.randn_like(one) / 4 for name, one in base.named_parameters()}], family="normal")
    return rn.RandomEnsemble(base, laws, **{"fraction": 0.1, "members": 8} | options)


def served(defended, images):
    """The labels, and whether the first members ran in bfloat16."""
    defended.with_seed(0).predict(images)
    defended.base.last_types.clear()
    return defended.with_seed(0).predict(images), defended.base.last_types[0] == torch.bfloat16


def pooled_first(net, images):
    return net.norm(functional.max_pool2d(net.first(images), 2)).relu_()


def with_positive_gains(net):
    net.norm.weight.data.abs_()
    return net


def reusing(net, images):
    outputs = net.first(images)
    return net.norm(outputs).relu() + outputs


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Net, {}),
        (Net, {"biases": True, "layers": 2}),
        (Net, {"layers": [2]}),
        (Net, {"shift": 1, "weight_noise": 0.3}),
        (lambda: Net(stride=(2, 1), padding=(1, 2), dilation=2, bias=False), {}),
        (lambda: Net(padding=1, padding_mode="reflect"), {}),
        (lambda: Net(kernel_size=3, padding="same"), {}),
        (lambda: Net(groups=2), {}),
        (lambda: Net(reusing), {}),
        (lambda: Net(lambda net, images: functional.relu(net.first(images))), {"biases": True}),
        (lambda: Net(lambda net, images: plain(net, images.mul_(2)) + plain(net, images.flip(2))), {}),
        (lambda: Net(pooled_first), {}),
        (lambda: with_positive_gains(Net(pooled_first)), {"biases": True}),
        (lambda: Net(lambda net, images: functional.max_pool2d(plain(net, images), 3, 2, 1)), {}),
        (lambda: Net(lambda net, images: functional.max_pool2d(net.norm(net.first(images)), 2)), {}),
        (lambda: Net(lambda net, images: net.norm(torch.relu(net.first(images)))), {}),
        (lambda: Net(lambda net, images: (plain(net, images) - 1).relu_()), {}),
    ],
)
def test_each_rounded_member_is_close_to_the_same_member_in_float32(model, options):
    defended, images = defense(model(), **options), torch.rand(6, 4, 7, 6)
    assert served(defended, images)[1]
    (group,) = defended._parts(images, defended._trials.passed(defended.base, images))
    rounded, exact = (run(range(8), all_rows(group)) for run in (group.logits, group.exact_logits))
    assert 0 < (rounded - exact).std() < exact.std(0).mean() / 10  # far less than members differ
    some = torch.tensor([1, 4, 5])
    torch.testing.assert_close(group.logits(range(3, 6), some), rounded[3:6, some], atol=0.02, rtol=0)


@pytest.mark.parametrize("combine", ["mean", "vote"])
def test_labels_that_rounding_would_change_are_decided_in_float32(combine, monkeypatch):
    base, images = Net(), torch.rand(1, 4, 7, 6) + 0.01 * torch.randn(200, 4, 7, 6)
    base.head.bias -= base(images).mean(0)  # all classes are about level
    defended = defense(base, fraction=0, weight_noise=0.003, combine=combine)
    full = defended.with_seed(0)(images).argmax(1)
    labels, rounded = served(defended, images)
    assert rounded and torch.equal(labels, full)
    defended._trials.passed(defended.base, images).doubt = 0
    assert (served(defended, images)[0] != full).sum() > 10


def counting(net, images):
    net.norm.num_batches_tracked += 1
    return plain(net, images)


def casting(net, images):
    outputs = plain(net, images)
    net.gain = getattr(net, "gain", torch.tensor(1.001)).type_as(outputs)
    return outputs * net.gain


def purifying(net, images):
    with torch.enable_grad():
        tracked = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(plain(net, tracked).sum() + tracked.sum(), tracked)
    return plain(net, images - gradient / 10_000)


@pytest.mark.parametrize(
    "stem",
    [
        lambda net, images: (plain(net, images) + 300) - 300,
        lambda net, images: plain(net, images * 0.01 + 1) * 100 - plain(net, images * 0 + 1) * 100,
        lambda net, images: torch.from_numpy(plain(net, images).numpy()),
        lambda net, images: functional.prelu(net.first(images), torch.ones(1) / 4),
        lambda net, images: functional.instance_norm(net.first(images)).relu(),
        counting,
        casting,
        purifying,
    ],
)
def test_a_network_that_cannot_take_rounding_is_served_in_float32(stem):
    defended, images = defense(Net(stem), members=4), torch.rand(20, 4, 7, 6)
    labels, rounded = served(defended, images)
    assert not rounded and torch.equal(labels, defended.with_seed(0)(images).argmax(1))


def test_a_trial_leaves_no_rounded_value_in_the_base():
    defended = defense(Net(casting))
    defended.predict(torch.rand(3, 4, 7, 6))
    assert defended.base.gain.item() == pytest.approx(1.001)


def test_a_base_that_ignores_the_made_up_images_is_served_in_float32():
    class Rejecting(Net):
        def forward(self, images):
            return torch.where(images.amin((1, 2, 3))[:, None] > 0.7, super().forward(images), torch.arange(5.0))

    assert not served(defense(Rejecting()), 0.75 + torch.rand(20, 4, 7, 6) / 4)[1]


def test_a_branch_that_only_real_images_take_may_fail_in_bfloat16():
    def stem(net, images):
        return torch.from_numpy(plain(net, images).numpy()) if images.min() > 0.7 else plain(net, images)

    defended, images = defense(Net(stem), members=4), 0.75 + torch.rand(20, 4, 7, 6) / 4
    assert served(defended, images / 2)[1]
    assert torch.equal(served(defended, images)[0], defended.with_seed(0)(images).argmax(1))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_sees_true_activations(everywhere):
    defended, images, seen = defense(Net()), torch.rand(3, 4, 7, 6), set()
    assert served(defended, images)[1]
    register = (
        nn.modules.module.register_module_forward_hook if everywhere else defended.base.first.register_forward_hook
    )
    with register(lambda _, __, outputs: seen.add(type(outputs) is torch.Tensor and outputs.dtype)):
        defended.predict(images)
    assert seen == {torch.float32}


@pytest.mark.parametrize(
    "change",
    [
        lambda base: base.rest[0].weight.data.neg_(),
        lambda base: setattr(base.rest[0].weight, "data", base.rest[0].weight.flip(0)),
        lambda base: base.rest[1].running_mean.sub_(2),
        lambda base: setattr(base.rest[1], "eps", 1000.0),
        lambda base: base.load_state_dict(Net().state_dict(), assign=True),
    ],
)
def test_rounded_weights_follow_later_changes(change):
    defended, images = defense(Net(), members=4), torch.rand(60, 4, 7, 6)
    defended.base.head.bias -= defended.base(images).mean(0)
    before, _ = served(defended, images)
    for one in (copy.deepcopy(defended), defended):
        change(one.base)
        labels, rounded = served(one, images)
        assert rounded and torch.equal(labels, one.with_seed(0)(images).argmax(1))
        assert not torch.equal(labels, before)
