"""Fitting laws against scipy.stats, and to many large replicates."""

import subprocess
import sys
import tempfile
from pathlib import Path

import common
import numpy as np
import torch
from scipy import stats

from robustnets.defense.files import write_model
from robustnets.distribution.laws import FAMILIES
from robustnets.distribution.summary import sorted_values, summarise
from robustnets.models.architecture import Architecture
from robustnets.storage.records import Record

PEERS = {"student_t": stats.t, "generalised_normal": stats.gennorm, "johnson_su": stats.johnsonsu}

# Run in a process of its own, so that its peak memory and its imports are its own.
ALONE = """
import pathlib, sys, time, torch
began = time.perf_counter()
import robustnets as rn
files = sys.argv[1:]
{}
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(f"{{time.perf_counter() - began:.1f}}", int(peak) // 1024)
"""


def tensors(size):
    random = np.random.default_rng(1)
    plain = random.standard_t(7, size) * 0.03
    outliers, dead = plain.copy(), plain.copy()
    outliers[:3] = [30, -12, 5]
    dead[: size // 4] *= 1e-3
    return {
        name: torch.tensor(values).float()
        for name, values in (("plain", plain), ("outliers", outliers), ("dead filters", dead))
    }


def against_scipy(sizes):
    common.heading(
        "values", "tensor", "family", "ours, ms", "SciPy, ms", "times as fast", "ours less SciPy's, nats a weight"
    )
    for size in sizes:
        for name, tensor in tensors(size).items():
            values = tensor.double().numpy()
            for family, peer in PEERS.items():

                def fit(family=family, tensor=tensor):
                    return FAMILIES[family].fit(summarise(sorted_values(tensor)))

                repeats = 5 if size < 100_000 else 1
                law, ours = min((common.timed(fit) for _ in range(5)), key=lambda run: run[1])
                theirs, seconds = min((common.timed(peer.fit, values) for _ in range(repeats)), key=lambda run: run[1])
                lead = law.log_pdf(values).mean() - peer.logpdf(values, *theirs).mean()
                common.row(
                    f"{size:,}", name, family, 1e3 * ours, round(1e3 * seconds), round(seconds / ours), f"{lead:+.6f}"
                )


def alone(code, files):
    return subprocess.check_output([sys.executable, "-c", ALONE.format(code), *files], text=True).split()


def heavy_tailed(network, seed):
    """Weights like a trained network's, without the training."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for tensor in network.parameters():
            tensor.copy_(0.02 * torch.randn_like(tensor) * (0.3 * torch.randn_like(tensor)).exp())
    return network


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[864, 18_432, 2_359_296], help="the CNN's and VGG16's")
    options = parser.parse_args()
    common.start(options)
    against_scipy(options.sizes)

    common.heading("job", "seconds beyond importing torch", "peak memory, MB")
    with tempfile.TemporaryDirectory() as folder:
        files, network = [Path(folder, f"{seed}.safetensors") for seed in range(40)], Architecture("vgg16").build()
        for seed, file in enumerate(files):
            write_model(file, heavy_tailed(network, seed), Record("replicate", {}))
        code = "rn.fit_laws(files[::2]); rn.fit_laws(files[1::2]); rn.compare(files[::2], files[1::2])"
        for count in (6, 20, 40):
            common.row(f"fit and compare {count} full-width VGG16 replicates", *alone(code, files[:count]))


if __name__ == "__main__":
    main()
