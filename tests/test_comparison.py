import numpy as np
import pytest
import torch
from scipy import stats

import robustnets as rn
from robustnets.distribution.comparison import split_variance


def group(random, count, layers=6, stretch=1.0, wobble=0.03, size=400):
    """Networks whose weights are not independent: each layer of each has a scale of its own."""
    return [
        {
            f"w{i}": torch.tensor(random.normal(0, (stretch if i == 0 else 1) * np.exp(random.normal(0, wobble)), size))
            for i in range(layers)
        }
        for _ in range(count)
    ]


def test_false_alarms_stay_at_five_percent():
    random = np.random.default_rng(0)
    alarms = sum(
        rn.compare(group(random, 5, wobble=0.2), group(random, 5, wobble=0.2)).p_value <= 0.05 for _ in range(400)
    )
    assert stats.binom.ppf(0.002, 400, 0.05) <= alarms <= stats.binom.ppf(0.998, 400, 0.05)


def test_a_real_difference_is_found_in_its_layer():
    random = np.random.default_rng(1)
    found = [rn.compare(group(random, 6), group(random, 6, stretch=1.5)) for _ in range(20)]
    assert all(one.conclusion == one.table.loc["w0", "conclusion"] == "different" for one in found)
    assert sum((one.table["p_value"][1:] <= 0.05).any() for one in found) <= 3


def test_close_groups_are_equivalent_and_two_networks_cannot_tell():
    random = np.random.default_rng(2)
    first, second = group(random, 12, size=5000), group(random, 12, stretch=1.03, size=5000)
    assert rn.compare(first, second).conclusion == "equivalent"
    assert rn.compare(first[:2], second[:2]).conclusion == "too few replicates to tell"
    assert rn.compare(first[:1], second[:1]).p_value is None


@pytest.mark.parametrize("size", [10, 300, 50_000])
def test_the_distance_is_wassersteins_in_units_of_the_spread(size):
    first, second = torch.randn(size), 2 * torch.randn(size) + 0.5
    expected = stats.wasserstein_distance(first, second) / torch.cat([first, second]).std(correction=0).item()
    assert rn.compare([{"w": first}], [{"w": second}]).table.loc["w", "between"] == pytest.approx(expected, rel=0.01)


def test_the_interval_covers_the_excess():
    random = np.random.default_rng(3)
    truth = rn.compare(group(random, 200, 1), group(random, 200, 1, 1.2)).rows[0]["excess"]
    rows = [rn.compare(group(random, 5, 1), group(random, 5, 1, 1.2)).rows[0] for _ in range(200)]
    assert sum(row["low"] < truth < row["high"] for row in rows) >= 184


def test_replicates_that_share_an_initialisation_are_described_not_tested(digits, tmp_path):
    files = rn.train(
        "cnn", digits, replicates=["paired", "seed"], count=2, width=0.125, epochs=1, batch_size=32, out=tmp_path
    )
    found = rn.compare(files[:2], files[2:])
    assert (found.p_value, found.conclusion) == (None, "described, not tested")
    assert (found.table["between"] > 0).all()


def test_a_crossed_design_splits_the_variance():
    random, shape = np.random.default_rng(4), torch.randn(300)
    by_resample, by_seed = (scale * stats.zscore(random.normal(size=12), ddof=1) for scale in (3, 1))
    (row,) = split_variance([[{"w": shape + r + s + random.normal(0, 0.01)} for s in by_seed] for r in by_resample])
    assert (row["resample"], row["seed"], row["rest"]) == pytest.approx((0.9, 0.1, 0), abs=0.01)


def test_the_ratio_is_a_distance_in_units_of_the_second_groups_own():
    shape = torch.randn(500)  # between shifted copies, Wasserstein's distance is the shift
    first, second = ([{"w": shape + shift, "frozen": shape} for shift in shifts] for shifts in ((5, 6), (0, 1, 2)))
    found = rn.compare(first, second)
    assert found.ratio == pytest.approx(4.5 / (4 / 3), rel=1e-4)
    assert found.ratio_interval() == (0, np.inf)
    assert rn.compare(first, second[:1]).ratio is None


@pytest.mark.parametrize("stretch", [1.0, 1.3])
def test_the_ratios_interval_covers_it(stretch):
    random = np.random.default_rng(5)
    truth = rn.compare(group(random, 200, 2, stretch), group(random, 200, 2)).ratio
    assert (truth == pytest.approx(1, abs=0.05)) == (stretch == 1)
    intervals = [rn.compare(group(random, 4, 2, stretch), group(random, 4, 2)).ratio_interval() for _ in range(200)]
    assert sum(low < truth < high for low, high in intervals) >= 184
