"""Attention for one new token of each completion, over the three parts of the key-value cache. It stores the token too.

A program takes one completion and one key head, with the query heads that share it.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from trainer.model.kernels import launch

FEWEST_ROWS = 16  # Of a matmul in Triton.


@triton.jit
def _capped(scores, softcap, CAPPED: tl.constexpr):
    if CAPPED:
        scores = softcap * (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0)  # tanh
    return scores


@triton.jit
def _attend_part(
    query,
    largest,
    total,
    output,
    keys_ptr,
    values_ptr,
    start,
    end,
    scale,
    softcap,
    CAPPED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Add the tokens from `start` to `end` to a running softmax."""
    key_column = tl.arange(0, KEY_COLUMNS)[:, None]
    value_column = tl.arange(0, VALUE_COLUMNS)[None, :]
    for first in tl.range(start, end, TOKENS, num_stages=2):  # A third stage is too much for wide heads in fp32.
        token = first + tl.arange(0, TOKENS)
        is_key = (token[None, :] < end) & (key_column < KEY_SIZE)
        keys = tl.load(keys_ptr + token[None, :] * KEY_SIZE + key_column, is_key, other=0.0)
        scores = _capped(tl.dot(query, keys, input_precision="ieee") * scale, softcap, CAPPED)
        scores = tl.where(token[None, :] < end, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        rescale = tl.exp(largest - new_largest)
        weights = tl.exp(scores - new_largest[:, None])
        is_value = (token[:, None] < end) & (value_column < VALUE_SIZE)
        values = tl.load(values_ptr + token[:, None] * VALUE_SIZE + value_column, is_value, other=0.0)
        output = output * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        largest = new_largest
    return largest, total, output


@triton.jit(do_not_specialize=["slots", "prefix_length", "prompt_capacity", "capacity"])
def _decode(
    query_ptr,
    key_ptr,
    value_ptr,
    out_ptr,
    prefix_keys_ptr,
    prefix_values_ptr,
    prompt_keys_ptr,
    prompt_values_ptr,
    keys_ptr,
    values_ptr,
    state_ptr,
    sinks_ptr,
    query_stride,
    key_stride,
    value_stride,
    slots,
    prefix_length,
    prompt_capacity,
    capacity,
    scale,
    softcap,
    CAPPED: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    slot = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1).to(tl.int64)
    prompt_slot = tl.load(state_ptr + slot)
    prompt_length = tl.load(state_ptr + slots + slot).to(tl.int32)
    length = tl.load(state_ptr + 2 * slots + slot).to(tl.int32)

    member = tl.arange(0, ROWS)
    head = key_head * GROUP + member
    key_column = tl.arange(0, KEY_COLUMNS)
    value_column = tl.arange(0, VALUE_COLUMNS)
    query_offset = slot * query_stride + head[:, None] * KEY_SIZE + key_column[None, :]
    query = tl.load(query_ptr + query_offset, (member[:, None] < GROUP) & (key_column[None, :] < KEY_SIZE), other=0.0)
    key = tl.load(key_ptr + slot * key_stride + key_head * KEY_SIZE + key_column, key_column < KEY_SIZE, other=0.0)
    value_offset = slot * value_stride + key_head * VALUE_SIZE + value_column
    value = tl.load(value_ptr + value_offset, value_column < VALUE_SIZE, other=0.0)
    first_token = (slot * KEY_HEADS + key_head) * capacity
    tl.store(keys_ptr + (first_token + length) * KEY_SIZE + key_column, key, key_column < KEY_SIZE)
    tl.store(values_ptr + (first_token + length) * VALUE_SIZE + value_column, value, value_column < VALUE_SIZE)

    # The new token starts the softmax, so nothing reads what was just stored.
    largest = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale, softcap, CAPPED)
    total = tl.full((ROWS,), 1.0, tl.float32)
    output = tl.zeros((ROWS, VALUE_COLUMNS), tl.float32) + value.to(tl.float32)[None, :]
    hidden = prefix_length + prompt_length + length + 1 - WINDOW if WINDOW else length * 0  # Tokens before the window.
    for part in tl.static_range(3):
        if part == 0:
            part_keys_ptr = prefix_keys_ptr + key_head * prefix_length * KEY_SIZE
            part_values_ptr = prefix_values_ptr + key_head * prefix_length * VALUE_SIZE
            end = prefix_length
        elif part == 1:
            prompt_start = (prompt_slot * KEY_HEADS + key_head) * prompt_capacity
            part_keys_ptr = prompt_keys_ptr + prompt_start * KEY_SIZE
            part_values_ptr = prompt_values_ptr + prompt_start * VALUE_SIZE
            end = prompt_length
        else:
            part_keys_ptr = keys_ptr + first_token * KEY_SIZE
            part_values_ptr = values_ptr + first_token * VALUE_SIZE
            end = length
        largest, total, output = _attend_part(
            query,
            largest,
            total,
            output,
            part_keys_ptr,
            part_values_ptr,
            tl.maximum(hidden, 0),
            end,
            scale,
            softcap,
            CAPPED,
            KEY_SIZE,
            VALUE_SIZE,
            KEY_COLUMNS,
            VALUE_COLUMNS,
            TOKENS,
        )
        hidden -= end

    if sinks_ptr is not None:
        total += tl.exp(tl.load(sinks_ptr + head, member < GROUP, other=0.0).to(tl.float32) - largest)
    out_offset = (slot * KEY_HEADS * GROUP + head[:, None]) * VALUE_SIZE + value_column[None, :]
    is_output = (member[:, None] < GROUP) & (value_column[None, :] < VALUE_SIZE)
    tl.store(out_ptr + out_offset, output / total[:, None], is_output)


def attend(
    states: Sequence[Tensor],
    cached: Sequence[Tensor],
    state: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """`states` is the query, key and value, each [completions, heads, size].

    `cached` is the keys and values of each part, each [slots, key heads, capacity, size] and contiguous. `state` has a
    column for each slot: its prompt's slot, that prompt's length, and its own length.
    """
    query, key, value = (launch.as_rows(tensor.flatten(1)) for tensor in states)
    count, heads, key_size = states[0].shape
    _, key_heads, value_size = states[2].shape
    group = heads // key_heads
    out = query.new_empty(count, heads, value_size)
    columns = {"KEY_COLUMNS": _padded(key_size), "VALUE_COLUMNS": _padded(value_size)}
    tokens = max(FEWEST_ROWS, min(64, 2 * launch.TILE // query.itemsize // max(columns.values())))
    launch.launch(
        _decode,
        (count, key_heads),
        *(query, key, value, out, *cached, state, sinks),
        *(query.stride(0), key.stride(0), value.stride(0)),
        *(state.shape[1], *(keys.shape[2] for keys in cached[::2]), scale, softcap or 0.0),
        CAPPED=bool(softcap),
        WINDOW=window or 0,
        KEY_HEADS=key_heads,
        GROUP=group,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        ROWS=_padded(group),
        TOKENS=tokens,
        num_warps=4,
        **columns,
    )
    return out


def _padded(size: int) -> int:
    return max(FEWEST_ROWS, 1 << (size - 1).bit_length())
