"""Robust training of preact_resnet18 on CIFAR-10 at 8/255, against Lightning with torchattacks.

speed: each recipe's images a second.
race: the processor time to 30% by our verdict. An interrupted baseline goes on from its last save under --out.
baseline: the race's second half alone.
tune: the baseline's rate and batch size, on runs of as many images with a cheaper step.
h100: the full-width network by recipe=long_robust, which aims at 81% clean and 49% robust in 6 minutes.
"""

import contextlib
import logging
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import common
import torch
from robust_baseline import EPS, Plain
from torch.nn import functional
from training import build

import robustnets as rn
from robustnets.hardware import pick_device

MODEL, WIDTH, GOAL = "preact_resnet18", 0.25, 0.3
TIMED_STEPS, REPEATS = 2, 3


class TimedEnoughError(Exception):
    pass


def images_a_second(train, batch_size):
    """Of the steps after the first. `train` takes a function to call before each step."""
    starts = []

    def before_step(*_):
        starts.append(time.process_time())
        if len(starts) == TIMED_STEPS + 2:
            raise TimedEnoughError

    with contextlib.suppress(TimedEnoughError):
        train(before_step)
    return TIMED_STEPS * batch_size / (starts[-1] - starts[1])


def speed(data, options):
    few = replace(data, train=data.train[:1024], test=data.test[:2])
    common.heading("recipe", "attack steps", "ours", "plain", "ratio", "least to most")
    for name in ("sgd", "fast_fgsm", "pgd", "trades", "mart"):
        recipe = rn.Recipe.of(name, validation=0)

        def ours(before_step, recipe=recipe):
            rn.train_network(build(MODEL, WIDTH, few), few, recipe, device="cpu", advance=before_step)

        def plain(before_step, recipe=recipe):
            sizes = {"steps": 8, "batch_size": recipe.batch_size, "rate": recipe.lr, "before_step": before_step}
            Plain(build(MODEL, WIDTH, few), few.train, recipe.adversary, recipe.attack_steps, **sizes).fit()

        pairs = [[images_a_second(side, recipe.batch_size) for side in (ours, plain)] for _ in range(REPEATS)]
        least, middle, most = sorted(mine / theirs for mine, theirs in pairs)
        rates = (round(statistics.median(side)) for side in zip(*pairs, strict=True))
        common.row(name, recipe.attack_steps, *rates, f"{middle:.2f}x", f"{least:.2f} to {most:.2f}")


def judged(label, network, seconds, data, images):
    """Print a row for the verdict on the first test images, on which nothing was tuned, and return robust accuracy."""
    test = data.test[:images]
    verdict = rn.evaluate(network, test.images, test.labels, eps=EPS, threats=["whitebox"], progress=False)
    robust = verdict.robust
    interval = f"{robust.value:.1%} ({robust.low:.1%} to {robust.high:.1%})"
    common.row(label, round(seconds), f"{verdict.clean.value:.1%}", interval)
    return robust.value


def trained(data, recipe, width, clock, options, **settings):
    """A new replicate's network, and all the seconds that `rn.train` took for it."""
    with tempfile.TemporaryDirectory() as out:
        began = clock()
        (file,) = rn.train(
            MODEL, data, replicates="seed", count=1, width=width, recipe=recipe, out=out, progress=False, **settings
        )
        seconds = clock() - began
        Path(options.out, f"{recipe}.safetensors").write_bytes(file.read_bytes())
        return rn.load_model(file), seconds


def baseline(data, options):
    steps, network = round(options.epochs * len(data.train) / options.batch_size), build(MODEL, WIDTH, data)
    plain = Plain(network, data.train, "pgd", 10, steps=steps, batch_size=options.batch_size, rate=options.rate)
    plain.fit(Path(options.out, f"plain-{steps}x{options.batch_size}-{options.rate}.ckpt"))
    label = f"plain PGD-10, {options.epochs} epochs"
    return judged(label, network.eval(), plain.seconds, data, options.images), plain.seconds


def race(data, options):
    common.heading("training", "processor seconds", "clean", "robust (95% interval)")
    settings = {"device": "cpu", "seed": options.seed, "validation": 0}  # the baseline does not validate either
    network, mine = trained(data, "fast_robust", WIDTH, time.process_time, options, **settings)
    reached = judged("fast_robust", network, mine, data, options.images)
    plain_reached, theirs = baseline(data, options)
    if reached < GOAL:
        print(f"\nOurs stayed under {GOAL:.0%}.")
    else:
        print(
            f"\nTo {GOAL:.0%}, ours is {'at most' if plain_reached >= GOAL else 'over'} {theirs / mine:.1f}x as fast."
        )


def tune(data, options):
    """The baseline's optimiser and schedule, with fast FGSM on images of half the side: a step costs under a tenth."""

    def halved(split):
        return rn.Split(functional.avg_pool2d(split.images.float(), 2).round().byte(), split.labels)

    small = rn.Dataset(
        "halved", halved(data.train[: round(options.epochs * 50_000) + 2000]), halved(data.for_tuning[:500])
    )
    common.heading("batch size", "rate", "clean", "under PGD-10")
    for size, rate in (pair.split(":") for pair in options.grid):
        recipe = rn.Recipe.of("fast_fgsm", epochs=1, batch_size=int(size), lr=rate, validation=2000)
        last = rn.train_network(build(MODEL, WIDTH, data), small, recipe, device="cpu").history[-1]
        common.row(size, rate, f"{last['val_accuracy']:.1%}", f"{last['val_robust_accuracy']:.1%}")


def h100(data, options):
    common.heading("training", "seconds", "clean", "robust (95% interval)")
    network, seconds = trained(data, "long_robust", 1, time.perf_counter, options, device=options.device)
    judged("long_robust", network.to(pick_device(options.device)), seconds, data, len(data.test) // 2)


def main():
    parts = {part.__name__: part for part in (speed, race, baseline, tune, h100)}
    parser = common.parser(__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default speed, then race")
    parser.add_argument("--images", type=int, default=2000, help="judged in the race")
    parser.add_argument("--seed", type=int, default=0, help="ours, in the race")
    parser.add_argument("--epochs", type=float, default=0.95, help="the length of the baseline's schedule")
    parser.add_argument("--batch-size", type=int, default=32, help="the baseline's")
    parser.add_argument("--rate", type=float, default=0.06, help="the baseline's peak learning rate")
    parser.add_argument("--grid", nargs="+", default=["32:0.02", "32:0.06", "128:0.1"], help="to tune: batch size:rate")
    options = parser.parse_args()
    if options.part != "h100":
        torch.set_num_threads(1)
        options.device = "cpu"
    common.start(options)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    Path(options.out).mkdir(parents=True, exist_ok=True)
    data = rn.load_dataset("cifar10")
    for name in [options.part] if options.part else ["speed", "race"]:
        parts[name](data, options)


if __name__ == "__main__":
    main()
