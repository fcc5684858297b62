"""`predict` against a channels-last loop over 20 member networks, clean and under attack."""

import copy
import time
from pathlib import Path

import common
import torch
from serving_networks import NETWORKS

import robustnets as rn
from robustnets.training.objectives.pgd import PGD

MEMBERS, FRACTION = 20, 0.02
WIDTHS = {"cnn": 1, "vgg16": 0.25, "inception_v3": 0.25}
TURN = 16  # single images that one side serves before the other has its turn


def trained(name, data, options):
    """A file of ours; one of our models, by `recipe=fast`; or one of `NETWORKS`, after one epoch."""
    if name not in WIDTHS | NETWORKS:
        return rn.load_model(name)
    settings = {"width": WIDTHS[name]} if name in WIDTHS else {"epochs": 1}
    settings |= {"replicates": "seed", "count": 1, "out": options.out, "device": options.device}
    (file,) = rn.train(NETWORKS.get(name, name), data, **settings)
    return rn.load_model(file, NETWORKS[name]() if name in NETWORKS else None)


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


def seconds(serve, images, size):
    """For a batch: of the processor's time, or of the clock's on a GPU."""
    clock = time.process_time if images.is_cpu else time.perf_counter
    began, batches = clock(), images.split(size)
    for batch in batches:
        serve(batch).cpu()
    return (clock() - began) / len(batches)


def race(loop, predict, kinds, size):
    """The loop's seconds a batch, which do not depend on the images, and ours for each kind. They take turns."""
    loop(kinds[0][: min(size, TURN)]), predict(kinds[0][:size])
    turns = [
        [seconds(loop, parts[0], size), *(seconds(predict, part, size) for part in parts)]
        for parts in zip(*(images.split(max(size, TURN)) for images in kinds), strict=True)
    ]
    return torch.tensor(turns).mean(0).tolist()


def measure(base, clean, attacked):
    """A row of the table for each kind of image."""
    laws = rn.fit_laws([{name: one for name, one in base.named_parameters() if one.ndim == 4 and one.shape[1] == 3}])
    networks, defended = member_networks(base, laws), rn.RandomEnsemble(base, laws, 1, FRACTION, MEMBERS)

    def loop(images):
        return sum(network(images).softmax(1) for network in networks).argmax(1)

    few = max(TURN, len(clean) // 8)
    single = race(loop, defended.predict, [clean[:few], attacked[:few]], 1)
    batched = race(loop, defended.predict, [clean, attacked], 256)
    for column, (kind, images) in enumerate((("clean", clean), ("attacked", attacked)), 1):
        differing = defended.with_seed(0).predict(images) != defended.with_seed(0)(images).argmax(1)
        ratios = [f"{times[0] / times[column]:.2f}x ({1000 * times[column]:.4g} ms)" for times in (single, batched)]
        yield kind, *ratios, f"{differing.sum()} of {len(images)}"


def main():
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=[*WIDTHS, *NETWORKS], help="these names, or files of replicates")
    parser.add_argument("--images", type=int, default=512, help="at batch 256; batch 1 gets an eighth of them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device, data = common.start(options), rn.load_dataset("cifar10")
    clean = (data.for_verdicts.images[: options.images].to(device) / 255).contiguous(memory_format=torch.channels_last)
    bases = {Path(name).stem: trained(name, data, options) for name in options.models}
    common.heading("model", "images", "batch 1", "batch 256", "differs from the full ensemble")
    for name, base in bases.items():
        base.to(device, memory_format=torch.channels_last).requires_grad_(False)
        with torch.no_grad():
            attacked = torch.cat([barely_fooling(base, part) for part in clean.split(128)])
            for cells in measure(base, clean, attacked):
                common.row(name, *cells)


if __name__ == "__main__":
    main()
