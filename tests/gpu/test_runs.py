"""Whole runs on the GPU path, against the same runs on a CPU, which other tests hold to a plain loop."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from benchmarks import common, forked
from benchmarks.servers import free_port
from tests.support.helpers import Run, words
from trainer.model.layers import attention

pytestmark = pytest.mark.gpu
ALL_KERNELS = ["norm", "gate", "rope", "loss"]
WIDE = {"hidden_size": 64, "initializer_range": 0.05, "dtype": "bfloat16"}
T4 = {"fp16": True}
DORA = {"use_dora": True}
NF4 = {"quantize": "nf4"}
SPREAD = {"device_map": "auto"}
SAVED = {"lora_modules_to_save": "input_layernorm,lm_head"}
ADDED = {"chat_template": "chatml"}  # The tiny tokenizer lacks its two tokens.
DDP = {"nproc": 2}
FSDP = {"nproc": 2, "fsdp": True}
ROTATING = {"reshuffle_steps": 2, "max_instant_params": 0.06}

# Commands, precisions, adapter kinds and layouts: every two of them that can go together meet at least once.
WAYS = [
    ("sft", "llama", {}),
    ("sft", "qwen2", T4 | ADDED | SPREAD | {"optim": "adamw_8bit"}),
    ("sft", "gemma3_text", ADDED | FSDP),
    ("sft", "phi3", T4 | DDP),
    ("lora", "qwen3", {"gradient_checkpointing": True}),
    ("lora", "gemma2", T4 | DORA | SAVED),
    ("lora", "qwen3", NF4 | DORA | SAVED | SPREAD),
    ("lora", "mistral", NF4 | T4 | ADDED | DDP),
    ("lora", "gemma3_text", NF4 | ADDED | {"lora_target_modules": "q_proj,v_proj"}),
    ("lora", "llama", NF4 | DORA | {"fused_layers": False}),
    ("lora", "qwen3", T4 | DORA | SAVED | ADDED | FSDP),
    ("lora", "llama", FSDP),
    ("lora", "gpt2", {}),
    ("lora", "mixtral", SPREAD),
    ("lora", "deepseek_v3", {}),
    ("int8", "gemma", DORA | SAVED | DDP),
    ("int8", "phi3", T4 | ADDED | SPREAD),
    ("int8", "qwen3", {}),
    ("dyntrain", "llama", ROTATING | {"quantize": "int8"} | ADDED | DDP),
    ("dyntrain", "qwen3", ROTATING | NF4 | T4 | SPREAD | {"optim": "adamw_8bit"}),
    ("dyntrain", "gemma3_text", ROTATING | {"train_non_linear_layers": True}),
]


# Between them: both 16-bit types, an fp32 residual stream, two GPUs, and every kernel's variants.
INTERPRETED = {0, 1, 5, 8}


def case(number, way):
    name = "-".join([*way[:2], *(name for name in way[2] if name not in ROTATING)])
    marks = []
    if number in INTERPRETED:
        marks.append(pytest.mark.triton)
    if "nproc" in way[2] or (number % 2 == 0 and number not in INTERPRETED):
        marks.append(pytest.mark.slow)
    return pytest.param(*way, id=name, marks=marks)


@pytest.fixture
def start(train, tmp_path):
    """Like `train`, with a process for each rank where there are two."""

    def run(command, name, exits=0, **flags):
        if flags["nproc"] == 1:
            return train(command, exits=exits, output_dir=tmp_path / name, **flags)
        forked.run_ranks(words(command, output_dir=tmp_path / name, **flags), tmp_path / "log", free_port(), exits)
        return Run(tmp_path / name)

    return run


@pytest.mark.quick_cases(1)
@pytest.mark.ci_cases(8)
@pytest.mark.parametrize(("command", "architecture", "way"), [case(*numbered) for numbered in enumerate(WAYS)])
def test_a_run_follows_the_cpu_resumes_exactly_and_is_scored(
    start, tunecrate, cards, model_of, chats, command, architecture, way
):
    is_spread = "device_map" in way
    cards(2 if is_spread else way.get("nproc", 1), "7.5" if way.get("fp16") else None)
    flags = {"model": model_of(architecture, **WIDE), "data": chats, "val_set_size": 2, "nproc": 1, "max_steps": 3}
    flags |= {"global_batch_size": 3, "micro_batch_tokens": 120, "learning_rate": 1e-3, "eval_steps": 0} | way
    flags["warmup_ratio"] = 0
    on_cpu = {"use_cpu": True, "nproc": 1, "fp16": None, "fsdp": None, "device_map": None}
    expected = start(command, "cpu", **flags | on_cpu)
    unbroken = start(command, "unbroken", **flags)

    record = unbroken.record
    dtype = torch.float16 if way.get("fp16") else torch.bfloat16
    assert len(record["hardware"]["gpus"]) == (torch.cuda.device_count() if is_spread else 1)
    assert record["attention"] == attention.candidates(torch.device("cuda"), dtype)[0]
    if architecture not in ("gpt2", "mixtral", "deepseek_v3") and way.get("fused_layers", True):
        assert record["kernels"] == ALL_KERNELS
    norms = unbroken.series("grad_norm")
    alike = norms.index(None) if None in norms else len(norms)  # fp16 skips a step whose gradient overflows.
    assert any(norms)
    assert norms[:alike] == pytest.approx(expected.series("grad_norm")[:alike], rel=0.05)
    losses, wanted = (run.losses + run.series("eval_loss") for run in (unbroken, expected))
    assert losses[: alike + 1] == pytest.approx(wanted[: alike + 1], abs=0.02)

    start(command, "stopped", exits=75, stop_at_step=1, **flags)
    start(command, "stopped", **flags).assert_same_as(unbroken)
    scored = tunecrate("eval", model=unbroken.path, json=True, fp16=way.get("fp16")).json
    assert scored["loss"] == pytest.approx(unbroken.series("eval_loss")[-1], abs=0.03)


@pytest.mark.parametrize("command", ["sft", "lora", "int8", "dyntrain"])
def test_a_spread_model_has_blocks_on_both_gpus_and_an_untied_head(cards, model_of, chats, tmp_path, command):
    cards(2)
    flags = {"model": model_of(num_hidden_layers=4, **WIDE), "data": chats, "max_steps": 8} | SPREAD
    learner = common.learner(command, flags, tmp_path, keep_memory=False)
    blocks = learner.runner.model.model.layers
    assert [block.input_layernorm.weight.device.index for block in (blocks[0], blocks[-1])] == [0, 1]
    assert learner.runner.forward_path.backend != "padded"
    assert learner.train_step(1, None, lambda: None)["grad_norm"] > 0


def test_an_attempt_on_the_cpu_does_not_keep_the_run_in_fp32(train):
    run = train("lora", max_steps=3, nproc=1, stop_at_step=1, exits=75).again(use_cpu=True, stop_at_step=2, exits=75)
    first, on_cpu, last = run.again(use_cpu=None).record["starts"]
    assert (on_cpu["attention"], last["attention"], last["kernels"]) == ("sdpa", first["attention"], ALL_KERNELS)


@pytest.mark.parametrize(
    "flags", [{"attn_implementation": "varlen", "bf16": False}, {"kernels": "norm", "fused_layers": False}]
)
def test_a_dry_run_refuses_what_the_run_would(train, flags):
    assert "can't take effect" in train("lora", dry_run=True, exits=2, **flags).err


@pytest.mark.slow
def test_a_replay_on_the_gpu_gives_the_same_bits(train, tunecrate):
    run = train("lora", kernels="norm,loss", max_steps=1, nproc=1)
    assert tunecrate("verify", run.path, replay=True, json=True).json["ok"]


@pytest.mark.slow
def test_dropout_and_recomputation_change_no_bit(train, model_of):
    flags = {"model": model_of(attention_dropout=0.1, **WIDE), "lora_dropout": 0.1, "max_steps": 2, "nproc": 1}
    plain = train("lora", **flags)
    recomputed = train("lora", gradient_checkpointing=True, **flags)
    assert plain.sha == recomputed.sha != train("lora", **flags | {"lora_dropout": 0}).sha


@pytest.mark.slow
def test_a_model_learns_a_reply_and_generates_it(train, tunecrate, model_of, tmp_path):
    data = tmp_path / "one.jsonl"
    data.write_text(json.dumps({"prompt": "red", "completion": "old maps"}))
    model = model_of("qwen3", **WIDE | {"initializer_range": 0.3})
    run = train("lora", model=model, data=data, max_steps=15, nproc=1, eval_prompt="red", eval_steps=0, **NF4)
    assert run.series("generation") == ["old maps"]
    assert tunecrate("eval", model=run.path, prompt="red", json=True).json == {"answer": "old maps", "stopped": True}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mamba", "bloom"])
def test_the_padded_path_runs_on_a_gpu(train, model_of, architecture):
    flags = {"model": model_of(architecture), "max_steps": 2, "learning_rate": 1e-3, "nproc": 1}
    run = train(**flags)
    assert run.record["attention"] == "padded"
    assert run.losses == pytest.approx(train(use_cpu=True, **flags).losses, abs=0.05)


@pytest.mark.slow
def test_flash_attn_gets_16_bits_from_dora_over_nf4(train, model_of, monkeypatch, simulated):
    from tests.simulated_gpu.attention import flash_attn_varlen_func

    package = ModuleType("flash_attn")
    vars(package).update(__spec__=ModuleSpec("flash_attn", None), flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    flags = {"model": model_of("gemma2", **WIDE), "max_steps": 2, "fused_layers": False} | NF4 | DORA
    run = train("lora", **flags)
    assert run.record["attention"] == "flash_attention_2"
    assert run.losses == pytest.approx(train("lora", use_cpu=True, **flags).losses, abs=0.02)


@pytest.mark.slow
def test_smaller_value_heads_pass_the_self_test_under_fsdp(start, cards, model_of, chats):
    cards(2)
    run = start("sft", "run", model=model_of("deepseek_v3"), data=chats, max_steps=1, global_batch_size=2, **FSDP)
    assert run.record["attention"] == attention.candidates(torch.device("cuda"), torch.bfloat16)[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", [{"nproc": 1}, FSDP])
def test_heads_that_flash_refuses_are_found_at_the_start(start, cards, model_of, chats, way):
    cards(way["nproc"])
    run = start("sft", "run", model=model_of(head_dim=264), data=chats, max_steps=1, global_batch_size=2, **way)
    assert run.record["attention"] == "sdpa"


@pytest.mark.slow
def test_a_kernel_that_fails_gives_way_and_stays_off_on_resuming(train, monkeypatch):
    from trainer.model.kernels import gate

    flags = {"max_steps": 3, "nproc": 1}
    with monkeypatch.context() as broken:
        broken.setattr(gate, "backward", lambda upstream, *_, **__: (upstream, upstream))
        stopped = train("lora", stop_at_step=1, exits=75, **flags)
        assert "fused gate kernel failed its self-test" in stopped.err
        assert "--kernels gate can't take effect" in train("lora", kernels="gate", exits=2, **flags).err
    resumed = stopped.again(exits=0)
    assert resumed.record["kernels"] == ["norm", "rope", "loss"]
    resumed.assert_same_as(train("lora", kernels="norm,rope,loss", **flags))
    assert train("lora", kernels="none", **flags).losses == pytest.approx(resumed.losses, abs=0.03)


def test_a_back_end_that_gives_nan_is_not_used(train, monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *_: ["varlen", "sdpa"])
    monkeypatch.setitem(attention.BACKENDS, "varlen", lambda query, *_: query * torch.nan)
    run = train(max_steps=1, nproc=1)
    assert run.record["attention"] == "sdpa"
    assert "not finite" in run.err


def test_a_v100_is_refused_at_the_start(train, tunecrate, cards, model, chats, simulated):
    cards(capability="7.0")
    run = train(model="never/loaded", exits=2)
    assert "V100" in run.err
    assert not run.path.exists()
    assert "V100" in tunecrate("eval", model=model, data=chats, exits=2).err


@pytest.mark.slow
def test_a_full_gpu_exits_3(train, cards):
    cards(gib=1.25)  # transformers can't load onto a smaller one.
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 500_000, dtype=torch.uint8, device="cuda")
    assert "Out of memory" in train(exits=3).err
    del taken


@pytest.mark.parametrize("flags", [{}, NF4, ADDED])
def test_the_host_waits_twice_a_step_however_many_micro_batches(train, monkeypatch, simulated, flags):
    from tests.simulated_gpu.operators import waits
    from trainer.training.step import Learner

    train_step = Learner.train_step
    counts = []

    def counted(*arguments):
        waits.clear()
        line = train_step(*arguments)
        counts.append(waits.total())
        return line

    monkeypatch.setattr(Learner, "train_step", counted)
    train("lora", max_steps=2, per_device_train_batch_size=2, **flags)
    assert counts == [2, 2]
