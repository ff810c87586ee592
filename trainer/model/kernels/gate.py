"""The gated activation of an MLP: activation(gate) * up."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.model.kernels import launch
from trainer.runtime.numbers import ceil_div

WIDEST_TILE = 512  # MLP widths are multiples of a small power of two, so a narrow tile wastes few lanes.


@triton.jit
def _activation(x, GELU: tl.constexpr):
    """Return the activation and its derivative. SiLU and GELU's tanh form are both x * sigmoid(inner)."""
    if GELU:
        inner = x * (1.5957691216 + 0.0713548163 * x * x)  # 2 * sqrt(2 / pi) * (x + 0.044715 * x**3)
        inner_derivative = 1.5957691216 + 0.2140644489 * x * x
    else:
        inner = x
        inner_derivative = 1.0
    sigmoid = tl.sigmoid(inner)
    return x * sigmoid, sigmoid + x * sigmoid * (1.0 - sigmoid) * inner_derivative


@triton.jit(do_not_specialize=["rows"])
def _gate_forward(
    gate_ptr,
    up_ptr,
    out_ptr,
    rows,
    gate_stride,
    up_stride,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    value, _ = _activation(tl.load(gate_ptr + row * gate_stride + column, mask).to(tl.float32), GELU)
    up = tl.load(up_ptr + row * up_stride + column, mask).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, value * up, mask)


@triton.jit(do_not_specialize=["rows"])
def _gate_backward(
    gate_ptr,
    up_ptr,
    grad_output_ptr,
    grad_gate_ptr,
    grad_up_ptr,
    rows,
    gate_stride,
    up_stride,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offset = row * WIDTH + column
    mask = (row < rows) & (column < WIDTH)
    value, derivative = _activation(tl.load(gate_ptr + row * gate_stride + column, mask).to(tl.float32), GELU)
    up = tl.load(up_ptr + row * up_stride + column, mask).to(tl.float32)
    grad_output = tl.load(grad_output_ptr + offset, mask).to(tl.float32)
    tl.store(grad_gate_ptr + offset, grad_output * up * derivative, mask)
    tl.store(grad_up_ptr + offset, grad_output * value, mask)


def _launch(kernel: triton.JITFunction, gate: Tensor, up: Tensor, contiguous: tuple[Tensor, ...], gelu: bool) -> None:
    """`gate` and `up` may be the halves of one matrix. The kernel's other tensors are `contiguous`."""
    gate = launch.as_rows(gate)
    up = launch.as_rows(up)
    rows, width = gate.shape
    tile = launch.tile(width, WIDEST_TILE)
    grid = (ceil_div(rows, tile["ROWS"]), ceil_div(width, tile["COLUMNS"]))
    arguments = (gate, up, *contiguous, rows, gate.stride(0), up.stride(0))
    launch.launch(kernel, grid, *arguments, WIDTH=width, GELU=gelu, **tile)


def forward(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(_gate_forward, gate, up, (out,), gelu)
    return out


def backward(grad_output: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    grad_gate = gate.new_empty(gate.shape)
    grad_up = up.new_empty(up.shape)
    _launch(_gate_backward, gate, up, (grad_output.contiguous(), grad_gate, grad_up), gelu)
    return grad_gate, grad_up
