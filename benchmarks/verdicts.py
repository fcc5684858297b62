"""The white-box verdict against the original AutoAttack and against torchattacks, on CIFAR-10."""

import itertools

import common
import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import nn

import robustnets as rn
from robustnets.evaluation.estimates import Estimate, paired_difference

SCORING_SEED, SCORING_DRAWS = 12345, 100
SAME = 0.005  # a setting reaches our accuracy if it is no more than this above it


class InputNoise(nn.Module):
    def __init__(self, network, sigma):
        super().__init__()
        self.network, self.sigma = network, sigma

    def forward(self, images):
        return self.network(images + self.sigma * torch.randn_like(images))


class RandomChoice(nn.Module):
    def __init__(self, networks):
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, images):
        return self.networks[torch.randint(len(self.networks), ())](images)


def build_models(data, options):
    """Each model, its eps, and whether it is random. The attack was tuned on the first two kinds only."""
    files = rn.train("cnn", data, out=options.out, device=options.device)
    (hardened,) = rn.train(
        "cnn", data, replicates="seed", count=1, recipe="fast_fgsm", out=options.out, device=options.device
    )
    plain = [rn.load_model(file) for file in files[3:]]
    return {
        "ensemble": (rn.RandomEnsemble(plain[0], rn.fit_laws(files[:3]), members=4), 2 / 255, True),
        "deterministic": (rn.load_model(hardened), 8 / 255, False),
        "input noise": (InputNoise(rn.load_model(hardened), 0.05), 8 / 255, True),
        "random choice": (RandomChoice(plain), 2 / 255, True),
    }


def torchattacks_settings(model, eps, random):
    """(gradients an image, name, attack), from the cheapest."""
    settings = []
    for steps, draws in itertools.product((5, 10, 20, 50, 100), (1, 3, 10) if random else (1,)):
        size = f"{steps}x{draws}"
        for loss in ("ce", "margin"):
            attack = torchattacks.UPGD(model, eps, 2.5 * eps / steps, steps, loss=loss, decay=0.75, eot_iter=draws)
            settings.append((steps * draws, f"UPGD {loss} {size}", attack))
        settings.append(
            (steps * draws, f"EOTPGD {size}", torchattacks.EOTPGD(model, eps, 2.5 * eps / steps, steps, draws))
        )
        if not random:  # on a random model these keep lucky draws, and come last by far
            settings.append((steps, f"APGD {steps}", torchattacks.APGD(model, eps=eps, steps=steps)))
            for rivals in (2, 3, 5, 9):
                attack = torchattacks.APGDT(model, eps=eps, steps=steps, n_classes=rivals + 1)
                settings.append((steps * rivals / 2, f"APGDT {steps}, {rivals} rivals", attack))
    return sorted(settings, key=lambda setting: setting[0])


def measure(name, model, eps, random, images, labels, patience):
    def score(candidates):
        """Every tool's images get the same treatment: clipped to the ball, then scored on fresh draws."""
        inside = candidates.detach().clamp(images - eps, images + eps).clamp(0, 1)
        return rn.score(model, inside, labels, SCORING_SEED, SCORING_DRAWS)

    def verdict(count):
        return rn.evaluate(model, images[:count], labels[:count], eps, threats=["whitebox"], progress=False)

    verdict(16)  # warms the kernels up, for the peers too
    found, seconds = common.timed(verdict, len(images))
    ours = score(found.adversarial)
    scoring = 2 * common.timed(rn.score, model, images, labels)[1]  # a peer's user must score clean and attacked
    common.row(name, "clean", str(score(images)), "", "")
    common.row(name, "robustnets, with checks and scoring", str(ours), seconds, "1")

    version = "rand" if random else "standard"
    autoattack = AutoAttack(model, eps=eps, norm="Linf", version=version, seed=0, device=images.device)
    peers = {
        f"AutoAttack {version}": lambda: autoattack.run_standard_evaluation(images, labels)[0],
        "EOTPGD 20x10" if random else "PGD 100": lambda: torchattacks.EOTPGD(
            model, eps, eps / 4, *((20, 10) if random else (100, 1))
        )(images, labels),
    }
    scores = []
    for peer, run in peers.items():
        candidates, theirs = common.timed(run)
        scores.append(score(candidates))
        common.row(name, peer, str(scores[-1]), theirs, theirs / seconds)

    reached, closest = None, None
    for _, setting, attack in torchattacks_settings(model, eps, random):
        candidates, theirs = common.timed(attack, images, labels)
        theirs += scoring
        quick = rn.score(model, candidates, labels, SCORING_SEED).value
        tried = (score(candidates).value if quick < ours.value + 0.02 else quick, theirs, setting, candidates)
        closest = min(filter(None, [closest, tried]), key=lambda entry: entry[:2])
        if tried[0] <= ours.value + SAME:
            reached = min(filter(None, [reached, tried]), key=lambda entry: entry[1])
        if theirs > (1.5 * reached[1] if reached else patience * seconds):
            break
    _, theirs, setting, candidates = reached or closest
    label = (
        f"cheapest to match: {setting}" if reached else f"none matches within {patience}x our time; closest: {setting}"
    )
    common.row(name, label, str(score(candidates)), theirs, theirs / seconds)
    return ours, min(scores, key=lambda found: found.value)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--patience", type=int, default=4, help="times our time that a torchattacks setting may take")
    options = parser.parse_args()
    device = common.start(options)
    data = rn.load_dataset("cifar10")
    chosen = data.for_verdicts[: options.images]
    images, labels = chosen.images.to(device) / 255, chosen.labels.to(device)

    models = build_models(data, options)
    common.heading("model", "tool", "accuracy", "seconds", "times ours")
    pairs = {
        name: measure(
            name, model.to(device).eval().requires_grad_(False), eps, random, images, labels, options.patience
        )
        for name, (model, eps, random) in models.items()
    }
    # The models share their images, so an image's mean over the models is the unit.
    pairs["pooled"] = [
        Estimate(
            0,
            0,
            0,
            tuple(torch.tensor([found.per_image for found in side]).mean(0).tolist()),
            sum(found.shared_variance for found in side) / len(side) ** 2,
        )
        for side in zip(*pairs.values(), strict=True)
    ]
    common.heading("model", "ours less the better of AutoAttack and EOTPGD, in points")
    for name, (ours, theirs) in pairs.items():
        common.row(name, paired_difference(ours, theirs).in_points())


if __name__ == "__main__":
    main()
