"""Whole runs under activation policies: which bits they keep, and how much memory they save."""

import gc
import os
import random
from functools import partial

import pytest
import torch

from benchmarks import common, forked, gpu_plan, tiny
from benchmarks.servers import free_port
from tests.support.helpers import Run, words
from trainer.memory.plan import MemoryPlan
from trainer.model.activations import offload
from trainer.model.activations.policy import ActivationPolicy

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 64, "initializer_range": 0.05, "dtype": "bfloat16"}
SHORT = {"max_steps": 2, "global_batch_size": 3, "micro_batch_tokens": 120, "learning_rate": 1e-3, "nproc": 1}
NF4 = {"quantize": "nf4"}
ROTATING = {"reshuffle_steps": 1, "max_instant_params": 0.06, "quantize": "int8"}
SAMPLING = {"num_generations": 4, "max_completion_length": 6}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def use_policy(monkeypatch):
    return lambda policy_for: monkeypatch.setattr(MemoryPlan, "policy_for", lambda _, tokens: policy_for(tokens))


@pytest.fixture
def restored(monkeypatch):
    """The tensors that came back from the host. Small pieces make each of them take several."""
    shapes = []
    restore = offload._Offloaded.restore
    monkeypatch.setattr(offload, "PIECE_BYTES", 1000)
    monkeypatch.setattr(offload._Offloaded, "restore", lambda self: shapes.append(self.shape) or restore(self))
    return shapes


@pytest.mark.slow
@pytest.mark.ci_cases(3)
@pytest.mark.parametrize(
    ("command", "rows", "flags"),
    [
        ("lora", tiny.chats, NF4 | {"lora_dropout": 0.1}),
        slow("dyntrain", tiny.chats, ROTATING),
        slow("sft", tiny.chats, {"device_map": "auto"}),
        slow("dpo", tiny.pairs, {}),
        slow("kto", tiny.labelled, {}),
        slow("grpo", tiny.prompts, SAMPLING),
    ],
)
def test_offloading_and_recomputing_by_micro_batch_change_no_bit(
    train, cards, model_of, tmp_path, use_policy, restored, command, rows, flags
):
    cards(2 if "device_map" in flags else 1)
    flags = SHORT | flags | {"model": model_of("qwen3", **WIDE), "data": tiny.write_rows(tmp_path / "a.jsonl", rows(8))}
    if command == "grpo":
        (tmp_path / "rewards.py").write_text("def first_id(completion_ids): return [ids[0] for ids in completion_ids]")
        flags["reward"] = f"{tmp_path / 'rewards.py'}:first_id"
    use_policy(lambda _: ActivationPolicy(recompute_layers=0))
    plain = train(command, **flags)
    assert any(plain.series("grad_norm"))
    use_policy(lambda tokens: ActivationPolicy(recompute_layers=1 + tokens % 2, offload=True))
    train(command, **flags).assert_same_as(plain)
    assert restored


@pytest.mark.slow
@pytest.mark.ci_cases(2)
@pytest.mark.parametrize(
    ("command", "architecture", "flags"),
    [
        ("lora", "qwen3", NF4),
        slow("lora", "gemma2", NF4 | {"use_dora": True, "fused_layers": False}),
        slow("lora", "qwen3_moe", NF4 | {"lora_target_modules": "all-linear"}),
        slow("int8", "phi3", {}),
        slow("sft", "llama", {"device_map": "auto"}),
        slow("dyntrain", "llama", ROTATING),
    ],
)
def test_a_tiled_run_follows_the_untiled_one_and_resumes_exactly_under_another_policy(
    train, cards, model_of, use_policy, command, architecture, flags
):
    cards(2 if "device_map" in flags else 1)
    flags = SHORT | flags | {"model": model_of(architecture, **WIDE), "val_set_size": 2, "eval_steps": 0}
    untiled = train(command, **flags)
    use_policy(lambda _: ActivationPolicy(recompute_layers=2, offload=True, tile_tokens=32))
    tiled = train(command, **flags)
    for metric in ("loss", "eval_loss", "grad_norm"):
        assert tiled.series(metric) == pytest.approx(untiled.series(metric), rel=0.01)
    stopped = train(command, stop_at_step=1, exits=75, **flags)
    use_policy(lambda _: ActivationPolicy(recompute_layers=0, tile_tokens=32))
    stopped.again().assert_same_as(tiled)


def set_rank_policy(recompute_layers_by_rank):
    layers = recompute_layers_by_rank[int(os.environ["RANK"])]
    MemoryPlan.policy_for = lambda *_: ActivationPolicy(layers, offload=True, tile_tokens=32)


@pytest.mark.ci_cases(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {}),
        ("lora", {"elastic": True}),
        ("sft", {"fsdp": True}),
        ("lora", {"fsdp": True, "fsdp_transformer_layer_cls_to_wrap": "LlamaMLP,LlamaAttention"}),
        ("sft", {"fsdp": True, "fsdp_transformer_layer_cls_to_wrap": "Linear"}),
    ],
)
def test_two_ranks_may_have_different_policies(train, cards, model_of, chats, tmp_path, command, flags):
    cards(2)
    usual = SHORT | {"model": model_of(**WIDE), "data": chats, "warmup_ratio": 0}
    runs = []
    for layers in ((0, 0), (2, 0)):
        runs.append(Run(tmp_path / f"ranks-{layers[0]}"))
        argv = words(command, output_dir=runs[-1].path, **usual | flags | {"nproc": 2})
        forked.run_ranks(argv, tmp_path / "log", free_port(), prepare=partial(set_rank_policy, layers))
    runs[1].assert_same_as(runs[0])
    assert runs[1].series("grad_norm") == pytest.approx(train(command, **usual).series("grad_norm"), rel=0.02)


@pytest.mark.slow
def test_offloading_and_tiling_save_what_they_should(simulated, tmp_path, use_policy):
    tokens = 512
    layers = 3
    sizes = gpu_plan.MODELS["Qwen3-8B"][1] | {"vocab_size": 320, "intermediate_size": 1536}
    model = tiny.save_model(tmp_path / "model", "qwen3", dtype="bfloat16", num_hidden_layers=layers, **sizes)
    ids = random.Random(0).choices(range(6, 256), k=tokens + 1)
    data = tiny.write_rows(tmp_path / "row.jsonl", [{"input_ids": ids, "labels": ids}])
    flags = NF4 | {"model": model, "data": data, "lora_r": 2, "global_batch_size": 1, "max_steps": 9, "nproc": 1}
    learner = common.learner("lora", flags, tmp_path, keep_memory=False)

    def step_memory(**options):
        use_policy(lambda _: ActivationPolicy(layers, **options))
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        learner.train_step(1, None, lambda: None)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    step_memory()  # This makes the optimizer's state.
    recomputed = step_memory()
    offloaded = step_memory(offload=True)
    tiled = step_memory(offload=True, tile_tokens=32)
    stream = tokens * sizes["hidden_size"] * 2
    inner = tokens * sizes["intermediate_size"] * 2
    assert recomputed - offloaded == pytest.approx((layers - 1) * stream, rel=0.02)
    assert offloaded - tiled > 3 * inner


def test_the_host_pool_reuses_its_buffers_and_never_waits(simulated, restored):
    from tests.simulated_gpu.operators import waits

    pool = offload.HostPool()
    x = torch.randn(30, 20).cuda().requires_grad_()
    waits.clear()
    for _ in range(3):
        with pool.offloading(x.shape):
            y = x.sin()
        y.sum().backward()
    assert not waits
    assert len(restored) == 3
    assert sum(buffer.nbytes for buffer in pool._free[x.device]) == offload.host_bytes(x.nbytes) == 3000
    torch.testing.assert_close(x.grad, 3 * x.detach().cos())
