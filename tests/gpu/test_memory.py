"""What a run asks of a GPU: the plan against the peak, and each block's operations. These count, and time nothing."""

import re

import numpy as np
import pytest
import torch

from benchmarks import gpu_plan, operations, tiny
from tests.support import pairwise
from tests.support.helpers import Run
from trainer.data.batching import prefix_tree
from trainer.memory import plan as plans
from trainer.memory import strategy
from trainer.model.layers import attention, flash
from trainer.model.self_tests.kernel_tests import KernelTester, fully_trained
from trainer.run import reproduce
from trainer.runtime import processes

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]  # A real GPU's libraries add workspaces.
T4 = {"fp16": True}
PLANS = [
    *pairwise.cases(["Llama-3-8B", "Qwen3-0.6B", "Gemma-3-1B"], gpu_plan.COMMANDS, [{}]),
    ("Qwen3-0.6B", "sft", {"micro_batch_tokens": 120}),
    ("Qwen3-0.6B", "lora", {"gradient_checkpointing": True, "lora_dropout": 0.1}),
    ("Qwen3-0.6B", "lora", {"lora_modules_to_save": "embed_tokens,lm_head"}),
    ("Qwen3-0.6B", "lora", T4 | {"shared": 100}),
    ("Qwen3-0.6B", "nf4", {"use_dora": True}),
    ("Qwen3-8B", "lora", {"attn_implementation": "padded"}),
    ("Qwen3-30B-A3B", "nf4", {"tokens": 1024}),
    ("Qwen3-8B", "sft", {"gradient_checkpointing": True}),
    ("Gemma-3-1B", "lora", {"per_device_train_batch_size": 1}),  # Scoring then takes more than training.
    ("Falcon-7B", "lora", {"tokens": 1024}),  # It takes the padded path.
    pytest.param("Qwen3-8B", "sft", gpu_plan.CASES["fsdp"], marks=pytest.mark.slow),
    pytest.param("Qwen3-0.6B", "lora", gpu_plan.CASES["fsdp"], marks=pytest.mark.slow),
]


@pytest.mark.quick_cases(1)
@pytest.mark.ci_cases(8)
@pytest.mark.parametrize(("name", "way", "changes"), PLANS)
def test_the_plan_is_within_a_tenth_of_the_peak_and_hardly_ever_under_it(cards, tmp_path, name, way, changes):
    cards(changes.get("nproc", 1), "7.5" if "fp16" in changes else None)
    command, flags = gpu_plan.COMMANDS[way]
    changes = dict(changes)
    data = gpu_plan.save_rows(tmp_path / "rows.jsonl", changes.pop("tokens", 256), changes.pop("shared", 0))
    model = gpu_plan.save_model(tmp_path / "model", name)
    planned, peak = gpu_plan.planned_and_measured(command, tmp_path / "run", model=model, data=data, **flags | changes)
    assert 0.98 <= planned / peak <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("way", ["nf4", pytest.param("dyntrain", marks=pytest.mark.slow)])
def test_the_plan_holds_with_offloading_and_tiling(tmp_path, monkeypatch, way):
    monkeypatch.setattr(flash, "MOST_QUERIES", 128)  # As in a row of 100,000 tokens, attention takes several calls.
    command, flags = gpu_plan.COMMANDS[way]
    data = gpu_plan.save_rows(tmp_path / "rows.jsonl", 1536)
    model = gpu_plan.save_model(tmp_path / "model", "Qwen3-8B-long")
    flags = flags | gpu_plan.FRUGAL | {"model": model, "data": data}
    planned, peak = gpu_plan.planned_and_measured(command, tmp_path / "run", **flags)
    policy = Run(tmp_path / "run").record["plan"]["tiers"][-1]["policy"]
    assert policy == {"recompute_layers": 4, "offload": True, "tile_tokens": 32}
    assert 0.98 <= planned / peak <= 1.1


@pytest.fixture
def long_row(train, model_of, tmp_path, monkeypatch):
    """Two functions: one leaves only some bytes of the GPU to a run, and one trains on short rows and a long one."""
    monkeypatch.setitem(strategy.MICRO_BATCH_TOKENS, "cuda", strategy.MicroBatchTokens(64, 64))
    rows = [{"input_ids": [6 + (row + at) % 200 for at in range(size)]} for row, size in enumerate((20, 25, 30, 400))]
    flags = {"model": model_of(intermediate_size=2048), "data": tiny.write_rows(tmp_path / "rows.jsonl", rows)}

    def leave(size, share=strategy.USABLE_SHARE):
        capacity = torch.cuda.get_device_properties(0).total_memory
        monkeypatch.setattr(plans, "CUDA_CONTEXT", share * capacity - size)

    return leave, lambda **more: train("lora", **flags | {"lora_r": 2, "max_steps": 2, "nproc": 1} | more)


@pytest.mark.slow
def test_a_resume_and_the_reports_command_tile_as_the_run_began_on_any_gpu(long_row):
    leave, start = long_row
    leave(6e6)
    whole = start()
    stopped = start(stop_at_step=1, exits=75)
    tile_above = whole.record["settings"]["tile_above"]
    assert 64 <= tile_above < 399
    assert "the longest has 399 tokens" in whole.err
    assert "MLPs in tiles of" in whole.err
    command = reproduce.command(whole.record)
    assert f"--tile_above {tile_above}" in " ".join(command).replace("=", " ")
    leave(1e9)
    resumed = stopped.again(exits=0)
    assert resumed.record["plan"]["tiers"][-1]["policy"]["recompute_layers"] == 0
    assert resumed.record["settings"]["tile_above"] == tile_above
    resumed.assert_same_as(whole)


@pytest.mark.slow
def test_a_row_that_cannot_fit_is_refused_with_a_length_that_does(long_row):
    leave, start = long_row
    leave(6e6, share=1)
    refused = start(max_length=400, exits=2)
    assert not (refused.path / "run.json").exists()
    length = int(re.search(r"Give --max_length (\d+)", refused.err)[1])
    assert "may not fit" not in start(max_length=length, max_steps=1).err
    anyway = re.search(r"--max_length 400 --micro_batch_tokens (\d+) tries anyway", refused.err)
    assert "may not fit" in start(max_length=400, micro_batch_tokens=anyway[1], max_steps=1).err


def test_offloading_that_the_host_cannot_hold_is_avoided_or_refused(long_row, monkeypatch):
    leave, start = long_row
    leave(6e6)
    monkeypatch.setattr(processes, "host_memory", lambda: 3_010_000_000)
    plan = start(dry_run=True, json=True).outcome.json
    assert plan["fits"]
    assert not any(tier["policy"]["offload"] for tier in plan["tiers"])
    assert "of host memory" in start(offload_activations=True, exits=2).err


@pytest.mark.slow
@pytest.mark.triton
def test_a_block_takes_few_operations_and_keeps_no_more_over_nf4(tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "TOKENS", 32)
    plain, over_nf4 = (operations.cost(flags, tmp_path) for flags in ({}, {"quantize": "nf4"}))
    assert plain.operations.total() <= 100
    assert over_nf4.operations.total() <= 120
    assert max(plain.pointwise_bytes, over_nf4.pointwise_bytes) <= 45_000
    assert over_nf4.kept_bytes == plain.kept_bytes


@pytest.mark.parametrize(
    ("capability", "dtype", "softcap"),
    [("7.5", torch.float16, None), ("9.0", torch.float32, None), ("9.0", torch.bfloat16, 50.0)],
)
def test_attention_without_flash_keeps_no_scores(cards, capability, dtype, softcap):
    cards(capability=capability)
    tokens = 600
    heads = 4
    size = 8
    sequence = prefix_tree.pack([fully_trained(np.arange(tokens + 1))], share=False)
    shapes = (1, heads, tokens, size), *[(1, 1, tokens, size)] * 2
    states = [part.requires_grad_() for part in KernelTester(torch.device("cuda"), dtype).random(*shapes)]
    layout = attention.PackedLayout(sequence, "sdpa")
    outputs = []
    for _ in range(2):  # The first call also makes the masks, which all layers share.
        before = torch.cuda.memory_allocated()
        outputs.append(attention.attend(torch.nn.Identity(), *states, None, softcap=softcap, packed_layout=layout))
    assert torch.cuda.memory_allocated() - before < heads * tokens**2 * dtype.itemsize / 10


@pytest.mark.slow
def test_a_sampled_token_takes_few_operations_and_seldom_a_wait(simulated, tmp_path):
    cost = operations.sampling_cost(tmp_path, {})
    assert cost.per_block <= 15
    assert cost.waits <= 1 / 16
