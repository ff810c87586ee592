"""Each fused kernel compiles for every GPU that the image supports. That takes Triton, and no GPU."""

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from trainer.model.kernels import decode, gate, grouped, launch, loss, norm, rope  # noqa: E402

SHARED_MEMORY_OF_A_T4 = 64 * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "is_gemma"),
    [
        (75, torch.float16, False),
        (80, torch.bfloat16, True),
        (89, torch.bfloat16, False),
        (90, torch.bfloat16, False),
        (100, torch.float32, True),
        (120, torch.bfloat16, False),
    ],
)
def test_kernels_compile_at_a_large_model_s_sizes(monkeypatch, tmp_path, capability, dtype, is_gemma):
    compiled = []

    def compile_only(kernel, _grid, *arguments, num_warps, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        pointers = [index for index, value in enumerate(arguments) if torch.is_tensor(value)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        source = ASTSource(kernel, types, constants, aligned)
        target = GPUTarget("cuda", capability, 32)
        compiled.append(triton.compile(source, target, {"num_warps": num_warps}))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "launch", compile_only)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
    x, wide, heads = (torch.empty(shape, dtype=dtype) for shape in ((2, 5120), (2, 12_288), (2, 32, 128)))
    angles = torch.empty(1, 2, 96 if is_gemma else 128, dtype=dtype)
    norm.forward(x, x[0], 1e-6, zero_centered=is_gemma)
    norm.backward(x, x, x[0], 1e-6, zero_centered=is_gemma, weight_trains=is_gemma)
    gate.forward(wide, wide, gelu=is_gemma)
    gate.backward(wide, wide, wide, gelu=is_gemma)
    rope.rotate(heads, angles, angles, inverse=False)
    rope.rotate(heads, heads[None, :, 0], heads[None, :, 0], False, torch.empty(32, 128), 1e-6)
    states = [torch.empty(2, count, 256 if is_gemma else 128, dtype=dtype) for count in (32, 8, 8)]
    cached = [states[1][:, :, None].repeat(1, 1, 5, 1)] * 6
    sinks = torch.empty(32) if is_gemma else None
    decode.attend(states, cached, torch.zeros(4, 2).long(), sinks, 0.1, 512 * is_gemma, 50.0 * is_gemma)
    loss.cross_entropy(torch.empty(2, 151_936, dtype=dtype), torch.zeros(2).long(), 1.0, 30.0 * is_gemma, 1.0)
    edges = torch.zeros(3, dtype=torch.int32)
    stack = torch.empty(2, 8 if is_gemma else 1536, 5120, dtype=dtype)  # An adapter's factor, or the experts.
    projected = torch.empty(stack.shape[:2], dtype=dtype)
    grouped.matmul(x, stack.mT, edges, projected)
    grouped.weight_gradient(x, projected, edges)

    assert len(compiled) == 10
    for kernel in compiled[-2:]:  # `triton_lacks_tensor_cores` and the choice of tiles rely on this.
        assert ("mma." in kernel.asm["ptx"]) == (capability >= 80 and dtype != torch.float32)
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_OF_A_T4
        assert "atom." not in kernel.asm["ptx"]  # Atomic sums come in any order.
