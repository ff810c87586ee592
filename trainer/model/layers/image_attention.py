"""Attention in which the tokens of an image see all of that image, as in Gemma 3 and 4. Text stays causal.

Queries, keys and values are [tokens, heads, head size].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trainer.model.layers.packed_layout import ImageSplit, Options, PackedLayout


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    split: ImageSplit,
    options: Options,
    attend_causally: Callable[[Tensor, PackedLayout], Tensor],
) -> Tensor:
    text = split.text
    queries = query.index_select(0, text.indices("text, then images", lambda: split.order, query.device))
    of_text, *of_images = queries.split([sum(text.query_lengths), *(tokens for tokens, _ in split.images)])
    outputs = [attend_causally(of_text, text)[..., : value.shape[-1]]]
    for number, (q, (_, path)) in enumerate(zip(of_images, split.images, strict=True)):
        seen = path[-(len(q) + options.window - 1) :] if options.window else path
        keys = text.indices(("image", number, len(seen)), seen.copy, query.device)
        outputs.append(_attend_image(q, key.index_select(0, keys), value.index_select(0, keys), options))
    return torch.cat(outputs).index_select(0, text.indices("in place", split.order.argsort, query.device))


def _attend_image(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """A window hides only what lies too far back."""
    mask = None
    if options.window and len(key) > options.window:
        allowed = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
        mask = allowed.triu_(len(key) - len(query) - options.window + 1)
    groups = query.shape[1] // key.shape[1]
    states = (query, key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))
    q, k, v = (part.transpose(0, 1)[None] for part in states)
    output = functional.scaled_dot_product_attention(q, k, v, mask, options.dropout, scale=options.scale)
    return output[0].transpose(0, 1)
