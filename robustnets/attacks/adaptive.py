"""Our white-box attack: scout each image's likeliest rival classes, then push where it is still in doubt."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from robustnets.attacks.ball import Ball
from robustnets.attacks.descent import ANY_RIVAL, Focus, Runs, descend, margin_gradient
from robustnets.attacks.found import Found
from robustnets.attacks.target import Target, margins
from robustnets.seeds import generator_for

P = dict(first=4, scout=4, rivals=3, refine=16, s0=1.0, s1=0.5, r1=0.6, r2=0.3, r3=0.1, z=2.5, rounds=2, draws=4, focus="boundary", rough=True, sf="mean", nmul=1.5)


def adaptive(target: Target, images: Tensor, labels: Tensor, ball: Ball, effort: int = 1, start: Tensor | None = None) -> Found:
    search = _Search(target, images, labels, ball, effort, start)
    search.open()
    search.scout()
    improving = search.refine()
    return Found([search.best.point], improving)


class _Search:
    def __init__(self, target, images, labels, ball, effort, start):
        self.target, self.ball, self.effort = target, ball, effort
        looks = 3 if target.noisy_gradient else 1
        with torch.no_grad():
            logits = torch.cat([torch.cat([target.logits(part, True) for _ in range(looks)], 1) for part in images.split(target.batch)])
        margin = margins(logits, labels)
        noise = margin.std(1) if margin.shape[1] > 1 else torch.zeros(len(images))
        noise = ((noise**2 + noise.square().mean()) / 2).sqrt()
        self.clean_margin = margin.mean(1)
        self.ranking = logits.mean(1).scatter(1, labels[:, None], -torch.inf).topk(min(target.classes - 1, P["rivals"] * effort)).indices
        self.best = Runs(images, labels, images.clone(), torch.full_like(labels, ANY_RIVAL), margin.mean(1), noise, torch.ones_like(labels))
        self.mul = (P["nmul"] if target.noisy_gradient else 1) * effort

    def in_doubt(self, reach):
        band = P["z"] * self.best.noise * (1 / math.sqrt(self.target.members) + (0.1 if self.target.members > 1 else 0))
        gained = (self.clean_margin - self.best.margin).clamp(min=0)
        fooled = self.best.margin < -band - 0.01 * self.target.spread
        return (~fooled & (self.best.margin <= band + reach * self.effort * gained if reach < math.inf else True)).nonzero()[:, 0]

    def keep(self, rows, runs):
        better = runs.margin < self.best.margin[rows]
        self.best[rows[better]] = runs[better]

    def open(self):
        rows = self.in_doubt(math.inf)
        self.best[rows] = descend(self.target, self.ball, self.best[rows], round(P["first"] * self.mul), P["s0"], rough=P["rough"])

    def scout(self):
        for rank in range(1, self.ranking.shape[1]):
            rows = self.in_doubt(P["r1"])
            runs = self.best[rows]
            runs.point, runs.rival = runs.clean.clone(), self.ranking[rows, rank]
            self.keep(rows, descend(self.target, self.ball, runs, round(P["scout"] * self.mul), P["s0"], P["sf"], rough=P["rough"]))

    def refine(self):
        noisy = self.target.noisy_gradient
        for round_ in range(P["rounds"]):
            rows = self.in_doubt(P["r3"] if round_ else P["r2"])
            runs = self.best[rows]
            runs.rival[:] = ANY_RIVAL
            if round_ and noisy: runs.draws[:] = P["draws"]
            self.best[rows] = descend(self.target, self.ball, runs, round(P["refine"] * self.mul), P["s1"] / (1 + round_), P["focus"] if noisy else "mean", rough=P["rough"] and (noisy or not round_))
        return 0.0
