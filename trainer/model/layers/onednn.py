"""Send a CPU's large fp32 matmuls to oneDNN. torch gives them to MKL, which uses AVX-512 only on Intel's processors."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from trainer.distributed import machine

FEWEST_PRODUCTS = 1 << 22  # Below this, oneDNN's longer call costs more than it saves.

# oneDNN and torch each keep the code for the last 1,024 shapes, at 0.6 MB a shape. One pass needs a few dozen.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "96")

_routings: list[torch.library.Library] = []  # At most one.


@cache
def is_faster() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkldnn.is_available() and has_avx512 and "AMD" in machine.processor_name()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is contiguous, or transposed, or from `prepack`. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def prepack(weight: Tensor, rows: int) -> Tensor:
    """A copy in oneDNN's own layout, for inputs of about this many rows. With few rows, that is twice as fast."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


@contextmanager
def matmuls() -> Iterator[None]:
    """Inside, every layer's matmuls are routed, and so are autograd's."""
    if _routings:
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        for name, kernel in {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_in_place}.items():
            library.impl(name, kernel, "CPU")
    _routings.append(library)
    try:
        yield
    finally:
        _routings.pop()._destroy()


def _is_routed(left: Tensor, right: Tensor) -> bool:
    is_fp32 = left.dtype == right.dtype == torch.float32
    return is_fp32 and left.numel() * right.shape[-1] >= FEWEST_PRODUCTS


def _product(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN reads a transposed weight as it is, but copies a transposed input. So it may get the transposed task."""
    if not left.is_contiguous() and left.T.is_contiguous() and right.shape[1] < len(left):
        return linear(right.T, left).T
    weight = right.T
    return linear(left, weight if right.is_contiguous() else weight.contiguous())


# The forms with `out=` are still torch's own.


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _is_routed(left, right):
        return _product(left, right).contiguous()
    return torch.mm(left, right, out=left.new_empty(0))


def _addmm(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_routed(left, right) and beta == alpha == 1:
        return _mm(left, right).add_(total)
    return torch.addmm(total, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))


def _addmm_in_place(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_routed(left, right) and beta == 1:
        return total.add_(_product(left, right), alpha=alpha)
    if _is_routed(left, right) and beta == 0:
        return torch.mul(_product(left, right), alpha, out=total)
    return torch.addmm(total, left, right, beta=beta, alpha=alpha, out=total)
