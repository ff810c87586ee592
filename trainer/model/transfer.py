"""Send a micro-batch's indices to a device."""

import numpy as np
import torch
from torch import Tensor


def send(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy from ordinary memory can make the host wait for the GPU's queued work. One from pinned memory doesn't."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
