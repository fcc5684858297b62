import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in ("robustnets", "conf"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        file.relative_to(source).as_posix().replace("conf/", "robustnets/conf/") for file in source.rglob("*.*")
    }
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == expected
        wheel.extractall(tmp_path / "site")

    script = "import robustnets.composition as p; print(p.CONF); import robustnets.cli.main as m; m.main()"
    arguments = ["train", "experiment=demo", "dry_run=true"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert printed.startswith(str(tmp_path / "site")) and "6 replicates" in printed
