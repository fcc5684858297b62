"""Spectra against WeightWatcher's on the same files, and the memory that a 1 GB checkpoint needs.

Needs `pip install weightwatcher`, and Linux. Give it the safetensors files of public checkpoints.
"""

import argparse
import contextlib
import io
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

import robustnets as rn

# Run in a process of its own, so that its peak memory is its own.
ALONE = """
import pathlib, sys, time, torch
def peak(): return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
torch.set_num_threads(1)
before, began = peak(), time.process_time()
import robustnets as rn
rn.inspect(sys.argv[1:]).page()
print(f"{time.process_time() - began:.0f}", peak() - before)
"""


def seconds(work, *arguments):
    began = time.process_time()
    return work(*arguments), time.process_time() - began


def watched(file):
    import weightwatcher

    with contextlib.redirect_stdout(io.StringIO()):
        return weightwatcher.WeightWatcher(model=safetensors.torch.load_file(file)).analyze()


def same_layers(file, table):
    """WeightWatcher passes over 1-D convolutions, and matrices with over 50,000 rows."""
    state = safetensors.torch.load_file(file)
    return rn.spectra({f"{name}.weight": state[f"{name}.weight"] for name in table.longname})


def against_weightwatcher(files, repeats):
    import weightwatcher  # noqa: F401  Neither side's imports are timed.

    logging.disable(logging.WARNING)
    common.heading(
        *("checkpoint", "layers", "WeightWatcher, s", "rn.spectra, s", "times as fast", "all of rn.inspect, s"),
        *("largest eigenvalue, worst error", "layers with alpha", "alpha, worst error"),
    )
    for file in files:
        theirs, ours = [], []
        for _ in range(repeats):
            table, spent = seconds(watched, file)
            theirs.append(spent)
            spectra, spent = seconds(same_layers, file, table)
            ours.append(spent)
        pairs = [(row, spectra[f"{row.longname}.weight"]) for row in table.itertuples()]
        assert all(row.num_evals == len(found.eigenvalues) for row, found in pairs)
        largest = max(abs(found.lambda_max / row.lambda_max - 1) for row, found in pairs)
        alphas = [abs(found.alpha / row.alpha - 1) for row, found in pairs if found.alpha]
        common.row(
            *(file.parent.name, len(pairs), min(theirs), min(ours), min(theirs) / min(ours)),
            *(seconds(rn.inspect, file)[1], f"{largest:.0e}", len(alphas), f"{max(alphas):.0e}"),
        )


def memory():
    def with_settings(state, file):
        torch.save({"state_dict": state, "args": argparse.Namespace(lr=0.1)}, file)

    def older(state, file):
        torch.save(state, file, _use_new_zipfile_serialization=False)

    def alone(*files):
        return subprocess.check_output([sys.executable, "-c", ALONE, *files], text=True).split()

    values = torch.randn(2**28)  # 1 GiB
    many = {f"{number}.weight": one for number, one in enumerate(values.view(64, 4096, 1024))}
    common.heading("checkpoint", "seconds beyond torch", "peak memory beyond torch, MB")
    with tempfile.TemporaryDirectory() as folder:
        for name, state, save in (
            ("64 matrices of 4,096x1,024, safetensors", many, safetensors.torch.save_file),
            ("one of 16,384x16,384, safetensors", {"weight": values.view(2**14, -1)}, safetensors.torch.save_file),
            ("one of 262,144x1,024, torch.save with objects", {"weight": values.view(-1, 1024)}, with_settings),
            ("one of 512x524,288, torch.save's older format", {"weight": values.view(512, -1)}, older),
        ):
            save(state, file := Path(folder, "net"))
            common.row(f"1 GiB: {name}", *alone(file))
        files = [Path(folder, f"epoch{number}.pt") for number in range(24)]
        for file, part in zip(files, values.view(-1, 4, 1024, 512), strict=False):
            torch.save({f"{number}.weight": one.clone() for number, one in enumerate(part)}, file)
        for count in (6, 24):
            common.row(f"a run of {count} checkpoints of 8 MiB", *alone(*files[:count]))


def main():
    parser = common.parser(__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="to compare with WeightWatcher; none measures memory")
    parser.add_argument("--repeats", type=int, default=3, help="each side's best is kept")
    options = parser.parse_args()
    torch.set_num_threads(1)
    common.start(options)
    assert rn.inspect and rn.spectra
    with threadpool_limits(1):
        against_weightwatcher(options.files, options.repeats) if options.files else memory()


if __name__ == "__main__":
    main()
