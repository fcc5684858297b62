"""Inspection, against spectra and faults that are known by construction."""

import argparse
import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats
from torch import nn

import robustnets as rn
from robustnets.reports.inspection import spectrum
from robustnets.storage import mapped, weights


def network():
    """Sound, with statistics from one batch."""
    torch.manual_seed(0)
    made = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16, 24, False))
    made(torch.randn(8, 3, 3, 3))
    return made.requires_grad_(False)


def kinds(*sources):
    return {finding.kind: finding.tensors for finding in rn.inspect(*sources).findings}


def with_singular_values(values, height):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)).double())[0] for size in (height, len(values)))
    return (left * torch.as_tensor(values) @ right.T).float()


@pytest.fixture
def small_blocks(monkeypatch):
    """So that small tensors are read as huge ones are."""
    for module, name, size in ((weights, "BLOCK", 700), (spectrum, "BLOCK", 700), (weights, "_WIDEST", 32)):
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(mapped, "_SPAN", 1000)


class TestSpectra:
    @pytest.mark.parametrize("shape", [(30, 70), (70, 30)])
    @pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
    def test_a_matrix_has_numpys_singular_values(self, shape, scale, small_blocks):
        weight = torch.randn(shape) * torch.linspace(1, 3, shape[1]) * torch.linspace(1, 3, shape[0])[:, None] * scale
        expected = np.linalg.svd(weight.double().numpy(), compute_uv=False)[::-1] ** 2
        assert rn.spectra({"weight": weight})["weight"].eigenvalues == pytest.approx(expected, rel=1e-4, abs=0)

    def test_a_convolution_pools_its_positions(self):
        weight = torch.randn(12, 5, 3, 2)
        pooled = np.sort(np.linalg.svd(weight.permute(2, 3, 0, 1).numpy(), compute_uv=False), axis=None) ** 2 / 2
        found = rn.inspect({"weight": weight})
        assert found.spectra["weight"].eigenvalues == pytest.approx(pooled, rel=1e-4)
        assert found.rows[0]["spectral_norm"] == pytest.approx(np.linalg.norm(weight.flatten(1).numpy(), 2), rel=1e-5)

    def test_a_power_law_gives_its_exponent(self):
        eigenvalues = ((np.arange(200) + 0.5) / 200) ** (-1 / 2.5)  # a Pareto's quantiles, for a density x ** -3.5
        found = rn.spectra({"weight": with_singular_values(eigenvalues**0.5, 250)})["weight"]
        assert found.alpha == pytest.approx(3.5, rel=0.01) and found.lambda_max == pytest.approx(400**0.4, rel=1e-5)
        assert rn.spectra({"weight": with_singular_values(np.ones(40), 50)})["weight"].alpha is None

    def test_the_fit_is_that_of_a_search_through_every_xmin(self):
        random = np.random.default_rng(0)
        for values in np.sort(random.lognormal(0, 1, (30, 120))):
            fits = []
            for start, xmin in enumerate(values[:-1]):
                tail = values[start:]
                alpha = 1 + len(tail) / np.log(tail / xmin).sum()
                gaps = 1 - (tail / xmin) ** (1 - alpha) - np.arange(len(tail)) / len(tail)
                fits.append((np.abs(gaps).max(), xmin, alpha))
            assert spectrum.fit_power_law(values) == pytest.approx(min(fits)[::-1])


class TestFindings:
    def test_sound_networks_raise_no_alarm(self):
        layers = {"words": nn.Embedding(30, 16, padding_idx=0), "depthwise": nn.Conv2d(64, 64, 2, groups=64)}
        state = nn.ModuleDict(layers | {"untrained": nn.BatchNorm2d(4)}).state_dict()
        state |= {"causal": torch.ones(1, 1, 40, 40).tril(), "token": torch.zeros(1, 1, 16)}
        state |= {"additive": torch.full((8, 8), -torch.inf).triu(1), "weight_mask": torch.eye(4).repeat(2, 2)}
        assert kinds(state) == kinds(network()) == {}
        assert "Nothing looks wrong" in repr(rn.inspect(network()))

    @pytest.mark.parametrize(
        ("name", "damage", "kind", "counts"),
        [
            ("3.weight", lambda held: held[0, :2].fill_(torch.nan), "not_finite", (2, 384)),
            ("1.running_mean", lambda held: held[3].fill_(torch.inf), "not_finite", (1, 16)),
            ("3.weight", lambda held: held.mul_(1e8), "exploded", (1, 1)),
            ("3.weight", lambda held: held.mul_(1e-20), "vanished", (1, 1)),
            ("0.weight", lambda held: held[:3].mul_(1e-6), "dead_filters", (3, 16)),
            ("3.weight", lambda held: held[0].zero_(), "dead_filters", (1, 24)),
            ("3.weight", lambda held: held[1:].mul_(1e-9), "dead_filters", (23, 24)),
            ("3.weight", lambda held: held.zero_(), "dead_filters", (24, 24)),
            ("0.weight", lambda held: held[5:8].copy_(held[0]), "duplicate_filters", (3, 16)),
            ("0.weight", lambda held: held[5].copy_(held[0] * 3), "duplicate_filters", (1, 16)),
            (
                "0.weight",
                lambda held: held[5].copy_(held[0] + 4e-4 * torch.randn(3, 3, 3)),
                "duplicate_filters",
                (1, 16),
            ),
            ("3.weight", lambda held: held.fill_(1), "duplicate_filters", (23, 24)),
            ("1.running_var", lambda held: held[:4].fill_(1e-12), "collapsed_batch_norm", (4, 16)),
            ("1.running_var", lambda held: held[:9].fill_(2e-6), "collapsed_batch_norm", (9, 16)),
            ("1.running_var", lambda held: held[0].fill_(-1), "collapsed_batch_norm", (1, 16)),
            ("1.weight", lambda held: held[:12].zero_(), "switched_off", (12, 16)),
        ],
    )
    def test_a_fault_is_found_and_nothing_else(self, name, damage, kind, counts):
        damage((made := network()).state_dict()[name])
        found = rn.inspect(made)
        assert [(one.kind, one.tensors) for one in found.findings] == [(kind, {name: counts})]
        assert name in found.summary[-1]

    def test_a_float64_run_that_diverged(self):
        assert kinds({"weight": torch.randn(30, 30).double() * 1e200}) == {"exploded": {"weight": (1, 1)}}

    def test_statistics_that_training_never_touched(self):
        (made := network())[1].reset_running_stats()
        made[1].weight.normal_(1, 0.1)
        assert kinds(made) == {"unused_batch_norm": {"1.running_var": (1, 1)}}

    def test_layers_that_no_gradient_reached(self):
        made, states = nn.ModuleList(nn.Linear(6, 6, False) for _ in range(3)), []
        optimiser = torch.optim.SGD(made[:2].parameters(), lr=0.1, weight_decay=0.1)
        for _ in range(3):
            states.append(copy.deepcopy(made.state_dict()))
            (made[0](torch.randn(6)).square().sum() + 0 * made[1].weight.sum()).backward()
            optimiser.step()
        assert kinds(states) == {"never_moved": {"2.weight": (1, 1)}, "only_rescaled": {"1.weight": (1, 1)}}
        states[-1]["2.weight"] = states[-1]["2.weight"].half()  # which is no move
        assert kinds(states)["never_moved"] == {"2.weight": (1, 1)}
        assert "All have identical weights." in rn.inspect(made, made, made).summary


class TestRuns:
    EPOCHS = (1, 2, 10)

    @pytest.fixture
    def run(self, tmp_path):
        """The weight's norm is the epoch, and two filters die in the last."""
        (folder := tmp_path / "run").mkdir()
        for epoch in self.EPOCHS:
            weight = torch.randn(24, 30)
            weight[:2] *= epoch < 10
            torch.save({"model": {"fc.weight": epoch * weight / weight.norm()}}, folder / f"epoch{epoch}.pt")
        return folder

    def test_checkpoints_come_in_natural_order(self, run):
        files = sorted(run.iterdir())
        (run / "log.txt").write_text("loss")
        for given in ([run], [f"{run}/*"], files, [files]):
            found = rn.inspect(*given)
            assert [Path(file).stem for file in found.files] == ["epoch1", "epoch2", "epoch10"]
        assert list(found.table["norm"]) == pytest.approx(self.EPOCHS)
        assert list(found.course["dead_filters"]) == [0, 0, 2]
        assert found.warnings[0].startswith("2 filters are dead in epoch10.pt: fc.weight (2 of 24)")
        first, second, last = (torch.load(file)["model"]["fc.weight"] for file in found.files)
        expected = ((last - first).norm().item(), (last - second).norm().item() / 2)
        assert (found.rows[2]["change"], found.rows[2]["step"]) == pytest.approx(expected)

    def test_names_without_numbers(self, run):
        for name in ("best", "init"):
            (run / f"{name}.pt").write_bytes((run / "epoch1.pt").read_bytes())
        assert [Path(file).stem for file in rn.inspect(run).files] == ["init", "epoch1", "epoch2", "epoch10", "best"]
        given = [str(run / f"{name}.pt") for name in ("init", "epoch2", "best")]
        assert rn.inspect(*given).files == given

    def test_a_trainers_subfolders_and_an_unfinished_file(self, tmp_path):
        for step in (500, 1000, 1500):
            (file := tmp_path / f"checkpoint-{step}" / "model.safetensors").parent.mkdir()
            safetensors.torch.save_file({"weight": torch.randn(4, 4)}, file)
        file.write_bytes(file.read_bytes()[:-9])
        found = rn.inspect(tmp_path)
        assert [Path(file).parent.name for file in found.files] == ["checkpoint-500", "checkpoint-1000"]
        assert f"Left out: {file} is damaged" in repr(found)
        with pytest.raises(rn.InputError, match="is damaged"):
            rn.inspect(found.files, file)

    def test_the_last_that_opens_keeps_its_spectra(self, tmp_path):
        for epoch in range(9):
            torch.save({"weight": torch.randn(2, 2)} if epoch < 8 else {}, tmp_path / f"{epoch}.pt")
        assert [bool(one.spectra) for one in rn.inspect(tmp_path).checkpoints[-3:]] == [False, True, True]

    def test_the_command_shows_a_run(self, run, cli):
        printed = cli("inspect run --html run.html")
        assert printed.index("epoch2.pt") < printed.rindex("epoch10.pt") and "1 to 10" in printed
        assert all(title in Path("run.html").read_text("utf-8") for title in ("Dead filters", "Spectrum", "Norm"))
        listed = json.loads(cli("inspect 'run/*.pt' --json"), parse_constant=pytest.fail)
        assert len(listed["tensors"]) == 3 and listed["findings"][0]["kind"] == "dead_filters"

    @pytest.mark.parametrize("given", [[], 3, None, "", "absent/*.pt", nn.ReLU(), nn.LazyLinear(3)])
    def test_what_is_no_checkpoint_is_refused(self, given):
        with pytest.raises(rn.InputError):
            rn.inspect(given)


@pytest.mark.filterwarnings("ignore")
class TestQuantised:
    @pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
    def test_torchs_packed_layers(self, tmp_path, dtype):
        made = nn.ModuleDict({"a": nn.Linear(20, 8), "b": nn.Linear(8, 8), "memory": nn.GRU(4, 4)})
        packed = torch.ao.quantization.quantize_dynamic(made, dtype=dtype)
        torch.save(packed.state_dict(), tmp_path / "state.pt")
        for source in (packed, tmp_path / "state.pt"):
            table = rn.inspect(source).table
            assert table["norm"]["a.weight"] == pytest.approx(made["a"].weight.norm().item(), rel=0.01)
            assert sum(map(np.prod, table["shape"])) == sum(one.numel() for one in made.parameters())

    @pytest.mark.parametrize(
        ("dtype", "name", "tiles"),
        [
            (torch.int8, "weight_scale", (1, 1)),
            (torch.int8, "scales", (24, 1)),
            (torch.int8, "SCB", (24, 1)),
            (torch.uint8, "scale", (24, 4)),
            (torch.float8_e4m3fn, "weight_scale_inv", (2, 3)),
        ],
    )
    def test_eight_bits_with_scales(self, tmp_path, dtype, name, tiles, small_blocks):
        stored, scale = torch.randint(0, 100, (24, 40)).to(dtype), torch.rand(tiles) + 0.5
        spread = torch.kron(scale, torch.ones((16, 16) if tiles == (2, 3) else (24 // tiles[0], 40 // tiles[1])))
        state = {"fc.weight": stored, f"fc.{name}": scale.squeeze() * (127 if name == "SCB" else 1)}
        state |= {"fc.zero_point": torch.tensor(50)} if dtype == torch.uint8 else {}
        values = (stored.float() - state.get("fc.zero_point", 0)) * spread[:24, :40]
        safetensors.torch.save_file(state, tmp_path / "net.safetensors")
        (row,) = rn.inspect(tmp_path).rows
        expected = (values.mean(), values.norm(), torch.linalg.matrix_norm(values, 2))
        assert (row["mean"], row["norm"], row["spectral_norm"]) == pytest.approx(list(map(float, expected)), rel=1e-4)

    def test_packed_bits_are_named(self):
        state = {"fc.qweight": torch.ones(4, 8, dtype=torch.int32), "fc.scales": torch.rand(2, 8)}
        with pytest.raises(rn.InputError, match=r"GPTQ.*fc.qweight"):
            rn.inspect(state)
        found = rn.inspect(state | {"head.weight": torch.randn(3, 8)})
        assert list(found.table.index) == ["head.weight"] and "fc.qweight" in repr(found)

    @pytest.mark.parametrize(
        ("name", "head", "named"), [("a.gguf", b"GGUF", "GGUF"), ("a.onnx", b"\x08\x08\x12", "ONNX")]
    )
    def test_a_folder_of_another_format_is_named(self, tmp_path, name, head, named):
        (tmp_path / name).write_bytes(head)
        with pytest.raises(rn.InputError, match=named):
            rn.inspect(tmp_path)


def test_numpy_arrays_and_plain_integers_are_described():
    for weight in (np.arange(6.0).reshape(2, 3), torch.arange(6, dtype=torch.uint8).view(2, 3)):
        assert rn.inspect({"fc.weight": weight}).rows[0]["mean"] == 2.5


def test_an_adapter_is_one_network():
    names = [f"layers.{number}.{part}.lora_{side}.weight" for number in range(2) for part in "qv" for side in "AB"]
    assert len(rn.inspect({name: torch.randn((2, 8) if "_A" in name else (8, 2)) for name in names}).rows) == 8


@pytest.mark.parametrize("zipped", [True, False])
def test_blocks_of_a_mapped_file_give_the_whole(tmp_path, zipped, small_blocks):
    first, second = torch.randn(2, 50, 90).transpose(1, 2)  # views into one storage
    first[3], first[70] = 0, first[1]
    for name, weight in (("a.pt", first), ("b.pt", second)):
        torch.save({"weight": weight, "p": Path()}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    found = rn.inspect(tmp_path)
    row, values = found.course.iloc[0], first.double().numpy().ravel()
    assert (row["dead_filters"], row["duplicate_filters"]) == (1, 1)
    assert (row["mean"], row["std"]) == pytest.approx((values.mean(), values.std()), rel=1e-4)
    assert found.rows[0]["change"] == pytest.approx(((second - first).norm() / first.norm()).item())
    distance = stats.wasserstein_distance(values, second.flatten()) / torch.stack([first, second]).std().item()
    assert found.rows[0]["distance"] == pytest.approx(distance, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_a_file_that_was_read_is_not_left_in_memory(tmp_path, save):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    state = {"weight": torch.ones(2**13, 2**10)}  # 32 MB
    save(state | ({"args": argparse.Namespace()} if save is torch.save else {}), tmp_path / "net")
    before = resident()
    weight = weights.open_network(tmp_path / "net").weights["weight"]
    assert sum(weight.read(slice(top, top + 256)).sum().item() for top in range(0, 2**13, 256)) == 2**23
    assert resident() - before < 2**24
