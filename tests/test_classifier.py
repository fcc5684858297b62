"""`rn.Classifier` in a user's own Trainer."""

import copy
import csv
from dataclasses import dataclass

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from toys import NoisyLinear, OwnNet

import robustnets as rn
from robustnets.storage.records import read_header
from robustnets.training.fit import train_network
from robustnets.training.objectives.fast_fgsm import FastFGSM
from robustnets.training.objectives.pgd import PGD
from robustnets.training.recipes import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def trainer_of(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(one, ModelCheckpoint) for one in options.get("callbacks", []))
    return lightning.Trainer(accelerator="cpu", enable_checkpointing=saves, **quiet | options)


def loader_of(split, size=64):
    return DataLoader(TensorDataset(split.images / 255, split.labels), size)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))


def brier(network, images, labels):
    logits = network(images)
    return (logits.softmax(1) - functional.one_hot(labels, 10)).square().sum(1), logits


@dataclass(frozen=True)
class Brier:
    def __call__(self, *batch):
        return brier(*batch)


def test_it_trains_with_callbacks_and_a_logger_and_its_checkpoint_loads(digits, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val_accuracy", mode="max")
    callbacks = [best, EarlyStopping("val_loss"), LearningRateMonitor()]
    trainer = trainer_of(max_epochs=2, callbacks=callbacks, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(rn.Classifier(OwnNet(), lr=0.08), loader_of(digits.train), loader_of(digits.test))

    assert torch.load(best.best_model_path, weights_only=True)["hyper_parameters"]["recipe"]["lr"] == 0.08
    loaded = rn.Classifier.load_from_checkpoint(best.best_model_path, network=OwnNet()).eval()
    right = (loaded(digits.test.images / 255).argmax(1) == digits.test.labels).float().mean().item()
    assert loaded.recipe.lr == 0.08 and best.best_model_score.item() == pytest.approx(right) and right > 0.8
    assert trainer.test(loaded, loader_of(digits.test), verbose=False)[0]["test_accuracy"] == pytest.approx(right)
    logits = torch.cat(trainer.predict(loaded, loader_of(digits.test)))
    torch.testing.assert_close(rn.load_model(best.best_model_path, OwnNet())(digits.test.images / 255), logits)
    with next(tmp_path.rglob("metrics.csv")).open() as log:
        rates = [float(rate) for row in csv.DictReader(log) if (rate := row["lr-Optimiser/kernels"])]
    assert len(rates) == trainer.global_step and max(rates) == pytest.approx(0.08, rel=0.06) and rates[-1] < 0.002


def test_clipping_accumulation_and_max_steps_give_torchs_own_steps(digits):
    ours, data = linear(), digits.train[:96]
    theirs = copy.deepcopy(ours)
    trainer = trainer_of(max_steps=3, accumulate_grad_batches=2, gradient_clip_val=0.5)
    trainer.fit(rn.Classifier(ours, warmup=0, weight_decay=0), loader_of(data, 16))
    sgd = torch.optim.SGD(theirs.parameters(), 1, momentum=0.9, nesterov=True)
    for share, (images, labels) in zip((5 / 6, 3 / 6, 1 / 6), loader_of(data, 32), strict=True):
        sgd.zero_grad()
        functional.cross_entropy(theirs(images), labels).backward()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        sgd.param_groups[0]["lr"] = 0.1 * share
        sgd.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("recipe", ["fast_fgsm", "trades"])
def test_adversarial_recipes_move_every_weight_and_log_robust_accuracy(digits, recipe, precision):
    module, loader = rn.Classifier(OwnNet(), recipe, pgd_steps=2, weight_decay=0), loader_of(digits.train[:16], 8)
    before = copy.deepcopy(module.network)
    trainer = trainer_of(max_epochs=1, precision=precision, num_sanity_val_steps=0)
    trainer.fit(module, loader, loader)
    assert trainer.callback_metrics["val_robust_accuracy"] <= trainer.callback_metrics["val_accuracy"]
    for name in ("first", "second", "head"):
        old, new = (getattr(network, name).weight for network in (before, module.network))
        assert not torch.equal(old.to(new), new)


def test_robust_accuracy_is_the_closed_forms_even_in_inference_mode():
    network, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), 0.25 + torch.rand(100, 3, 2, 2) / 2
    with torch.no_grad():
        network[1].bias -= network(images).mean(0)
        logits = network(images)
    safe = logits.diff().abs() > 0.03 * network[1].weight.diff(dim=0).abs().sum()
    loader = DataLoader(TensorDataset(images, logits.argmax(1), torch.arange(100)), 64)
    (scores,) = trainer_of().validate(rn.Classifier(network, objective=PGD(0.03, 2)), loader, verbose=False)
    assert 0.2 < scores["val_robust_accuracy"] == pytest.approx(safe.float().mean().item()) and not safe.all()


def test_with_noise_robust_accuracy_is_the_chance_of_a_right_answer_under_it():
    images, labels = (noisy := NoisyLinear(sigma=2.5)).task(4000)  # as noise of 0.25 on the pixels is, for |w| = 10
    (scores,) = trainer_of().validate(rn.Classifier(NoisyLinear(), "gaussian"), DataLoader([(images, labels)], None))
    assert scores["val_accuracy"] == 1
    assert scores["val_robust_accuracy"] == pytest.approx(noisy.chance(images, labels).mean().item(), abs=0.025)


def test_a_loaded_network_trains_in_train_mode_and_a_frozen_layer_stays_so(digits):
    loaded, frozen = (nn.Sequential(nn.BatchNorm2d(3), linear()) for _ in range(2))
    loaded.eval(), frozen[0].eval()
    for network in (loaded, frozen):
        trainer_of(max_steps=1).fit(rn.Classifier(network), loader_of(digits.train[:8]))
    assert [network[0].num_batches_tracked for network in (loaded, frozen)] == [1, 0]


def test_a_collapse_is_remembered_by_a_checkpoint(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(FastFGSM, "guard", lambda *_: {"fgsm_accuracy": 0.9, "pgd_accuracy": 0.0})
    loader, trainer = loader_of(digits.train[:8]), trainer_of(max_epochs=1)
    trainer.fit(rn.Classifier(linear(), "fast_fgsm"), loader)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    used = []
    monkeypatch.setattr(PGD, "perturb", lambda self, network, images, labels: used.append(self.steps) or images)
    trainer_of(max_epochs=2).fit(rn.Classifier(linear(), "fast_fgsm"), loader, ckpt_path=tmp_path / "last.ckpt")
    assert used == [5]


def test_a_users_objective_is_used_and_never_loaded_by_its_name(digits, tmp_path):
    network, trainer = linear(), trainer_of(max_steps=1)
    expected = brier(network, digits.train.images[:64] / 255, digits.train.labels[:64])[0].mean().item()
    trainer.fit(rn.Classifier(network, objective=brier), loader_of(digits.train))
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected)
    trainer.save_checkpoint(file := tmp_path / "last.ckpt")
    with pytest.raises(rn.InputError, match="pass objective=brier"):
        rn.Classifier.load_from_checkpoint(file, network=linear())
    assert rn.Classifier.load_from_checkpoint(file, network=linear(), objective=brier).objective is brier

    trained = train_network(OwnNet(), digits, Recipe(objective=brier, batch_size=64), device="cpu")
    assert trained.test_accuracy > 0.8 and trained.history[0]["train_loss"] < 1  # cross-entropy starts at 2.3


def test_a_run_of_unknown_length_says_that_it_has_no_schedule(digits):
    trainer = trainer_of(max_epochs=1)
    with pytest.warns(UserWarning, match="set max_steps"):
        trainer.fit(rn.Classifier(linear()), (batch for batch in loader_of(digits.train[:128])))
    assert trainer.global_step == 2


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({}, lambda x, y: (x * 4 - 2, y), r"in \[0, 1\], not \[-2, 2\]"),
        ({}, lambda x, y: {"image": x, "label": y}, "this dict is not"),
        ({}, lambda x, y: (x, functional.one_hot(y, 10)), "one whole number for each image"),
        ({"objective": lambda network, x, y: network(x).sum()}, None, "one loss for each image"),
        ({"objective": lambda network, x, y: (network(x).sum(), network(x))}, None, "one loss for each image"),
        ({"objective": PGD}, None, "not its class"),
        ({"objective": brier, "recipe": "pgd"}, None, "the whole loss"),
        ({"learning_rate": 1}, None, "unknown setting recipe.learning_rate"),
    ],
)
def test_wrong_input_is_refused(sample, settings, batch, message):
    loader = DataLoader([batch(*sample) if batch else sample], batch_size=None)
    with pytest.raises(rn.InputError, match=message):
        trainer_of(max_steps=1).fit(rn.Classifier(linear(), **settings), loader)


def test_a_users_objective_trains_replicates(digits, tmp_path):
    def train(**options):
        options |= {"replicates": "bayesian", "count": 1, "epochs": 2, "batch_size": 64, "out": tmp_path}
        return rn.train(OwnNet, digits, **options)[0]

    own, plain = (read_header(file).result["history"][0] for file in (train(objective=Brier()), train()))
    assert own["train_loss"] < 1 < plain["train_loss"]
