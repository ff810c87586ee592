"""Mixtures of experts: what is adapted, what is quantized, and the load-balancing loss."""

import copy
import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.model.test_families import IDS, logits
from tests.support import pairwise
from tests.support.helpers import VERSION_1_0, Run, mean_loss, served, words
from trainer.model import structure
from trainer.model.layers import compressed, grouped_matmul
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.lora import adapters
from trainer.settings.groups.adapter import AdapterSettings


def gradients(network):
    network.train()(input_ids=IDS, use_cache=False).logits.square().mean().backward()
    return {name: value.grad for name, value in network.named_parameters() if value.grad is not None}


@pytest.mark.parametrize("family", ["Qwen3-MoE", "gpt-oss", "Llama 4"])
def test_gradients_equal_transformers_own(base_of, family):
    ours = load.load(ModelSource(str(base_of(family))), torch.float32, "cpu")
    torch.testing.assert_close(gradients(ours), gradients(served(base_of(family))), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "quantize", "rslora"),
    pairwise.cases(["Qwen3-MoE", "gpt-oss", "Llama 4"], [None, "nf4", "int8"], [True, False]),
)
def test_adapters_gradients_equal_pefts_over_the_dequantized_experts(base_of, monkeypatch, family, quantize, rslora):
    monkeypatch.setattr(compressed, "DEQUANTIZED_AT_ONCE", 9000)
    monkeypatch.setattr("trainer.model.layers.quantized.linears", lambda _: [])
    ours = load.load(ModelSource(str(base_of(family))), torch.float32, "cpu", quantize)
    plain = served(base_of(family))
    for name, module in structure.experts(ours).items():
        for stack_name, stack in module.compressed.items():
            original = getattr(plain.get_submodule(name), stack_name)
            unpacked = torch.cat([piece.decompress(torch.float32) for piece in stack.pieces])
            assert 0 < (unpacked - original).norm() / original.norm() < {"nf4": 0.11, "int8": 0.01}[quantize]
            original.data = unpacked
        assert len(module.compressed) == 2 * bool(quantize)
    wrapped = adapters.attach(ours, AdapterSettings(lora_r=6, use_rslora=rslora), [], fused=False)
    reference = PeftModel(plain, copy.deepcopy(wrapped.peft_config["default"]))
    for name, value in wrapped.named_parameters():
        if value.requires_grad:
            reference.get_parameter(name).data = value.data.normal_(std=0.05).clone()
    torch.testing.assert_close(gradients(wrapped), gradients(reference), atol=1e-5, rtol=1e-4)


# The flags, and how many of a layer's stacks they adapt.
TARGETS = {
    "mlp": ({"lora_target_modules": "gate_proj,up_proj,down_proj", "lora_dropout": 0.1}, 2),
    "outputs": ({"lora_target_modules": "o_proj,down_proj"}, 1),
    "no experts": ({"lora_experts": False}, 0),
    "dora": ({"use_dora": True, "lora_experts": False}, 0),
}


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(("family", "targets"), pairwise.cases(["Qwen3-MoE", "DeepSeek-V3", "gpt-oss"], TARGETS))
def test_one_rule_says_what_is_adapted(train, tunecrate, base_of, preview, chats, family, targets):
    flags, stacks = TARGETS[targets]
    base = base_of(family)
    run = train("lora", model=base, max_steps=1, **flags)
    assert sum("layers.1.mlp.experts" in name and "lora_A" in name for name in run.weights) == stacks
    expected = mean_loss(PeftModel.from_pretrained(served(base), run.path / "model"), preview(chats, model=base))
    assert tunecrate("eval", run.path, data=chats, json=True).json["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_an_expert_without_tokens_gets_a_zero_gradient(monkeypatch):
    """The stand-in leaves an empty group's gradient unwritten, as the kernel for Blackwell may."""
    grouped_mm = torch.nn.functional.grouped_mm

    def leaving_garbage(rows, matrices, offs):
        matrices = matrices * 1
        matrices.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([0, 2]), torch.nan))
        return grouped_mm(rows, matrices, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", leaving_garbage)
    rows = torch.randn(5, 8)
    matrices = torch.randn(4, 8, 8, requires_grad=True)
    output = grouped_matmul.Groups(torch.tensor([0, 2, 2, 5], dtype=torch.int32)).matmul(rows, matrices)
    (gradient,) = torch.autograd.grad(output.square().sum(), matrices)
    plain = torch.cat([rows[:2] @ matrices[1], rows[2:] @ matrices[3]])
    torch.testing.assert_close(gradient, torch.autograd.grad(plain.square().sum(), matrices)[0])


@pytest.mark.slow
def test_a_run_from_a_quantized_adapter_of_release_1_has_todays_rules(train, tunecrate, base_of, chats):
    """It starts from the very model that its parent ended as, whose experts are not quantized."""
    flags = {"eval_data": chats, "max_steps": 1, "json": True}
    parent = train("lora", model=base_of("Qwen3.5-MoE"), quantize="nf4", legacy=",".join(VERSION_1_0), **flags)
    child = train("lora", model=parent.path, **flags)
    assert child.record["settings"]["legacy"] == []
    assert child.outcome.json["base_eval_loss"] == pytest.approx(parent.outcome.json["eval_loss"], abs=1e-5)
    assert tunecrate("eval", child.path, json=True).json["loss"] == pytest.approx(
        child.outcome.json["eval_loss"], abs=1e-5
    )


def test_the_log_gives_the_share_of_adapted_weights(train, base_of):
    base = base_of("Qwen3-MoE")
    sizes = {name: value.numel() for name, value in served(base).named_parameters()}
    share = sum(size for name, size in sizes.items() if "_proj" in name) / sum(sizes.values())
    assert f"Adapters are on {share:.0%} of the weights" in train("lora", model=base, quantize="nf4", max_steps=1).err


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("Llama 4", {"lora_target_modules": "router"}, "--lora_modules_to_save router"),
        ("Qwen3-MoE", {"lora_target_modules": "q_proj,gate"}, "--lora_modules_to_save gate"),
        ("Qwen3-MoE", {"use_dora": True}, "--lora_experts false"),
        ("Qwen3-MoE", {"lora_target_modules": "up_proj", "lora_experts": False}, "only experts have"),
        ("Qwen3-MoE", {"lora_expert_r": 4, "lora_experts": False}, "--lora_expert_r can't take effect"),
        ("Qwen3-MoE", {"router_aux_loss_coef": 0.1}, "the router is frozen"),
        ("Qwen3", {"router_aux_loss_coef": 0.1}, "no fused experts"),
        ("Qwen3", {"lora_experts": True}, "no experts"),
    ],
)
def test_flags_that_cant_take_effect_are_refused(train, base_of, family, flags, message):
    assert message in train("lora", model=base_of(family), exits=2, **flags).err


BALANCED = {"router_aux_loss_coef": 0.5, "max_steps": 1, "shuffle": False, "optim": "sgd", "max_grad_norm": 0}


@pytest.fixture
def balanced_step(base_of, preview, chats):
    """transformers' loss with the step as one batch: both terms, the gradient's norm, and the experts' load."""
    network = served(base_of("Qwen3-MoE"))
    rows = preview(chats, model=base_of("Qwen3-MoE"))[:4]
    last_labels = [max(index for index, label in enumerate(row["labels"]) if label >= 0) for row in rows]
    inputs = [row["input_ids"][:end] for row, end in zip(rows, last_labels, strict=True)]
    routed = [network(torch.tensor([ids]), output_router_logits=True).router_logits for ids in inputs]
    layers = tuple(map(torch.cat, zip(*routed, strict=True)))
    loss = mean_loss(network, rows)
    balance = load_balancing_loss_func(layers, 4, 2)
    (loss + 0.5 * balance).backward()
    counts = torch.stack([layer.topk(2).indices.flatten().bincount() for layer in layers]).double()
    norm = torch.nn.utils.get_total_norm([value.grad for value in network.parameters()])
    return {
        "loss": loss.item(),
        "router_aux_loss": balance.item(),
        "grad_norm": norm.item(),
        "expert_load": (counts.amax(1) / counts.mean(1)).mean().item(),
    }


@pytest.mark.parametrize(
    "cut", [{}, {"micro_batch_tokens": 60, "gradient_checkpointing": True}, {"attn_implementation": "padded"}]
)
def test_the_balancing_loss_doesnt_depend_on_how_a_step_is_cut(train, base_of, balanced_step, cut):
    line = train(model=base_of("Qwen3-MoE"), **BALANCED, **cut).lines[0]
    assert {name: line[name] for name in balanced_step} == pytest.approx(balanced_step, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [None, "full_shard"])
def test_the_balancing_loss_on_two_ranks(base_of, chats, balanced_step, tmp_path, fsdp):
    flags = {"model": base_of("Qwen3-MoE"), "data": chats, "global_batch_size": 4, "micro_batch_tokens": 60}
    argv = words("sft", **flags, **BALANCED, learning_rate=0.1, warmup_ratio=0, fsdp=fsdp, output_dir=tmp_path / "run")
    forked.run_ranks(argv, tmp_path / "log", free_port())
    line = Run(tmp_path / "run").lines[0]
    assert {name: line[name] for name in balanced_step} == pytest.approx(balanced_step, rel=1e-5)
    assert logits(served(tmp_path / "run/model")).isfinite().all()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", ["Llama 4", "Gemma 4 MoE", "gpt-oss"])
def test_the_balancing_loss_is_added_only_where_the_router_trains(train, base_of, family):
    frozen = train("lora", model=base_of(family), max_steps=1).lines[0]
    trained = train("lora", model=base_of(family), max_steps=1, modules_to_save="router", router_aux_loss_coef=0.1)
    assert "router_aux_loss" not in frozen and frozen["expert_load"] == trained.lines[0]["expert_load"] > 1
    assert 1.9 < trained.lines[0]["router_aux_loss"] < 3


@pytest.mark.slow
def test_qwen3_30b_a3b_is_planned_to_fit_24_gb_over_nf4(tunecrate, tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    AutoConfig.for_model("qwen3_moe", vocab_size=151936, dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": [n] * 2048}) + "\n" for n in range(8)))
    flags = {"model": tmp_path, "data": tmp_path / "rows.jsonl", "quantize": "nf4", "device_memory": 24}
    plan = tunecrate("lora", dry_run=True, json=True, **flags).json
    assert plan["parameters"] == 30_532_122_624
    assert plan["fits"] and plan["memory"]["weights"] < 18e9
