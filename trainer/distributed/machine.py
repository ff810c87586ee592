"""The device, the precision, and a description of both for the record."""

import os
import platform
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from trainer import __version__
from trainer.errors import UsageError, first_line
from trainer.runtime import allocator, console, processes, rank_env
from trainer.runtime.environment import Environment, Hardware
from trainer.settings.groups.model import ComputeSettings

PACKAGES = ("torch", "transformers", "tokenizers", "peft", "trl", "datasets", "bitsandbytes", "flash-attn", "numpy")
GPU_PACKAGES = ("triton", "fla-core")
# What CUDA 13 needs
MIN_CAPABILITY = (7, 5)
MIN_DRIVER = 580


@dataclass(frozen=True)
class Machine:
    devices: list[torch.device]  # Several only where one worker spreads the model.
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def memory(self) -> int:
        """Return this worker's memory. It is the total, not what is free now, so that plans are reproducible."""
        if self.has_gpu:
            return sum(torch.cuda.get_device_properties(device).total_memory for device in self.devices)
        return processes.host_memory() // rank_env.local_world_size()

    def peak_memory(self) -> int:
        if self.has_gpu:
            return sum(map(torch.cuda.max_memory_allocated, self.devices))
        return _peak_host_memory()

    def flush(self) -> None:
        if self.has_gpu:
            torch.cuda.empty_cache()
        allocator.return_freed_memory()


def visible_gpus(settings: ComputeSettings) -> int:
    return 0 if settings.use_cpu else torch.cuda.device_count()


def devices_for(settings: ComputeSettings, spread: bool = False) -> list[torch.device]:
    gpus = visible_gpus(settings)
    local_rank = rank_env.local_rank()
    if not gpus:
        return [torch.device("cpu")]
    if local_rank >= gpus:
        raise UsageError(f"There are more workers on this node than its {gpus} GPU(s). Lower --nproc.")
    if spread:
        return [torch.device("cuda", index) for index in range(gpus)]
    return [torch.device("cuda", local_rank)]


def capability(device: torch.device) -> tuple[int, int]:
    """Return a GPU's compute capability, and refuse one that this build of torch can't use."""
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        raise UsageError(
            f"The GPU can't be used: {first_line(error).split('. ')[0]}. CUDA 13 needs NVIDIA's driver {MIN_DRIVER} "
            "or newer. `tunecrate doctor` checks this machine."
        ) from None
    if (major, minor) < MIN_CAPABILITY and not (torch.version.cuda or "").startswith("12."):
        raise UsageError(
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and this torch needs "
            "7.5 or more: CUDA 13 has dropped the V100 and older GPUs. Use a T4 or newer, or --use_cpu."
        )
    return major, minor


def select(device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read once, at cuBLAS's first use.
    if device.type == "cuda":
        # Micro-batches differ in length, which fragments memory. Expandable segments avoid that.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        capability(device)
        torch.cuda.set_device(device)


def configure(machine: Machine, settings: ComputeSettings) -> None:
    select(machine.device)
    if "OMP_NUM_THREADS" not in os.environ and processes.usable_cores() < torch.get_num_threads():
        torch.set_num_threads(processes.usable_cores())
    torch.use_deterministic_algorithms(settings.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if machine.has_gpu:
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32
        torch.backends.cudnn.allow_tf32 = settings.tf32
    elif not settings.use_cpu and os.environ.get("TUNECRATE_FLAVOR") == "cuda":
        console.notice("No GPU is visible, so this runs on the CPU. With Docker, add --gpus all.")


def no_gpu(need: str) -> UsageError:
    return UsageError(
        f"No GPU is visible, and {need}. With Docker, add --gpus all; in Kubernetes, ask for nvidia.com/gpu. "
        "To run on the CPU, give a small --model, or force it with --use_cpu."
    )


def _peak_host_memory() -> int:
    with suppress(OSError, IndexError):  # getrusage would count the parent's memory at the time of the fork.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def environment(machine: Machine, ranks: int) -> Environment:
    packages = {"tunecrate": __version__, "python": platform.python_version()}
    names = PACKAGES + GPU_PACKAGES if machine.has_gpu else PACKAGES
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    hardware: Hardware = {"cpu": f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})", "ranks": ranks}
    if machine.has_gpu:
        hardware["gpus"] = [torch.cuda.get_device_name(device) for device in machine.devices]
        hardware["cuda"] = torch.version.cuda
    else:
        hardware["threads"] = torch.get_num_threads()
    return {"packages": packages, "image": os.environ.get("TUNECRATE_IMAGE"), "hardware": hardware}


def processor_name() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].split(":")[1].splitlines()[0].strip()
    return platform.machine()
