"""When more members would no longer change an image's answer.

The members that have run are a sample of those that were drawn. An image is settled once its leading class is ahead
of every other by several standard errors of that sample. The constants were set on clean and barely fooled tuning
images. An image's rule never reads another image, so nobody can loosen it by what they send beside it.
"""

import math

import torch
from torch import Tensor

# A confident network's logits saturate. Near a boundary, its members then split between two answers, and each looks
# as sure as on a clear image. So only their number tells: on VGG16, stopping after 2 changed 1% of such labels.
_FEWEST = 4
_LAST_LOOK = 0.85  # of the members; a later one saves little, and is often undone by one outlier among the rest
# So many members are judged by their shares of the answer, which is what the ensemble adds up. Fewer are judged by
# their logits, as confident members all give a share near 1, which hides how much they differ.
_ENOUGH_FOR_SHARES = 8
# A pair is (a, b) in a + b / members so far, as a few members can agree by luck. A lead must exceed:
_LOGIT_ERRORS = 3.1  # so many standard errors,
_LOGIT_SLACK = (0.6, 3.0)  # with so many logits added to the spread;
_SHARE_ERRORS = (2.7, 8.0)  # or so many standard errors,
_SHARE_SLACK = 1.0  # with so many times the square of the leader's share added to the variance.
_POOLING = 0.3  # the weight of all classes' variance in that of one lead, which alone is a poor estimate
_SETTLING = (0.25, 0.08)  # about what share of open images each member settles: in the first round, and later


def next_look(seen: int, members: int, fixed_cost: float) -> int:
    """After how many members to ask again, if a round costs as much as `fixed_cost` more members for each open image.

    A longer round spreads that cost, and runs more members in vain. This length makes the sum of the two least.
    Where rounds cost nothing, 20 members are asked after 4, 6, 8, and so on up to 16.
    """
    step = round(math.sqrt(2 * fixed_cost / _SETTLING[seen > 0]))
    until = max(_FEWEST, seen + max(step, 2, min(seen // 2, members // 10)))
    return until if until <= min(_LAST_LOOK * members, members - step / 2) else members


def settled(logits: Tensor, members: int, vote: bool, doubt: float) -> tuple[Tensor, Tensor]:
    """From the first few members' logits (seen, classes, N): each leading class, and whether it will stay so.

    No lead of under `doubt` logits counts, as rounding could have made it.
    """
    if len(logits) < _ENOUGH_FOR_SHARES:
        return _by_logits(logits, members, doubt)
    if not vote:
        return _by_shares(logits.softmax(1), members, doubt)
    # Votes alone hide how narrowly each was cast, and logits alone that one member can outweigh several.
    votes = torch.zeros_like(logits).scatter_(1, logits.max(1, keepdim=True).indices, 1)
    (leader, sure), (other, also) = _by_shares(votes, members, doubt), _by_logits(logits, members, doubt)
    return leader, sure & also & (leader == other)


def alike_at_first(choices: Tensor) -> Tensor:
    """(N,): how many members choose as the first did before one does not, in (N, members, numbers); 0 if all do."""
    alike = (choices == choices[:, :1]).all(2).cumprod(1).sum(1)
    return alike.where(alike < choices.shape[1], 0)


def speak_for_all(logits: Tensor, alike: Tensor) -> Tensor:
    """(N,): whether the first members (seen, classes, N) stand for the rest, given `alike_at_first` of one choice.

    A choice such as mirroring splits the members into camps, of which a few members' spread says little. Four are of
    one camp one time in eight, and stopping there changed 2% of barely fooling labels. So another camp must have been
    heard; and the members must agree or be many, as one camp's large logits hide the other's dissent.
    """
    heard = alike < len(logits)
    if len(logits) < _ENOUGH_FOR_SHARES:
        votes = logits.max(1).indices
        heard &= (votes == votes[0]).all(0)
    return heard | (alike == 0)


def _by_logits(logits: Tensor, members: int, doubt: float) -> tuple[Tensor, Tensor]:
    seen, (_, leader, leads, variances) = len(logits), _leads(logits)
    slack = _LOGIT_SLACK[0] + _LOGIT_SLACK[1] / (seen - 1)
    spread = variances.lerp(variances.mean(0), _POOLING).sqrt()
    return leader, _ahead_of_all(
        leads, (standard_error(seen, members) * (_LOGIT_ERRORS * spread + slack)).clamp_(min=doubt)
    )


def _by_shares(shares: Tensor, members: int, doubt: float) -> tuple[Tensor, Tensor]:
    seen, (best, leader, leads, variances) = len(shares), _leads(shares)
    errors = _SHARE_ERRORS[0] + _SHARE_ERRORS[1] / seen
    needed = standard_error(seen, members) * (errors**2 * variances + _SHARE_SLACK * best.square()).sqrt()
    needed.clamp_(max=(members - seen) / seen)  # no members could undo more
    return leader, _ahead_of_all(leads, needed.maximum(doubt * best))


def standard_error(seen: int, members: int) -> float:
    """The standard error of a mean of `seen` out of `members`, for a spread of 1."""
    return math.sqrt(1 / seen - 1 / members)


def _ahead_of_all(leads: Tensor, needed: Tensor) -> Tensor:
    return (leads > needed).sum(0) == len(leads) - 1


def _leads(scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The highest mean score and its class, (N,); the mean and variance of its lead over each class, (classes, N)."""
    mean = scores.mean(0)
    best, leader = mean.max(0)
    deviations = scores - mean
    apart = deviations.sub_(deviations.gather(1, leader.expand(len(scores), 1, -1)))
    return best, leader, best - mean, apart.square_().sum(0) / (len(scores) - 1)  # `var` takes ten times as long
