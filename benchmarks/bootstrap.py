"""The bootstrap's time and memory on full-width VGG16 replicates, and the coverage of its intervals."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
from common import heading, parser, row

import robustnets as rn
from robustnets.defense.files import write_model
from robustnets.models.architecture import Architecture
from robustnets.storage.records import Record
from robustnets.uncertainty.predictions import Predictions

SHARED = 0.8  # of the first layer's variance is common to all replicates; each later layer has half the last one's


def write_replicates(folder, count):
    """Synthetic, with shuffled units. As in trained ones, the deep layers hardly match, which is the slowest case."""
    network = Architecture("vgg16").build()
    common = {name: torch.randn_like(one) for name, one in network.state_dict().items() if one.ndim > 1}
    for number in range(count):
        inputs, shared = torch.arange(3), SHARED
        for name, tensor in network.state_dict().items():
            if name in common:
                units = torch.arange(10) if name == "fc3.weight" else torch.randperm(len(tensor))
                tensor.normal_(0, (1 - shared) ** 0.5).add_(common[name][units][:, inputs], alpha=shared**0.5).mul_(
                    0.02
                )
                inputs, shared = units, shared / 2
            elif name.endswith(("weight", "bias")):
                tensor.uniform_()
        write_model(folder / f"{number}.safetensors", network, Record("replicate", {}))
        yield folder / f"{number}.safetensors"


def measure(files):
    """In a process of its own, whose peak memory includes torch."""
    began, clock = time.process_time(), time.perf_counter()
    found = rn.bootstrap(files)
    words = found.table.lined_up[["conv1.weight", "conv13.weight"]]
    assert found.values("conv1.weight").shape == (len(files), 64, 3, 3, 3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return len(files), time.process_time() - began, time.perf_counter() - clock, peak, *words


def coverage(count, trials, size=500):
    """Of 95% intervals for logistic regression: ours for weights and for probabilities, and the percentile one."""
    truth, points, covered = torch.tensor([1.0, -0.5, 0.0, 0.25]), torch.randn(4, 4), []
    for _ in range(trials):
        x, rows = torch.randn(size, 4), torch.randint(size, (count, size))
        x, y, fits = x[rows], torch.bernoulli((x @ truth).sigmoid())[rows, None], torch.zeros(count, 4, 1)
        for _ in range(6):  # Newton's method
            p = (x @ fits).sigmoid()
            fits += torch.linalg.solve(x.mT @ (x * p * (1 - p)), x.mT @ (y - p))
        answers = Predictions(torch.nn.functional.pad(points @ fits, (1, 0)).log_softmax(2), None, None)
        checks = [
            (rn.bootstrap([{"weight": fit.T} for fit in fits]).interval("weight"), truth),
            ([end[:, 1] for end in answers.interval()], (points @ truth).sigmoid()),
            (fits[..., 0].quantile(torch.tensor([0.025, 0.975]), 0), truth),
        ]
        covered.append([((low < true) & (true < high)).float().mean() for (low, high), true in checks])
    return [f"{share:.1%}" for share in torch.tensor(covered).mean(0)]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--counts", type=int, nargs="*", default=[5, 20], help="numbers of VGG16 replicates")
    arguments.add_argument("--trials", type=int, default=400, help="data sets simulated for each row of coverage")
    options = arguments.parse_args()
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        files = list(write_replicates(Path(folder), max(options.counts, default=0)))
        heading("VGG16 replicates", "processor seconds", "seconds", "peak GB", "conv1 lined up", "conv13 lined up")
        for count in options.counts:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                row(*pool.apply(measure, [files[:count]]))
    torch.manual_seed(0)
    heading("replicates", "weights", "probabilities", "percentile interval")
    for count in (3, 5, 10, 20) if options.trials else ():
        row(count, *coverage(count, options.trials))
