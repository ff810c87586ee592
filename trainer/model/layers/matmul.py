"""Matmuls in the precision that a run computes in."""

import torch
from torch import Tensor


def compute_dtype(inputs: Tensor) -> torch.dtype:
    device_type = "cuda" if inputs.is_cuda else inputs.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return inputs.dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes the host microseconds even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def add_matmul(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """total += scale * left @ right. On a GPU, a 16-bit matmul is added to an fp32 total without being rounded."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    elif total.is_cuda and total.dtype == torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=scale, out=total)
    else:
        total.add_(left @ right, alpha=scale)
