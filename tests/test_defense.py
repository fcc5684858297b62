import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from toys import OwnNet, constant_laws

import robustnets as rn
from robustnets.defense.convolution import per_image_convolution


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([1, 2, 3]),
    st.sampled_from([2, 20]),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(0, 2),
    st.integers(1, 2),
    st.integers(1, 2),
)
def test_a_per_image_convolution_equals_a_loop(dimensions, channels, kernel, stride, padding, dilation, groups):
    convolve = getattr(functional, f"conv{dimensions}d")
    inputs = torch.randn(3, channels, *[7, 6, 5][:dimensions], requires_grad=True)
    weights = torch.randn(3, 4, channels // groups, *[kernel, 3, 1][:dimensions])
    ours = per_image_convolution(convolve, inputs, weights, stride, padding, dilation, groups)
    looped = torch.cat(
        [convolve(x[None], w, None, stride, padding, dilation, groups) for x, w in zip(inputs, weights, strict=True)]
    )
    torch.testing.assert_close(ours, looped, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, looped)), atol=1e-2, rtol=1e-3
    )


def test_exactly_the_fraction_is_redrawn_afresh_for_each_image():
    model = nn.Sequential(nn.Conv2d(1, 200, 1, bias=False), nn.Flatten())
    nn.init.zeros_(model[0].weight)
    redrawn = (
        rn.RandomEnsemble(model, constant_laws(model, 7.0), fraction=0.1, seed=0).member(torch.ones(2000, 1, 1, 1)) / 7
    )
    assert redrawn.unique().tolist() == [0, 1]
    assert redrawn.sum(1).unique().tolist() == [20]
    assert len(redrawn.unique(dim=0)) == 2000
    assert redrawn.mean(0).tolist() == pytest.approx([0.1] * 200, abs=0.03)


@pytest.mark.parametrize(("layers", "names"), [(1, ["first"]), (2, ["first", "second"])])
def test_layers_count_in_the_order_of_the_forward_pass(layers, names, sample):
    model = OwnNet().eval()
    defended = rn.RandomEnsemble(model, constant_laws(model, 0.1), layers=layers, fraction=1, members=2)
    for name in names:
        nn.init.constant_(getattr(model, name).weight, 0.1)
    images = sample[0].requires_grad_()
    ours, expected = defended(images), model(images).log_softmax(1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y[:, 0].sum(), images) for y in (ours, expected)), atol=1e-4, rtol=1e-3
    )


def test_the_wrapped_module_is_untouched(sample):
    model = OwnNet().train()
    before = copy.deepcopy(model.state_dict())
    defended = rn.RandomEnsemble(model, rn.fit_laws([model]), layers=2).train()
    defended(sample[0].requires_grad_()).sum().backward()
    defended.eval().double()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_only_a_seed_fixes_the_draws(base, laws, sample):
    images = sample[0]

    def after_seeding(model):
        torch.manual_seed(0)
        return model(images)

    defended = rn.RandomEnsemble(base, laws)
    assert not torch.equal(after_seeding(defended), after_seeding(defended))
    assert not torch.equal(*(pickle.loads(pickle.dumps(defended))(images) for _ in range(2)))
    seeded, twin = rn.RandomEnsemble(base, laws, seed=0), defended.with_seed(0).train()
    state = torch.get_rng_state()
    first = seeded(images)
    assert torch.equal(first, twin(images))
    assert not torch.equal(first, seeded(images))
    assert torch.equal(state, torch.get_rng_state())


def test_a_frozen_ensemble_is_one_function(base, laws, sample):
    defended, images = rn.RandomEnsemble(base, laws, members=3), sample[0]
    frozen = defended.freeze(1)
    torch.testing.assert_close(frozen(images)[5:7], defended.freeze(1)(images[5:7]), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(frozen(images), defended.freeze(2)(images))


@pytest.mark.parametrize("combine", ["mean", "vote"])
def test_members_are_averaged_or_counted(base, laws, sample, combine):
    frozen, images = (rn.RandomEnsemble(base, laws, fraction=0.5, members=3, combine=combine).freeze(0), sample[0])
    members = torch.stack([frozen.member(images) for _ in range(40)]).unique(dim=0)
    assert len(members) == 3
    shares = members.softmax(2) if combine == "mean" else functional.one_hot(members.argmax(2), 10).float()
    torch.testing.assert_close(frozen(images).exp(), shares.mean(0), atol=1e-3, rtol=0)
    assert torch.autograd.grad(frozen(images.requires_grad_())[:, 0].sum(), images)[0].any()


def test_no_fraction_is_the_base(base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, fraction=0)
    torch.testing.assert_close(defended(sample[0]), base(sample[0]).log_softmax(1), atol=1e-4, rtol=1e-4)
    assert defended.predict(sample[0][:0]).shape == (0,)


def test_draws_survive_autocast(base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, fraction=0.5, members=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(defended(sample[0][:1]), defended(sample[0][:1]))


def test_threads_do_not_see_each_others_draws(base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, layers=2, fraction=0.3, members=2)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: defended.with_seed(seed)(sample[0]), range(12)))
    torch.testing.assert_close(together, [defended.with_seed(seed)(sample[0]) for seed in range(12)])


@pytest.mark.parametrize("scope", ["layer", "weight", "filter"])
def test_a_saved_defense_is_the_same_defense(replicates, base, sample, tmp_path, scope):
    defended = rn.RandomEnsemble(
        base, rn.fit_laws(replicates[:2], scope, reference=base), 2, 0.1, 3, seed=5, combine="vote"
    )
    rn.save_defense(defended, tmp_path / "defense.safetensors")
    first, second = (rn.load_model(tmp_path / "defense.safetensors") for _ in range(2))
    assert torch.equal(first.with_seed(0)(sample[0]), defended.with_seed(0)(sample[0]))
    assert not torch.equal(first.member(sample[0]), second.member(sample[0]))


def test_serving_imports_neither_lightning_nor_hydra_and_processes_draw_differently(base, laws, tmp_path):
    rn.save_defense(rn.RandomEnsemble(base, laws, seed=0), tmp_path / "defense.safetensors")
    script = (
        "import sys, torch, robustnets as rn; torch.manual_seed(0); model = rn.load_model(sys.argv[1]);"
        "images = torch.rand(1, 3, 32, 32); model.predict(images); print(model(images).tolist());"
        "assert not {'lightning', 'hydra', 'wandb', 'torchattacks'} & set(sys.modules)"
    )
    assert (
        len(
            {
                subprocess.check_output([sys.executable, "-c", script, tmp_path / "defense.safetensors"])
                for _ in range(2)
            }
        )
        == 2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 5}, "write 0.05"),
        ({"layers": 4}, "has 3 convolutions"),
        ({"members": 0}, "members=0.* 1"),
        ({"members": 10**9}, "members=.* 10000"),
        ({"combine": "max"}, "mean.* or .*vote"),
    ],
)
def test_wrong_settings_are_refused(base, laws, options, message):
    with pytest.raises(rn.InputError, match=message):
        rn.RandomEnsemble(base, laws, **options)


def test_laws_of_another_network_are_refused(laws):
    with pytest.raises(rn.InputError, match=r"no law for second\.weight"):
        rn.RandomEnsemble(OwnNet(), laws)
