"""Choose a kernel's tile size, and launch it."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

TILE = 4096  # Elements that one program handles at a time.


def tile(width: int, widest: int | None = None) -> dict[str, int]:
    """A tile's rows and columns, for rows of `width` elements. It covers whole rows, unless they exceed `widest`."""
    columns = 1 << (min(width, widest or width) - 1).bit_length()
    rows = max(1, TILE // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(32, rows * columns // 512)}


def as_rows(tensor: Tensor) -> Tensor:
    """Reshape to 2-D with a contiguous last dimension. A slice of a wider matrix stays a view."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    """Launch a kernel on its first argument's device. Triton would use the current one, wherever the tensors are."""
    device = arguments[0].get_device()
    with nullcontext() if device == torch.cuda.current_device() else torch.cuda.device(device):
        kernel[grid](*arguments, **constants)
