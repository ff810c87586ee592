"""Packed attention on a GPU: its values, which kernel each kind of layer gets, and its memory."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainer.data.batching import prefix_tree
from trainer.model.layers import attention, flash, sdpa
from trainer.model.layers.packed_layout import PackedLayout
from trainer.model.self_tests.kernel_tests import fully_trained

pytestmark = pytest.mark.gpu

# A long row among short ones, and prefixes that end before, at and after the window of 8.
ROWS = [
    np.r_[:shared, 1000 * length : 1001 * length] for shared, length in [(0, 3), (30, 41), (21, 7), (8, 9), (5, 14)]
]
KINDS = {
    "plain": {},
    "window": {"window": 8},
    "sinks": {"sinks": True},
    "window and sinks": {"window": 8, "sinks": True},
    "capped window": {"window": 8, "softcap": 2.0},
    "chunks": {"chunk": 12},
    "odd head": {"size": 20, "window": 8},
    "large head": {"size": 512},
}


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def kernel_calls(simulated):
    from tests.simulated_gpu.attention import calls

    calls.clear()
    return calls


def states_for(sequence, size, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(sequence.ids), heads, size) for heads in (4, 2, 2, 4)]
    *states, upstream = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return [*states, torch.linspace(-1, 3, 4)], upstream


def packed(layout, query, key, value, logits, window=None, sinks=False, softcap=None, chunk=None):
    config = SimpleNamespace(layer_types=["chunked_attention"], attention_chunk_size=chunk)
    output, _ = attention.attend(
        SimpleNamespace(config=config, layer_idx=0),
        *(states.transpose(0, 1)[None] for states in (query, key, value)),
        attention_mask=None,
        softcap=softcap,
        packed_layout=layout,
        s_aux=logits if sinks else None,
        sliding_window=window,
    )
    return output[0]


def eager(sequence, query, key, value, logits, window=None, sinks=False, softcap=None, chunk=None):
    """From the definition, with one mask over all tokens."""
    visible = torch.zeros(len(query), len(query), dtype=torch.bool)
    for path in np.split(sequence.keys, sequence.key_edges[1:-1]):
        for position, token in enumerate(path):
            first = position - position % chunk if chunk else max(0, position + 1 - (window or len(path)))
            visible[token, path[first : position + 1]] = True
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / query.shape[-1] ** 0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    sink_scores = (logits if sinks else torch.full((4,), -torch.inf))[:, None, None].expand(-1, len(query), 1)
    weights = torch.cat([scores.masked_fill(~visible, -torch.inf), sink_scores], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], value.repeat_interleave(2, 1))


def results(function, layout, states, upstream, **kind):
    inputs = [part.detach().to(upstream.device).requires_grad_() for part in states]
    output = function(layout, *inputs, **kind)
    gradients = torch.autograd.grad(output, inputs[: 4 if kind.get("sinks") else 3], upstream)
    return [result.detach().cpu().float() for result in (output, *gradients)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("backend", "legacy"), [("sdpa", False), ("varlen", False), ("flash_attention_2", False), ("sdpa", True)]
)
def test_values_and_gradients_are_eager_attentions(monkeypatch, simulated, deterministic, backend, legacy, kind):
    from tests.simulated_gpu import attention as kernels
    from tests.simulated_gpu.operators import waits

    monkeypatch.setitem(sys.modules, "flash_attn", kernels)
    monkeypatch.setattr(sdpa, "WINDOW_TILE", 16)
    monkeypatch.setattr(sdpa, "CAPPED_TILE", 16)
    monkeypatch.setattr(flash, "MOST_QUERIES", 32)
    options = dict(KINDS[kind])
    dtype, tolerance = (torch.float32, 2e-5) if backend == "sdpa" else (torch.float16, 1e-2)
    sequence = prefix_tree.pack(list(map(fully_trained, ROWS)), share=True)
    states, upstream = states_for(sequence, options.pop("size", 16), dtype)
    layout = PackedLayout(sequence, backend, legacy=legacy)

    inputs = [part.cuda().requires_grad_() for part in states]
    on_gpu = upstream.cuda()
    waits.clear()
    packed(layout, *inputs, **options).backward(on_gpu)
    assert not waits

    actual = results(packed, layout, states, on_gpu, **options)
    expected = results(eager, sequence, [part.float() for part in states], upstream.float(), **options)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert all(map(torch.equal, actual, results(packed, layout, states, on_gpu, **options)))


@pytest.mark.parametrize("kind", ["plain", "window", "window and sinks", "capped window", "chunks"])
@pytest.mark.parametrize("backend", ["sdpa", "varlen"])
def test_memory_grows_linearly_with_a_row_and_its_shared_prefix(monkeypatch, cards, simulated, backend, kind):
    cards(capability="7.5" if backend == "sdpa" else None)
    monkeypatch.setattr(sdpa, "WINDOW_TILE", 64)
    monkeypatch.setattr(sdpa, "CAPPED_TILE", 64)

    def peak(length):
        rows = [np.arange(length), np.r_[: length // 2, 5000 : 5000 + length // 2]]
        sequence = prefix_tree.pack(list(map(fully_trained, rows)), share=True)
        states, upstream = states_for(sequence, 8, torch.float16)
        options = KINDS[kind] | ({"chunk": 96} if kind == "chunks" else {})
        torch.cuda.reset_peak_memory_stats()
        results(packed, PackedLayout(sequence, backend), states, upstream.cuda(), **options)
        return torch.cuda.max_memory_allocated()

    peak(16)  # What an earlier backward pass left is freed by the next.
    least, short, long = map(peak, (16, 256, 1024))
    assert long - least < 4.5 * (short - least)


@pytest.mark.parametrize(("legacy", "expected"), [(False, 3), (True, 1)])
def test_a_long_segment_gets_its_own_call(monkeypatch, kernel_calls, legacy, expected):
    monkeypatch.setattr(flash, "FEWEST_SCORES", 100)
    sequence = prefix_tree.pack(list(map(fully_trained, ROWS)), share=True)
    states, upstream = states_for(sequence, 16, torch.float16)
    results(packed, PackedLayout(sequence, "varlen", legacy=legacy), states, upstream.cuda())
    assert kernel_calls == {("varlen", 16): expected}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flash_calls", "sdpa_sizes"), [("Gemma 4", {256: 2}, {512}), ("gpt-oss", {64: 2}, set())]
)
def test_only_layers_that_flash_refuses_attend_per_example(
    train, base_of, monkeypatch, kernel_calls, family, flash_calls, sdpa_sizes
):
    from trainer.model.runner import ModelRunner

    summed_loss = ModelRunner.summed_loss
    counted = []

    def counting(runner, examples):
        kernel_calls.clear()
        loss = summed_loss(runner, examples)
        counted.append((len(examples), dict(kernel_calls)))
        return loss

    monkeypatch.setattr(ModelRunner, "summed_loss", counting)
    run = train("lora", model=base_of(family), max_steps=1, nproc=1)
    assert run.record["attention"] == "varlen"
    assert ("falls back to sdpa in layers 1, 3: flash attention takes head sizes" in run.err) == bool(sdpa_sizes)
    examples, made = max(counted, key=lambda entry: entry[0])
    assert examples > 2
    assert {size: count for (kernel, size), count in made.items() if kernel == "varlen"} == flash_calls
    assert {size for kernel, size in made if kernel == "sdpa"} == sdpa_sizes


@pytest.mark.slow
def test_a_run_of_version_1_keeps_one_back_end_for_all_layers(train, base_of, kernel_calls):
    run = train("lora", model=base_of("Gemma 4"), max_steps=1, nproc=1, legacy="first_attention")
    assert run.record["attention"] == "sdpa"
    assert kernel_calls["sdpa", 256]
