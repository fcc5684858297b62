"""The labels of some images, from as few of their members as settle them."""

import torch
from torch import Tensor

from robustnets.defense.calls import Fixed, Group, all_rows
from robustnets.defense.combining import log_vote_shares
from robustnets.defense.precision import typical_lead
from robustnets.defense.stopping import alike_at_first, next_look, settled, speak_for_all, standard_error

_GAUGES = 3  # members whose rounding errors stand for all; most of an image's error is common to its members
_ERRORS = 5.0  # after that, a lead within so many standard errors of their mean is still in doubt,
_LEAST_LEFT = 0.1  # and so is this share of the first doubt, as so few members may err alike by luck
_ROWS_IN_BF16 = 4  # times as many rows are worth a round: each takes under half the time, and a round takes longer


def settled_labels(part: Group | Fixed, members: int, vote: bool) -> Tensor:
    """Members run in rounds, each on the images that are still open."""
    worth, doubt = float(part.work.worth_a_call), 0.0
    if isinstance(part, Group) and part.rounding:
        worth, doubt = _ROWS_IN_BF16 * worth, part.rounding.doubt
    rows, seen, logits = all_rows(part), 0, None
    labels, waits = torch.empty_like(rows), list(map(alike_at_first, part.choices()))
    while True:
        until = next_look(seen, members, worth / len(rows))
        more = part.logits(range(seen, until), rows).mT  # with the images last, the rule is several times faster
        logits, seen = more.contiguous() if logits is None else torch.cat([logits, more]), until
        if seen == members:
            break
        labels[rows], sure = settled(logits, members, vote, doubt)
        for alike in waits:
            sure &= speak_for_all(logits, alike[rows])
        if not len(unsure := (~sure).nonzero()[:, 0]):
            return labels
        rows, logits = rows[unsure], logits.gather(2, unsure.expand(*logits.shape[:2], -1))
    if doubt and isinstance(part, Group):
        return labels.index_copy_(0, rows, _checked(part, rows, logits, vote, doubt))
    return labels.index_copy_(0, rows, _leaders(logits, vote))


def _checked(group: Group, rows: Tensor, logits: Tensor, vote: bool, doubt: float) -> Tensor:
    """The labels that float32 gives, from all members' rounded logits (members, classes, rows).

    Where a lead is in doubt, a few members run again to show what rounding did to this image. The others do only if
    the lead is still in doubt with that error taken off.
    """
    members = len(logits)
    labels, close = _in_doubt(logits, vote, doubt)
    if len(close) and members > 2 * _GAUGES:
        errors = logits[:_GAUGES, :, close] - group.exact_logits(range(_GAUGES), rows[close]).mT
        common = errors.mean(0)
        own = typical_lead(errors - common) * (_GAUGES / (_GAUGES - 1)) ** 0.5
        left = _ERRORS * own * (1 if vote else standard_error(_GAUGES, members))  # votes do not average their errors
        labels[close], still = _in_doubt(logits[:, :, close] - common, vote, left.clamp(min=_LEAST_LEFT * doubt))
        close = close[still]
    if len(close):
        labels[close] = _leaders(group.exact_logits(range(members), rows[close]).mT, vote)
    return labels


def _in_doubt(logits: Tensor, vote: bool, doubt: float | Tensor) -> tuple[Tensor, Tensor]:
    """The leading classes; and the places of those that would not lead if each member erred against them by `doubt`."""
    leaders = _leaders(logits, vote)
    leading = torch.zeros_like(logits[0], dtype=torch.bool).scatter_(0, leaders[None], True)
    shares = (logits - leading * doubt).softmax(1).sum(0)
    if vote:
        near = logits >= logits.amax(1, keepdim=True) - doubt
        votes = (near & ~(leading & (near.sum(1, keepdim=True) > 1))).sum(0)  # the leader's fewest, the others' most
        shares.masked_fill_(votes < votes.amax(0), -1)
    best, still = shares.max(0)
    return leaders, ((still != leaders) | best.isnan()).nonzero()[:, 0]


def _leaders(logits: Tensor, vote: bool) -> Tensor:
    return log_vote_shares(logits.mT).argmax(1) if vote else logits.softmax(1).sum(0).argmax(0)
