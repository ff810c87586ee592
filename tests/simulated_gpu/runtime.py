"""What `torch.cuda` says about the simulated cards."""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from tests import simulated_gpu
from tests.simulated_gpu.operators import capability, require, waits

native = simulated_gpu.native()


def _count() -> int:
    cards, visible = int(simulated_gpu.setting(simulated_gpu.CARDS)), os.environ.get("CUDA_VISIBLE_DEVICES")
    return cards if visible is None else min(cards, len(visible.split(",")) if visible else 0)


def _capacity() -> int:
    return int(float(simulated_gpu.setting(simulated_gpu.MEMORY)) * 2**30)


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.get_card() if index is None or index < 0 else index


def _set_device(device: Any) -> None:
    require(_index(device) < _count(), "CUDA error: invalid device ordinal")
    native.set_card(_index(device))
    native.set_capacity(_capacity())


@contextlib.contextmanager
def _using(device: Any) -> Iterator[None]:
    previous = native.get_card()
    _set_device(device)
    try:
        yield
    finally:
        native.set_card(previous)


def _properties(_device: Any = None) -> SimpleNamespace:
    major, minor = capability()
    h100 = {"multi_processor_count": 132, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    return SimpleNamespace(
        name=f"Simulated sm_{major}{minor}", major=major, minor=minor, total_memory=_capacity(), **h100
    )


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Event:
    __init__ = record = wait = synchronize = _nothing


class Stream(contextlib.nullcontext):
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, device: Any = None, **_: Any) -> None:
        super().__init__(self)
        self.device = torch.device("cuda", _index(device))

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def _bytes_of(storage: Any, size: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (size,), (1,))


def install() -> None:
    import torch._dynamo  # It asks the real torch.cuda for its classes.

    def allocated(device: Any = None) -> int:
        return native.allocated_bytes(_index(device))

    vars(torch.cuda).update(
        dict.fromkeys(("init", "_lazy_init", "empty_cache", "manual_seed", "manual_seed_all"), _nothing),
        _initialized=True,
        is_initialized=lambda: True,
        is_available=lambda: _count() > 0,
        device_count=_count,
        current_device=native.get_card,
        set_device=_set_device,
        device=_using,
        get_device_properties=_properties,
        get_device_name=lambda device=None: _properties().name,
        get_device_capability=lambda device=None: capability(),
        is_bf16_supported=lambda including_emulation=True: including_emulation or capability() >= (8, 0),
        # Random numbers come from the CPU's generator.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        memory_allocated=allocated,
        memory_reserved=allocated,
        max_memory_allocated=lambda device=None: native.peak_bytes(_index(device)),
        reset_peak_memory_stats=lambda device=None: native.reset_peak(_index(device)),
        mem_get_info=lambda device=None: (_capacity() - allocated(device), _capacity()),
        synchronize=lambda device=None: waits.update(["synchronize"]),
        is_current_stream_capturing=lambda: False,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda stream: contextlib.nullcontext(),
    )
    resize_on_cpu = torch.UntypedStorage.resize_

    def resize(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize_on_cpu(storage, size)
        torch.ops.simulated_gpu.resize_storage(_bytes_of(storage, 0), size)
        return storage

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.clone = lambda storage: _bytes_of(storage, storage.nbytes()).clone().untyped_storage()
