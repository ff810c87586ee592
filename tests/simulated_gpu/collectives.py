"""gloo stands in for NCCL, with NCCL's rule that each rank uses its own card."""

import os
import warnings
from functools import partial
from typing import Any

import torch
from torch import distributed

from tests.simulated_gpu.operators import on_host, register, require, tensors_in

COLLECTIVES = (
    "allreduce_",
    "alltoall_base_",
    "broadcast_",
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
)


def _collective(operator: Any, *args: Any, **kwargs: Any) -> Any:
    cards = {tensor.device.index for tensor in tensors_in(args)}
    require(cards == {int(os.environ["LOCAL_RANK"])}, f"NCCL: {operator} got tensors of the cards {cards}")
    return on_host(operator, *args, **kwargs)


def install() -> None:
    join = distributed.init_process_group
    distributed.init_process_group = lambda backend, **options: join(backend.replace("nccl", "gloo"), **options)
    with warnings.catch_warnings(action="ignore"):  # torch warns that these have a kernel already.
        for name in COLLECTIVES:
            register("c10d", name, partial(_collective, getattr(torch.ops.c10d, name).default))
