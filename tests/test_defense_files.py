import io
from dataclasses import replace

import pytest
import torch
from torch import nn

import robustnets as rn
from robustnets.data.seen import was_seen
from robustnets.defense.sources import Shift
from robustnets.storage.records import read_record, write_record


@pytest.fixture
def defended(base, laws):
    return rn.RandomEnsemble(base, laws, members=2)


def same(first, second, images):
    return torch.equal(first.with_seed(0)(images), second.with_seed(0)(images))


@pytest.mark.parametrize("name", ["d.json", "d.JSON", "d.index.json", "d.pt", "d", "~/d.safetensors", "new/d.ckpt"])
def test_under_any_name_a_defense_loads_again_or_is_not_written(defended, sample, tmp_path, monkeypatch, name):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    try:
        rn.save_defense(defended, name)
    except rn.InputError:
        assert "json" in name.lower() and list(tmp_path.rglob("*")) == [home]
    else:
        assert same(rn.load_model(name.replace("~", str(home))), defended, sample[0])


def test_what_a_file_cannot_hold_is_refused_before_writing(defended, base, laws, tmp_path):
    spoilt = rn.RandomEnsemble(base, laws)
    spoilt.base.fc.bias[0] = torch.nan
    derived = type("Own", (rn.RandomEnsemble,), {})(base, laws)
    for wrong, message in ((defended.freeze(0), "no seed"), (spoilt, "fc.bias holds NaN"), (derived, "subclass")):
        with pytest.raises(rn.InputError, match=message):
            rn.save_defense(wrong, tmp_path / "d.safetensors")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        lambda base: setattr(base, "relu1", nn.GELU()),
        lambda base: setattr(base, "fc", nn.Linear(base.fc.in_features, 3)),
        lambda base: base.normalize.mean.zero_(),
        lambda base: base.conv2.register_forward_hook(lambda *call: -call[2]),
    ],
)
def test_our_architecture_once_changed_is_a_users_own(base, laws, sample, tmp_path, change):
    change(base)
    rn.save_defense(defended := rn.RandomEnsemble(base, laws, members=2), tmp_path / "d.safetensors")
    with pytest.raises(rn.InputError, match="pass the network"):
        rn.load_model(tmp_path / "d.safetensors")
    assert same(rn.load_model(tmp_path / "d.safetensors", base), defended, sample[0])


def test_a_saved_defense_keeps_its_precision_and_knows_its_training_images(defended, digits, sample, tmp_path):
    rn.save_defense(defended.double(), tmp_path / "d.safetensors")
    loaded = rn.load_model(tmp_path / "d.safetensors")
    assert same(loaded, defended, sample[0].double())
    assert was_seen(loaded, digits.train.images[:5]).all() and not was_seen(loaded, digits.test.images[:5]).any()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("committee", 10**9, "committee=1000000000"),
        ("committee", 5000, "describes .* weights"),
        ("architecture", {"width": 60}, "width=60"),
        ("architecture", {"name": "vgg16", "width": 8}, "describes .* weights"),
        ("architecture", {"depth": 3}, "depth"),
        ("defense", {"seed": 0}, "unknown setting defense.seed"),
        ("defense", {"members": 10**9}, "defense.members"),
        ("defense", {"layers": 10**9}, "has 3 convolutions"),
        ("defense", {"source": "os.system"}, "needs the methods"),
        ("defense", {"sources": [{"name": "os.system", "arguments": {}, "built_in": True}]}, "unknown source"),
        ("defense", {"sources": [{"name": "Shift", "arguments": {"pixels": 10**9}, "built_in": True}]}, "shift="),
        ("defense", [], "defense="),
        ("defense", None, "no settings"),
        ("normalize", {"mean": [0.5], "std": [0]}, "normalize.std"),
    ],
)
def test_a_files_fields_are_checked_as_settings_are(defended, tmp_path, field, value, message):
    rn.save_defense(defended, file := tmp_path / "d.safetensors")
    record, tensors = read_record(file)
    value = (record.result[field] or {}) | value if isinstance(value, dict) else value
    write_record(file, replace(record, result=record.result | {field: value}), tensors)
    with pytest.raises(rn.InputError, match=message):
        rn.load_model(file)


@pytest.mark.parametrize("scope", ["layer", "filter"])
def test_a_state_dict_holds_the_whole_defense(replicates, base, sample, scope):
    laws = rn.fit_laws(replicates[:2], scope, reference=base)
    frozen = rn.RandomEnsemble(base, laws, 2, 0.1, 3, sources=[Shift(1)], combine="vote").freeze(4)
    torch.save(nn.Sequential(frozen).state_dict(), stream := io.BytesIO())
    other = rn.RandomEnsemble(rn.load_model(replicates[3]), fraction=0)
    nn.Sequential(other).load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    torch.testing.assert_close(other(sample[0]), frozen(sample[0]))
    other.load_state_dict({f"base.{name}": tensor for name, tensor in base.state_dict().items()})  # as 0.2 saved it
    torch.testing.assert_close(other(sample[0]), frozen(sample[0]))
