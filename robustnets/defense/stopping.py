"""When more members would no longer change an image's answer."""

from torch import Tensor

# A lead must exceed its standard error so many times, and by so many logits more, as a few members can agree by
# luck. The second of each pair fades as members come in. They were set on clean and barely fooled tuning images.
_ERRORS = (2.6, 0.5)
_LOGITS = (0.6, 1.5)


def next_look(seen: int, members: int, least: int) -> int:
    """After how many members to ask again, given that at `least` so many more are worth a call."""
    until = max(2, seen + least, round(1.6 * seen))
    return until if until < 0.75 * members else members


def settled(logits: Tensor, members: int) -> tuple[Tensor, Tensor]:
    """From the first few members' logits (seen, N, classes): each leading class, and whether it will stay so."""
    seen = len(logits)
    mean = logits.mean(0)
    best, leader = mean.max(1, keepdim=True)
    variances = (logits.gather(2, leader.expand(seen, -1, 1)) - logits).var(0)
    spread = variances.lerp(variances.mean(1, keepdim=True), 0.3).sqrt()  # one lead's alone is a poor estimate
    errors, slack = (lasting + fading / (seen - 1) for lasting, fading in (_ERRORS, _LOGITS))
    behind = best - mean > (1 / seen - 1 / members) ** 0.5 * (errors * spread + slack)
    return leader[:, 0], behind.sum(1) == mean.shape[1] - 1
