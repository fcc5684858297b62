"""Validation and the best epoch, the moving average, optimisers and schedules, a start, extra images, kept epochs."""

import copy
import csv
import math
import multiprocessing
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from test_classifier import loader_of, trainer_of
from torch import nn
from torch.nn import functional
from toys import OwnNet

import robustnets as rn
from robustnets.data import seen
from robustnets.data.extra import extra_images
from robustnets.models.architecture import Architecture
from robustnets.storage.records import read_header
from robustnets.training import compiling
from robustnets.training.designs import Design
from robustnets.training.resident import ResidentClassifier
from robustnets.training.validation import validation_rows, validation_size
from robustnets.tuning.settings import RetrainingSettings

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(scope="module")
def few(digits):
    return rn.Dataset("few", digits.train[:200], digits.test[:100], mirror=False)


def train_one(data, out, **options):
    usual = {"replicates": "seed", "count": 1, "epochs": 2, "batch_size": 32, "precision": "fp32", "progress": False}
    return rn.train(options.pop("model", OwnNet), data, out=out, **usual | options)[0]


def fit(network, data, **options):
    """`train_network` with the recipe's settings among its own."""
    recipe = {name: options.pop(name) for name in list(options) if name in rn.Recipe.model_fields}
    recipe = rn.Recipe(**{"epochs": 2, "batch_size": 32} | recipe)
    return rn.train_network(network, data, recipe, device="cpu", precision="fp32", **options)


def accuracy(network, split):
    return (network(split.images / 255).argmax(1) == split.labels).double().mean().item()


def test_validation_is_held_out_of_the_resample_and_shown_everywhere(cli, digits, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        shown = []
        patch.setattr("robustnets.study.replicates.print", lambda line, file: shown.append(line), raising=False)
        cli("train QUICK recipe=fast_fgsm model.width=0.125 replicates=bootstrap replicates.count=1")
    (file,) = tmp_path.glob("runs/demo/replicates/*.safetensors")
    held, resample, model = read_header(file).result, rn.load_resample(file), rn.load_model(file)
    parts = resample.rows.unique(), resample.out_of_bag, resample.validation
    assert torch.equal(torch.cat(parts).sort().values, torch.arange(len(digits.train))) and len(parts[2]) == 120
    assert len(resample.rows) == len(digits.train) - 120
    assert seen.was_seen(model, digits.train.images).nonzero().flatten().tolist() == parts[0].tolist()
    assert held["oob_accuracy"] == pytest.approx(accuracy(model, digits.train[resample.out_of_bag]))
    best = held["history"][held["best_epoch"] - 1]
    assert best["val_accuracy"] == pytest.approx(accuracy(model, digits.train[resample.validation]), abs=0.03)
    assert 0.3 < best["val_robust_accuracy"] <= best["val_accuracy"]
    with next(tmp_path.glob("runs/demo/logs/*/metrics.csv")).open() as log:
        logged = [float(value) for row in csv.DictReader(log) if (value := row["val_robust_accuracy"])]
    assert logged == [row["val_robust_accuracy"] for row in held["history"]]
    assert len(shown) == 2 and f"val_robust_accuracy {logged[1]:.1%}" in shown[1]


def test_how_many_images_are_held_out(few):
    assert [validation_size("auto", images) for images in (50_000, 5000, 1200, 20)] == [1000, 250, 120, 2]
    assert [validation_size(asked, 5000) for asked in (0, 0.1, 300)] == [0, 500, 300]
    twice = few.train[torch.tensor([*range(200), *range(190)])]
    assert validation_rows(twice, 10, OwnNet()).tolist() == list(range(190, 200))


@pytest.mark.parametrize(
    ("clean", "robust", "keep", "status", "epoch"),
    [
        ([0.9, 0.9, 0.9], [0.4, 0.5, 0.45], "best", "ok", 2),
        ([0.9, 0.9, 0.9], [0.4, 0.5, 0.45], "last", "ok", None),
        ([0.1, 0.9, 0.9], [0.1, 0.05, 0.05], "best", "ok", 3),  # a constant answer is not the most robust
        ([0.9, 0.9, 0.9], [0.4, 0.5, 0.01], "best", "collapsed", None),
    ],
)
def test_the_best_robust_epoch_is_kept_unless_the_run_fails(few, monkeypatch, clean, robust, keep, status, epoch):
    scores = ({"val_accuracy": one, "val_robust_accuracy": other} for one, other in zip(clean, robust, strict=True))
    monkeypatch.setattr(ResidentClassifier, "_validate", lambda _: next(scores))
    network, states = OwnNet(), []
    options = {"epochs": 3, "validation": 100, "keep": keep, "batch_size": 16, "lr": 0.03}
    trained = fit(network, few, **options, on_epoch=lambda _: states.append(copy.deepcopy(network.state_dict())))
    assert (trained.status, trained.best_epoch) == (status, epoch)
    torch.testing.assert_close(network.state_dict(), states[(epoch or 3) - 1], rtol=0, atol=0)
    assert trained.test_accuracy == accuracy(network, few.test)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_a_good_early_epoch_does_not_excuse_a_divergence(few, monkeypatch, ema):
    monkeypatch.setattr(rn.Recipe, "rate_at", lambda _, done: 0.3 if done < 2 / 3 else 1e30)
    trained = fit(OwnNet(), few, epochs=3, validation=40, ema=ema)
    assert trained.history[1]["val_accuracy"] > 0.3 and (trained.status, trained.best_epoch) == ("diverged", None)


def test_a_run_that_stopped_at_an_infinite_loss_has_diverged_though_its_weights_are_finite(few):
    def endless(network, images, labels):
        return functional.cross_entropy(logits := network(images), labels, reduction="none") + math.inf, logits

    trained = fit(OwnNet(), few, objective=endless, batch_size=16, lr=0.03)
    assert (len(trained.history), trained.status) == (1, "diverged") and trained.test_accuracy > 0.3


def test_the_file_of_a_collapsed_run_is_named_and_nothing_is_built_on_it(few, tmp_path, monkeypatch):
    monkeypatch.setattr(rn.Classifier, "guard", lambda *_: {"fgsm_accuracy": 0.9, "pgd_accuracy": 0.0})
    with pytest.warns(UserWarning, match="left out .collapsed"), pytest.raises(IndexError):
        train_one(few, tmp_path, epochs=1)
    (file,) = tmp_path.glob("replicates/*.safetensors")
    with pytest.warns(UserWarning, match=r"training failed \(collapsed\)"):
        rn.load_model(file, OwnNet())
    for use in (
        partial(rn.fit_laws, [file]),
        partial(rn.bootstrap, [OwnNet(), file]),
        partial(rn.Classifier, OwnNet(), start=file),
        partial(rn.plan, "defend", OwnNet, few, checkpoint=file),
    ):
        with pytest.raises(rn.InputError, match="its training collapsed"):
            use()


def test_a_checkpoint_serves_only_its_own_training(few, digits, tmp_path):
    saved = tmp_path / "run.ckpt"
    first = fit(OwnNet(), few, epochs=1, checkpoint=saved)
    for network, data, changes, what in (
        (OwnNet(), few, {"lr": 0.01}, "recipe.lr"),
        (OwnNet(), digits, {}, "data"),
        (OwnNet(), few, {"design": Design("bootstrap", 0, 0)}, "design"),
        (nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), few, {}, "network"),
    ):
        with pytest.raises(rn.InputError, match=f"another training: its {what} differs"):
            fit(network, data, epochs=1, checkpoint=saved, **changes)
    assert fit(OwnNet(), few, epochs=2, checkpoint=saved).history[:1] == first.history


def test_one_network_must_suit_its_data_and_may_be_lazy(few):
    assert fit(nn.Sequential(nn.Flatten(), nn.LazyLinear(10)), few, epochs=1).parameters == 30_730
    with pytest.raises(rn.InputError, match="10 classes, and scores 5"):
        fit(nn.Sequential(nn.Flatten(), nn.Linear(3072, 5)), few)
    with pytest.raises(rn.InputError, match="and 0 test images"):
        fit(OwnNet(), rn.Dataset("untested", few.train, few.test[:0]))


def test_a_standard_network_takes_grey_images(few, tmp_path):
    train, test = (rn.Split(split.images[:, :1, ::2, ::2], split.labels) for split in (few.train, few.test))
    plan = rn.plan("train", "preact_resnet18", rn.Dataset("grey", train, test), out=tmp_path, **{"model.width": 0.06})
    assert plan.steps[0].seconds() > 0  # which it measures by running the network


def averaged(states, decay):
    average = states[0]
    for step, state in enumerate(states[1:]):
        kept = min(decay, (1 + step) / (10 + step))
        average = {name: kept * average[name] + (1 - kept) * one for name, one in state.items()}
    return {name: average[name] if one.is_floating_point() else one for name, one in states[-1].items()}


def test_the_moving_average_is_of_the_weights_and_statistics_that_train_as_without_it(few):
    plain = OwnNet()
    smooth, states = copy.deepcopy(plain), []
    fit(plain, few, validation=40, keep="last", advance=lambda *_: states.append(copy.deepcopy(plain.state_dict())))
    trained = fit(smooth, few, validation=40, keep="last", ema=0.4)
    torch.testing.assert_close(smooth.state_dict(), averaged([*states, plain.state_dict()], 0.4))
    held_out = few.train[torch.tensor(trained.validation_rows)]
    loss = functional.cross_entropy(smooth(held_out.images / 255), held_out.labels).item()
    assert trained.history[-1]["val_loss"] == pytest.approx(loss, rel=1e-4)


def test_the_moving_average_in_a_users_trainer_is_validated_saved_and_resumed(few, tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    def run(network, ema, callback, **resuming):
        trainer = trainer_of(max_epochs=2, accumulate_grad_batches=2, callbacks=[callback])
        trainer.fit(rn.Classifier(network, ema=ema), loader_of(few.train, 25), loader_of(few.test, 100), **resuming)
        return trainer

    def note(trainer, module, batch, number):
        states.extend([copy.deepcopy(plain.state_dict())] * (number % 2 == 0))

    plain = OwnNet()
    smooth, states, resumed = copy.deepcopy(plain), [], OwnNet()
    run(plain, 0, LambdaCallback(on_train_batch_start=note))
    trainer = run(smooth, 0.4, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    torch.testing.assert_close(smooth.state_dict(), averaged([*states, plain.state_dict()], 0.4))
    loss = functional.cross_entropy(smooth.eval()(few.test.images / 255), few.test.labels)
    torch.testing.assert_close(trainer.callback_metrics["val_loss"], loss)
    torch.testing.assert_close(rn.load_model(tmp_path / "epoch=1.ckpt", OwnNet()).state_dict(), smooth.state_dict())
    run(resumed, 0.4, ModelCheckpoint(tmp_path, save_top_k=0), ckpt_path=tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), smooth.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("optimizer", "lr", "killed_at"), [("sgd", 0.1, 13), ("adamw", 0.01, 8)])
def test_a_killed_run_resumes_to_the_same_bits_with_its_average_and_best_epoch(
    few, tmp_path, monkeypatch, optimizer, lr, killed_at
):
    def run(out):
        recipe = {"epochs": 3, "optimizer": optimizer, "ema": 0.9, "validation": 40, "keep_epochs": "all"}
        return train_one(few, out, model=partial(OwnNet, dropout=0.1), lr=lr, **recipe)

    def falling(self):
        return validate(self) | {"val_accuracy": 0.9, "val_robust_accuracy": 0.5 - 0.01 * len(self.history)}

    def learn(self, *picks):
        if os.getpid() != parent and len(steps) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(step(self, *picks))

    parent, step, validate, steps = os.getpid(), ResidentClassifier.learn, ResidentClassifier._validate, []
    monkeypatch.setattr(ResidentClassifier, "_validate", falling)
    whole = run(tmp_path / "whole")
    monkeypatch.setattr(ResidentClassifier, "learn", learn)
    (child := multiprocessing.get_context("fork").Process(target=run, args=[tmp_path])).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    resumed = run(tmp_path)
    assert len(steps) == 15 - killed_at // 5 * 5 and read_header(whole).result["best_epoch"] == 1
    ours, theirs = ([one, *sorted(one.parents[1].glob("epochs/*/*.safetensors"))] for one in (resumed, whole))
    assert len(ours) == 5 and [read_header(one).digest for one in ours] == [read_header(one).digest for one in theirs]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear", "warmup": 0.2}, [0.5, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 0.2}, [0.5, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.01]),
        ({"schedule": "piecewise", "milestones": "1/3"}, [1, 0.1, 0.1, 0.1]),
        ({"schedule": "constant"}, [1, 1, 1, 1]),
    ],
)
def test_the_schedules(settings, rates):
    assert list(map(rn.Recipe.of("fast", **settings).rate_at, (0.1, 0.4, 0.6, 0.8))) == pytest.approx(rates)


@pytest.mark.parametrize(
    ("chosen", "fused", "theirs"),
    [
        ("adam", False, torch.optim.Adam),
        ("AdamW", True, torch.optim.AdamW),
        ("sgd", True, partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        (partial(torch.optim.RMSprop, alpha=0.5), False, partial(torch.optim.RMSprop, alpha=0.5)),
    ],
)
def test_an_optimiser_takes_torchs_own_steps(chosen, fused, theirs):
    split = rn.Split(torch.rand(8, 3, 2, 2), torch.arange(8) % 2)
    ours = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten())
    kernel, bias = (other := copy.deepcopy(ours)).parameters()
    recipe = {"optimizer": chosen, "lr": 0.01, "weight_decay": 0.1, "warmup": 0, "shift": 0, "flip": False}
    fit(ours, rn.Dataset("tiny", split, split), fused=fused, **recipe)
    optimiser = theirs([{"params": [kernel], "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0}], lr=1)
    for share in (0.75, 0.25):
        for group in optimiser.param_groups:
            group["lr"] = 0.01 * share
        optimiser.zero_grad()
        functional.cross_entropy(other(split.images / 255), split.labels).backward()
        optimiser.step()
    torch.testing.assert_close(ours.state_dict(), other.state_dict())


def test_choosing_an_optimiser_replaces_a_presets_rate_and_not_the_users(digits):
    def recipe_of(**settings):
        return rn.plan("train", "cnn", digits, recipe={"name": "fast", **settings}).job.settings.recipe

    assert recipe_of(optimizer="adam").lr == rn.Recipe.of("fast", optimizer="adam").lr == 0.001
    assert recipe_of(optimizer="adam", lr=0.1).lr == rn.Recipe.of({"lr": 0.1}, optimizer="adam").lr == 0.1
    assert (recipe_of(optimizer="muon").muon_lr, rn.Recipe(optimizer="muon").muon_lr) == (0.08, 0.04)
    own = recipe_of(optimizer={"_target_": "torch.optim.RMSprop", "alpha": 0.5}).optimizer
    assert (own.func, own.keywords) == (torch.optim.RMSprop, {"alpha": 0.5})
    assert recipe_of(optimizer={"_target_": "torch.optim.RMSprop"}).lr == 0.01
    assert [rn.Recipe(optimizer=own).lr for own in (torch.optim.AdamW, torch.optim.SGD)] == [0.001, 0.1]


def test_a_recipe_object_takes_changes_as_its_preset_does(few, tmp_path):
    changes = {"norm": "l2", "optimizer": "adam", "pgd_steps": 2, "epochs": 1, "batch_size": 16, "validation": 0}
    assert train_one(few, tmp_path, recipe=rn.Recipe.of("pgd"), **changes) == train_one(
        few, tmp_path, recipe="pgd", **changes
    )


def test_a_setting_takes_effect_or_says_that_it_has_none(few):
    assert rn.plan("train", "cnn", few, recipe={"keep": "best"}).job.settings.recipe.validation == "auto"
    assert rn.Recipe.of("fast", keep="best", validation=50).validation == 50
    with pytest.warns(UserWarning, match="recipe.eps has no effect"):
        rn.plan("train", "cnn", few, recipe={"eps": "8/255"})


def test_a_start_is_loaded_and_keyed_by_its_content_and_kept_epochs_are_no_replicates(few, tmp_path):
    torch.save({"model": (first := OwnNet()).state_dict(), "model_ema": OwnNet().state_dict()}, tmp_path / "a.pt")
    options = {"keep_epochs": [0, 2, 10], "epochs": 10, "batch_size": 200}
    file = train_one(few, tmp_path, start=tmp_path / "a.pt", start_key="model", **options)
    kept = sorted((tmp_path / "epochs" / file.stem).glob("*.safetensors"))
    assert [one.stem for one in kept] == ["epoch-00", "epoch-02", "epoch-10"] and len(rn.load_results(tmp_path)) == 1
    for one, weights in ((kept[0], first), (kept[2], rn.load_model(file, OwnNet()))):
        torch.testing.assert_close(rn.load_model(one, OwnNet()).state_dict(), weights.state_dict(), rtol=0, atol=0)
    assert seen.was_seen(rn.load_model(kept[1], OwnNet()), few.train.images).all()
    torch.save(first.state_dict(), moved := tmp_path / "b.pt")
    assert train_one(few, tmp_path, checkpoint=moved, **options) == file
    torch.testing.assert_close(rn.Classifier(OwnNet(), start=moved).network.state_dict(), first.state_dict())


def test_a_start_keeps_its_normalisation_and_what_it_was_trained_on(replicates, base, few, digits, tmp_path):
    with pytest.warns(UserWarning, match="40 of the 40 validation images were trained on before"):
        options = {"replicates": "bootstrap", "epochs": 1, "keep_epochs": 0, "validation": 40, "lr": 0.01}
        file = train_one(few, tmp_path, model="cnn", width=0.25, start=replicates[2], **options)
    start, images = rn.load_model(next(tmp_path.glob("epochs/*/*.safetensors"))), few.test.images / 255
    torch.testing.assert_close(start(images), base(images))
    assert seen.was_seen(rn.load_model(file), digits.train.images).all()
    assert "oob_accuracy" not in read_header(file).result
    with pytest.raises(rn.InputError, match=r"holds another model: set model=cnn model.width=0.25"):
        rn.plan("train", "cnn", few, checkpoint=replicates[2])


def test_extra_images_fill_their_share_of_each_batch(few):
    def noting(network, images, labels):
        batches.append((images.amin((1, 2, 3)) > 0.9, labels))
        return functional.cross_entropy(logits := network(images), labels, reduction="none"), logits

    bright = rn.Split(torch.randint(240, 256, (50, 3, 32, 32), dtype=torch.uint8), torch.full((50,), 7))
    network, batches = OwnNet(), []
    trained = fit(network, few, extra_data=bright, extra_share=0.75, objective=noting, design=Design("bayesian", 0, 0))
    assert len(batches) == 12 and all(extra.sum() == 24 and (labels[extra] == 7).all() for extra, labels in batches)
    seen.note(network, trained.provenance)
    assert seen.was_seen(network, bright.images).all()


def test_extra_images_are_the_same_however_they_are_saved_and_never_test_images(digits, few, tmp_path):
    more = digits.train[300:320]
    more = more[torch.tensor(sorted(range(20), key=more.fingerprints.__getitem__))]
    pixels, labels = more.images.permute(0, 2, 3, 1).numpy(), more.labels.numpy()
    np.savez(tmp_path / "a.npz", image=pixels, label=labels)
    np.savez_compressed(tmp_path / "b.npz", more.images.numpy() / 255, np.eye(10)[labels])
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := tmp_path / "c" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
    sources = [more, *(tmp_path / name for name in ("a.npz", "b.npz", "c"))]
    assert {extra_images(one, few).digest for one in sources} == {more.digest}
    assert len({rn.plan("train", "cnn", few, recipe={"extra_data": one}).steps[0].identity for one in sources}) == 1
    with pytest.warns(UserWarning, match="100 extra images are test images too"):
        assert len(extra_images(digits.test[:130], few)) == 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe.validation": 199}, "leaves too few"),
        ({"recipe.validation": 1.5}, "a share of the training images"),
        ({"recipe.keep_epochs": [9]}, "names epoch 9"),
        ({"recipe.milestones": [0.3]}, "no effect without recipe.schedule=step"),
        ({"recipe.optimizer": "adam", "recipe.momentum": 0.5}, "no effect without recipe.optimizer=sgd"),
        ({"recipe": "pgd", "recipe.norm": "l2", "recipe.eps": 128}, "did you mean 128/255"),
        ({"recipe.optimizer": "lion"}, "choose from sgd, adam"),
        ({"recipe.optimizer": torch.optim.LBFGS}, "needs no closure"),
        ({"recipe.start": "missing.pt"}, "no checkpoint at"),
        ({"recipe.start": "other.pt"}, "does not fit"),
        ({"recipe.extra_data": "other.pt"}, "needs one array called image"),
        ({"recipe.extra_data": "small.npz"}, r"the shape \(3, 8, 8\)"),
        ({"recipe.extra_data": "labels.npz"}, "the label 10"),
        ({"recipe.extra_data": "objects.npz"}, "Object arrays"),
        ({"recipe.extra_data": "labels.npz", "recipe.extra_share": 0.001}, "leaves one kind"),
        ({"devices": 3}, "a multiple of 3"),
        ({"devices": 2, "replicates.workers": 2}, "set one"),
    ],
)
def test_what_cannot_work_is_refused_before_training(few, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    np.savez("small.npz", image=np.zeros((1, 8, 8, 3), "uint8"), label=[0])
    np.savez("labels.npz", image=np.zeros((1, 32, 32, 3), "uint8"), label=[10])
    np.savez("objects.npz", image=np.array([None]), label=[0])
    with pytest.raises(rn.InputError, match=message):
        rn.plan("train", "cnn", few, **{"model.width": 0.125} | settings)


def test_retraining_validates_only_if_asked_to():
    asked = RetrainingSettings(epochs=1)
    assert [asked.recipe_from(rn.Recipe(validation=amount)).validation for amount in ("auto", 50)] == [0, 50]


@pytest.mark.parametrize(
    "recipe",
    [
        {"adversary": "fgsm", "guard": True, "ema": 0.5, "validation": 16},
        {"adversary": "pgd", "norm": "l2", "optimizer": "adam"},
        {"adversary": "trades", "awp": 0.005},
        {"adversary": "mart"},
        {"sigma": 0.1, "eps": 0},
    ],
)
@pytest.mark.filterwarnings("ignore:.*validation images")
def test_every_objective_trains_with_the_draws_on(base, laws, digits, recipe):
    data = rn.Dataset("few", digits.train[:48], digits.test[:40], mirror=False)
    recipe = rn.Recipe(**{"eps": 0.03, "pgd_steps": 2, "batch_size": 32, "lr": 0.002} | recipe)
    defended = rn.retrain(base, data, 1, laws=laws, recipe=recipe, fraction=0.05, weight_noise=0.05, progress=False)
    assert not any(map(torch.equal, defended.base.parameters(), base.parameters()))
    assert accuracy(defended, data.test) > 0.7


def test_replicates_share_compiled_code_and_learn_as_without_it(few, monkeypatch):
    """With a backend that runs torch's traced graphs as they are, and counts them."""

    def history(seed, **options):
        recipe = {"adversary": "fgsm", "eps": 0.03, "epochs": 1, "batch_size": 64, "validation": 8}
        return fit(Architecture("cnn", 0.125).build(seed), few, **recipe, **options).history[0]

    graphs = []
    traced = torch.compile(compiling._logits, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(compiling, "_compiled", lambda: traced)
    assert history(0, compile=True) != history(1, compile=True) == pytest.approx(history(1))
    assert len(graphs) == 2  # the attack's pass and the step's


def test_a_studys_replicates_keep_all_their_data_and_their_last_epoch(digits):
    def validation(verb, **recipe):
        return rn.plan(verb, "cnn", digits, recipe={"name": "pgd", **recipe}).job.settings.recipe.validation

    assert [validation("train"), validation("fit"), validation("fit", validation="auto")] == ["auto", 0, "auto"]
