"""The default verdict on each of the CNN's defenses and baselines. `robustnets report` then plots them."""

import contextlib
import io
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor

import common

from robustnets.cli.main import main as robustnets

ATTACK = "attack.images=500 attack.eps=2/255"
TRAINED = "defense.epochs=2 defense.fraction=0"
DEFENSES = [
    "defense=plain",
    # What each `defense.search` chose on the tuning images, within one point of clean accuracy.
    "defense.epochs=2 defense.fraction=0.01 defense.input_noise=12/255 defense.shift=2 defense.mirror=true",
    "defense.epochs=2 defense.fraction=0.01",
    f"{TRAINED} defense.weight_noise=0.12",
    f"{TRAINED} defense.input_noise=9/255",
    f"{TRAINED} defense.shift=3 defense.mirror=true",
    # The mildest candidate of the search `adversarial`, which found none surely within that point.
    "defense=none defense.epochs=2 defense.adversary=fgsm defense.eps=0.25/255",
    # Variants of the plain defense.
    "law.source=base",
    "defense.epochs=2",
    "defense.fraction=0.01",
    "defense.fraction=0.02",
    "law=weight defense.fraction=1",
    "law=filter defense.fraction=1",
    "defense.layers=2 defense.fraction=0.02",
    "defense.layers=[3]",
    "defense.biases=true",
    "defense.rescale=true",
    # These two train the longest.
    "defense=replicates defense.epochs=2",
    "defense=hardened attack.eps=8/255",
]


def run(job):
    with contextlib.redirect_stdout(io.StringIO()):
        return common.timed(robustnets, ["evaluate", *job])[1]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("settings", nargs="*", help="for every job, as in attack.eps=8/255 attack.threats=[query]")
    parser.add_argument("--first", type=int, default=len(DEFENSES), help="judge only this many of the defenses")
    parser.add_argument("--workers", type=int, default=1, help="several keep a GPU busy")
    parser.set_defaults(out="runs/defenses")
    options = parser.parse_args()
    common.start(options)
    shared = [f"out={options.out}", f"device={options.device}"]
    defenses = DEFENSES[: options.first]
    jobs = [[*shlex.split(f"{ATTACK} {defense}"), *options.settings, *shared] for defense in defenses]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for defense, seconds in zip(defenses, pool.map(run, jobs), strict=True):
            print(f"{seconds:.0f} s: {defense}", flush=True)
    robustnets(["report", *shared])


if __name__ == "__main__":
    main()
