"""The defense's variants and baselines on the CNN, each with its verdict. `robustnets report` then plots them."""

import contextlib
import io
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor

import common

from robustnets.cli.main import main as robustnets
from robustnets.tuning.candidates import SEARCHES

GRADIENTS = "attack.images=1000 attack.eps=2/255 attack.threats=[transfer,graybox,whitebox]"
QUERIES = "attack.images=1000 attack.eps=8/255 attack.threats=[query]"
DEFENSES = [
    *(f"defense=tuned defense.search={search}" for search in SEARCHES),
    "defense=plain",
    "defense=replicates defense.epochs=2",
]
VARIANTS = [
    "defense.fraction=0.01",
    "defense.fraction=0.02",
    "law.source=base",
    "defense.biases=true",
    "defense.rescale=true",
    "defense.epochs=2",
    "law=weight defense.fraction=1",
    "law=filter defense.fraction=1",
    "defense.layers=2 defense.fraction=0.02",
    "defense.layers=[3]",
]
JOBS = [
    "defense=hardened attack=strong attack.images=1000",
    *(f"{defense} {attack}" for attack in (GRADIENTS, QUERIES) for defense in DEFENSES),
    *(f"{variant} {GRADIENTS}" for variant in VARIANTS),
    *(f"{variant} {QUERIES} attack.images=200" for variant in VARIANTS),
]


def run(job):
    with contextlib.redirect_stdout(io.StringIO()):
        return common.timed(robustnets, ["evaluate", *shlex.split(job)])[1]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--workers", type=int, default=1, help="several keep a GPU busy")
    parser.set_defaults(out="runs/defenses")
    options = parser.parse_args()
    common.start(options)
    shared = [f"out={options.out}", f"device={options.device}"]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for job, seconds in zip(JOBS, pool.map(run, [f"{job} {shlex.join(shared)}" for job in JOBS]), strict=True):
            print(f"{seconds:.0f} s: {job}", flush=True)
    robustnets(["report", *shared])


if __name__ == "__main__":
    main()
