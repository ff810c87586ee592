"""Simulated GPUs: "cuda" tensors with real values, on the CPU build of torch.

CUDA's rules for autocast, autograd and devices apply, memory is counted per card, and Triton's interpreter runs the
fused kernels. It can't show speed, races, or the faults of NVIDIA's own kernels.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Read at each use, so that a test can change them and its child processes see the same machine.
CARDS, CAPABILITY, MEMORY, KERNELS = (
    f"TUNECRATE_SIMULATED_{name}" for name in ("CARDS", "CAPABILITY", "GIB", "KERNELS")
)
DEFAULTS = {CARDS: "1", CAPABILITY: "9.0", MEMORY: "80", KERNELS: "interpreted"}


def setting(name: str) -> str:
    return os.environ.get(name, DEFAULTS[name])


def unavailable_reason() -> str | None:
    """Why this machine can't simulate a GPU, if it can't."""
    if sys.platform != "linux" or not metadata.version("torch").endswith("+cpu"):
        return "the simulated GPU needs torch's CPU build for Linux"
    return None if shutil.which("g++") else "the simulated GPU needs g++"


def environment() -> dict[str, str]:
    """Every Python process that starts with these variables has the simulated GPUs."""
    paths = [str(HERE / "startup"), str(HERE.parent.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


def _compiled() -> Path:
    from filelock import FileLock

    spec, source = importlib.util.find_spec("torch"), HERE / "device.cpp"
    assert spec and spec.origin
    torch_folder = Path(spec.origin).resolve().parent
    key = hashlib.sha256(source.read_bytes() + f"{torch_folder} {metadata.version('torch')}".encode()).hexdigest()
    library = Path(sys.prefix, "simulated-gpu", f"{key[:16]}.so")
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial, linked = library.with_suffix(".partial"), torch_folder / "lib"
            flags = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                f"-I{torch_folder}/include",
                f"-L{linked}",
                f"-Wl,-rpath,{linked}",
            ]
            subprocess.run(["g++", source, *flags, "-ltorch_cpu", "-lc10", "-o", partial], check=True)
            partial.rename(library)
    return library


@functools.cache
def native() -> ctypes.CDLL:
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be installed before torch is imported.")
    library = ctypes.CDLL(str(_compiled()))
    library.allocated_bytes.restype = library.peak_bytes.restype = ctypes.c_int64
    library.set_capacity.argtypes = [ctypes.c_int64]
    return library


def is_installed() -> bool:
    return bool(native.cache_info().currsize)


def install() -> None:
    """For this process and those that it starts. The first call on a machine compiles for half a minute."""
    if is_installed():
        return
    os.environ.update(environment())
    native()
    from tests.simulated_gpu import attention, collectives, interpreter, operators, plain_kernels, quantization, runtime

    for part in (operators, attention, quantization, interpreter, plain_kernels, collectives, runtime):
        part.install()
