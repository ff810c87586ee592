"""Collective operations across a run's workers. With one worker they are no-ops."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from trainer import errors

T = TypeVar("T")
BUCKET_ELEMENTS = 1 << 24
NETWORK_FAILURE = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe|timed out", re.IGNORECASE)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def sum_numbers(self, *numbers: float) -> list[float]:
        """All-reduce numbers on the CPU (gloo), so that the call never waits for a GPU."""
        return self.sum(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else self.sum_numbers(flag)[0] > 0

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its CommandError."""
        if self.size == 1:
            return work()
        outcome: tuple[Any, errors.CommandError | None] = (None, None)
        if self.is_leader:
            try:
                outcome = work(), None
            except errors.CommandError as error:
                outcome = None, error
        value, failure = self.gather(outcome)[0]
        if failure:
            raise failure
        return value

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """All-reduce gradients in fixed buckets. DDP needs a fixed parameter set, and rotation changes it."""
        if self.size == 1:
            return
        bucket: list[Tensor] = []
        elements = 0
        for position, parameter in enumerate(parameters, 1):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            bucket.append(parameter.grad)
            elements += parameter.numel()
            if elements >= BUCKET_ELEMENTS or position == len(parameters):
                flat = self.sum(torch.cat([gradient.flatten() for gradient in bucket]))
                for gradient, summed in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                    gradient.copy_(summed.view(gradient.shape))
                bucket, elements = [], 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if world_size() == 1:
        yield Ranks()
        return
    try:
        # init_process_group blocks in C++, which on the main thread would hold up signal handlers.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(
                distributed.init_process_group, "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            ).result()
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or NETWORK_FAILURE.search(str(error)):
            cause = errors.first_line(error).rpartition("] ")[2].split(". ")[0]
            raise errors.LostPeerError(f"Lost contact with another rank ({cause}). The same command resumes.") from None
        raise
    except (errors.Stopped, errors.UsageError):
        distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()
