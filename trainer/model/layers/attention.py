"""Attention over a packed sequence: each segment attends to its prefix and to itself, and to nothing else.

A segment is the part of one example that no earlier example shares. Unless a comment says otherwise, queries, keys and
values are [tokens, heads, head size].
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

from trainer.model.generation.kv_cache import KeyValueCache
from trainer.model.layers import flash, image_attention, sdpa
from trainer.model.layers.matmul import cast, compute_dtype
from trainer.model.layers.packed_layout import AttentionCall, Options, PackedLayout
from trainer.model.transfer import send
from trainer.runtime.numbers import round_up

NAME = "tunecrate"
HEAD_ALIGNMENT = 8  # The kernels take head sizes that are multiples of 8.
# Keyword arguments that reach an attention function without changing what it computes.
IGNORED_KWARGS = {
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}


class UnsupportedAttentionError(Exception):
    """The model asks for something that packed attention doesn't do."""


# The attention function


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    packed_layout: PackedLayout | KeyValueCache | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], as `AttentionInterface` hands it over, and returns [1, tokens, heads, size]."""
    if packed_layout is None or attention_mask is not None:
        raise UnsupportedAttentionError("its layers don't let the mask be replaced")
    _require_supported(module, kwargs)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    options = Options(scaling, kwargs.get("sliding_window"), softcap, dropout, _chunk_size(module))
    query = _correct_temperature(module, query, packed_layout)
    sinks = s_aux  # transformers' name for each head's sink logit.
    output = attend_tokens(query, key, value, packed_layout, options, sinks, getattr(module, "layer_idx", None))
    return output.unsqueeze(0), None


def attend_tokens(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout | KeyValueCache,
    options: Options,
    sinks: Tensor | None,
    layer: int | None,
) -> Tensor:
    # Autocast doesn't reach the GPU's kernels, and RoPE, DoRA and quantized layers can all hand over fp32.
    dtype = compute_dtype(value)
    query, key, value = (cast(states, dtype) for states in (query, key, value))
    if isinstance(layout, KeyValueCache):
        return layout.attend(query, key, value, options, sinks)

    sizes = (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    call = AttentionCall(*sizes, bool(options.window), options.softcap, sinks is not None)
    layout.distinct_calls.setdefault(call, []).append(layer or layout.layers_seen)
    layout.layers_seen += 1
    if layout.through_cache:
        key, value = layout.through_cache(key, value)

    split = layout.split_at_images(is_sliding=bool(options.window))
    longest = max(layout.key_lengths)
    if options.window or options.chunk:
        options = replace(options, window=_if_below(options.window, longest), chunk=_if_below(options.chunk, longest))
    backend = "sdpa" if flash_obstacle(layout.backend, call, options.dropout) else layout.backend
    has_dense_masks = layout.legacy or (backend == "sdpa" and not query.is_cuda)
    kernel = _attend_with_dense_masks if has_dense_masks else _attend_in_linear_memory

    def attend_causally(queries: Tensor, segments: PackedLayout) -> Tensor:
        return kernel(backend, queries, key, value, sinks, segments, options)

    if split:
        return image_attention.attend(query, key, value, split, options, attend_causally)
    output = attend_causally(query, layout)
    if output.shape[-1] != call.value_size:
        output = output[..., : call.value_size]
    return output


AttentionInterface.register(NAME, attend)


def _require_supported(module: nn.Module, kwargs: dict[str, object]) -> None:
    config = getattr(module, "config", None)
    if "sliding_window" not in kwargs and getattr(config, "sliding_window", None):
        raise UnsupportedAttentionError("it applies its sliding window only through the attention mask")
    for name, value in kwargs.items():
        if value is not None and name != "sliding_window" and name not in IGNORED_KWARGS:
            raise UnsupportedAttentionError(f"its attention takes {name}")


def _if_below(size: int | None, longest: int) -> int | None:
    """A window or a chunk that holds the longest example masks nothing."""
    return size if size and size < longest else None


def _chunk_size(module: Any) -> int | None:
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None) or ()
    if "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size
    return None


def _correct_temperature(module: Any, query: Tensor, layout: PackedLayout | KeyValueCache) -> Tensor:
    """Llama 4 has scaled each query by its index in the packed sequence. Use its position in its example instead."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope or len(query) < module.floor_scale:
        return query
    assert isinstance(layout, PackedLayout)  # It generates through transformers' cache.
    positions = np.stack([layout.sequence.positions, np.arange(len(query))])
    correct, applied = np.log1p((positions + 1) // module.floor_scale) * module.attn_scale + 1
    correction = send(correct / applied, query.device, torch.float32)
    return (query * correction[:, None, None]).to(query.dtype)


def _attend_in_linear_memory(
    backend: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: PackedLayout,
    options: Options,
) -> Tensor:
    options = replace(options, scale=options.scale or query.shape[-1] ** -0.5)  # The default would count the padding.
    query, key, value = (_pad(states, round_up(states.shape[-1], HEAD_ALIGNMENT)) for states in (query, key, value))
    if options.chunk:
        layout = layout.in_chunks(options.chunk)
        options = replace(options, chunk=None)
    kernel = BACKENDS[backend]
    if sinks is not None and backend == "sdpa":
        query, key, value, options = _add_sinks(query, key, value, sinks, options)
        layout = layout.with_sinks
    elif sinks is not None:
        kernel = partial(flash.with_sinks, sinks)
    return kernel(query, layout.with_prefixes(key, dim=0), layout.with_prefixes(value, dim=0), layout, options)


def _attend_with_dense_masks(
    backend: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: PackedLayout,
    options: Options,
) -> Tensor:
    """For the CPU, whose kernel has no other way to mask, and for runs that began this way on a GPU."""
    if sinks is not None:
        query, key, value, options = _add_sinks(query, key, value, sinks, options)
        layout = layout.with_sinks
    needs_mask = backend == "sdpa" or options.chunk or (options.window and layout.has_sinks)
    kernel = sdpa.with_dense_masks if needs_mask else BACKENDS[backend]
    return kernel(query, layout.with_prefixes(key, dim=0), layout.with_prefixes(value, dim=0), layout, options)


def _pad(states: Tensor, size: int) -> Tensor:
    missing = size - states.shape[-1]
    return functional.pad(states, (0, missing)) if missing else states


def _add_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Add one key with a zero value, on which each head's query scores its sink, so that any kernel has sinks.

    The score travels in new dimensions of the query: in two, because one would round it to 16 bits.
    """
    scale = options.scale or query.shape[-1] ** -0.5  # The default would count the new dimensions.
    scores = sinks.float() / scale
    rounded = scores.to(query.dtype)
    remainder = (scores - rounded).to(query.dtype)
    new_dimensions = functional.pad(torch.stack([rounded, remainder], 1), (0, HEAD_ALIGNMENT - 2))
    query = torch.cat([query, new_dimensions.expand(len(query), -1, -1)], -1)
    padding = (0, HEAD_ALIGNMENT, 0, 0, 0, 1)  # The new dimensions, and one more token.
    key = functional.pad(key, padding)
    value = functional.pad(value, padding)
    key[-1, :, -HEAD_ALIGNMENT:] = 1
    return query, key, value, replace(options, scale=scale)


# Back ends


BACKENDS: dict[str, Callable[..., Tensor]] = {
    "flash_attention_2": flash.from_package,
    "varlen": flash.from_torch,
    "sdpa": sdpa.in_linear_memory,
}


def flash_obstacle(backend: str, call: AttentionCall, dropout: float = 0.0) -> str | None:
    """Why a layer of this kind takes SDPA in a model that has the flash back end `backend`, or None."""
    if call.key_size > flash.LARGEST_HEAD:
        return f"flash attention takes head sizes up to {flash.LARGEST_HEAD}, not {call.key_size}"
    if call.value_size > call.key_size:
        return "flash attention takes no values that are wider than the keys"
    uses_package = backend == "flash_attention_2" and not call.sinks
    if call.softcap and not uses_package:
        return "torch's flash attention has no soft-capping"
    if dropout and (call.softcap or not uses_package):
        return "only flash-attn has dropout, and not with soft-capping or sinks"
    return None


def candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The back ends that this machine might run, fastest first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8:
        return ["sdpa"]
    if importlib.util.find_spec("flash_attn"):
        return ["flash_attention_2", "varlen", "sdpa"]
    return ["varlen", "sdpa"]


# Switching a model's `attn_implementation`


def select(model: PreTrainedModel, implementation: str) -> None:
    """Set it for the text model only, and not for any vision or audio tower."""
    text_config = model.config.get_text_config()
    for name in model.config.sub_configs:
        if getattr(model.config, name) is text_config:
            model.set_attn_implementation({name: implementation})
            return
    model.set_attn_implementation(implementation)


def selected(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation


@contextmanager
def using(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    previous = selected(model)
    select(model, implementation)
    try:
        yield
    finally:
        select(model, previous)
