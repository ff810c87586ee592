"""A distribution over the vocabulary, coarsened to some tokens and one more entry for all the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.model.transfer import send

IMPOSSIBLE = -1e9  # Unlike minus infinity, it leaves a gradient where no other token is left.


def log_probs_at(logits: Tensor, ids: Tensor) -> Tensor:
    """[rows, k + 1], for `ids` of [rows, k]. The last column is the probability of all other tokens together."""
    others = logits.scatter(1, ids, IMPOSSIBLE).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, ids), others], 1).log_softmax(1)


def merged(logits: Tensor, ids: Sequence[int]) -> Tensor:
    """The first of these tokens gets the probability of them all."""
    if len(ids) < 2:
        return logits
    index = send(np.array(ids), logits.device)
    together = logits.index_select(1, index).logsumexp(1, keepdim=True)
    return logits.index_fill(1, index, IMPOSSIBLE).index_copy(1, index[:1], together)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


class TopK(NamedTuple):
    k: int
    vocabulary: int  # A head may have more rows than its tokenizer has tokens.

    @property
    def width(self) -> int:
        return 2 * self.k + 1

    def __call__(self, logits: Tensor) -> Tensor:
        """[rows, width]: the likeliest tokens' ids, which fp32 holds exactly, and then `log_probs_at` those."""
        ids = logits[:, : self.vocabulary].topk(self.k).indices
        return torch.cat([ids.float(), log_probs_at(logits, ids)], 1)
