"""Rotary position embedding, in the layout that pairs each element of a head's first half with one of its second."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.model.kernels import launch
from trainer.runtime.numbers import ceil_div


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x_ptr,
    cos_ptr,
    sin_ptr,
    out_ptr,
    scales_ptr,
    epsilon,
    rows,
    token_stride,
    head_stride,
    direction,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row is one head of one token. Its first 2 * HALF elements rotate, and any others pass through."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    source = x_ptr + token * token_stride + row % HEADS * head_stride + column
    target = out_ptr + row * HEAD_SIZE + column
    mask = (row < rows) & (column < HALF)
    cos = tl.load(cos_ptr + token * 2 * HALF + column, mask).to(tl.float32)
    sin = tl.load(sin_ptr + token * 2 * HALF + column, mask).to(tl.float32) * direction
    first = tl.load(source, mask).to(tl.float32)
    second = tl.load(source + HALF, mask).to(tl.float32)
    if scales_ptr is not None:  # RMSNorm first. The whole head rotates.
        squares = tl.where(mask, first * first + second * second, 0.0)
        inv_rms = tl.rsqrt(tl.sum(squares, 1)[:, None] / HEAD_SIZE + epsilon)
        scales = scales_ptr + row % HEADS * HEAD_SIZE + column
        first *= inv_rms * tl.load(scales, mask)
        second *= inv_rms * tl.load(scales + HALF, mask)
    tl.store(target, first * cos - second * sin, mask)
    tl.store(target + HALF, second * cos + first * sin, mask)
    for start in tl.static_range(2 * HALF, HEAD_SIZE, COLUMNS):
        passing = (row < rows) & (start + column < HEAD_SIZE)
        tl.store(target + start, tl.load(source + start, passing), passing)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, inverse: bool, scales: Tensor | None = None, epsilon: float = 0.0
) -> Tensor:
    """`x` is [tokens, heads, size]. `cos` and `sin` have a row per token, with two equal halves.

    With `scales`, which is [heads, size] in fp32, each head is normalized first.
    """
    tokens, heads, size = x.shape
    half = cos.shape[-1] // 2
    if x.stride(2) != 1:
        x = x.contiguous()
    out = x.new_empty(x.shape)
    tile = launch.tile(half)
    tile["ROWS"] //= 2  # A program holds both halves.
    grid = (ceil_div(tokens * heads, tile["ROWS"]),)
    direction = -1.0 if inverse else 1.0
    tensors = (x, cos.contiguous(), sin.contiguous(), out, scales)
    arguments = (*tensors, epsilon, tokens * heads, x.stride(0), x.stride(1), direction)
    launch.launch(_rotate, grid, *arguments, HEADS=heads, HEAD_SIZE=size, HALF=half, **tile)
    return out
