"""Attention back ends, fused kernels and quantized layers, each against its reference."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from trainer.distributed.machine import Machine
from trainer.doctor.check import CheckFailedError, CheckResult, run_check
from trainer.model import head
from trainer.model.layers import attention, delta_rule
from trainer.model.self_tests import kernel_choice
from trainer.model.self_tests.kernel_tests import KernelTester

ATTENTION_CALLS = (
    attention.AttentionCall(8, 2, 128, 128),  # Llama's and Qwen's heads.
    attention.AttentionCall(2, 1, 256, 256, windowed=True),  # Gemma 3's.
    attention.AttentionCall(2, 1, 128, 128, softcap=50.0),  # Gemma 2's.
    attention.AttentionCall(8, 1, 64, 64, windowed=True, sinks=True),  # gpt-oss's.
    attention.AttentionCall(2, 1, 512, 512),  # Those of Gemma 4's global layers.
)
# Of random normal weights, nf4 loses 9% and int8 about 1%.
QUANTIZATION_TOLERANCE = {"nf4": 0.2, "int8": 0.05}
WIDTH = 256
REPORT_IT = "Report this table as a bug."


def _on_each_device(machine: Machine, self_test: Callable[[KernelTester], str | None], passed: str) -> str:
    for device in machine.devices:
        if failure := self_test(KernelTester(device, machine.dtype)):
            raise CheckFailedError(f"{device}: {failure}" if len(machine.devices) > 1 else failure)
    return passed


def attention_backends(machine: Machine) -> Iterator[CheckResult]:
    def self_test(backend: str, tests: KernelTester) -> str | None:
        return next(filter(None, (tests.attention(backend, call) for call in ATTENTION_CALLS)), None)

    for backend in attention.candidates(machine.device, machine.dtype):
        fix = f"A run skips it for the next back end, and is slower. {REPORT_IT}"
        if backend == "flash_attention_2":
            fix += " flash-attn must be built for this GPU (FLASH_ATTN_CUDA_ARCHS) and this torch."
        work = partial(_on_each_device, machine, partial(self_test, backend), "agrees with the reference, and repeats")
        yield run_check(f"attention: {backend}", work, fix)


def fused_kernels(machine: Machine) -> Iterator[CheckResult]:
    if not machine.has_gpu:
        return
    dtype = machine.dtype
    uses: list[kernel_choice.KernelCall] = [
        ("norm", (1024, False, dtype, dtype, False)),
        ("norm", (1152, True, torch.float32, torch.float32, True)),
        ("gate", (3072, "SiLUActivation")),
        ("gate", (1000, "GELUTanh")),
        ("rope", (8, 128, 128, dtype)),
        ("loss", (20_000, head.LogitRule(softcap=30.0), True)),
        ("delta", (16, 32, 128, 128)),
        ("experts", (512, 384, True, True)),
        ("experts", (512, 8, False, True)),  # An adapter's two factors.
        ("experts", (8, 384, False, True)),
        ("decode", (attention.AttentionCall(16, 8, 128, 128, windowed=True),)),
    ]

    def self_test(kernel: str, tests: KernelTester) -> str | None:
        return kernel_choice.first_mismatch(kernel, uses, [tests.device], dtype)

    fix = (
        "A run uses the eager layer, and is slower. Triton needs a C compiler, Python's headers, the driver's libcuda "
        f"on LD_LIBRARY_PATH and a writable TRITON_CACHE_DIR. If it has those: {REPORT_IT}"
    )
    installed = [kernel for kernel in kernel_choice.KERNELS if kernel != "delta" or delta_rule.has_kernels()]
    for kernel in installed:
        work = partial(_on_each_device, machine, partial(self_test, kernel), "agrees with the reference, and repeats")
        yield run_check(f"kernel: {kernel}", work, fix)


def quantization(machine: Machine) -> Iterator[CheckResult]:
    fix = "`python -m bitsandbytes` says more. Until it works, train without {}."
    for kind, tolerance in QUANTIZATION_TOLERANCE.items():
        work = partial(
            _on_each_device, machine, partial(_quantized_layer, kind), f"within {tolerance:.0%} of the reference"
        )
        yield run_check(f"quantization: {kind}", work, fix.format(f"--quantize {kind}"))
    work = partial(_on_each_device, machine, _adamw_8bit, "follows AdamW")
    yield run_check("quantization: adamw_8bit", work, fix.format("--optim adamw_8bit"))


def _quantized_layer(kind: str, tests: KernelTester) -> str | None:
    import bitsandbytes

    x, weight = tests.random((19, WIDTH), (WIDTH, WIDTH))
    if kind == "nf4":
        layer = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, False, tests.dtype, quant_type="nf4")
    else:
        layer = bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False, threshold=6.0)
    layer.requires_grad_(False).weight.data = weight.to("cpu", copy=True)
    layer.to(tests.device)  # Moving is what quantizes it.

    def reference(inputs: Tensor) -> Tensor:
        return inputs @ weight.T

    return tests.mismatch(layer, reference, [x.requires_grad_()], QUANTIZATION_TOLERANCE[kind])


def _adamw_8bit(tests: KernelTester) -> str | None:
    from bitsandbytes.optim import AdamW8bit

    gradients = tests.random(*[(WIDTH, WIDTH)] * 3)

    def trained_with(optimizer_class: Callable[..., torch.optim.Optimizer]) -> Tensor:
        weight = nn.Parameter(torch.zeros(WIDTH, WIDTH, device=tests.device))
        optimizer = optimizer_class([weight], lr=1e-3)
        for gradient in gradients:
            weight.grad = gradient.to(torch.float32, copy=True)
            optimizer.step()
        return weight.detach()

    quantized = trained_with(AdamW8bit)
    reference = trained_with(torch.optim.AdamW)
    error = float((quantized - reference).norm() / reference.norm())
    return None if error <= 0.1 else f"its updates are {error:.0%} off AdamW's"
