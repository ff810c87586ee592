"""Attention over a flat row: each segment sees its prefix and itself, and nothing else."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from trainer.data.prefix_tree import FlatRow

NAME = "tunecrate"
# The CPU's kernel skips hidden keys only in blocks of 512, so on short segments half of its work is wasted.
TILE, LONGEST_TILED = 64, 1024
# Keyword arguments that reach an attention function without changing what it computes.
HARMLESS = {
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}


class UnsupportedAttentionError(Exception):
    """The model asks for something that the flat path doesn't do."""


@dataclass(frozen=True)
class Options:
    scale: float | None
    window: int | None
    softcap: float | None
    dropout: float


class Layout:
    """A row's segments. It travels to each layer as a keyword argument, so recomputation sees it too."""

    def __init__(self, row: FlatRow, backend: str) -> None:
        self.row, self.backend = row, backend
        self.query_lengths = [end - start for start, end in pairwise(row.query_edges)]
        self.key_lengths = [end - start for start, end in pairwise(row.key_edges)]
        self.shares = self.query_lengths != self.key_lengths
        self.calls = 0
        self._kept: dict[tuple[Any, ...], Tensor] = {}

    def tensor(self, field: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        if (field, device) not in self._kept:
            self._kept[field, device] = torch.as_tensor(getattr(self.row, field), dtype=dtype).to(device)
        return self._kept[field, device]

    def bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """Causal from the bottom right: the queries are the last of the keys."""
        key = (queries, keys, window, like.device, like.dtype)
        if key not in self._kept:
            behind = torch.arange(keys - queries, keys, device=like.device)[:, None] - torch.arange(
                keys, device=like.device
            )
            hidden = (behind < 0) | (behind >= (window or keys))
            self._kept[key] = like.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)
        return self._kept[key]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    flat_layout: Layout | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], as `AttentionInterface` hands it over, and gives [1, tokens, heads, size]."""
    if flat_layout is None or attention_mask is not None:
        raise UnsupportedAttentionError("its layers don't let the mask be replaced")
    window = _window(module, extra, max(flat_layout.key_lengths))
    if unknown := [name for name, given in extra.items() if given is not None and name not in HARMLESS]:
        raise UnsupportedAttentionError(f"its attention takes {unknown[0]}")
    flat_layout.calls += 1
    # Under autocast, RoPE leaves queries and keys in fp32 while values are in 16 bits.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if flat_layout.shares:
        keys = flat_layout.tensor("keys", key.device, torch.int64)
        key, value = key.index_select(0, keys), value.index_select(0, keys)
    output = BACKENDS[flat_layout.backend](query, key, value, flat_layout, Options(scaling, window, softcap, dropout))
    return output.unsqueeze(0), None


def _window(module: nn.Module, extra: dict[str, Any], longest: int) -> int | None:
    if "sliding_window" not in extra and getattr(getattr(module, "config", None), "sliding_window", None):
        raise UnsupportedAttentionError("its sliding window is known only to its mask")
    window = extra.pop("sliding_window", None)
    return window if window and window < longest else None


def _tiles(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each segment; on a CPU, a short one in runs of queries, each with only the keys up to its end."""
    segments = query.split(layout.query_lengths), key.split(layout.key_lengths), value.split(layout.key_lengths)
    for q, k, v in zip(*segments, strict=True):
        if query.device.type != "cpu" or len(q) < 2 * TILE or len(k) > LONGEST_TILED:
            yield q, k, v
            continue
        end = len(k) - len(q)
        for run in q.chunk(round(len(q) / TILE)):
            end += len(run)
            yield run, k[:end], v[:end]


def _per_segment(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    outputs = []
    for tile in _tiles(query, key, value, layout):
        q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in tile)
        queries, keys = q.shape[2], k.shape[2]
        plain = queries == keys and keys <= (options.window or keys) and not options.softcap
        bias = None if plain else layout.bias(queries, keys, options.window, q)
        if options.softcap:
            output = _capped(q, k, v, bias, options)
        else:
            grouped = q.shape[1] != k.shape[1]
            if grouped and q.is_cuda and bias is not None:  # The kernel that takes a mask doesn't group heads.
                k, v, grouped = *(states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v)), False
            output = functional.scaled_dot_product_attention(
                q, k, v, bias, options.dropout, is_causal=plain, scale=options.scale, enable_gqa=grouped
            )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _capped(q: Tensor, k: Tensor, v: Tensor, bias: Any, options: Options) -> Tensor:
    assert options.softcap
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    scores = q @ k.transpose(2, 3) * (options.scale or q.shape[-1] ** -0.5)
    scores = torch.tanh(scores / options.softcap) * options.softcap + bias
    return functional.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), options.dropout) @ v


def _edges(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = (layout.tensor(field, device, torch.int32) for field in ("query_edges", "key_edges"))
    return queries, keys, max(layout.query_lengths), max(layout.key_lengths)


def _flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    if options.softcap and options.dropout:  # The kernel takes either, but not both.
        return _per_segment(query, key, value, layout, options)
    return flash_attn_varlen_func(
        query,
        key,
        value,
        *_edges(layout, query.device),
        dropout_p=options.dropout,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def _varlen(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap or options.dropout:  # The kernel has neither.
        return _per_segment(query, key, value, layout, options)
    window = (options.window - 1 if options.window else -1, 0)
    grouped = query.shape[1] != key.shape[1]
    output = varlen_attn(
        query, key, value, *_edges(layout, query.device), scale=options.scale, window_size=window, enable_gqa=grouped
    )
    assert isinstance(output, Tensor)
    return output


BACKENDS = {"flash_attention_2": _flash, "varlen": _varlen, "sdpa": _per_segment}
AttentionInterface.register(NAME, attend)


def candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The back ends that this machine might run, fastest first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8:
        return ["sdpa"]
    return ["flash_attention_2"] * bool(importlib.util.find_spec("flash_attn")) + ["varlen", "sdpa"]


def select(model: Any, implementation: str) -> None:
    text = model.config.get_text_config()
    parts = [name for name in model.config.sub_configs if getattr(model.config, name) is text]
    model.set_attn_implementation({parts[0]: implementation} if parts else implementation)


def selected(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


@contextmanager
def using(model: Any, implementation: str) -> Iterator[None]:
    before = selected(model)
    select(model, implementation)
    try:
        yield
    finally:
        select(model, before)
