"""What each constant of the adaptive attack buys: the white-box verdict with one of them changed, on tuning images."""

import statistics
from unittest import mock

import common
import peers
import torch

import robustnets as rn
from robustnets.attacks import adaptive, choosing, descent

# Each change, and the zoo's models on which it could matter.
CHANGES = {
    "one stand-in, not three": (choosing, {"_KEPT": 1}, ["jpeg", "resize_and_pad"]),
    "one target class": (adaptive, {"_TARGETS": 1, "_RANDOM_TARGETS": 1}, ["pgd", "converged", "resize_and_pad"]),
    "refine and restart only once": (adaptive, {"_MOST": 0}, ["converged", "jpeg", "tuned"]),
    "5,000 gradients for a fooled image, not 50,000": (adaptive, {"_WORTH": 5000}, ["jpeg", "tuned"]),
    "a trial even for a cheap restart": (adaptive, {"_TRIFLE": 0}, ["converged"]),
    "no momentum": (descent, {"_MOMENTUM": 0}, ["pgd", "converged", "jpeg"]),
    "no lazy projection": (descent, {"_MOST_LEANING": 1, "_SHORT": 10**9}, ["tuned"]),
    "all draws count alike": (descent, {"_WIDTHS": (100, 100)}, ["resize_and_pad", "tuned"]),
}
IMAGES = {"converged": 500, "pgd": 300}  # and 100 for the dearer ones


def main():
    parser = common.parser(__doc__)
    parser.add_argument("zoo", help="the folder of zoo.py")
    options = parser.parse_args()
    torch.set_num_threads(1)
    common.start(options)
    zoo, tuning, usual = peers.load_zoo(options.zoo), rn.load_dataset("cifar10").for_tuning, {}

    def attacked(name):
        (build, norm, eps), test = zoo[name], tuning[: IMAGES.get(name, 100)]
        verdict = rn.evaluate(model := build(), test, eps=eps, norm=norm, threats=["whitebox"], draws=2, progress=False)
        right = rn.score(model, verdict.adversarial, test.labels, seed=1, draws=20).per_image
        return 100 * statistics.mean(right), verdict.gradients / len(test)

    common.heading("change", "model", "points higher", "gradients an image")
    for change, (module, constants, names) in CHANGES.items():
        for name in names:
            usual[name] = usual.get(name) or attacked(name)
            with mock.patch.multiple(module, **constants):
                accuracy, gradients = attacked(name)
            common.row(change, name, f"{accuracy - usual[name][0]:+.1f}", f"{gradients:.0f} for {usual[name][1]:.0f}")


if __name__ == "__main__":
    main()
