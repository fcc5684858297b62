"""Small models whose robust accuracy is known without an attack."""

import torch
from scipy.stats import norm
from torch import nn

import robustnets as rn


class NoisyLinear(nn.Module):
    """Class 1 wins when w . (x - 1/2) + sigma * noise is positive."""

    def __init__(self, sigma=0.0, shape=(3, 8, 8), shared=False, own_generator=False, gain=1.0, offset=0.0):
        super().__init__()
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        self.weight = nn.Parameter(weight * 10 / weight.norm())
        self.sigma, self.shared, self.gain, self.offset = sigma, shared, gain, offset
        self.generator = torch.Generator().manual_seed(2) if own_generator else None

    def signal(self, images):
        return ((images - 0.5) * self.weight).flatten(1).sum(1)

    def forward(self, images):
        score = self.signal(images)
        if self.sigma:
            score = score + self.sigma * torch.randn(1 if self.shared else len(images), generator=self.generator)
        return self.gain * torch.stack([-score, score], 1) / 2 + self.offset

    @torch.no_grad()
    def task(self, count, seed=0):
        """Images in [0.25, 0.75], so that no small ball meets the edge of [0, 1]; and their noiseless labels."""
        images = 0.25 + torch.rand(count, *self.weight.shape, generator=torch.Generator().manual_seed(seed)) / 2
        return images, (self.signal(images) > 0).long()

    @torch.no_grad()
    def chance(self, images, labels, eps=0.0, order="linf"):
        """Each image's chance of a right answer at the worst point of the ball."""
        margin = self.signal(images) * (2 * labels - 1) - eps * self.weight.norm(1 if order == "linf" else 2)
        return torch.tensor(norm.cdf(margin / self.sigma)) if self.sigma else (margin > 0).double()


class Wrapped(nn.Module):
    def __init__(self, inner, before=lambda images: images, after=lambda scores: scores):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, images):
        return self.after(self.inner(self.before(images)))


class Voters(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.voters = nn.ModuleList(members)

    def forward(self, images):
        return sum(nn.functional.one_hot(voter(images).argmax(1), 2) for voter in self.voters).float()


class OwnNet(nn.Module):
    """A user's architecture: it flattens with `view`, and its first convolution is defined last."""

    def __init__(self, channels=8, classes=10, dropout=0.0):
        super().__init__()
        self.second = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(channels * 64, classes)
        self.first = nn.Conv2d(3, channels, 3, stride=2, padding=1)

    def forward(self, images):
        features = self.norm(self.second(self.first(images).relu())).relu()
        return self.head(self.drop(features.view(len(images), -1)))


def constant_laws(model, value):
    return rn.fit_laws([{name: torch.full_like(tensor, value) for name, tensor in model.named_parameters()}])


def linear():
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, 10))


def small_digits():
    whole = rn.load_dataset("digits")
    splits = (rn.Split(split.images[..., 2::4, 2::4], split.labels) for split in (whole.train, whole.test))
    return rn.Dataset("small", *splits, whole.classes)
