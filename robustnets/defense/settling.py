"""When more members could no longer change an image's answer."""

from torch import Tensor

_SURE = 3.0  # standard errors, once the spread is well known
_FEW = 3.0  # what that grows by when it rests on two members
_LEAST_SPREAD = 0.1  # of the logits' own; a few members can agree by luck


def looks(members: int) -> list[int]:
    """After how many members to ask: 2, 4, 8, ..., and all."""
    return [2**power for power in range(1, members.bit_length()) if 2**power < 0.75 * members] + [members]


def settled(logits: Tensor, members: int) -> tuple[Tensor, Tensor]:
    """From the first few members' logits (seen, N, classes): each leading class, and whether it is sure to stay so."""
    seen = len(logits)
    mean = logits.mean(0)
    lead, leader = mean.max(1, keepdim=True)
    gaps = logits.gather(2, leader.expand(seen, -1, 1)) - logits
    # Few members tell little about one gap's spread, so that of all classes is its floor.
    variances = gaps.var(0)
    floor = variances.mean(1, keepdim=True).maximum(_LEAST_SPREAD**2 * mean.var(1, keepdim=True))
    error = (variances.maximum(floor) * (1 / seen - 1 / members)).sqrt()
    return leader[:, 0], (lead - mean > (_SURE + _FEW / (seen - 1)) * error).sum(1) == mean.shape[1] - 1
