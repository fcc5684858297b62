import gc
import os
import shlex

import pytest
import torch

import robustnets as rn
from robustnets.cli.main import main
from robustnets.data import seen
from robustnets.reports.charts import Chart

QUICK = (
    "experiment=demo recipe.epochs=2 replicates.count=2 replicates.workers=1 defense.members=3 "
    "attack=fgsm attack.threats=[whitebox] attack.images=20 attack.clean_images=40"
)


@pytest.fixture(scope="session", autouse=True)
def _contained(tmp_path_factory):
    os.environ |= {
        "ROBUSTNETS_CACHE": str(tmp_path_factory.mktemp("cache")),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "OMP_NUM_THREADS": "1",
    }
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("wandb"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_folders(monkeypatch):
    """A process remembers the folders that it has loaded, and another test's copy of one could prove what it held."""
    monkeypatch.setattr(seen, "_folders", {})


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that torch imported, which takes a third of a second


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def cifar_root():
    return os.environ.get("ROBUSTNETS_DATA") or pytest.skip("set ROBUSTNETS_DATA to a copy of CIFAR-10")


@pytest.fixture(scope="session")
def digits():
    return rn.load_dataset("digits")


@pytest.fixture(scope="session")
def replicates(digits, tmp_path_factory):
    """Two bootstrap and two seed replicates of a small CNN."""
    return rn.train("cnn", digits, count=2, width=0.25, epochs=3, batch_size=64, out=tmp_path_factory.mktemp("runs"))


@pytest.fixture
def base(replicates):
    return rn.load_model(replicates[2])


@pytest.fixture(scope="session")
def laws(replicates):
    return rn.fit_laws(replicates[:2])


@pytest.fixture
def sample(digits):
    return digits.test.images[:24] / 255, digits.test.labels[:24]


_PDFS = {}


@pytest.fixture
def few_pdfs(monkeypatch):
    """Drawing them is most of a report's time, so the first chart of each kind stands for the rest."""
    draw = Chart.to_file

    def to_file(chart, ending):
        kind = ending, chart.x_label, chart.y_label, frozenset(series.style for series in chart.series)
        if kind not in _PDFS:
            _PDFS[kind] = draw(chart, ending)
        return _PDFS[kind]

    monkeypatch.setattr(Chart, "to_file", to_file)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, few_pdfs):
    """Runs a command in a fresh folder, with QUICK standing for small settings, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        try:
            main(shlex.split(command.replace("QUICK", QUICK)))
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        out, err = capsys.readouterr()
        assert code == status, out + err
        return err if status else out

    return run
