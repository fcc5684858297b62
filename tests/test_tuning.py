import pytest
import torch
from test_sources import Brightness
from toys import OwnNet

import robustnets as rn
from robustnets.reports.results import of_kind, read_results
from robustnets.tuning import search as tuning
from robustnets.tuning.candidates import SEARCHES

SMALL = "QUICK data.train_images=512 model.width=0.125"
TUNED = "QUICK defense=tuned defense.epochs=1 defense.images=6 defense.clean_images=60 defense.eps=16/255"


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    candidates = [{"epochs": 0, "fraction": 0.02, "shift": 1, "mirror": True}, {"input_noise": 0.1}]
    monkeypatch.setitem(SEARCHES, "all", [*candidates, {"epochs": 0, "shift": 16}])


def results(folder, kind):
    return of_kind(read_results(folder / "runs/demo"), kind)


def test_the_most_robust_candidate_within_the_budget_is_saved(cli, tmp_path, monkeypatch, digits):
    seen, score = [], tuning.score
    monkeypatch.setattr(tuning, "score", lambda *given, **options: seen.append(given[1]) or score(*given, **options))
    printed = cli(f"study {TUNED} defense.budget=0.05")
    (defense,) = results(tmp_path, "defense")
    *fitting, ruinous = defense.held["tuning"]
    (chosen,) = (row for row in fitting if row["chosen"])
    assert ruinous["robust"] is None and ruinous["clean_change"] < -0.05 <= chosen["clean_change"]
    assert chosen["robust"] == max(row["robust"] or 0 for row in fitting)
    assert rn.load_model(defense.path).settings.items() <= chosen["settings"].items()
    assert all(torch.equal(images, digits.test.images[300:360]) for images in seen)
    assert not any(row["settings"].get("mirror") for row in fitting)  # a mirrored digit is no digit
    assert "may exceed the budget" in printed and "The base also had 1 more epoch" in printed
    assert all("conv1.weight" in cli(f"inspect {one.path}") for one in (defense, results(tmp_path, "retrained")[0]))
    assert "Compute: nothing" in cli(f"study {TUNED} defense.budget=0.05")
    assert "Compute: 1 defense" in cli(f"defend {TUNED} defense.budget=0.02 dry_run=true")


def test_a_users_network_is_tuned_without_replicates_against_itself(cli, tmp_path, digits):
    (file,) = rn.train(OwnNet, digits, replicates="seed", count=1, epochs=8, out=tmp_path / "own")
    torch.save(rn.load_model(file, OwnNet()).state_dict(), tmp_path / "net.pt")
    cli(f"evaluate {TUNED} checkpoint=net.pt model._target_=toys.OwnNet")
    base, defended = results(tmp_path, "verdict")
    assert not results(tmp_path, "replicate") and base.settings["defense.name"] == "none"
    assert base.held["clean"]["value"] == rn.score(rn.load_model(file, OwnNet()), *images_of(digits, 40)).value
    served = rn.load_model(results(tmp_path, "defense")[0].path, OwnNet())
    assert rn.score(served, *images_of(digits, 40), draws=2).value == defended.held["clean"]["value"]


def images_of(data, count):
    return data.test.images[:count], data.test.labels[:count]


def test_a_base_that_more_training_spoils_is_kept_as_it_was(cli, tmp_path, sample):
    cli("evaluate QUICK defense.fraction=0 defense.epochs=1 defense.rate=1e30")
    (control,), (base,) = results(tmp_path, "retrained"), results(tmp_path, "replicate")
    assert control.held["kept_base"]
    assert torch.equal(*(rn.load_model(result.path)(sample[0]) for result in (control, base)))


def test_hardening_is_measured_against_adversarial_training_alone(cli, tmp_path):
    judge = "evaluate QUICK attack=whitebox attack.eps=0.15 attack.images=60"
    cli(f"{judge} defense=hardened defense.eps=0.15 defense.epochs=4")
    cli(f"{judge} defense=none")
    alone, hardened, undefended = (result.verdict for result in results(tmp_path, "verdict"))
    assert min(alone.robust.low, hardened.robust.low) > undefended.robust.high
    assert hardened.undefended.robust == alone.robust


def test_defenses_are_plotted_together_and_only_redrawing_counts_for_the_claims(cli, tmp_path):
    cli(f"evaluate {SMALL} defense=replicates")
    cli(f"evaluate {SMALL} defense.input_noise=0.1")
    cli(f"report {SMALL}")
    page = (tmp_path / "runs/demo/report.html").read_text("utf-8")
    assert "Clean against robust accuracy" in page and "the mean of 3 seed replicates" in page
    assert page.count("It needs a verdict on a defense.") == 2


def test_python_tunes_and_retrains_as_the_verb_does(cli, tmp_path, replicates, base, digits, sample):
    before, options = base(sample[0]), {"images": 4, "clean_images": 60, "eps": "16/255", "members": 2}
    words = " ".join(f"defense.{name}={value}" for name, value in (options | {"budget": 0.05, "epochs": 1}).items())
    cli(f"defend data=digits defense=tuned {words} checkpoint={replicates[2]} out=tuned")
    cli(f"defend data=digits defense.epochs=1 defense.shift=1 defense.mirror=true checkpoint={replicates[2]} out=more")
    tuned, retrained = rn.tune(base, digits, 0.05, 1, **options), rn.retrain(base, digits, 1, shift=1, mirror=True)
    for ours, folder in ((retrained, "more"), (tuned, "tuned")):
        (saved,) = of_kind(read_results(tmp_path / folder), "defense")
        assert torch.equal(ours.with_seed(0)(sample[0]), rn.load_model(saved.path).with_seed(0)(sample[0]))
    assert list(map(vars, tuned.trials)) == saved.held["tuning"]
    assert torch.equal(base(sample[0]), before)


def test_a_base_learns_to_withstand_a_users_source(base, digits):
    sources, test = [Brightness(0.9)], digits.for_verdicts
    trained = rn.retrain(base.requires_grad_(False), digits, 1, sources=sources, members=1, progress=False)
    untrained = rn.RandomEnsemble(base, sources=sources, members=1)
    was, now = (rn.score(model, test.images, test.labels, draws=2) for model in (untrained, trained))
    assert now.low > was.high and trained.sources == tuple(sources)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"budget": 1}, "write 0.01"), ({"shift": 2}, "chooses shift itself"), ({"layers": 9}, "has 3 convolutions")],
)
def test_wrong_tuning_is_refused(base, digits, options, message):
    with pytest.raises(rn.InputError, match=message):
        rn.tune(base, digits, **options)


def test_a_users_source_is_the_same_on_the_command_line(cli, tmp_path, replicates, base, digits, sample):
    own = "defense.source._target_=test_sources.Brightness defense.source.spread=0.3"
    cli(f"defend data=digits checkpoint={replicates[2]} defense.epochs=1 {own} out=own")
    (saved,) = of_kind(read_results(tmp_path / "own"), "defense")
    ours = rn.retrain(base, digits, 1, sources=[Brightness(0.3)], progress=False)
    theirs = rn.load_model(saved.path, sources=[Brightness(0.3)])
    assert torch.equal(ours.freeze(0)(sample[0]), theirs.freeze(0)(sample[0]))
