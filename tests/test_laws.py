import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import robustnets as rn
from robustnets.distribution.laws import FAMILIES
from robustnets.distribution.settings import LawSettings
from robustnets.distribution.summary import merge, summarise
from robustnets.distribution.symmetries import aligner_for
from robustnets.models.architecture import Architecture
from robustnets.storage.checkpoints import read_network
from robustnets.storage.records import Record, write_record

SCIPY = {
    "normal": stats.norm,
    "laplace": stats.laplace,
    "student_t": stats.t,
    "generalised_normal": stats.gennorm,
    "johnson_su": stats.johnsonsu,
}
TRUTHS = {
    "normal": stats.norm(1, 0.02),
    "laplace": stats.laplace(0, 0.1),
    "student_t": stats.t(4, -0.01, 0.03),
    "generalised_normal": stats.gennorm(4, 0, 0.1),
    "johnson_su": stats.johnsonsu(1, 1.5, 0, 0.05),
}


def law_of(*samples, family="auto"):
    return rn.fit_laws([{"w": torch.as_tensor(sample)} for sample in samples], family=family)["w"]


def awkward(name, size=3000):
    random = np.random.default_rng(0)
    live = random.standard_t(6, size) * 0.02
    return {
        "plain": live,
        "outliers": np.append(live, [40, -25]),
        "faint filters": np.append(live, random.normal(0, 1e-3, size // 2)),
        "far from zero": 1000 + live,
        "skewed": random.gamma(3, 1, size),
    }[name]


@pytest.mark.parametrize("family", SCIPY)
@pytest.mark.parametrize("data", ["plain", "outliers", "faint filters", "far from zero", "skewed"])
def test_a_fit_is_as_likely_as_scipys(family, data):
    values = awkward(data)
    law = law_of(values, family=family)
    ours = law.log_prob(torch.tensor(values)).numpy()
    theirs = SCIPY[family].logpdf(values, **law.parameters)  # SciPy's Laplace underflows far out
    assert ours[np.isfinite(theirs)] == pytest.approx(theirs[np.isfinite(theirs)], rel=1e-6, abs=1e-6)
    assert ours.mean() >= SCIPY[family].logpdf(values, *SCIPY[family].fit(values)).mean() - 1e-4


@pytest.mark.parametrize("family", TRUTHS)
@pytest.mark.parametrize("networks", [1, 4])
def test_the_true_family_is_chosen(family, networks):
    law = law_of(*TRUTHS[family].rvs((networks, 40_000), random_state=0).astype("f4"))
    assert law.family == family
    assert law.evidence["criterion"] == ("BIC" if networks == 1 else "held-out likelihood")
    assert law.evidence["ks"] < 0.01


def test_two_humps_are_a_mixture_and_an_odd_shape_is_empirical():
    random = np.random.default_rng(0)
    humps = np.where(
        random.random((3, 9000)) < 0.3, random.normal(-1, 0.1, (3, 9000)), random.normal(1, 0.5, (3, 9000))
    )
    law = law_of(*humps)
    assert law.family == "mixture"
    assert law.parameters == {
        name: pytest.approx(truth, abs=0.02)
        for name, truth in (("shares", [0.3, 0.7]), ("locs", [-1, 1]), ("scales", [0.1, 0.5]))
    }
    assert law_of(*(random.random((3, 30_000)) + 2 * random.integers(5, size=(3, 30_000)))).family == "empirical"


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_density_and_distribution_function_agree(family):
    law = law_of(awkward("skewed") - awkward("plain") * 100, family=family)
    before = torch.get_rng_state()
    drawn = law.sample((100, 300), torch.Generator().manual_seed(0))
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(drawn, law.sample((100, 300), torch.Generator().manual_seed(0)))
    assert stats.kstest(drawn.flatten().double().numpy(), law.cdf).pvalue > 0.001
    grid = np.linspace(-60, 60, 120_001)
    assert np.exp(law.log_pdf(grid)).cumsum() * 0.001 == pytest.approx(law.cdf(grid), abs=2e-3)


def test_intervals_over_replicates_cover_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):  # each network has a mean of its own, so its weights are not independent
        low, high = law_of(*(random.normal(size=(5, 200)) + random.normal(size=(5, 1))), family="normal").evidence[
            "intervals"
        ]["loc"]
        covered += low < 0 < high
    assert 180 <= covered <= 198


@pytest.mark.parametrize(
    "values",
    [
        torch.ones(64),
        torch.zeros(64),
        torch.tensor([0.3]),
        torch.tensor([0.3, -0.1]),
        torch.linspace(-1, 1, 5000).half(),
        torch.linspace(0.99, 1.01, 5000).bfloat16(),
        torch.linspace(-1, 1, 500).to(torch.float8_e4m3fn),
        torch.tensor([-1.0, 0, 1]).repeat(500),
        torch.cat([torch.ones(900), torch.linspace(0, 2, 100)]),
        torch.cat([torch.zeros(5000), torch.linspace(-1, 1, 10)]),
        torch.cat([torch.full((900,), 1e-41), torch.linspace(-1, 1, 100)]),
        torch.linspace(-1, 1, 500) * 1e-30,
        torch.linspace(-1, 1, 500) * 1e30,
    ],
)
@pytest.mark.parametrize("networks", [1, 3])
def test_any_tensor_gets_a_usable_law(values, networks):
    law, wide = law_of(*[values] * networks), values.double()
    drawn = law.sample(20_000, torch.Generator().manual_seed(0)).double()
    assert law.log_prob(wide).isfinite().all()
    assert drawn.std().item() == pytest.approx(wide.std(correction=0).item(), rel=0.4, abs=0)


def test_dead_filters_are_a_spike_beside_the_living_law():
    weights = torch.randn(100, 400) * 0.05
    weights[:70] *= 1e-12
    law = law_of(weights)
    assert (law.family, law.dead, law.parameters["scale"]) == (
        "normal",
        pytest.approx(0.7, abs=0.001),
        pytest.approx(0.05, rel=0.03),
    )


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 20_000), st.floats(0.6, 30), st.floats(-100, 100), st.integers(1, 4))
def test_summaries_keep_the_size_mean_and_variance(size, df, shift, parts):
    values = (np.random.default_rng(size).standard_t(df, (parts, size)) + shift).astype("f4")
    summary = merge([summarise(np.sort(part)) for part in values])
    exact = values.astype("f8")
    assert len(summary.values) < 600 and (np.diff(summary.values) >= 0).all()
    assert summary.size == pytest.approx(exact.size)
    assert summary.mean == pytest.approx(exact.mean(), abs=1e-5 * exact.std() + 1e-9)
    assert summary.std == pytest.approx(exact.std(), rel=1e-4)


def test_files_modules_and_state_dicts_give_the_same_laws(replicates):
    modules = [rn.load_model(file) for file in replicates[:2]]
    expected = rn.fit_laws(replicates[:2])
    assert list(expected) == [name for name, _ in modules[0].named_parameters()]
    assert dict(rn.fit_laws(modules)) == dict(expected)
    assert dict(rn.fit_laws([nn.DataParallel(module).state_dict() for module in modules])) == dict(expected)


@pytest.mark.parametrize("scope", ["layer", "weight", "filter"])
def test_laws_save_and_load(replicates, tmp_path, scope):
    laws = rn.fit_laws(replicates, scope, reference=replicates[2])
    laws.save(tmp_path / "laws.safetensors")
    for name, law in rn.load_laws(tmp_path / "laws.safetensors").items():
        ours, theirs = (one.sample(law.shape, torch.Generator().manual_seed(0)) for one in (law, laws[name]))
        assert ours.shape == law.shape and torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["laws.json", "laws.JSON", "laws", "laws.pt", "~/laws.safetensors", "new/laws.npz"])
@pytest.mark.parametrize("scope", ["layer", "filter"])
def test_laws_under_any_name_load_again_or_are_not_written(tmp_path, monkeypatch, name, scope):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    laws = rn.fit_laws([{"w": torch.randn(4, 3, 2, 2)} for _ in range(3)], scope)
    if (name, scope) == ("laws.json", "filter"):
        with pytest.raises(rn.InputError, match="safetensors"):
            laws.save(name)
        assert not list(tmp_path.iterdir())
    else:
        laws.save(name)
        values = torch.randn(4, 3, 2, 2)
        assert torch.equal(rn.load_laws(name)["w"].log_prob(values), laws["w"].log_prob(values))
        assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("normal", {"parameters": {"loc": 0, "scale": -1}}, "scale: it must be greater than 0"),
        ("normal", {"parameters": {"loc": float("nan"), "scale": 1}}, "loc: it must be a finite"),
        ("student_t", {"parameters": {"loc": 0, "scale": 1}}, "df"),
        ("normal", {"family": "cauchy"}, "choose from normal"),
        ("normal", {"dead": 2}, "dead=2"),
        ("normal", {"shape": "wide"}, "shape"),
        ("mixture", {"parameters": {"shares": [0.5, 0.1], "locs": [0, 0], "scales": [1, 1]}}, "do not fit"),
        ("empirical", {"parameters": {"knots": [1, 0], "ranks": [0.1, 0.9], "tails": [1, 1]}}, "do not fit"),
        ("filter", {"law/scale/w": torch.ones(7)}, "shapes that fit"),
        ("filter", {"law/factor/w": torch.eye(5)}, "shapes that fit"),
        ("filter", {"law/centre/w": torch.full((4, 3, 2, 2), torch.nan)}, "finite"),
    ],
)
def test_stored_laws_are_checked(tmp_path, family, change, message):
    settings = {"scope": family} if family == "filter" else {"family": family}
    described, tensors = rn.fit_laws([{"w": torch.randn(4, 3, 2, 2)} for _ in range(2)], **settings).to_stored()
    (tensors if tensors else described["w"]).update(change)
    write_record(tmp_path / "laws.safetensors", Record("laws", {"laws": described}), tensors)
    with pytest.raises(rn.InputError, match=message):
        rn.load_laws(tmp_path / "laws.safetensors")


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        ([], "no replicates"),
        ([{"w": torch.ones(2)}, {"w": torch.ones(3)}], r"replicate 1 has another architecture: w is \(3,\)"),
        ([{"w": torch.tensor([1, torch.nan])}], "NaN or infinite values in w"),
        (["absent.pt"], "no such checkpoint"),
    ],
)
def test_unusable_replicates_are_named(networks, message):
    with pytest.raises(rn.InputError, match=message):
        rn.fit_laws(networks)


def align(network, reference):
    aligner = aligner_for(reference, [], None)
    return aligner.apply(network.parameters, aligner.match(network)[0], rescale=True)


def test_a_known_permutation_and_rescaling_are_undone():
    reference = Architecture("cnn", 0.5).build()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.normal_()
    state, inputs = {name: tensor.clone() for name, tensor in reference.state_dict().items()}, torch.arange(3)
    for layer in "123":
        weight = state[f"conv{layer}.weight"][:, inputs]
        inputs = torch.randperm(len(weight))
        state[f"conv{layer}.weight"] = weight[inputs] * (0.2 + 5 * torch.rand(len(weight), 1, 1, 1))
        state |= {f"bn{layer}.{part}": state[f"bn{layer}.{part}"][inputs] for part in ("weight", "bias")}
    state["fc.weight"] = state["fc.weight"].unflatten(1, (-1, 16))[:, inputs].flatten(1)
    torch.testing.assert_close(align(read_network(state), read_network(reference)), read_network(reference).parameters)


def test_channels_from_a_concatenation_are_matched_too():
    reference = {
        "a.weight": torch.randn(6, 3, 3, 3),
        "b.weight": torch.randn(10, 3, 3, 3),
        "c.weight": torch.randn(12, 16, 1, 1),
    }
    first, second, third = torch.randperm(6), torch.randperm(10), torch.randperm(12)
    shuffled = {
        "a.weight": reference["a.weight"][first],
        "b.weight": reference["b.weight"][second],
        "c.weight": reference["c.weight"][third][:, torch.cat([first, 6 + second])],
    }
    torch.testing.assert_close(align(read_network(shuffled), read_network(reference)), reference)


def test_weight_laws_centre_on_the_reference_and_shrink_only_what_is_noise():
    centre = torch.randn(32, 8, 3, 3)
    for spread, most in ((torch.full_like(centre, 0.05), 0.1), (0.05 * torch.randn_like(centre).exp(), 0.45)):
        networks = [{"w": centre + spread * torch.randn_like(centre)} for _ in range(6)]
        law = rn.fit_laws(networks, "weight", reference={"w": centre})["w"]
        assert torch.equal(law.centre, centre)
        assert (law.scale / spread).log().abs().median() < most
        drawn = law.sample(centre.shape)
        assert law.log_prob(drawn).numpy() == pytest.approx(stats.norm.logpdf(drawn, centre, law.scale), abs=1e-4)


def test_filter_laws_keep_the_correlation_inside_a_kernel():
    centre = torch.randn(64, 1, 3, 3) * 5
    networks = [
        {"w": centre + 0.1 * (0.8 * torch.randn(64, 1, 1, 1) + 0.6 * torch.randn_like(centre))} for _ in range(10)
    ]
    law = rn.fit_laws(networks, "filter", reference={"w": centre})["w"]
    changes = (law.sample((500, *centre.shape)) - centre).view(-1, 9)
    assert changes.T.corrcoef()[0, 1:].tolist() == pytest.approx([0.64] * 8, abs=0.08)
    assert changes.std().item() == pytest.approx(0.1, rel=0.1)
    drawn, covariance = law.sample(centre.shape), law.scale[0].item() ** 2 * law.factor @ law.factor.T
    expected = stats.multivariate_normal.logpdf(drawn[0].flatten(), centre[0].flatten(), covariance)
    assert law.log_prob(drawn)[0].sum().item() == pytest.approx(expected, abs=1e-3)


def test_a_weight_law_needs_two_networks():
    with pytest.raises(rn.InputError, match="needs two"):
        rn.fit_laws([{"w": torch.randn(4, 4)}], "weight")


def test_the_settings_offer_every_family():
    assert LawSettings.model_json_schema()["properties"]["family"]["enum"] == ["auto", *FAMILIES]
    with pytest.raises(rn.InputError, match="a weight law is normal"):
        rn.fit_laws({"w": torch.ones(2)}, "weight", "laplace")
