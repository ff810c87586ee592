"""Sample each completion's next token. Each has its own random numbers, whatever else is in the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 256  # Tokens of the vocabulary.
BYTES_PER_LOGIT = 16  # In fp32: the logits, their log-softmax, the probabilities and a padded copy.
LEAST_TEMPERATURE = 1e-20  # A lower one overflows, and draws the same.
RESOLUTION = 2.0**48  # Probabilities are summed as integers, which is exact, and deterministic on a GPU.


def uniforms(seed: Sequence[int], count: int) -> np.ndarray:
    # Unlike Generator, RandomState promises the same stream in every numpy release.
    return np.random.RandomState(list(seed)).random_sample(count)


def draw(logits: Tensor, temperature: float, top_p: float, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, by the inverse of the cumulative distribution, and the distribution's entropy."""
    if not temperature:
        largest, tokens = logits.max(-1)
        return tokens, largest * 0  # NaN, if the model's output is.
    log_probs = (logits if temperature == 1 else logits / max(temperature, LEAST_TEMPERATURE)).log_softmax(-1)
    probs = log_probs.exp()
    entropy = -log_probs.clamp_(min=-1e30).mul_(probs).sum(-1)
    if top_p < 1:
        sorted_probs = probs.sort(-1, descending=True).values
        last_kept, _ = _locate(sorted_probs, torch.full_like(uniform, top_p))
        probs = probs * (probs >= sorted_probs.gather(1, last_kept))
    # First a block of the vocabulary and then a token in it, so that no running sum spans the vocabulary.
    vocabulary = probs.shape[1]
    if padding := -vocabulary % BLOCK:
        probs = functional.pad(probs, (0, padding))
    blocks = probs.unflatten(1, (-1, BLOCK))  # [rows, blocks, BLOCK]
    block, uniform = _locate(blocks.sum(-1), uniform)
    block_probs = blocks.gather(1, block[:, :, None].expand(-1, -1, BLOCK)).squeeze(1)
    offset, _ = _locate(block_probs, uniform)
    tokens = (block * BLOCK + offset).squeeze(1).clamp_(max=vocabulary - 1)
    return tokens, entropy


def _locate(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each uniform number falls, and how far into that entry, which is uniform again."""
    sizes = (weights * RESOLUTION).long()
    ends = sizes.cumsum(1)
    total = ends[:, -1:]
    point = torch.minimum((uniform * total).long(), total - 1)
    index = (ends <= point).sum(1, keepdim=True).clamp_(max=sizes.shape[1] - 1)
    size = sizes.gather(1, index)
    start = ends.gather(1, index) - size
    return index, (point - start).double() / size
