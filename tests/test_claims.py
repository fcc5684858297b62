from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from robustnets.distribution.comparison import Comparison
from robustnets.evaluation.estimates import estimate_accuracy
from robustnets.reports.claims import claims
from robustnets.reports.growth import change
from robustnets.reports.results import Result
from robustnets.reports.studies import Study
from robustnets.storage.records import REVISIONS, Record


def result_of(kind, held, settings):
    return Result(Path(), Record(kind, held, settings, revision=REVISIONS[kind]))


def defended(clean, robust, attack="adaptive", eps=0.03):
    """A defense's result on 1,000 images, against a base with 80% clean and nothing under attack."""

    def stored(*right):
        clean, robust = (asdict(estimate_accuracy([1] * count + [0] * (1000 - count))) for count in right)
        costs = {"seconds": 0, "queries": 0, "gradients": 0}
        verdict = {"clean": clean, "robust": robust, "threats": {"whitebox": robust}, "eps": eps, "norm": "linf"}
        verdict |= {"attacks": [{"source": "whitebox", "attack": attack, "accuracy": robust} | costs]}
        verdict |= {"graybox": {}, "resubmitted": {}, "warnings": [], "curve": [], "images_digest": ""}
        return {"verdict": verdict | {"seed": 0, "random": True, "draws": 10} | costs, "clean": clean}

    held = stored(clean, robust) | {"undefended": stored(800, 0)}
    return result_of("verdict", held, {"defense": {"name": "plain", "fraction": 0.05}})


def conclusions(*results):
    return [claim.conclusion for claim in claims([Study("a model", list(results))])]


@pytest.mark.parametrize(
    ("clean", "robust", "expected"),
    [
        (800, 700, ["supported", "supported"]),
        (800, 0, ["not supported"] * 2),
        (700, 650, ["supported", "not supported"]),
        (780, 400, ["undecided", "undecided"]),
    ],
)
def test_claims_follow_their_rules(clean, robust, expected):
    assert conclusions(defended(clean, robust)) == ["undecided", "undecided", *expected]


def test_a_weak_attack_cannot_carry_a_claim():
    assert conclusions(defended(800, 700), defended(800, 0))[2:] == ["not supported"] * 2
    assert conclusions(defended(800, 700, attack="fgsm"))[2:] == ["undecided"] * 2


def test_one_case_of_many_cannot_carry_a_claim():
    assert conclusions(defended(800, 700, eps=0.001), defended(800, 0))[2:] == ["not supported"] * 2


def test_more_cases_need_more_evidence_each():
    # 436 is 2.7 standard errors above halfway: enough at a risk of 1.25%, and not at a sixth of that.
    assert conclusions(defended(800, 436))[2] == "supported"
    assert conclusions(*(defended(800, 436, eps=eps / 255) for eps in range(1, 7)))[2] == "undecided"


def test_an_eps_of_zero_is_no_case():
    assert conclusions(defended(800, 700), defended(800, 0, eps=0))[2:] == ["supported"] * 2


def trained(width, kurtoses, name="cnn", epochs=4, kind="bootstrap"):
    def replicate(index, kurtosis):
        held = {"status": "ok", "layers": {"w": {"std": 2.0, "initial_std": 1.0, "kurtosis": kurtosis}}}
        return result_of("replicate", held, {"design": {"kind": kind, "index": index}})

    origin = {"model.name": name, "model.width": width, "recipe.epochs": epochs}
    return Study(name, [replicate(*one) for one in enumerate(kurtoses)], origin)


def test_only_a_change_of_width_speaks_for_claim_one():
    light, heavy = [0.0, 0.01, 0.02], [1.0, 1.01, 1.02]
    for wider, expected in (
        (trained(2, heavy), "supported"),
        (trained(2, [0.01, 0.011, 0.012]), "not supported"),
        (trained(2, heavy, epochs=8), "undecided"),
        (trained(2, heavy, name="vgg16"), "undecided"),
        (trained(2, heavy, kind="seed"), "undecided"),
    ):
        assert claims([trained(1, light), wider])[0].conclusion == expected


def test_a_change_has_welchs_interval():
    before, after = np.random.default_rng(0).normal(size=4).tolist(), [1.0, 4.0, 2.5]
    found = change(trained(1, before), trained(2, after), "kurtosis", 0.99)
    expected = stats.ttest_ind(after, before, equal_var=False).confidence_interval(0.99)
    assert (found.value - found.reach, found.value + found.reach) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("ratio", "expected"), [(1.3, "supported"), (1.9, "undecided"), (3.0, "not supported")])
def test_claim_two_is_a_size_whatever_it_concludes(ratio, expected):
    held = asdict(Comparison((10, 10), 0.01, "different", [], ratio, 0.05))
    claim = claims([Study("a model", [result_of("comparison", held, {"groups": ["bootstrap", "seed"]})])])[1]
    assert claim.conclusion == expected and f"{ratio:.2f} times" in claim.finding
    factor = np.exp(0.05 * stats.t.ppf(1 - 0.0125 / 2, 9))
    assert f"{ratio / factor:.2f} to {ratio * factor:.2f}" in claim.finding
