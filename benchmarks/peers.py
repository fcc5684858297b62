"""AutoAttack and EOTPGD on the zoo. They take hours, so their results are kept in peers.json for zoo.py.

It goes on where it stopped. Times are processor seconds on one thread.
"""

import argparse
import importlib.util
import json
import sys
import time
from pathlib import Path

import torch

import robustnets as rn

RESULTS = Path(__file__).with_name("peers.json")
ROBUST = ("pgd", "trades", "pgd_l2")
RANDOM = ("noisy_layers", "resize_and_pad", "one_of", "hardened", "tuned")  # neither peer runs on `smoothed`'s votes
BATCH = 50
SCORING = {"seed": 12345, "draws": 100}


def load_zoo(folder):
    """By name: a function that builds the model, a norm and an eps."""
    sys.path.insert(0, str(folder))
    spec = importlib.util.spec_from_file_location("zoo_models", Path(folder, "zoo.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.ZOO


def attack(peer, model, images, labels, norm, eps):
    if peer == "EOTPGD":
        import torchattacks

        return torchattacks.EOTPGD(model, eps, eps / 4, steps=20, eot_iter=10)(images, labels)
    from pyautoattack import AutoAttack

    options = {"norm": norm.capitalize(), "version": peer.split()[1], "seed": 0, "device": images.device}
    return AutoAttack(model, eps=eps, **options).run_standard_evaluation(images, labels)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", help="the folder of zoo.py")
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    zoo, test = load_zoo(options.zoo), rn.load_dataset("cifar10").test
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    jobs = [(name, "EOTPGD") for name in RANDOM] + [(name, "AutoAttack standard") for name in ROBUST]
    for name, peer in jobs + [(name, "AutoAttack rand") for name in RANDOM]:
        build, norm, eps = zoo[name]
        model = build().eval().requires_grad_(False)
        held = results.setdefault(f"{name}: {peer}", {"seconds": 0, "right": []})
        for first in range(len(held["right"]), options.images, BATCH):
            images, labels = test.images[first : first + BATCH] / 255, test.labels[first : first + BATCH]
            began = time.process_time()
            found = attack(peer, model, images, labels, norm, eps).detach()
            held["seconds"] = round(held["seconds"] + time.process_time() - began, 1)
            held["right"] += [round(chance, 2) for chance in rn.score(model, found, labels, **SCORING).per_image]
            lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in results.items()]
            RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(name, peer, len(held["right"]), flush=True)


if __name__ == "__main__":
    main()
