"""One answer from the logits of several members, (members, N, classes)."""

import math

from torch import Tensor
from torch.nn import functional


def log_mean_probability(logits: Tensor) -> Tensor:
    """(N, classes)."""
    return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


def log_vote_shares(logits: Tensor) -> Tensor:
    """(N, classes). Ties go to the higher mean probability, which also lends the vote its gradient."""
    log_mean = log_mean_probability(logits)
    votes = functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
    # The mean adds about a thousandth of a vote, which breaks ties and keeps each logarithm finite.
    shares = (votes + (log_mean.detach().exp() + 1e-3) / 1000).log().log_softmax(1)
    return shares + (log_mean - log_mean.detach())
