"""Each fused kernel against transformers' own layer, in float64 on the CPU."""

import pytest
import torch
from torch.nn import functional
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from trainer.model import head
from trainer.model.layers import compressed, pointwise
from trainer.model.layers.grouped_matmul import Backend, Groups
from trainer.model.layers.packed_layout import AttentionCall
from trainer.model.self_tests.kernel_tests import KernelTester

pytestmark = [pytest.mark.gpu, pytest.mark.triton, pytest.mark.filterwarnings("ignore:overflow encountered in exp")]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def assert_agree(fused, reference, shapes, dtype):
    """Values and gradients, each within a few roundings of its own largest element; and twice the same bits."""
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def results(function, device, kind):
        inputs = [value.to(device, kind).requires_grad_() for value in values]
        output = function(*inputs)
        upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).to(dtype)
        gradients = torch.autograd.grad(output, inputs, upstream.to(output))
        return [result.detach().to("cpu", torch.float64) for result in (output, *gradients)]

    actual = results(fused, "cuda", dtype)
    for result, expected in zip(actual, results(reference, "cpu", torch.float64), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=TOLERANCE[dtype] * expected.abs().max().item())
    assert all(map(torch.equal, actual, results(fused, "cuda", dtype)))


@each_dtype
@pytest.mark.parametrize(
    ("layer", "shape"), [(LlamaRMSNorm, (1, 3, 5000)), (LlamaRMSNorm, (1, 35, 4, 24)), (GemmaRMSNorm, (1, 67, 1000))]
)
def test_norm(layer, shape, dtype):
    assert_agree(
        lambda x, weight: pointwise.rms_norm(x, weight, 1e-6, layer is GemmaRMSNorm, fused=True),
        lambda x, weight: torch.func.functional_call(layer(shape[-1], 1e-6), {"weight": weight}, x),
        [shape, shape[-1:]],
        dtype,
    )


@each_dtype
@pytest.mark.parametrize(
    ("name", "activation"),
    [("SiLUActivation", functional.silu), ("GELUTanh", lambda x: functional.gelu(x, approximate="tanh"))],
)
def test_gate_on_the_halves_of_one_matrix(name, activation, dtype):
    assert_agree(
        lambda joined: pointwise.gated(*(joined * 4).chunk(2, -1), name, fused=True),
        lambda joined: activation(joined[..., :700] * 4) * joined[..., 700:] * 4,
        [(1, 11, 1400)],
        dtype,
    )


@each_dtype
@pytest.mark.parametrize(("size", "rotated"), [(128, 128), (96, 72), (80, 8)])
def test_rope_on_a_slice_of_the_projection(size, rotated, dtype):
    angles = (torch.arange(13.0)[None, :, None] * torch.linspace(0.01, 1, rotated // 2)).repeat(1, 1, 2)
    cos = angles.cos().to(dtype)
    sin = angles.sin().to(dtype)
    assert_agree(
        lambda x: pointwise.rotated(x[0, :, :3], cos.cuda(), sin.cuda(), fused=True)[None],
        lambda x: apply_rotary_pos_emb(x[:, :, :3], x[:, :, :3], cos.double(), sin.double(), unsqueeze_dim=2)[0],
        [(1, 13, 5, size)],
        dtype,
    )


@each_dtype
@pytest.mark.parametrize(("vocabulary", "scale", "softcap"), [(9001, 0.25, None), (300, 0.5, 3.0)])
def test_loss(vocabulary, scale, softcap, dtype):
    targets = torch.tensor([0, vocabulary - 1, 8192 % vocabulary, 17, 17])

    def reference(hidden, weight, bias):
        logits = functional.linear(hidden, weight, bias) * scale
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        return functional.cross_entropy(logits, targets, reduction="sum")

    def fused(hidden, weight, bias):
        layer = torch.nn.Linear(16, vocabulary, device="meta")
        del layer.weight, layer.bias  # As parameters, the tensors would be cut off from their graph.
        layer.weight = weight
        layer.bias = bias
        return head.summed_loss(layer, head.LogitRule(scale, softcap), hidden, targets.cuda(), fused=True)

    assert_agree(fused, reference, [(5, 16), (vocabulary, 16), (vocabulary,)], dtype)


@pytest.mark.quick_cases(4)
@each_dtype
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs", "transpose"),
    [
        ([0, 131, 0, 0, 1, 128, 45, 0], 70, 137, True),
        ([128, 0, 129], 133, 8, False),
        ([3, 70], 5, 40, False),
        # More groups than the kernel searches at once.
        pytest.param([0] * 127 + [2, 0, 3], 16, 16, True, marks=pytest.mark.slow),
    ],
)
def test_grouped_matmul(sizes, inputs, outputs, transpose, dtype):
    groups = Groups(torch.tensor(sizes).cumsum(0).to("cuda", torch.int32), Backend.TRITON)

    def oriented(stack):
        return stack.mT if transpose else stack

    assert_agree(
        lambda rows, stack: groups.matmul(rows, oriented(stack)),
        lambda rows, stack: torch.cat(list(map(torch.mm, rows.split(sizes), oriented(stack)))),
        [(sum(sizes), inputs), (len(sizes), outputs, inputs) if transpose else (len(sizes), inputs, outputs)],
        dtype,
    )


@pytest.mark.parametrize(("quantize", "transpose"), [("nf4", True), ("int8", False)])
def test_grouped_matmul_over_a_stack_in_pieces(monkeypatch, quantize, transpose):
    sizes = [140, 3, 0, 0, 17]
    master = torch.randn(5, 24, 40, generator=torch.Generator().manual_seed(1))
    monkeypatch.setattr(compressed, "DEQUANTIZED_AT_ONCE", 2 * master[0].numel())
    stack = compressed.QuantizedStack(master, quantize, torch.float16, "cuda")
    assert len(stack.pieces) == 3
    matrices = torch.cat([piece.decompress(torch.float16) for piece in stack.pieces]).cpu().double()
    matrices = matrices.mT if transpose else matrices
    groups = Groups(torch.tensor(sizes).cumsum(0).to("cuda", torch.int32), Backend.TRITON)
    assert_agree(
        lambda rows: groups.quantized_matmul(rows, stack, transpose),
        lambda rows: torch.cat(list(map(torch.mm, rows.split(sizes), matrices))),
        [(sum(sizes), matrices.shape[1])],
        torch.float16,
    )


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
def test_a_group_s_overflow_stays_in_that_group():
    rows = torch.ones(6, 24, dtype=torch.float16)
    rows[:2] = torch.inf
    rows = rows.cuda().requires_grad_()
    stack = torch.ones(3, 24, 24, dtype=torch.float16, device="cuda", requires_grad=True)
    output = Groups(torch.tensor([2, 2, 6], dtype=torch.int32, device="cuda"), Backend.TRITON).matmul(rows, stack)
    output.backward(output.detach())
    assert (output[2:] == 24).all()
    assert (stack.grad[1] == 0).all()
    assert (stack.grad[2] == 4 * 24).all()


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (AttentionCall(6, 2, 24, 16), torch.bfloat16),
        (AttentionCall(2, 1, 16, 16, windowed=True, softcap=2.0, sinks=True), torch.float32),
    ],
)
def test_decoding_equals_the_eager_attention(call, dtype):
    assert KernelTester(torch.device("cuda", 0), dtype).decode(call) is None
