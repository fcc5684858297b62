"""Converged replicates an hour, against version 0.2 on the same device.

Each side is run as a user runs it, by its own command line in a new process, so compiling and starting up are counted.
A side's recipe and rate are the best of a few in a short run. It then gets more and more epochs, until the mean test
accuracy of its replicates reaches the goal.
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import common

from robustnets.storage.records import read_header
from robustnets.training.recipes import Recipe

ROOT = Path(__file__).parents[1]
LAST_OF_0_2 = "b9fddf5"
GOALS = {"vgg16": 0.935, "inception_v3": 0.94}
RECIPES = ("long", "long_muon")  # the same in both versions


def replicates(code, words, count):
    """The test accuracies of `count` replicates that the version at `code` trains; a failed one counts as 0."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "robustnets", "train", "replicates=seed", f"replicates.count={count}"]
        run = subprocess.run(
            [*command, *words, f"out={out}"],
            cwd=code,
            env=os.environ | {"PYTHONPATH": str(code)},
            capture_output=True,
            text=True,
        )
        results = [read_header(file).result for file in Path(out).glob("replicates/*.safetensors")]
    if len(results) < count:
        sys.exit(f"{' '.join(words)} failed with status {run.returncode}:\n{run.stderr}")
    return [result["test_accuracy"] * (result["status"] == "ok") for result in results]


def tuned(code, shared, options):
    """The words of the recipe and rate that do best in the shortest run."""
    candidates = [
        [f"recipe={name}", f"recipe.lr={factor * recipe.lr:g}", f"recipe.muon_lr={factor * recipe.muon_lr:g}"]
        for name in options.recipes
        for recipe in [Recipe.of(name)]
        for factor in options.rates
    ]
    if len(candidates) == 1:
        return candidates[0]
    return max(
        candidates, key=lambda words: replicates(code, [*shared, *words, f"recipe.epochs={options.epochs[0]}"], 1)
    )


def hourly(side, code, model, words, options):
    """Replicates an hour at the fewest epochs that reach the goal; None if none do."""
    for epochs in options.epochs:
        reached, seconds = common.timed(replicates, code, [*words, f"recipe.epochs={epochs}"], options.count)
        rate, spread = 3600 * options.count / seconds, f"{min(reached):.1%} to {max(reached):.1%}"
        common.row(model, side, epochs, f"{statistics.mean(reached):.1%} ({spread})", round(seconds), rate)
        if statistics.mean(reached) >= (options.accuracy or GOALS[model]):
            return rate
    return None


def main():
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(GOALS))
    parser.add_argument("--accuracy", type=float, help="the goal; by default 93.5%% for VGG16 and 94%% for Inception")
    parser.add_argument("--count", type=int, default=6, help="replicates in each timed run")
    parser.add_argument("--epochs", type=int, nargs="+", default=[12, 16, 24, 32, 48, 64, 80])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 1, 2], help="times the recipe's own")
    parser.add_argument("--both", nargs="*", default=[], help="settings for both sides, such as data=digits")
    parser.add_argument("--ours", nargs="*", default=["compile=true", "fused=true"], help="settings for this version")
    options = parser.parse_args()
    common.start(options)
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", LAST_OF_0_2], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(old, filter="data")
        common.heading("model", "version", "epochs", "test accuracy", "seconds", "replicates an hour")
        for model in options.models:
            shared, rates = [f"model={model}", f"device={options.device}", *options.both], []
            for side, code, own in (("0.2", old, []), ("this", ROOT, options.ours)):
                recipe = tuned(code, shared, options)
                rates.append(hourly(f"{side}: {' '.join(recipe + own)}", code, model, shared + recipe + own, options))
            verdict = f"{rates[1] / rates[0]:.1f}x, for a target of 3x" if all(rates) else "the goal was not reached"
            common.row(model, f"**{verdict}**", "", "", "", "")


if __name__ == "__main__":
    main()
