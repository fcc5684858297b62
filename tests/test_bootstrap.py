import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import robustnets as rn
from robustnets.reports.results import read_results
from robustnets.reports.writing import write_report
from robustnets.training.designs import Design
from robustnets.uncertainty import replicates as reading
from robustnets.uncertainty.predictions import Predictions
from robustnets.uncertainty.variance import contrast_of


@pytest.fixture(scope="module")
def found(replicates):
    return rn.bootstrap(replicates[:2], reference=replicates[2], seeds=replicates[2:])


def linear(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight.float()
    return layer


def logistic_fits(x, y):
    """Maximum likelihood by Newton's method, for any batch of (examples, features)."""
    weights = torch.zeros(*x.shape[:-2], x.shape[-1], 1)
    for _ in range(6):
        p = (x @ weights).sigmoid()
        weights += torch.linalg.solve(x.mT @ (x * p * (1 - p)), x.mT @ (y[..., None] - p))
    return weights[..., 0]


def test_intervals_from_five_replicates_cover_a_logistic_regressions_truth():
    truth, trials, count, size = torch.tensor([1.0, -0.5, 0.0, 0.25]), 120, 5, 400
    points, covered, by_range, probabilities, variances = torch.randn(4, 4), [], [], [], []
    for _ in range(trials):
        x = torch.randn(size, 4)
        y, resamples = torch.bernoulli((x @ truth).sigmoid()), torch.randint(size, (count, size))
        fits = logistic_fits(x[resamples], y[resamples])
        found = rn.bootstrap([{"weight": fit[None]} for fit in fits])
        low, high = found.interval("weight")
        covered.append((low < truth) & (truth < high))
        by_range.append((fits.amin(0) < truth) & (truth < fits.amax(0)))
        variances.append(found.standard_error("weight")[0] ** 2)
        answers = Predictions(nn.functional.pad((fits @ points.T)[..., None], (1, 0)).log_softmax(2), None, None)
        low, high = (end[:, 1] for end in answers.interval())
        probabilities.append((low < (points @ truth).sigmoid()) & ((points @ truth).sigmoid() < high))
    assert torch.stack(covered).float().mean() == pytest.approx(0.95, abs=0.03)
    assert torch.stack(probabilities).float().mean() == pytest.approx(0.95, abs=0.035)
    assert torch.stack(by_range).float().mean() < 0.75
    p = ((x := torch.randn(100_000, 4)) @ truth).sigmoid()[:, None]
    fisher = (x.T @ (x * p * (1 - p)) / len(x) * size).inverse().diagonal().sqrt()
    assert torch.stack(variances).mean(0).sqrt().tolist() == pytest.approx(fisher.tolist(), rel=0.12)


def test_standard_errors_and_intervals_are_those_of_the_values(found):
    for name in found.names:
        values = found.values(name)
        torch.testing.assert_close(found.standard_error(name), values.std(0))
        ends = stats.t.interval(0.8, 1, values.mean(0), values.std(0) * 1.5**0.5)
        np.testing.assert_allclose(found.interval(name, 0.8), ends, atol=1e-5)
    assert not found.notes and not found.unaligned and list(found.table.index) == found.names


def test_files_modules_and_state_dicts_give_the_same(replicates, found, base, tmp_path):
    modules = [rn.load_model(file) for file in replicates[:2]]
    torch.save({"state_dict": {f"net.{k}": one for k, one in modules[0].state_dict().items()}}, tmp_path / "a.ckpt")
    for others in (modules, [tmp_path / "a.ckpt", nn.DataParallel(modules[1]).state_dict()]):
        assert torch.equal(rn.bootstrap(others, base).values("fc.weight"), found.values("fc.weight"))
    assert "2 bootstrap and 2 seed replicates together" in rn.bootstrap(replicates).notes[0]
    assert "repeats another's weights" in rn.bootstrap([base.state_dict(), base]).notes[0]


def test_no_replicate_stays_in_memory(replicates, monkeypatch):
    alive, most, read = weakref.WeakSet(), [], reading.read_network

    def counted(*arguments):
        alive.add((network := read(*arguments)).parameters["fc.weight"])
        most.append(len(alive))
        return network

    monkeypatch.setattr(reading, "read_network", counted)
    found = rn.bootstrap(replicates * 2)
    assert len(found) == 8 and max(most) <= 3 and len(alive) == 1


def test_predictions_are_the_replicates_own(replicates, found, sample):
    images, labels = sample
    first, second = (rn.load_model(file)(images).softmax(1).detach() for file in replicates[:2])
    answers = found.predict(images, labels)
    torch.testing.assert_close(answers.values, torch.stack([first, second]))
    assert torch.equal(answers.disagreement, (first.argmax(1) != second.argmax(1)).float())
    low, high = answers.interval()
    assert (low >= 0).all() and (low <= answers.mean).all() and (answers.mean <= high).all() and (high <= 1).all()
    assert answers.variance.data + answers.variance.seed == pytest.approx(1)
    for figure in (answers.plot(), found.plot("conv1.weight", 0), found.plot("fc.bias", 3)):
        assert figure.axes[0].has_data()


def test_intervals_of_probabilities_near_one_are_those_of_the_log_odds():
    odds = torch.tensor([15.0, 16, 17, 18, 20])
    low, high = rn.bootstrap([linear(one.view(1, 1)) for one in odds]).predict(torch.ones(1, 1)).interval()
    least = stats.t.interval(0.95, 4, odds.mean(), odds.std() * 1.2**0.5)[0]
    assert (1 - low[0, 1], high[0, 0]) == pytest.approx([1 / (1 + np.exp(least))] * 2, rel=0.01)


@pytest.mark.parametrize(("classes", "end"), [(1, nn.Sigmoid()), (3, nn.Softmax(1)), (3, nn.LogSoftmax(1))])
def test_networks_that_give_probabilities_are_read_as_such(classes, end):
    networks, rows = [linear(torch.randn(classes, 4)) for _ in range(2)], torch.rand(5, 4)
    ended = [nn.Sequential(one, end) for one in networks]
    torch.testing.assert_close(rn.bootstrap(ended).predict(rows).values, rn.bootstrap(networks).predict(rows).values)
    torch.testing.assert_close(rn.Bagged(ended)(rows), rn.Bagged(networks)(rows))


def test_each_bagged_network_gets_its_own_images_in_its_own_dtype():
    networks = [nn.Sequential(nn.ELU(inplace=True), linear(torch.randn(3, 4))) for _ in range(3)]
    rows = torch.randn(5, 4)
    mean = sum(one(rows.clone()).softmax(1) for one in networks) / 3
    networks[1].double()
    torch.testing.assert_close(rn.Bagged(networks)(rows).exp(), mean)


def test_calibration_of_known_probabilities():
    # Class 1 gets 0.9 from one and 0.6 from the other, and is right for three images of four.
    found = rn.bootstrap([linear(torch.tensor([[p]]).logit()) for p in (0.9, 0.6)])
    table = found.predict(torch.ones(4, 1), [1, 1, 1, 0]).calibration
    nll = [-(3 * np.log(p) + np.log(1 - p)) / 4 for p in (0.9, 0.6, 0.75)]
    assert list(table.loc["single"]) == pytest.approx([0.75, 0.15, (nll[0] + nll[1]) / 2, 0.42], abs=1e-5)
    assert list(table.loc["bagged"]) == pytest.approx([0.75, 0, nll[2], 0.375], abs=1e-5)


def test_out_of_bag_accuracy_counts_only_replicates_that_never_saw_an_image(replicates, found, digits):
    train, votes = digits.with_train_images(None).train[:300], torch.zeros(300, 10)
    for file in replicates[:2]:
        left = (left := rn.load_resample(file).out_of_bag)[left < 300]
        votes[left] += rn.load_model(file)(train.images[left] / 255).softmax(1).detach()
    right = (votes.argmax(1) == train.labels)[votes.any(1)]
    modules, resamples = list(map(rn.load_model, replicates[:2])), map(rn.load_resample, replicates[:2])
    bare = rn.bootstrap([one.state_dict() for one in modules], model=modules[0])
    for result in (
        found.out_of_bag(digits, first=300),
        rn.bootstrap(modules).out_of_bag(train),
        bare.out_of_bag(digits, resamples=resamples, first=300),
    ):
        assert (result.images, result.bagged.value) == (len(right), pytest.approx(right.float().mean().item()))
    for unknown in (lambda: bare.out_of_bag(train), lambda: found.out_of_bag(digits.test)):
        with pytest.raises(rn.InputError, match="records none of these"):
            unknown()


def test_images_held_out_for_validation_are_not_out_of_the_bag(digits, tmp_path):
    def small():
        return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, 10))

    settings = {"replicates": "bootstrap", "count": 2, "epochs": 1, "batch_size": 256, "validation": 200}
    files = rn.train(small, digits, out=tmp_path, **settings)
    found, resamples = rn.bootstrap(files, model=small()), list(map(rn.load_resample, files))
    left = torch.cat([one.out_of_bag for one in resamples])
    for result in (found.out_of_bag(digits), found.out_of_bag(digits, resamples=resamples)):
        assert (result.images, result.images * result.voters) == (len(left.unique()), pytest.approx(len(left)))


def test_the_variance_splits_into_known_parts():
    data, seed = 3**0.5 * torch.randn(4, 50, 200), torch.randn(8, 50, 200)
    found = rn.bootstrap(map(linear, data + seed[:4]), seeds=map(linear, seed[4:]))
    assert dict(found.variance.loc["weight"]) == pytest.approx({"data": 0.75, "seed": 0.25}, abs=0.02)

    designs = [Design("crossed", index, 0) for index in range(9)]
    cells = [data[one.cell[0]] + seed[one.cell[1]] + torch.randn(50, 200) for one in designs]
    split = contrast_of(designs, 0).split(lambda number: {"w": cells[number]})["w"]
    assert [split.data, split.seed, split.interaction] == pytest.approx([0.6, 0.2, 0.2], abs=0.02)


def test_bad_input_is_named(replicates, found, sample):
    changing = [linear(torch.ones(2, 2)), linear(torch.zeros(2, 2))]
    stale = rn.bootstrap(changing)
    changing[1].weight.data += 1
    for call, message in [
        (lambda: rn.bootstrap(replicates[0]), "two or more"),
        (lambda: rn.bootstrap([{"w": torch.ones(2)}, {"w": torch.ones(3)}]), "replicate 1 has another architecture"),
        (lambda: rn.bootstrap([{"w": torch.ones(2)}, {"w": torch.ones(2) / 0}]), "replicate 1 has NaN"),
        (lambda: rn.bootstrap([{"w": torch.ones(2)}] * 2).predict(sample[0]), "pass the network as model="),
        (lambda: stale.values("weight"), "replicate 1 has changed"),
        (lambda: stale.variance, "seeds="),
        (lambda: found.values("conv1.wieght"), "nearest are conv1.weight"),
        (lambda: found.interval("fc.bias", 95), "level must"),
        (lambda: found.plot("fc.bias", 10), "no index 10"),
        (lambda: found.predict(sample[0] * 255), "divide by 255"),
        (lambda: found.predict(sample[0][:, :2]), "cannot take a batch"),
        (lambda: found.predict(sample[0]).calibration, "needs the labels"),
    ]:
        with pytest.raises(rn.InputError, match=message):
            call()


def test_a_bagged_model_is_saved_served_and_judged(replicates, base, sample, cli):
    bagged, images = rn.Bagged([replicates[0], rn.load_model(replicates[1]).state_dict(), base]), sample[0]
    mean = sum(rn.load_model(file)(images).softmax(1) for file in replicates[:3]) / 3
    bagged.save("bagged.safetensors")
    loaded = rn.load_model("bagged.safetensors")
    torch.testing.assert_close(loaded(images).exp(), mean)
    assert isinstance(loaded, rn.Bagged) and torch.equal(loaded.predict(images), mean.argmax(1))
    words = "data=digits attack=fgsm attack.threats=[whitebox] attack.images=8 attack.clean_images=8"
    assert "whitebox" in cli(f"evaluate checkpoint=bagged.safetensors {words}")
    bagged.networks[1].normalize.mean += 0.1
    with pytest.raises(rn.InputError, match="network 1 differs"):
        bagged.save("other.safetensors")


def test_a_users_bagged_model_loads_into_their_network(tmp_path):
    networks, rows = [linear(torch.randn(1, 3)) for _ in range(3)], torch.rand(5, 3)
    rn.save_defense(rn.Bagged(networks), tmp_path / "bagged.safetensors")
    loaded = rn.load_model(tmp_path / "bagged.safetensors", nn.Linear(3, 1, bias=False))
    torch.testing.assert_close(loaded(rows)[:, 1:].exp(), sum(one(rows).sigmoid() for one in networks) / 3)
    assert all(one.training for one in networks)
    assert torch.equal(rn.load_model(tmp_path / "bagged.safetensors", loaded)(rows), loaded(rows))


def test_fit_and_the_report_show_the_bootstrap(replicates, digits, found, cli):
    shutil.copytree(replicates[0].parent, "out/replicates")
    words = "data=digits model.width=0.25 recipe.epochs=3 recipe.batch_size=64 replicates.count=2 law.family=normal"
    printed = cli(f"fit {words} out=out")
    assert "Reuse: 4 replicates" in printed and "the bagged model" in printed and "standard error" in printed
    (file,) = Path("out/bootstraps").glob("*.json")
    stored = json.loads(file.read_text())["result"]["predictions"]
    assert stored["out_of_bag"]["bagged"]["value"] == found.out_of_bag(digits).bagged.value
    page = write_report(read_results("out"), Path("out")).read_text("utf-8")
    assert "Each prediction across 2 bootstrap replicates" in page
