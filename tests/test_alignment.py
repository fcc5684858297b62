"""Each network here knows how to shuffle its own units, by code that shares nothing with the alignment."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import robustnets as rn
from robustnets.models.architecture import Architecture


def rows(order, *layers):
    for layer in layers:
        for tensor in layer.state_dict().values():
            if tensor.ndim:
                tensor.copy_(tensor[order])


def columns(order, *layers):
    for layer in layers:
        layer.weight.data = layer.weight.data[:, order]


def spread(order, span):
    return (order[:, None] * span + torch.arange(span)).flatten()


def conv(before, after, size=3, **options):
    return nn.Conv2d(before, after, size, padding=size // 2, **options)


class Chain(nn.Module):
    """Defined in another order than it runs, and with functional calls."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden, self.b, self.a = nn.Linear(9, 4), nn.Linear(6 * 49, 9), conv(6, 6), conv(1, 6)
        self.norm, self.act = nn.BatchNorm2d(6), nn.PReLU(6)

    def forward(self, x):
        x = functional.max_pool2d(self.act(self.norm(self.a(x))), 2)
        x = functional.avg_pool2d(functional.gelu(self.b(x)), 2)
        return self.out(functional.dropout(self.hidden(x.view(len(x), -1)).relu_(), 0.5, self.training)).log_softmax(1)

    def shuffle(self):
        a, b, hidden = map(torch.randperm, (6, 6, 9))
        rows(a, self.a, self.norm, self.act), columns(a, self.b), rows(b, self.b)
        columns(spread(b, 49), self.hidden), rows(hidden, self.hidden), columns(hidden, self.out)


class Residual(nn.Module):
    """Pre-activation, with squeeze-and-excitation, a mask over positions and a learned scale."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.a, self.b = conv(3, 8), nn.BatchNorm2d(8), conv(8, 8), conv(8, 8)
        self.squeeze, self.excite, self.out = nn.Linear(8, 5), nn.Linear(5, 8), nn.Linear(8, 4)
        self.scale = nn.Parameter(torch.ones(8, 1, 1))

    def forward(self, x):
        x = self.stem(x)
        y = self.b(self.a(self.norm(x).relu()).relu())
        y = y * self.excite(self.squeeze(y.mean((2, 3))).relu()).sigmoid()[:, :, None, None]
        y = self.scale * y * y.mean(1, keepdim=True).sigmoid()
        y += x
        return self.out(y.amax((2, 3)))

    def shuffle(self):
        stream, a, squeezed = map(torch.randperm, (8, 8, 5))
        rows(stream, self.stem, self.norm, self.b, self.excite), columns(stream, self.a, self.squeeze, self.out)
        rows(a, self.a), columns(a, self.b), rows(squeezed, self.squeeze), columns(squeezed, self.excite)
        self.scale.data = self.scale.data[stream]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b, self.norm = conv(3, 6), conv(6, 6, 1), conv(6, 6), nn.BatchNorm2d(18)
        self.mix, self.out = conv(18, 7, 1), nn.Linear(7, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        x = torch.cat([self.b(x), functional.avg_pool2d(x, 3, 1, 1), self.a(x)], 1)
        return self.out(functional.adaptive_avg_pool2d(self.mix(self.norm(x).relu()), 1).flatten(1))

    def shuffle(self):
        stem, a, b, mix = map(torch.randperm, (6, 6, 6, 7))
        rows(stem, self.stem), columns(stem, self.a, self.b), rows(a, self.a), rows(b, self.b)
        rows(joined := torch.cat([b, 6 + stem, 12 + a]), self.norm), columns(joined, self.mix)
        rows(mix, self.mix), columns(mix, self.out)


class Grouped(nn.Sequential):
    """Depthwise and grouped convolutions, and GroupNorm."""

    def __init__(self):
        layers = conv(3, 12), conv(12, 12, groups=12), nn.ReLU(), conv(12, 9, groups=3), nn.GroupNorm(3, 9)
        super().__init__(*layers, nn.SiLU(), conv(9, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def shuffle(self):
        groups, inputs = torch.tensor([1, 2, 0]), [torch.randperm(4) for _ in range(3)]
        rows(torch.cat([4 * group + inputs[group] for group in groups]), self[0], self[1])
        self[3].weight.data = torch.cat(
            [part[:, own] for part, own in zip(self[3].weight.chunk(3), inputs, strict=True)]
        )
        rows(outputs := torch.cat([3 * group + torch.randperm(3) for group in groups]), self[3], self[4])
        columns(outputs, self[6])


class Tokens(nn.Module):
    """Linear layers over the last axis, LayerNorm, and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 8, 7, 7), nn.LayerNorm(8)
        self.up, self.down, self.out = nn.Linear(8, 12), nn.Linear(12, 8, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        for _ in range(2):
            x = x + self.down(self.up(self.norm(x)).tanh())
        return self.out(x.mean(1))

    def shuffle(self):
        stream, up = torch.randperm(8), torch.randperm(12)
        rows(stream, self.patches, self.norm, self.down), columns(stream, self.up, self.out)
        rows(up, self.up), columns(up, self.down)


class Perceptron(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(784, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 10))

    def shuffle(self):
        rows(order := torch.randperm(10), self[1], self[2]), columns(order, self[4])


class Reshaping(nn.Module):
    """It also runs on images of twice the side, as four times as many rows. Its weights are bare parameters."""

    side = 16

    def __init__(self):
        super().__init__()
        self.a, self.hidden, self.out = conv(3, 8), nn.Linear(8 * 16, 6), nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        x = self.hidden(functional.max_pool2d(self.a(x), 4).view(-1, 8 * 16)).relu()
        return torch.einsum("nh,ch->nc", x, self.out)

    def shuffle(self):
        rows(a := torch.randperm(8), self.a), columns(spread(a, 16), self.hidden)
        rows(hidden := torch.randperm(6), self.hidden)
        self.out.data = self.out.data[:, hidden]


class Parallel(nn.Module):
    """Its shapes are those of a chain, and its first layer is the last by name."""

    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b, self.out = conv(3, 8), conv(8, 8, 1), conv(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.out((self.a(x) + self.b(x)).relu().mean((2, 3)))

    def shuffle(self):
        rows(stem := torch.randperm(8), self.stem), columns(stem, self.a, self.b)
        rows(both := torch.randperm(8), self.a, self.b), columns(both, self.out)


KINDS = [Reshaping, Chain, Residual, Branches, Grouped, Tokens, Perceptron]


def varied(network):
    """No two units have the same statistics, as those of a new norm do."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.squeeze().ndim == 1:
            tensor += 0.3 * torch.rand_like(tensor)
    return network.eval().requires_grad_(False)


def shuffled(network):
    (twin := copy.deepcopy(network)).shuffle()
    return twin


def inputs_for(network):
    return torch.rand(3, 1 if isinstance(network, Chain | Perceptron) else 3, *[getattr(network, "side", 28)] * 2)


def assert_same_function(found, number, network, images):
    (twin := copy.deepcopy(network)).load_state_dict(found.state_dict(number), strict=False)
    torch.testing.assert_close(twin(images), network(images), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shuffled_network_lines_up_exactly_and_another_keeps_its_function(kind):
    network, other = varied(kind()), varied(kind())
    twin, images = shuffled(network), inputs_for(network)
    torch.testing.assert_close(twin(images), network(images))
    noisy = copy.deepcopy(network)
    for parameter in noisy.parameters():
        parameter += 0.1 * parameter.std() * torch.randn_like(parameter)

    found = rn.bootstrap([twin.state_dict(), shuffled(noisy), other], reference=network)
    assert not found.unaligned and not found.notes
    assert any(not torch.equal(one, twin.get_parameter(name)) for name, one in network.named_parameters())
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            assert torch.equal(found.values(name)[:2], torch.stack([tensor, noisy.state_dict()[name]])), name
    assert_same_function(found, 2, other, images)


@pytest.mark.parametrize("kind", [Branches, Parallel, Perceptron])
def test_bare_state_dicts_line_up_and_say_what_is_assumed(kind):
    network = varied(kind())
    found = rn.bootstrap([network.state_dict(), shuffled(network).state_dict()])
    assert all(torch.equal(*found.values(name)) for name in found.names)
    assert ("feed each other" if kind is Perceptron else "matched by themselves") in found.notes[0]
    with pytest.raises(rn.InputError, match=r"wiring was guessed.*model="):
        found.state_dict(1)


def test_one_network_can_be_lined_up_with_a_reference_but_has_no_standard_error():
    network = varied(Residual())
    found = rn.bootstrap([shuffled(network)], network)
    assert torch.equal(found.values("b.weight")[0], network.b.weight) and "well" in repr(found)
    with pytest.raises(rn.InputError, match="two or more"):
        found.interval("b.weight")


def test_a_copy_of_the_reference_does_not_count_as_agreement():
    networks = [varied(Residual()) for _ in range(3)]
    assert rn.bootstrap(networks, copy.deepcopy(networks[0])).table.equals(rn.bootstrap(networks).table)


def test_sixteen_bit_units_are_not_mistaken_for_each_other():
    weights = torch.randn(300, 8).bfloat16()
    noisy = (weights + 0.01 * torch.randn(300, 8))[order := torch.randperm(300)].bfloat16()
    ends = {"b.weight": torch.ones(2, 7)}  # fed by something else, so a unit has only its filter
    found = rn.bootstrap([{"a.weight": weights} | ends, {"a.weight": noisy} | ends])
    assert torch.equal(found.values("a.weight")[1], noisy[order.argsort()])


@pytest.mark.parametrize("kind", [Parallel, Perceptron])
def test_safetensors_files_line_up_although_they_lose_the_order_of_layers(tmp_path, kind):
    network = varied(kind())
    for name, one in (("a", network), ("b", shuffled(network))):
        save_file(one.state_dict(), tmp_path / f"{name}.safetensors")
    found = rn.bootstrap(tmp_path.iterdir())
    assert all(torch.equal(*found.values(name)) for name in found.names)


def test_dead_tiny_and_duplicate_units_line_up_too():
    network = varied(Residual())
    network.a.weight[:2], network.a.bias[:2] = 0, 0
    network.a.weight[2], network.a.bias[2] = network.a.weight[3], network.a.bias[3]
    for tensor in (network.a.weight[5:], network.a.bias[5:], network.b.weight[:, 5:]):
        tensor *= 1e-12
    found = rn.bootstrap([network, shuffled(network)])
    assert all(torch.equal(*found.values(name)) for name in found.names)


def test_the_length_of_a_filter_before_batchnorm_is_ignored_and_can_be_undone():
    network = varied(Chain())
    stretched, factors = copy.deepcopy(network), 0.1 + 10 * torch.rand(6)
    stretched.a.weight *= factors.view(-1, 1, 1, 1)
    stretched.a.bias *= factors
    stretched.norm.running_mean *= factors
    stretched.norm.running_var.add_(1e-5).mul_(factors**2).sub_(1e-5)
    assert torch.equal(rn.bootstrap([network, shuffled(stretched)]).values("a.weight")[1], stretched.a.weight)
    found = rn.bootstrap([network, shuffled(stretched)], rescale=True)
    torch.testing.assert_close(found.state_dict(1), dict(network.state_dict()))
    torch.testing.assert_close(*found.values("a.bias"))


def test_a_filter_whose_output_also_bypasses_batchnorm_keeps_its_length():
    network, other = varied(Residual()), varied(Residual())
    assert_same_function(rn.bootstrap([nn.DataParallel(network), other], rescale=True), 1, other, inputs_for(other))


class Odd(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.a, self.b, self.out, self.spare = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 2)
        self.between = between

    def forward(self, x):
        return self.out(self.b(self.between(self.a(x))).relu())


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: x * torch.arange(8), "constant"),
        (lambda x: x + x.roll(1, 1), "mixed"),
        (lambda x: x * torch.from_numpy(x.detach().numpy()[:, :1].sum().reshape(1)), "changed the network's output"),
    ],
)
def test_what_cannot_be_proved_safe_stays_in_place_and_is_named(between, why):
    network, other = varied(Odd(between)), varied(Odd(between))
    found = rn.bootstrap([network, other])
    assert why in found.unaligned["a.weight"] and "does not use" in found.unaligned["spare.weight"]
    assert found.table.lined_up["a.weight"] == "cannot be" and "a.weight" in repr(found).split("\n")[1]
    assert torch.equal(found.values("a.weight")[1], other.a.weight)
    assert not torch.equal(found.values("out.weight")[1], other.out.weight)
    assert_same_function(found, 1, other, torch.rand(4, 5))


def test_units_that_are_treated_differently_do_not_change_places():
    network, other = (varied(Odd(lambda x: torch.cat([x[:, :4].relu(), x[:, 4:].tanh()], 1))) for _ in range(2))
    found = rn.bootstrap([network, other])
    assert "a.weight" not in found.unaligned and not torch.equal(found.values("a.weight")[1], other.a.weight)
    assert_same_function(found, 1, other, torch.rand(4, 5))


def shuffle_inception(network):
    """A block's layers that share a name, but for a number, are a branch. Those numbered 2a and 2b fork."""

    def through(layer, order):
        columns(order, layer.conv), rows(order := torch.randperm(layer.conv.out_channels), layer)
        return order

    order = torch.arange(3)
    for name, block in network.named_children():
        if name.startswith("Conv"):
            order = through(block, order)
        elif name.startswith("Mixed"):
            ends, forks = {}, {}
            for own, layer in block.named_children():
                branch = own.split("_")[0]
                if own[-1] in "ab":
                    fed = forks[branch] = ends.pop(branch) if branch in ends else forks[branch]
                    ends[own] = through(layer, fed)
                else:
                    ends[branch] = through(layer, ends.get(branch, order))
            parts = [*ends.values()] + [order] * (not hasattr(block, "branch_pool"))
            order = torch.cat([part + sum(map(len, parts[:number])) for number, part in enumerate(parts)])
    columns(order, network.fc)


def test_every_layer_of_inception_is_lined_up():
    ours = Architecture("inception_v3", 1 / 16, mean=(0.4, 0.5, 0.6))
    network, other = (varied(ours.build(seed)) for seed in range(2))
    shuffle_inception(twin := copy.deepcopy(network))
    torch.testing.assert_close(twin(images := torch.rand(2, 3, 32, 32)), network(images))
    table = (found := rn.bootstrap([twin, other], network)).table
    assert not found.unaligned and set(table.index[table.lined_up == "not needed"]) == {"fc.bias"}
    assert all(map(torch.equal, found.state_dict(0).values(), network.state_dict().values()))
    assert_same_function(found, 1, other, images)


def test_only_layers_that_beat_the_shuffled_null_are_said_to_line_up():
    networks = [Architecture("cnn", 0.5).build(seed) for seed in range(4)]
    for network in networks[1:]:
        network.conv1.weight.data = networks[0].conv1.weight.data + 0.2 * network.conv1.weight.data
    table = rn.bootstrap(networks).table
    assert list(table.lined_up[["conv1.weight", "bn1.bias", "conv3.weight", "bn3.bias"]]) == ["well"] * 2 + ["no"] * 2
    assert table.similarity["conv1.weight"] == pytest.approx(1 / (1 + 0.2**2) ** 0.5, abs=0.01)
    # Matching alone makes unrelated layers look alike, and the null gets as much from it.
    assert table.similarity["conv3.weight"] > 0.05
    assert table.similarity["conv3.weight"] == pytest.approx(table.shuffled["conv3.weight"], abs=0.02)


def test_an_unusual_input_is_asked_for():
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(4 * 3 * 5, 2)).train()
    assert "shape=" in rn.bootstrap([network], network).notes[0]
    assert not rn.bootstrap([network], network, shape=(3, 3, 5)).notes and network.training
    with pytest.raises(rn.InputError, match=r"cannot take an input of shape \(3, 4, 4\)"):
        rn.bootstrap([network, network], shape=(3, 4, 4))
