"""`predict` against a channels-last loop over 20 member networks, clean and under attack."""

import copy
import statistics

import common
import torch

import robustnets as rn
from robustnets.training.objectives.pgd import PGD

MEMBERS, FRACTION = 20, 0.02


def member_networks(base, laws):
    """What a user would serve: copies of the base, each with its own draw written into it."""
    name = next(name for name, weight in base.named_parameters() if weight.ndim == 4)
    networks = [copy.deepcopy(base).to(memory_format=torch.channels_last) for _ in range(MEMBERS)]
    for weight in (network.get_parameter(name) for network in networks):
        drawn = laws[name].sample(weight.shape).to(weight)
        weight.copy_(torch.where(torch.rand_like(weight) < FRACTION, drawn, weight))
    return networks


def barely_fooling(base, images):
    """The nearest point, on the way to a PGD image, at which the base's answer changes: the hardest to settle."""
    answers = base(images).argmax(1)
    with torch.enable_grad():
        way = PGD(8 / 255, 3).perturb(base, images, answers) - images
    low, high = images.new_zeros(len(images), 1, 1, 1), images.new_ones(len(images), 1, 1, 1)
    for _ in range(8):
        middle = (low + high) / 2
        same = (base(images + middle * way).argmax(1) == answers).view_as(low)
        low, high = torch.where(same, middle, low), torch.where(same, high, middle)
    return images + high * way


def ratio(loop, predict, images, size):
    """Of total times, over batches that the two take in turn; and the loop's milliseconds a batch."""
    loop(images[:size]), predict(images[:size])
    times = [
        [common.timed(lambda b, s=serve: s(b).cpu(), batch)[1] for serve in (loop, predict)]
        for batch in images.split(size)
    ]
    theirs, ours = map(statistics.mean, zip(*times, strict=True))
    return f"{theirs / ours:.2f}x ({1000 * ours:.3g} ms)"


@torch.no_grad()
def main():
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["cnn", "vgg16", "inception_v3"])
    parser.add_argument("--images", type=int, default=1024, help="at batch 256; batch 1 gets a quarter of them")
    options = parser.parse_args()
    device, data = common.start(options), rn.load_dataset("cifar10")
    clean = (data.for_verdicts.images[: options.images].to(device) / 255).contiguous(memory_format=torch.channels_last)
    common.heading("model", "images", "batch 1", "batch 256", "disagreement")
    for name in options.models:
        width = 1 if name == "cnn" else 0.25
        (file,) = rn.train(name, data, replicates="seed", count=1, width=width, out=options.out, device=device)
        base = rn.load_model(file).to(device).requires_grad_(False)
        laws = rn.fit_laws([base])
        networks, defended = member_networks(base, laws), rn.RandomEnsemble(base, laws, 1, FRACTION, MEMBERS)

        def loop(images, networks=networks):
            return sum(network(images).softmax(1) for network in networks).argmax(1)

        attacked = torch.cat([barely_fooling(base, part) for part in clean.split(128)])
        for kind, images in (("clean", clean), ("attacked", attacked)):
            differing = defended.with_seed(0).predict(images) != defended.with_seed(0)(images).argmax(1)
            ratios = [ratio(loop, defended.predict, *case) for case in ((images[: len(images) // 4], 1), (images, 256))]
            common.row(name, kind, *ratios, f"{differing.sum()} of {len(images)}")


if __name__ == "__main__":
    main()
