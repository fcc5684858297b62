from dataclasses import replace

import pytest
import torch
import torchvision
from torch import nn

import robustnets as rn
from robustnets.models.architecture import BUILDERS, Architecture
from robustnets.models.settings import MODELS, TORCHVISION


@pytest.mark.parametrize(
    ("name", "convolutions", "linear"),
    [("cnn", 3, 1), ("vgg16", 13, 3), ("inception_v3", 94, 1), ("preact_resnet18", 20, 1)],
)
def test_each_has_its_layers_and_every_weight_learns(name, convolutions, linear):
    model = Architecture(name, width=0.25, classes=7).build()
    kinds = [type(module) for module in model.modules()]
    assert (kinds.count(nn.Conv2d), kinds.count(nn.Linear)) == (convolutions, linear)
    logits = model(torch.rand(4, 3, 32, 32))
    assert logits.shape == (4, 7)
    logits.square().sum().backward()
    for layer in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        assert layer.bias is None
        assert layer.weight.grad.abs().sum((0, 1)).all()  # no part of a kernel meets only padding


@pytest.mark.parametrize("name", ["vgg16", "inception_v3"])
def test_full_width_has_torchvisions_convolutions(name):
    with torch.device("meta"):
        ours = Architecture(name).build()
        stock = (
            torchvision.models.vgg16()
            if name == "vgg16"
            else torchvision.models.Inception3(aux_logits=False, init_weights=False)
        )
    assert [p.shape for p in ours.parameters() if p.ndim == 4] == [p.shape for p in stock.parameters() if p.ndim == 4]


@pytest.mark.parametrize("name", BUILDERS)
def test_seed_zero_is_a_seed_and_the_global_generator_is_left_alone(name):
    before = torch.get_rng_state()
    first, again, other = (next(Architecture(name, 0.125).build(seed).parameters()) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_normalisation_is_inside():
    model = Architecture("cnn", mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 0.1)).build()
    assert model.normalize(torch.full((1, 3, 1, 1), 0.5)).flatten().tolist() == pytest.approx([0.8, 1.2, 2.0])


def test_inception_refuses_a_width_its_branches_cannot_take():
    with pytest.raises(rn.InputError, match="multiples of 1/16"):
        Architecture("inception_v3", 0.3)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_is_a_plain_function_like_a_users_own(name):
    torch.manual_seed(3)
    plain = BUILDERS[name](width=0.125).state_dict()
    torch.testing.assert_close(plain, Architecture(name, 0.125).build(3).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stored", [{"width": 1e6}, {"classes": 10**9}, {"std": (0, 0, 0)}, {"name": "os.system"}])
def test_a_stored_architecture_is_checked_before_it_is_built(stored):
    with pytest.raises(rn.InputError, match="model"):
        Architecture(**{"name": "cnn"} | stored)


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        ({"name": "preact_resnet18"}, 11_172_170),
        ({"name": "wide_resnet"}, 36_479_194),
        ({"name": "wide_resnet", "depth": 34}, 46_160_474),
        ({"name": "wide_resnet", "depth": 40, "widen": 2}, 2_243_546),
        ({"name": "resnet18", "classes": 1000}, 11_689_512),
        ({"name": "regnet_x_400mf", "classes": 1000}, 5_495_976),
        ({"name": "googlenet", "classes": 1000}, 6_624_904),  # as published, without its auxiliary heads
    ],
)
def test_standard_networks_have_their_published_sizes(fields, parameters):
    network = Architecture(**fields).outline()
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert all(parameter.is_meta for parameter in network.parameters() if parameter.ndim > 1)


def test_every_classifier_of_torchvision_has_its_name():
    assert set(TORCHVISION) == set(torchvision.models.list_models(torchvision.models)) - set(MODELS)


@pytest.mark.parametrize("model", ["mnasnet0_5", {"name": "wide_resnet", "depth": 10, "widen": 1}])
def test_a_stored_network_rebuilds_itself(model, digits, tmp_path):
    few = replace(digits, train=digits.train[:16], test=digits.test[:16])
    one, short = {"name": "seed", "count": 1}, {"epochs": 1, "lr": 1e-6}
    plan = rn.plan("train", model, few, replicates=one, recipe=short, out=tmp_path)
    plan.run()
    (step,) = plan.steps
    loss = nn.functional.cross_entropy(rn.load_model(step.path)(few.test.images / 255), few.test.labels)
    assert loss.item() == pytest.approx(step.record.result["test_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model=alexnet", "alexnet cannot take images of 3x32x32"),
        ("model=resnet18 model.width=0.5", "one size"),
        ("model=resnet19", "did you mean"),
        ("model=wide_resnet model.depth=30", "6n + 4"),
        ("model=cnn model.widen=4", "for wide_resnet"),
    ],
)
def test_a_network_that_cannot_work_is_refused_before_training(cli, words, cause, tmp_path):
    assert cause in cli(f"train experiment=demo {words}", status=2)
    assert not list(tmp_path.rglob("*.safetensors"))
