from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from toys import OwnNet, constant_laws

import robustnets as rn
from robustnets.defense.bagged import Bagged
from robustnets.defense.files import write_model
from robustnets.defense.settings import DrawSettings
from robustnets.defense.sources import InputNoise, Mirror, RedrawnWeights, Shift, WeightNoise
from robustnets.defense.sources.redrawn_weights import choose
from robustnets.storage.records import Record
from robustnets.training.members import Members


def unchanged():
    """A network whose logits are its pixels."""
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.Flatten())
    nn.init.ones_(model[0].weight)
    return model


@pytest.mark.parametrize(("units", "chosen"), [(400, 10), (400, 42), (40, 20)])
def test_every_choice_of_weights_is_as_likely(units, chosen):
    picked = functional.one_hot(choose(units, chosen, 4000, torch.Generator().manual_seed(0)), units).sum(1).float()
    assert picked.max() == 1
    share, together = chosen / units, chosen * (chosen - 1) / (units * (units - 1))
    assert picked.mean(0).tolist() == pytest.approx([share] * units, abs=4.5 * (share / 4000) ** 0.5)
    assert (picked[:, 1:] * picked[:, :-1]).mean().item() == pytest.approx(together, rel=0.1)


def test_a_seed_chooses_the_weights_that_torchs_stable_sort_gives():
    """Stored verdicts' seeds depend on the choice and on its order."""
    ordered, order = torch.randint(400, (50, 36), generator=torch.Generator().manual_seed(0)).sort(stable=True)
    order[:, 1:] += 36 * (ordered[:, 1:] == ordered[:, :-1])
    expected = ordered.gather(1, order.topk(10, largest=False, sorted=False).indices)
    assert torch.equal(choose(400, 10, 50, torch.Generator().manual_seed(0)), expected)


def test_a_list_of_layers_redraws_only_those(sample):
    model = OwnNet().eval()
    defended = rn.RandomEnsemble(model, constant_laws(model, 0.1), layers=[2], fraction=1)
    nn.init.constant_(model.second.weight, 0.1)
    torch.testing.assert_close(defended.member(sample[0]), model(sample[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm", [False, True])
def test_the_bias_that_matters_is_redrawn(norm):
    model = nn.Sequential(nn.Conv2d(1, 3, 1), *[nn.BatchNorm2d(3)] * norm, nn.Flatten()).eval()
    defended = rn.RandomEnsemble(model, constant_laws(model, 7.0), fraction=1, biases=True)
    nn.init.constant_(model[0].weight, 7)
    nn.init.constant_(model[norm].bias, 7)
    images = torch.rand(4, 1, 2, 2)
    torch.testing.assert_close(defended.member(images), model(images))


def test_a_rescaled_response_has_the_size_of_the_bases():
    model, images = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.Flatten()), torch.rand(5, 2, 8, 8)
    drawn = rn.RandomEnsemble(model, constant_laws(model, 1.0), fraction=0.3, rescale=True).member(images)
    torch.testing.assert_close(*(outputs.view(5, 3, -1).norm(dim=2) for outputs in (drawn, model(images))))
    assert not torch.allclose(drawn, model(images))


def test_noises_have_the_stated_spread():
    noisy = rn.RandomEnsemble(unchanged(), {}, fraction=0, input_noise="8/255", seed=0)
    assert noisy.member(torch.zeros(500, 1, 4, 4)).std().item() == pytest.approx(8 / 255, rel=0.03)
    model = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.Flatten())
    model[0].weight.data = torch.tensor([1.0, 5.0]).view(2, 1, 1, 1)  # whose standard deviation is 2
    drawn = rn.RandomEnsemble(model, {}, fraction=0, weight_noise=0.1, seed=0).member(torch.ones(5000, 1, 1, 1))
    assert [*drawn.mean(0).tolist(), *drawn.std(0).tolist()] == pytest.approx([1, 5, 0.2, 0.2], abs=0.01)


@pytest.mark.parametrize(("mirror", "columns"), [(False, (1, 2, 3)), (True, (1, 2, 3, 6, 7, 8))])
def test_members_see_every_shift_and_mirror_image(mirror, columns):
    images = torch.zeros(300, 1, 7, 10)
    images[..., 4, 2] = 1
    seen = rn.RandomEnsemble(unchanged(), {}, fraction=0, shift=1, mirror=mirror, seed=0).member(images)
    assert seen.sum(1).unique().tolist() == [1]
    assert {divmod(place, 10) for place in seen.argmax(1).tolist()} == {(y, x) for y in (3, 4, 5) for x in columns}


def test_every_setting_is_saved_and_frozen_whole(base, laws, sample, tmp_path):
    variant = {"biases": True, "rescale": True, "weight_noise": 0.1, "input_noise": 0.1, "shift": 2, "mirror": True}
    defended, images = rn.RandomEnsemble(base, laws, [1, 3], members=3, **variant), sample[0]
    rn.save_defense(defended, tmp_path / "defense.safetensors")
    loaded = rn.load_model(tmp_path / "defense.safetensors")
    assert loaded.settings.items() >= variant.items()
    assert torch.equal(loaded.with_seed(1)(images), defended.with_seed(1)(images))
    torch.testing.assert_close(loaded.freeze(1)(images)[3:5], defended.freeze(1)(images[3:5]), atol=1e-4, rtol=1e-4)


def test_a_committee_is_its_networks_mean(replicates, sample, tmp_path):
    networks = list(map(rn.load_model, replicates))
    write_model(tmp_path / "committee.safetensors", Bagged(networks), Record("defense", {}))
    mean = sum(network(sample[0]).softmax(1) for network in networks) / 4
    torch.testing.assert_close(rn.load_model(tmp_path / "committee.safetensors")(sample[0]).exp(), mean)


def test_a_committee_that_was_served_before_is_the_attackers(replicates, sample):
    verdict = rn.evaluate(
        Bagged(map(rn.load_model, replicates)), *sample, 0.08, threats=["graybox", "whitebox"], attacks=["fgsm"]
    )
    assert verdict.graybox["served"].value == verdict.threats["whitebox"].value < verdict.graybox["base"].value


def test_in_training_a_redrawn_weight_learns_only_if_its_law_follows_it():
    model = nn.Sequential(nn.Conv2d(1, 4, 1, bias=False), nn.Flatten())
    others = [{"0.weight": model[0].weight.detach() + 0.01 * torch.randn(4, 1, 1, 1)} for _ in range(3)]
    for scope, gradient in (("layer", 0), ("weight", 6)):
        laws = rn.fit_laws(others, scope, reference=None if scope == "layer" else model)
        outputs = Members(model, laws, DrawSettings(layers=1, fraction=1))(torch.ones(6, 1, 1, 1))
        assert torch.autograd.grad(outputs.sum(), model[0].weight)[0].flatten().tolist() == [gradient] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": []}, "at least 1"),
        ({"layers": [0, 1]}, "at least 1"),
        ({"layers": [1, 4]}, "has 3 convolutions"),
        ({"input_noise": 8}, "input_noise=8"),
        ({"mirorr": True}, "did you mean mirror"),
    ],
)
def test_a_wrong_setting_is_refused(base, laws, options, message):
    with pytest.raises(rn.InputError, match=message):
        rn.RandomEnsemble(base, laws, **options)


@dataclass(frozen=True)
class Brightness:
    spread: float = 0.2

    def sample(self, site, count, generator):
        return torch.rand(count, 1, 1, 1, generator=generator, device=generator.device)

    def apply(self, values, draw):
        return values + self.spread * (2 * draw - 1)


class DropConnect:
    def __init__(self, rate=0.25, layers=1):
        self.rate, self.layers = rate, layers

    def sample(self, site, count, generator):
        return torch.rand(count, *site.shape, generator=generator) >= self.rate

    def apply(self, values, draw):
        return values * draw


def test_sources_are_what_the_keywords_stand_for(base, laws, sample):
    sources = [RedrawnWeights(0.1, 2), WeightNoise(0.2, 2), Mirror(), Shift(1), InputNoise("8/255")]
    keywords = {"fraction": 0.1, "layers": 2, "weight_noise": 0.2, "mirror": True, "shift": 1, "input_noise": 8 / 255}
    given, switched = rn.RandomEnsemble(base, laws, sources=sources), rn.RandomEnsemble(base, laws, **keywords)
    assert given.sources == switched.sources == tuple(sources)
    assert torch.equal(given.freeze(0)(sample[0]), switched.freeze(0)(sample[0]))
    assert rn.RandomEnsemble(base, laws, 1, 0.05, sources=[Mirror()]).sources == (RedrawnWeights(0.05), Mirror())


def test_a_users_sources_are_applied_in_order_when_serving_and_training():
    class Doubled(Brightness):
        def apply(self, values, draw):
            return 2 * values

    images = torch.full((4000, 1, 1, 1), 0.5)
    seen = rn.RandomEnsemble(unchanged(), sources=[Brightness(0.1), Doubled()], seed=0).member(images)
    assert [seen.min().item(), seen.max().item()] == pytest.approx([0.8, 1.2], abs=0.002)
    model = unchanged()
    Members(model, {}, DrawSettings(source=DropConnect(0.25)))(images).mean().backward()
    assert model[0].weight.grad.item() == pytest.approx(0.5 * 0.75, abs=0.015)


def test_a_users_source_is_served_frozen_and_saved_but_never_imported(base, sample, tmp_path):
    own, images, file = [Brightness(), DropConnect(layers=[2])], sample[0], tmp_path / "defense.safetensors"
    defended = rn.RandomEnsemble(base, sources=[*own, Shift(1)], members=3)
    assert torch.equal(defended.with_seed(0).predict(images), defended.with_seed(0)(images).argmax(1))
    torch.testing.assert_close(defended.freeze(1)(images)[3:5], defended.freeze(1)(images[3:5]), atol=1e-4, rtol=1e-4)
    rn.save_defense(defended, file)
    assert torch.equal(rn.load_model(file, sources=own).freeze(1)(images), defended.freeze(1)(images))
    for sources in ([], own[1:], [Brightness(0.3), own[1]]):
        with pytest.raises(rn.InputError, match=r"draws from Brightness\(spread=0.2\)"):
            rn.load_model(file, sources=sources)


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("sample", lambda self, site, count, generator: torch.rand(count, 1, 1, 1), "generator=generator"),
        ("sample", lambda self, site, count, generator: torch.zeros(site.shape), "`count` rows"),
        ("apply", lambda self, values, draw: values.add_(draw), "a new tensor"),
        ("apply", lambda self, values, draw: values + torch.randn_like(values), "the same draw"),
        ("apply", None, "needs the methods"),
    ],
)
def test_a_source_that_breaks_the_protocol_is_refused(method, wrong, message):
    with pytest.raises(rn.InputError, match=message):
        rn.RandomEnsemble(unchanged(), sources=[type("Own", (Brightness,), {method: wrong})()])(torch.rand(2, 1, 2, 2))


def test_a_seed_gives_the_members_that_it_gave_in_release_0_2():
    model = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.Conv2d(2, 1, 1, bias=False), nn.Flatten())
    for layer in model[:2]:
        layer.weight.data = torch.tensor([1.0, 2.0]).view_as(layer.weight)
    options = {"weight_noise": 0.1, "input_noise": 0.1, "mirror": True}
    frozen = rn.RandomEnsemble(model, constant_laws(model, 0.5), 2, 0.5, 3, **options).freeze(7)
    assert frozen(torch.tensor([[[[0.1, 0.5, 0.9]]]]))[0].tolist() == pytest.approx(
        [-1.0896, -1.3564, -0.9012], abs=1e-4
    )
