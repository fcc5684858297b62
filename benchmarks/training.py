"""Replicates an hour at equal test accuracy, against Lightning with a torchvision DataLoader."""

import logging
import tempfile
import warnings
from dataclasses import replace

import common
import lightning
import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

import robustnets as rn
from robustnets.hardware import mixed, pick_precision
from robustnets.models.architecture import Architecture
from robustnets.storage.records import read_header
from robustnets.training.batches import Batches
from robustnets.training.designs import Design
from robustnets.training.optimiser import Optimiser
from robustnets.training.outcome import accuracy
from robustnets.training.recipes import Recipe
from robustnets.training.replay import Replayed

# The baseline's rates: the best of a few, as docs/performance.md says.
RATES = {"cnn": 0.02, "vgg16": 0.02, "inception_v3": 0.05}


class Pictures(torch.utils.data.Dataset):
    """As torchvision's CIFAR10 serves them."""

    def __init__(self, split):
        self.images, self.labels = split.images.permute(0, 2, 3, 1).contiguous().numpy(), split.labels.tolist()
        self.transform = transforms.Compose(
            [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


class Usual(lightning.LightningModule):
    def __init__(self, network, rate):
        super().__init__()
        self.network, self.rate = network, rate

    def training_step(self, batch, _):
        return functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), lr=self.rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, self.trainer.estimated_stepping_batches)
        return [sgd], [{"scheduler": cosine, "interval": "step"}]


def build(name, width, data):
    return Architecture(name, width, 10, *map(tuple, data.train.channel_moments)).build()


def baseline(name, width, data, epochs, device):
    network, workers = build(name, width, data), 8 * (device.type == "cuda")
    loader = torch.utils.data.DataLoader(
        Pictures(data.train), 128, shuffle=True, num_workers=workers, persistent_workers=bool(workers)
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.seed_everything(0, verbose=False)
    lightning.Trainer(accelerator=device.type, devices=1, max_epochs=epochs, **quiet).fit(
        Usual(network, RATES[name]), loader
    )
    return accuracy(network.to(device).eval(), data.test, device, torch.contiguous_format)


def ours(name, width, data, epochs, device):
    with tempfile.TemporaryDirectory() as out:
        (file,) = rn.train(
            name, data, replicates="seed", count=1, width=width, recipe="fast", epochs=epochs, device=device, out=out
        )
        return read_header(file).result["test_accuracy"]


def bare(name, width, data, epochs, device):
    """Our recipe and batches in a plain loop: no Lightning, logs, checkpoints or files."""
    recipe, layout = Recipe.of("fast"), torch.channels_last
    network = build(name, width, data).to(device, memory_format=layout)
    batches = Batches(data.train, Design("seed", 0, 0).resample(len(data.train)), recipe, True, 0, device, layout)
    optimiser = Optimiser(network, recipe)

    def learn(picks, rate):
        images, labels, _ = batches[picks]
        with mixed(pick_precision("auto", device), device):
            loss = functional.cross_entropy(network(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step(rate=rate)

    learn = Replayed(learn, device) if device.type == "cuda" else learn
    rates = [recipe.rate_at((step + 0.5) / batches.steps / epochs) for step in range(epochs * batches.steps)]
    for epoch, own in enumerate(torch.tensor(rates, device=device).view(epochs, -1)):
        for picks, rate in zip(batches.plan(epoch), own, strict=True):
            learn(picks, rate)
    return accuracy(network.eval(), data.test, device, layout)


def fewest_epochs(train, guess, allowed, goal, report):
    """The seconds of the shortest run that reaches `goal`, searching from `guess`; and whether any did.

    If none of the `allowed` numbers of epochs does, the seconds are the longest run's, and a lower bound.
    """
    runs, epochs = {}, guess
    while epochs in allowed and epochs not in runs:
        runs[epochs] = common.timed(train, epochs)
        report(epochs, *runs[epochs])
        epochs += -1 if runs[epochs][0] >= goal else 1
    enough = [epochs for epochs, (reached, _) in runs.items() if reached >= goal]
    return runs[min(enough, default=max(runs))][1], bool(enough)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["cnn", "vgg16", "inception_v3"])
    parser.add_argument("--width", type=float, help="by default 1, and 0.25 for the large two on a CPU")
    parser.add_argument("--accuracy", type=float, default=0.8)
    parser.add_argument(
        "--guess", type=int, nargs=2, default=[3, 5], help="epochs to search from: ours, the baseline's"
    )
    parser.add_argument("--most", type=int, default=100, help="epochs at which to give the baseline up, for a bound")
    parser.add_argument("--overhead", action="store_true", help="instead, time our training against a bare loop")
    options = parser.parse_args()
    device, data = common.start(options), rn.load_dataset("cifar10")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    ours("cnn", 0.25, rn.load_dataset("digits"), 10, device)  # pays for what a process imports only once
    common.heading("model", "training", "epochs", "test accuracy", "seconds", "images a second")
    for name in options.models:
        width = options.width or (1 if name == "cnn" or device.type == "cuda" else 0.25)
        bare(name, width, replace(data, train=data.train[:512], test=data.test[:128]), 1, device)  # warms up
        seconds = {}
        for train, guess in zip((ours, bare if options.overhead else baseline), options.guess, strict=True):

            def run(epochs, train=train, name=name, width=width):
                return train(name, width, data, epochs, device)

            def report(epochs, reached, took, label=train.__name__, name=name):
                common.row(name, label, epochs, f"{reached:.1%}", f"{took:.1f}", round(epochs * len(data.train) / took))

            if options.overhead:
                reached, seconds[train] = common.timed(run, options.guess[0])
                report(options.guess[0], reached, seconds[train])
            else:
                allowed = range(guess, 1000) if train is ours else range(1, options.most + 1)
                seconds[train], exact = fewest_epochs(run, guess, allowed, options.accuracy, report)
        mine, theirs = seconds.values()
        if options.overhead:
            ratio = f"overhead {mine / theirs - 1:.1%}"
        else:
            ratio = f"{'over ' * (not exact)}{theirs / mine:.1f}x the replicates an hour"
        common.row(name, f"**{ratio}**", "", "", "", "")


if __name__ == "__main__":
    main()
