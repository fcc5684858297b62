"""Kill training at random moments and compare it with an unbroken run; then watch memory over many replicates."""

import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import common
import safetensors.torch

import robustnets as rn
from robustnets.storage.records import content_hash


def weights(out):
    return {
        file.name: content_hash(None, safetensors.torch.load_file(file))
        for file in Path(out, "replicates").glob("*.safetensors")
    }


def kills(options):
    command = [
        sys.executable,
        "-m",
        "robustnets",
        "train",
        "experiment=demo",
        f"recipe.epochs={options.epochs}",
        "device=cpu",
    ]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
    chance, statuses = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        subprocess.run([*command, f"out={whole}"], check=True, stdout=subprocess.DEVNULL)
        for _ in range(options.kills):
            began = time.time()
            job = subprocess.Popen([*command, f"out={broken}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            # Wait until training is under way: a kill during the imports would show nothing.
            while job.poll() is None and not any(file.stat().st_mtime > began for file in Path(broken).glob("logs/*")):
                time.sleep(0.01)
            time.sleep(chance.uniform(0, options.within))
            sent = chance.choice([signal.SIGTERM, signal.SIGINT]) if statuses["SIGKILL", -9] >= 30 else signal.SIGKILL
            job.send_signal(sent)
            statuses[sent.name, job.wait()] += 1
        subprocess.run([*command, f"out={broken}"], check=True, stdout=subprocess.DEVNULL)
        same = weights(whole).items() & weights(broken).items()
        common.heading("signal", "exit status", "times")
        for (name, status), count in statuses.items():
            common.row(name, status, count)
        print(f"\n{len(same)} of {len(weights(whole))} replicates are bit-identical to the unbroken run's.")


def memory(options):
    data = rn.load_dataset("digits")
    common.heading("replicates", "peak memory, MB")
    with tempfile.TemporaryDirectory() as out:
        for count in (options.replicates // 10, options.replicates // 2, options.replicates):
            rn.train(
                "cnn",
                data,
                replicates="bootstrap",
                count=count,
                epochs=1,
                batch_size=64,
                device=options.device,
                out=out,
            )
            common.row(count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--kills", type=int, default=40, help="the first 30 are SIGKILL")
    parser.add_argument("--within", type=float, default=0.8, help="seconds after training starts")
    parser.add_argument("--epochs", type=int, default=50, help="enough that the kills do not outlast the training")
    parser.add_argument("--replicates", type=int, default=100)
    options = parser.parse_args()
    common.start(options)
    kills(options)
    memory(options)


if __name__ == "__main__":
    main()
