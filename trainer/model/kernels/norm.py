"""RMSNorm. The backward pass needs only the input: each program holds whole rows, and recomputes their RMS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.model.kernels import launch
from trainer.runtime.numbers import ceil_div

TILES_PER_WEIGHT_SUM = 16  # A program adds up this many tiles' share of the weight's gradient.


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    x_ptr,
    weight_ptr,
    out_ptr,
    rows,
    epsilon,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offset = row * WIDTH + column
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + offset, mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    if ZERO_CENTERED:
        weight += 1.0
    else:  # Llama rounds before it applies the weight, and Gemma only after.
        normed = normed.to(x_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + offset, normed * weight, mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    grad_output_ptr,
    x_ptr,
    weight_ptr,
    grad_x_ptr,
    grad_weight_ptr,
    rows,
    epsilon,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    WEIGHT_TRAINS: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(weight_ptr + column, column < WIDTH, other=0.0).to(tl.float32)
    if ZERO_CENTERED:
        weight += 1.0
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        offset = row * WIDTH + column
        mask = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + offset, mask, other=0.0).to(tl.float32)
        grad_output = tl.load(grad_output_ptr + offset, mask, other=0.0).to(tl.float32)
        inv_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
        normed = x * inv_rms
        grad_normed = grad_output * weight
        projection = tl.sum(grad_normed * normed, 1)[:, None] / WIDTH
        tl.store(grad_x_ptr + offset, (grad_normed - normed * projection) * inv_rms, mask)
        if WEIGHT_TRAINS:
            grad_weight += tl.where(mask, grad_output * normed, 0.0)
    if WEIGHT_TRAINS:
        tl.store(grad_weight_ptr + program * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH)


def forward(x: Tensor, weight: Tensor, epsilon: float, zero_centered: bool) -> Tensor:
    width = len(weight)
    tile = launch.tile(width)
    dtype = x.dtype if zero_centered else torch.promote_types(x.dtype, weight.dtype)
    out = x.new_empty(x.shape, dtype=dtype)
    rows = x.numel() // width
    grid = (ceil_div(rows, tile["ROWS"]),)
    arguments = (x.contiguous(), weight, out, rows, epsilon)
    launch.launch(_norm_forward, grid, *arguments, WIDTH=width, ZERO_CENTERED=zero_centered, **tile)
    return out


def backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, epsilon: float, zero_centered: bool, weight_trains: bool
) -> tuple[Tensor, Tensor | None]:
    width = len(weight)
    tile = launch.tile(width)
    tiles = TILES_PER_WEIGHT_SUM if weight_trains else 1
    rows = x.numel() // width
    programs = ceil_div(rows, tile["ROWS"] * tiles)
    grad_x = x.new_empty(x.shape)
    partial_sums = x.new_empty(programs, width, dtype=torch.float32) if weight_trains else None
    arguments = (grad_output.contiguous(), x.contiguous(), weight, grad_x, partial_sums, rows, epsilon)
    constants = {"WIDTH": width, "ZERO_CENTERED": zero_centered, "WEIGHT_TRAINS": weight_trains, "TILES": tiles}
    launch.launch(_norm_backward, (programs,), *arguments, **constants, **tile)
    grad_weight = None if partial_sums is None else partial_sums.sum(0)
    return grad_x, grad_weight
