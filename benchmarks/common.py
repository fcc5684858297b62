"""What the benchmarks share. Each prints Markdown, and is run from the repository's root."""

import argparse
import time

from robustnets.hardware import describe, keep_freed_memory, pick_device


def parser(description):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    made.add_argument("--device", default="auto")
    made.add_argument("--out", default="runs/benchmarks", help="where trained networks are kept between runs")
    return made


def start(options):
    """Print the hardware, and set the allocator as the command line does, for the peers too."""
    keep_freed_memory()
    device = pick_device(options.device)
    print(", ".join(f"{key} {value}" for key, value in describe(device).items()), end="\n\n", flush=True)
    return device


def timed(work, *arguments, **options):
    began = time.perf_counter()
    result = work(*arguments, **options)
    return result, time.perf_counter() - began


def heading(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
