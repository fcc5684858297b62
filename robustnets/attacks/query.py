"""A query attack that adapts to noise."""

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.ball import Ball, per_image
from robustnets.attacks.found import Found
from robustnets.attacks.target import Target, margins
from robustnets.seeds import generator_for

Q = dict(sigma=1.0, lr=0.1, cells=(4, 8, 16), stripes=0.3, end=1.0, clip=2.0, sparse=1.0)


def adaptive_query(target: Target, images: Tensor, labels: Tensor, ball: Ball, queries: int) -> Found:
    generator = generator_for(target.seed, "query", device=images.device)
    return Found([torch.cat([_search(target, x, y, ball, queries, generator) for x, y in zip(images.split(target.batch), labels.split(target.batch), strict=True)])])


def _search(target, images, labels, ball, queries, generator):
    latent = torch.zeros_like(images)
    rounds = queries // 2
    scale = torch.zeros(len(images))
    level = torch.zeros(len(images))
    rows = torch.arange(len(images))
    point = lambda z, x: ball.project(x + ball.eps * (z.clamp(-1, 1) if ball.norm == "linf" else ball.steepest(z)), x)
    for i in range(rounds):
        done = i / rounds
        x, y = images[rows], labels[rows]
        side = Q["cells"][i % len(Q["cells"])]
        size = (1, x.shape[3]) if torch.rand(()) < Q["stripes"] else (side, side)
        if size[0] == 1: size = (Q.get("rows", 1), x.shape[3])
        probe = torch.randn(len(x), x.shape[1], *size, generator=generator).sign()
        probe = functional.interpolate(probe, x.shape[2:])
        sigma = Q["sigma"] * (1 + (Q["end"] - 1) * done)
        up, down = (margins(target.outputs(point(latent[rows] + s * sigma * probe, x)), y) for s in (1, -1))
        gap = up - down
        rate = max(1 / (i + 1), 0.05)
        scale[rows] = scale[rows].lerp(gap**2, rate)
        level[rows] = level[rows].lerp((up + down) / 2, rate)
        latent[rows] = (latent[rows] - Q["lr"] * per_image(gap / scale[rows].sqrt().clamp(min=1e-20), x) * probe).clamp(-Q["clip"], Q["clip"])
        if i >= 5:
            rows = rows[level[rows] > -1.5 * scale[rows].sqrt()]
        if not len(rows): break
    return point(latent.sign() if ball.norm == "linf" else latent, images)
