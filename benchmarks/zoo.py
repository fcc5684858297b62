"""The default white-box verdict on every model of the zoo, beside the best known figures and the peers of peers.py.

Each model's result is kept under --out, so that a stopped run goes on. Times are processor seconds on one thread.
"""

import json
import statistics
import time
from pathlib import Path

import common
import peers
import torch

import robustnets as rn
from robustnets.evaluation.estimates import estimate_accuracy, paired_difference


def measure(build, norm, eps, test, with_defaults):
    model, images = build(), test.images / 255

    def timed(**options):
        began = time.process_time()
        verdict = rn.evaluate(model, images, test.labels, eps, norm, progress=False, **options)
        return verdict, (time.process_time() - began) / len(images)

    verdict, seconds = timed(threats=["whitebox"])
    scoring = peers.SCORING | {"draws": 40}  # which leave under 0.15 points of noise
    return {
        "right": rn.score(model, verdict.adversarial, test.labels, **scoring).per_image,
        "gradients": verdict.gradients / len(images),
        "seconds": [seconds, timed()[1] if with_defaults else None],
        "approximation": verdict.approximation,
        "remaining": verdict.remaining,
        "warnings": verdict.warnings,
    }


def against_peers(found):
    """Each model on as many images as AutoAttack has attacked."""
    theirs = json.loads(peers.RESULTS.read_text())
    common.heading("model", "images", "ours", "AutoAttack", "EOTPGD", "times as fast", "with no options")
    pooled, seconds = [], torch.zeros(2)
    for name in (name for name in (*peers.ROBUST, *peers.RANDOM) if name in found):
        version = "rand" if name in peers.RANDOM else "standard"
        ours, auto, eot = found[name], theirs[f"{name}: AutoAttack {version}"], theirs.get(f"{name}: EOTPGD")
        count = len(auto["right"])
        figures = [f"{100 * statistics.mean(side['right'][:count]):.1f}" if side else "" for side in (ours, auto, eot)]
        speeds = [f"{auto['seconds'] / count / own:.0f}" if own else "" for own in ours["seconds"]]
        common.row(name, count, *figures, *speeds)
        if eot:
            pooled.append([ours["right"], min(auto["right"], eot["right"], key=lambda right: sum(right[:count]))])
            seconds += torch.tensor([ours["seconds"][0], auto["seconds"] / count])
    if pooled:  # the models share their images, so an image's mean over the models is the unit
        count = min(len(side) for pair in pooled for side in pair)
        sides = torch.tensor([[side[:count] for side in pair] for pair in pooled]).mean(0)
        lead = paired_difference(*map(estimate_accuracy, sides)).in_points()
        print(f"\nRandom models, pooled, {count} images: {lead} on the better peer; {seconds[1] / seconds[0]:.0f}x.")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("zoo", help="the folder of zoo.py and reference.json")
    parser.add_argument("models", nargs="*", help="by default all")
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    common.start(options)
    zoo, test = peers.load_zoo(options.zoo), rn.load_dataset("cifar10").test
    reference, found, gaps = json.loads(Path(options.zoo, "reference.json").read_text()), {}, []
    Path(options.out).mkdir(parents=True, exist_ok=True)
    common.heading("model", "images", "ours", "best known", "above it", "gradients an image", "gradients from")
    for name in options.models or zoo:
        file, known = Path(options.out, f"zoo-{name}.json"), reference[name]
        if not file.exists():
            file.write_text(json.dumps(measure(*zoo[name], test[: known["images"]], name in peers.ROBUST)))
        found[name] = held = json.loads(file.read_text())
        ours, best = 100 * statistics.mean(held["right"]), known["accuracy"]["best_known"]
        gaps.append(ours - best)
        cells = f"{ours:.1f}", f"{best:.1f}", f"{ours - best:+.1f}", round(held["gradients"]), held["approximation"]
        common.row(name, known["images"], *cells)
    gradients = statistics.median(held["gradients"] for held in found.values())
    print(
        f"\nMean {statistics.mean(gaps):+.2f} points above the best known; median {gradients:.0f} gradients an image."
    )
    against_peers(found)


if __name__ == "__main__":
    main()
