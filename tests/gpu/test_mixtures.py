"""Mixtures of experts on a GPU: which grouped matmul they get, and what it launches and waits for."""

from dataclasses import replace

import pytest
import torch

from benchmarks import common
from trainer.model import structure
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.layers import compressed, grouped_matmul
from trainer.model.layers.grouped_matmul import Backend
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.self_tests import kernel_choice

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 64, "initializer_range": 0.05, "dtype": "bfloat16"}
RTX_4090 = "8.9"
SLOW = pytest.mark.slow


def chosen_backend(folder, dtype, requested):
    device = torch.device("cuda", 0)
    model = load.load(ModelSource(str(folder)), dtype, device)
    kernels = kernel_choice.choose(model, requested, [device], dtype, strict=False, gather=lambda value: [value])
    (backend,) = {module.backend for module in structure.experts(model).values()}
    assert ("experts" in kernels) == (backend is Backend.TRITON)
    return backend


def step_cost(model, chats, folder, command, **flags):
    """The kernels that a step launches, and its waits inside the blocks, forward and backward."""
    from tests.simulated_gpu.operators import launches, waits

    flags |= {"model": model, "data": chats, "nproc": 1, "max_steps": 2, "global_batch_size": 4}
    learner = common.learner(command, flags, folder, keep_memory=False)
    learner.train_step(1, None, lambda: None)
    learner.runner.model.enable_input_require_grads()  # So that the first block's backward pass has an end.
    marks = []  # The waits so far, at each entry to and exit from a block.

    def mark(*_):
        marks.append(waits.total())

    for block in structure.blocks(learner.runner.model).values():
        block.register_forward_pre_hook(mark)
        block.register_forward_hook(mark)
        block.register_full_backward_pre_hook(mark)
        block.register_full_backward_hook(mark)
    launches.clear()
    learner.train_step(2, None, lambda: None)
    assert marks
    return launches.total(), sum(marks[1::2]) - sum(marks[::2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "quantize"), [("lora", None), ("lora", "nf4"), pytest.param("sft", None, marks=SLOW)]
)
def test_a_step_s_kernels_dont_grow_with_the_experts_and_no_layer_waits(
    cards, simulated, model_of, chats, tmp_path, monkeypatch, command, quantize
):
    cards(capability=RTX_4090)
    monkeypatch.setattr(compressed, "experts_at_once", lambda stack: len(stack) // 2)  # As in Qwen3-30B-A3B.

    def cost(experts):
        model = model_of("qwen3_moe", num_experts=experts, **SIZES)
        return step_cost(model, chats, tmp_path, command, **({"quantize": quantize} if quantize else {}))

    launches, waits = cost(8)
    assert waits == 0
    assert cost(32) == (launches, 0)


@SLOW
def test_torch_s_own_loop_grows_and_waits(cards, simulated, model_of, chats, tmp_path):
    cards(capability=RTX_4090)
    models = [model_of("qwen3_moe", num_experts=experts, **SIZES) for experts in (8, 32)]
    (few, waits), (many, _) = (step_cost(model, chats, tmp_path, "lora", kernels="loss") for model in models)
    assert many > few + 24 * 16
    assert waits > 0


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "requested", "expected"),
    [
        ("7.5", torch.float16, 32, None, Backend.TORCH),
        ("7.5", torch.float16, 32, ["experts"], Backend.TRITON),
        ("7.5", torch.float32, 32, None, Backend.TRITON),
        ("8.0", torch.bfloat16, 32, None, Backend.TRITON),
        ("8.9", torch.bfloat16, 32, [], Backend.TORCH),
        ("9.0", torch.bfloat16, 32, None, Backend.TORCH),
        ("9.0", torch.bfloat16, 32, ["experts"], Backend.TRITON),
        ("9.0", torch.bfloat16, 20, None, Backend.TRITON),
        ("9.0", torch.float16, 32, None, Backend.TRITON),
        ("10.0", torch.bfloat16, 32, None, Backend.TORCH),
        ("12.0", torch.bfloat16, 32, None, Backend.TRITON),
    ],
)
def test_which_grouped_matmul_is_chosen(cards, simulated, model_of, capability, dtype, width, requested, expected):
    cards(capability=capability)
    assert chosen_backend(model_of("qwen3_moe", moe_intermediate_size=width, **SIZES), dtype, requested) is expected


@pytest.mark.parametrize(("requested", "expected"), [(None, Backend.TRITON), ([], Backend.LOOP)])
def test_garbage_for_an_empty_group_fails_the_self_test(cards, simulated, model_of, monkeypatch, requested, expected):
    cards(capability="10.0")
    monkeypatch.setattr(grouped_matmul._ZeroIfUnused, "apply", lambda matrices, _: matrices)
    assert chosen_backend(model_of("qwen3_moe", **SIZES), torch.bfloat16, requested) is expected


@pytest.mark.slow
@pytest.mark.ci_cases(2)
@pytest.mark.parametrize(
    ("command", "family", "way"),
    [
        pytest.param("lora", "Qwen3-MoE", {"quantize": "nf4", "lora_expert_r": 3}, marks=SLOW),
        pytest.param("sft", "gpt-oss", {"gradient_checkpointing": True}, marks=SLOW),
        pytest.param("int8", "Llama 4", {"fused_layers": False}, marks=SLOW),
        ("dyntrain", "Qwen3-MoE", {"quantize": "int8", "reshuffle_steps": 1, "max_instant_params": 0.3}),
    ],
)
def test_a_run_follows_the_cpu_and_resumes_with_its_kernel(train, cards, simulated, base_of, command, family, way):
    cards(capability=RTX_4090)
    flags = {"model": base_of(family), "max_steps": 2, "nproc": 1, "learning_rate": 1e-3} | way
    unbroken = train(command, **flags)
    assert "experts" in unbroken.record["kernels"]
    expected = train(command, use_cpu=True, **flags)
    assert unbroken.losses == pytest.approx(expected.losses, abs=0.02)
    assert unbroken.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.05)

    stopped = train(command, stop_at_step=1, exits=75, **flags)
    cards(capability="9.0")  # A new run would take torch's kernel here.
    resumed = stopped.again(exits=0)
    assert resumed.record["kernels"] == unbroken.record["kernels"]
    resumed.assert_same_as(unbroken)


@pytest.mark.slow
def test_a_kernel_that_skips_empty_groups_gives_way_and_stays_off(train, cards, simulated, model_of, monkeypatch):
    from trainer.model.kernels import grouped

    weight_gradient = grouped.weight_gradient

    def leaving_garbage(rows, grad_output, edges):
        return weight_gradient(rows, grad_output, edges).masked_fill((edges.diff() == 0)[:, None, None], 7.0)

    cards(capability=RTX_4090)
    with monkeypatch.context() as broken:
        broken.setattr(grouped, "weight_gradient", leaving_garbage)
        stopped = train("lora", model=model_of("qwen3_moe", **SIZES), max_steps=2, nproc=1, stop_at_step=1, exits=75)
    assert "fused experts kernel failed its self-test" in stopped.err
    assert "experts" not in stopped.again(exits=0).record["kernels"]


def test_sampling_uses_the_kernel(cards, simulated, model_of, chats, tmp_path):
    from tests.simulated_gpu.operators import launches, waits

    cards(capability=RTX_4090)

    def sampling_cost(experts):
        flags = {"model": model_of("qwen3_moe", num_experts=experts, **SIZES), "data": chats, "nproc": 1}
        learner = common.learner("lora", flags, tmp_path, keep_memory=False)
        launches.clear()
        waits.clear()
        with learner.method.accumulating():
            replace(learner.generator, stop_ids=[]).sample([Prompt([11, 12, 13], (0,))], SamplingParams(3, 1, copies=2))
        return launches.total(), waits.total()

    assert sampling_cost(8) == sampling_cost(32)


def test_eval_uses_the_kernel(train, tunecrate, cards, simulated, model_of, chats):
    from tests.simulated_gpu.operators import launches

    cards(capability=RTX_4090)
    run = train("lora", model=model_of("qwen3_moe", **SIZES), max_steps=1, use_cpu=True)
    expected = tunecrate("eval", run.path, data=chats, json=True, use_cpu=True).json["loss"]
    launches.clear()
    assert tunecrate("eval", run.path, data=chats, json=True).json["loss"] == pytest.approx(expected, abs=0.02)
    assert launches["matmul"] > 2 * 2 * 6  # More than its self-test: twice forward and back, for each of six shapes.
