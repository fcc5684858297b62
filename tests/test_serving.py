import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toys import OwnNet, constant_laws

import robustnets as rn
from robustnets.defense.substitution import Substitution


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
    for pixels, members in (([1, 0], 4), ([0.5, 0.5], 20)):
        rows.clear()
        defended.predict(torch.tensor(pixels).float().view(1, 2, 1, 1).expand(512, -1, -1, -1))
        assert sum(rows) == 512 * members


@torch.no_grad()
@pytest.mark.parametrize(("combine", "sureness"), [("mean", 9), ("vote", 100)])
def test_a_few_members_do_not_settle_an_image_whose_mirror_image_is_of_another_class(combine, sureness):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False))
    model[1].weight.data = torch.diag(torch.tensor([2.0, sureness]))
    defended = rn.RandomEnsemble(model, fraction=0, mirror=True, members=20, combine=combine)
    images = torch.tensor([1.0, 0.0]).expand(1000, 1, 1, 2)
    assert (defended.with_seed(0).predict(images) != defended.with_seed(0)(images).argmax(1)).sum() <= 5
    for frozen in map(defended.freeze, range(30)):
        assert torch.equal(frozen.predict(images), frozen(images).argmax(1))


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.MaxPool2d(2, **one) for one in ({}, {"padding": 1}, {"ceil_mode": True}, {"stride": 1}, {"dilation": 2})),
        nn.MaxPool2d((3, 2), (2, 3)),
        nn.MaxPool2d(np.int64(2)),
    ],
)
def test_pooling_and_its_gradient_are_torchs(layer):
    inputs = torch.randn(32, 33, 35, 16).permute(0, 3, 1, 2)
    few = inputs[:4].requires_grad_()
    with Substitution({}, inputs, rescale=False, for_gradients=True):
        pooled, with_gradient = layer(inputs), layer(few)
    assert torch.equal(pooled, layer(inputs))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), few) for y in (with_gradient, layer(few))))


class Around(nn.Module):
    """A convolution that `how` runs, and a linear layer after it."""

    def __init__(self, how=lambda layer, images: layer(images), **geometry):
        super().__init__()
        self.layer, self.how = nn.Conv2d(4, 6, **{"kernel_size": (3, 2)} | geometry), how
        self.head = nn.Linear(how(self.layer, torch.zeros(1, 4, 7, 6)).numel(), 3)

    def forward(self, images):
        return self.head(self.how(self.layer, images).relu().reshape(len(images), -1))


def twice(layer, images):
    return layer(images) + layer(images.flip(2))


def purifying(layer, images):
    with torch.enable_grad():
        tracked = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(layer(tracked).square().sum() + tracked.sum(), tracked)
    return layer(images - gradient / 10)


def with_two_strides(layer, images):
    return layer(images)[..., ::2, ::2] + functional.conv2d(images, layer.weight, stride=2)


@pytest.mark.parametrize(
    ("model", "scope", "options"),
    [
        (Around, "layer", {}),
        (Around, "filter", {"biases": True}),
        (Around, "weight", {"members": 150}),
        (lambda: Around(stride=(2, 1), padding=(1, 2), dilation=2, bias=False), "layer", {}),
        (lambda: Around(padding=1, padding_mode="reflect"), "layer", {}),
        (lambda: Around(kernel_size=3, padding="same"), "layer", {}),
        (lambda: Around(groups=2), "layer", {}),
        (lambda: Around(lambda layer, images: layer(images.mul_(2))), "layer", {}),
        (lambda: Around(lambda layer, images: layer(images.contiguous()).view(len(images), -1)), "layer", {}),
        (lambda: Around(lambda layer, images: torch.cat([layer(one) for one in images.split(2)])), "layer", {}),
        (lambda: Around(lambda layer, images: layer(images + torch.randn(images.shape))), "layer", {}),
        (lambda: Around(lambda layer, images: layer(images.add_(torch.randn(images.shape)))), "layer", {}),
        (lambda: Around(twice), "layer", {}),
        (lambda: Around(purifying), "layer", {}),
        (lambda: Around(lambda layer, images: layer(images).view(-1, 5, 5)), "layer", {}),
        (lambda: Around(lambda layer, images: functional.conv2d(images, layer.weight, None, np.int64(2))), "layer", {}),
        (lambda: Around(with_two_strides), "layer", {}),
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Around()), "layer", {"layers": [2]}),
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Around()), "layer", {"layers": 2}),
    ],
)
def test_sharing_the_undrawn_part_changes_no_output(model, scope, options):
    """Nothing is shared in a pass that may need gradients: there, each member convolves with its whole weights."""
    base, images = model(), torch.rand(5, 4, 7, 6)
    others = [{name: torch.randn_like(one) for name, one in base.named_parameters()} for _ in range(2)]
    laws = rn.fit_laws(others, scope, "normal", reference=None if scope == "layer" else base)
    defended = rn.RandomEnsemble(base, laws, **{"fraction": 0.2, "members": 3} | options)
    defended(images)

    def answer(gradients):
        torch.manual_seed(0)
        with torch.set_grad_enabled(gradients):
            return defended.with_seed(0)(images)

    torch.testing.assert_close(answer(False), answer(True))
    defended.base.state_dict()[next(iter(laws))].mul_(2)
    torch.testing.assert_close(answer(False), answer(True))


@torch.no_grad()
def test_an_undrawn_part_that_is_kept_over_rounds_belongs_to_its_image(base, laws, digits, monkeypatch):
    monkeypatch.setattr("robustnets.defense.undrawn._MOST_KEPT", 2_000_000)
    monkeypatch.setattr("robustnets.defense.workload._FEWEST_WORTHS", 1)
    monkeypatch.setattr("robustnets.defense.workload._CACHED", 1)
    defended, images = rn.RandomEnsemble(base, laws, fraction=0.1, members=20), digits.test.images[:40] / 255
    with torch.enable_grad():
        unshared = defended.with_seed(0)(images)
    torch.testing.assert_close(defended.with_seed(0)(images), unshared, atol=1e-4, rtol=1e-4)
    with torch.inference_mode():
        assert torch.equal(defended.with_seed(0).predict(images), unshared.argmax(1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_func_gives_the_gradient_that_autograd_gives(base, laws, sample):
    defended, images = rn.RandomEnsemble(base, laws, fraction=0.02, members=2), sample[0][:2]
    defended(images)

    def score(images):
        return defended.with_seed(0)(images)[:, 0].sum()

    (expected,) = torch.autograd.grad(score(tracked := images.clone().requires_grad_()), tracked)
    torch.testing.assert_close(torch.func.grad(score)(images), expected)
    with torch.no_grad():
        slope = torch.func.jvp(score, (images,), (expected,))[1]
    torch.testing.assert_close(slope, expected.square().sum(), atol=0, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    "mix",
    [
        lambda values: functional.batch_norm(values, None, None, training=True),
        lambda values: (values - values.mean()) / values.std(),
        lambda values: values / values.abs().max(),
    ],
)
def test_a_base_that_mixes_its_images_is_given_the_whole_batch(mix, monkeypatch):
    monkeypatch.setattr("robustnets.defense.ensemble.rows_per_call", lambda _: 2)  # members are drawn in three parts
    monkeypatch.setattr("robustnets.defense.workload.rows_per_call", lambda _: 2)
    base, images = Around(lambda layer, images: mix(layer(images))), torch.rand(33, 4, 7, 6) * torch.rand(33, 1, 1, 1)
    base.head.bias -= base(images).mean(0)
    defended = rn.RandomEnsemble(base, fraction=0, weight_noise=1e-6, input_noise=1e-7)
    for one in (defended, defended.freeze(0)):
        torch.testing.assert_close(one(images), base(images).log_softmax(1), atol=1e-4, rtol=0)
        assert torch.equal(one.predict(images), base(images).argmax(1))
    # Its images keep the members that they would have had.
    slight, plain = Around(lambda layer, images: layer(images) + 0.02 * images.mean()), Around()
    plain.load_state_dict(slight.state_dict())
    noisy = (rn.RandomEnsemble(one, fraction=0, weight_noise=1, input_noise=0.3, seed=0) for one in (slight, plain))
    torch.testing.assert_close(*(one(images) for one in noisy), atol=0.01, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("reshape", [torch.squeeze, lambda logits: logits[..., None, None]])
def test_logits_with_an_axis_too_few_or_too_many_are_served(reshape):
    base, images = Around(), torch.rand(1, 4, 7, 6)
    expected = base(images)
    base.register_forward_hook(lambda _, __, logits: reshape(logits))
    defended = rn.RandomEnsemble(base, fraction=0, weight_noise=1e-6)
    for one in (defended, defended.freeze(0)):
        torch.testing.assert_close(one.member(images), expected)
        assert torch.equal(one.predict(images), expected.argmax(1))


def test_a_single_logit_is_refused_as_its_softmax_is_always_one():
    defended = rn.RandomEnsemble(nn.Sequential(nn.Conv2d(1, 1, 2), nn.Flatten()), fraction=0, weight_noise=1)
    with pytest.raises(rn.InputError, match="two classes or more"):
        defended.predict(torch.rand(3, 1, 2, 2))


def test_serving_follows_weights_that_are_loaded_later():
    first, second = (OwnNet().eval() for _ in range(2))
    defended, images = rn.RandomEnsemble(first, {}, fraction=0, members=2), torch.rand(300, 3, 32, 32)
    defended(images)
    defended.base.load_state_dict(second.state_dict())
    torch.testing.assert_close(defended(images), second(images).log_softmax(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda images: images * 255, "divide by 255"),
        (lambda images: images.to(torch.uint8), "divide by 255"),
        (lambda images: (images - 0.5) / 0.5, "normalise inside"),
        (lambda images: images.index_fill(3, torch.tensor([0]), torch.nan), "NaN"),
        (lambda images: images / 0, "infinity"),
        (lambda images: images.numpy(), "not a ndarray"),
        (lambda images: images.permute(0, 2, 3, 1), r"shape \(24, 32, 32, 3\)"),
        (lambda images: images[0], r"shape \(3, 32, 32\)"),
    ],
)
def test_predict_refuses_what_is_not_an_image(base, laws, sample, spoil, message):
    with pytest.raises(rn.InputError, match=message):
        rn.RandomEnsemble(base, laws).predict(spoil(sample[0]))


def test_attacks_may_step_outside_the_unit_range(base, laws, sample):
    defended = rn.RandomEnsemble(base, laws, members=2)
    assert defended(sample[0] + torch.randn_like(sample[0])).isfinite().all()
    assert defended.predict(sample[0] + 16 / 255).shape == (24,)


class Indirect(nn.Module):
    """Two convolutions, of which `how` runs the first."""

    def __init__(self, how):
        super().__init__()
        self.first, self.second, self.how = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), how
        self.never_run = nn.Conv2d(2, 2, 1)

    def forward(self, images):
        return self.second(self.how(self.first, images)).flatten(1)


def in_a_thread(layer, images):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(layer, images).result()


def only_if_bright(layer, images):
    outputs, bright = images.repeat(1, 2, 1, 1), images.flatten(1).mean(1) > 0.5
    outputs[bright] = layer(images[bright])
    return outputs


@pytest.mark.parametrize("serve", ["forward", "member", "predict"])
@pytest.mark.parametrize(
    "how",
    [
        in_a_thread,
        lambda layer, images: layer(images) if len(images) == 1 else in_a_thread(layer, images),
        lambda layer, images: copy.deepcopy(layer)(images),
        lambda layer, images: functional.conv2d(images, layer.weight.clone()),
        lambda layer, images: layer(images) if images.min() > 0.5 else images.repeat(1, 2, 1, 1),
        only_if_bright,
    ],
)
def test_a_call_whose_draw_took_no_effect_never_answers(how, serve):
    defended, images = rn.RandomEnsemble(Indirect(how), fraction=0, weight_noise=1), torch.ones(3, 1, 2, 2)
    images[2] = 0
    with pytest.raises(rn.InputError, match=r"cannot reach|copies them"):
        getattr(defended, serve)(images)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_is_refused_if_it_could_be_the_one_to_draw():
    model, images = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.Flatten()), torch.rand(2, 1, 2, 2)
    for scripted in (torch.jit.script(model), nn.Sequential(torch.jit.script(model[0]), *model[1:])):
        with pytest.raises(rn.InputError, match="scripted"):
            rn.RandomEnsemble(scripted, fraction=0, weight_noise=1)(images)
    defended = rn.RandomEnsemble(nn.Sequential(model[0], torch.jit.script(model[1:])), fraction=0, weight_noise=1)
    assert not torch.equal(defended(images), defended(images))


@pytest.mark.parametrize(
    ("wrap", "how"),
    [
        (nn.DataParallel, lambda layer, images: layer(images)),
        (lambda model: torch.compile(model, backend="eager"), lambda layer, images: layer(images)),
        (nn.Sequential, lambda layer, images: torch.cat([layer(part) for part in images.split(2)])),
        (nn.Sequential, lambda layer, images: torch.stack([layer(image) for image in images])),
        (nn.Sequential, lambda layer, images: sum(layer(torch.cat([images, images.flip(3)])).chunk(2))),
    ],
)
def test_wrapped_split_and_stacked_batches_get_their_draws(wrap, how):
    model, images = wrap(Indirect(how)), torch.rand(5, 1, 2, 2)
    defended = rn.RandomEnsemble(model, constant_laws(model, 0.3), fraction=1)
    nn.init.constant_(next(model.parameters()), 0.3)
    torch.testing.assert_close(defended.member(images), model(images))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_served_but_gives_no_wrong_gradient(reentrant):
    model, images = Indirect(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)), torch.rand(5, 1, 2, 2)
    drawn, behind = (rn.RandomEnsemble(model, fraction=0, weight_noise=1, layers=[n]).freeze(0) for n in (1, 2))
    model.how = lambda layer, x: layer(x)
    assert torch.equal(drawn(images), rn.RandomEnsemble(model, fraction=0, weight_noise=1).freeze(0)(images))
    with pytest.raises(rn.InputError, match="activation checkpointing"):
        drawn(images.requires_grad_())
    behind(images)[:, 0].sum().backward()
    plain = rn.RandomEnsemble(model, fraction=0, weight_noise=1, layers=[2]).freeze(0)
    torch.testing.assert_close(images.grad, torch.autograd.grad(plain(images)[:, 0].sum(), images)[0])


def test_logits_are_found_among_other_outputs():
    def defended(pack):
        model = Indirect(lambda layer, x: layer(x))
        model.load_state_dict(weights)
        model.register_forward_hook(lambda _, __, logits: pack(logits))
        return rn.RandomEnsemble(model, fraction=0, weight_noise=1, seed=0)

    weights, images = Indirect(None).state_dict(), torch.rand(5, 1, 2, 2)
    for pack in (lambda z: {"features": z * 2, "logits": z}, lambda z: (images, z), lambda z: [z]):
        assert torch.equal(defended(pack)(images), defended(lambda z: z)(images))
    with pytest.raises(rn.InputError, match="2 tensors that could be its logits"):
        defended(lambda z: (z[:, :3], z)).predict(images)


def test_without_a_seed_a_call_is_not_one_of_those_that_seeds_give():
    class Spy:
        def sample(self, site, count, generator):
            reseeded = torch.Generator().manual_seed(generator.initial_seed())
            drawn = torch.rand(count, generator=generator)
            self.replayed, self.drawn = torch.equal(drawn, torch.rand(count, generator=reseeded)), drawn
            return drawn

        def apply(self, values, draw):
            return values

    defended, images = rn.RandomEnsemble(nn.Flatten(), sources=[spy := Spy()]), torch.zeros(5000, 2)
    defended.with_seed(0).member(images)
    assert spy.replayed
    defended.member(images)
    assert not spy.replayed and len(spy.drawn.unique()) > 4950 and abs(spy.drawn.mean() - 0.5) < 0.03
