import functools
import json
import weakref

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoTokenizer, GenerationConfig

from benchmarks import tiny
from tests.support.helpers import load, mean_loss, plain_loop
from trainer.data.store.examples import Tokens
from trainer.model import head
from trainer.model.layers import fused
from trainer.model.loading import load as loading
from trainer.model.loading.source import ModelSource
from trainer.model.lora import adapters
from trainer.model.runner import ModelRunner
from trainer.model.self_tests import probe
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.groups.model import ComputeSettings
from trainer.training import trainer as loop

PADDED = ("bloom", "mamba")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_sft_matches_a_plain_loop(train, preview, model_of, chats, architecture):
    model = model_of(architecture)
    run = train(model=model, router_aux_loss_coef=0, shuffle=False, max_steps=5, weight_decay=0.1, learning_rate=1e-3)
    network, rows = load(model), preview(chats)
    losses, norms = plain_loop(network, rows, 5, rate=1e-3, decay=0.1)
    assert run.losses == pytest.approx(losses, abs=1e-4)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-3)
    assert run.record["attention"] == ("padded" if architecture in PADDED else "sdpa")
    assert mean_loss(load(run.path / "model"), rows).item() == pytest.approx(mean_loss(network, rows).item(), abs=1e-4)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("gemma", {"use_rslora": True}),
        ("qwen3", {"use_dora": True}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    ],
)
def test_lora_matches_peft_in_a_plain_loop(train, preview, model_of, chats, architecture, options):
    model, options = model_of(architecture), {"target_modules": "all-linear"} | options
    flags = {name.replace("target", "lora_target"): value for name, value in options.items()}
    run, network, rows = train("lora", model=model, shuffle=False, **flags), load(model), preview(chats)
    torch.manual_seed(42)
    network = get_peft_model(network, LoraConfig(r=16, lora_alpha=32, **options))
    assert run.losses == pytest.approx(plain_loop(network, rows, 4)[0], abs=1e-4)
    delivered = AutoPeftModelForCausalLM.from_pretrained(run.path / "model")
    assert mean_loss(delivered, rows).item() == pytest.approx(mean_loss(network, rows).item(), abs=1e-4)


def test_losses_match_sft_trainer(train, preview, model, chats, tmp_path):
    from trl import SFTConfig, SFTTrainer

    shared = {
        "max_steps": 3,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "weight_decay": 0.1,
    }
    config = SFTConfig(
        tmp_path / "trl",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        **shared,
    )
    trainer = SFTTrainer(
        load(model),
        config,
        train_dataset=Dataset.from_list(preview(chats)),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    trainer.train()
    run = train(shuffle=False, **shared)
    for name in ("loss", "learning_rate"):
        assert run.series(name) == pytest.approx(
            [line[name] for line in trainer.state.log_history if name in line], abs=1e-4
        )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "flags",
    [
        {"per_device_train_batch_size": 1},
        {"global_batch_size": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"micro_batch_tokens": 40},
        {"share_prefixes": False},
        {"fused_layers": False},
        {"attn_implementation": "padded"},
    ],
)
def test_how_a_step_is_computed_changes_neither_loss_nor_gradient(train, flags):
    usual, other = train("lora"), train("lora", **flags)
    assert other.losses == pytest.approx(usual.losses, abs=1e-5)
    assert other.series("grad_norm") == pytest.approx(usual.series("grad_norm"), rel=1e-4)


YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}
BIASED, ALL = {"attention_bias": True, "mlp_bias": True} | YARN, ("all-linear",)


@pytest.mark.parametrize(
    ("architecture", "changes", "targets", "token_rows"),
    [
        ("llama", BIASED, ALL, []),
        ("llama", BIASED, ("q_proj", "v_proj", "up_proj"), [11, 12, 20]),
        ("phi3", {"partial_rotary_factor": 0.5}, ALL, []),
        ("gemma3_text", {}, ALL, [11, 12, 20]),
        *((family, {}, ALL, []) for family in ("qwen2", "qwen3", "mistral", "gemma", "gemma2")),
    ],
)
def test_fused_layers_give_the_reference_gradients(tmp_path, architecture, changes, targets, token_rows):
    folder, found = tiny.save_model(tmp_path, architecture, **changes), []
    example = Tokens(np.arange(10, 30), np.arange(20) > 0)
    for is_fused in (True, False):
        network, cpu = load(folder), torch.device("cpu")
        forward_path = probe.choose_forward_path(network, ComputeSettings(), cpu, torch.float32, strict=True)
        settings = AdapterSettings(lora_r=3, lora_alpha=7, lora_target_modules=targets)
        adapters.attach(network, settings, token_rows, is_fused)
        torch.manual_seed(0)
        for value in network.parameters():  # Biases and each B start at zero, which would hide a fault.
            value.data.normal_(std=0.3)
        if is_fused:
            fused.replace_layers(network)
        loss = ModelRunner(network, forward_path, cpu, torch.float32).summed_loss([example])
        loss.backward()
        found.append((loss, {name: value.grad for name, value in network.named_parameters() if value.requires_grad}))
        assert {layer.kernel for layer in fused.layers(network)} == ({"norm", "gate", "rope"} if is_fused else set())
    (fused_loss, fused_gradients), (reference_loss, reference_gradients) = found
    torch.testing.assert_close(fused_loss, reference_loss, atol=1e-4, rtol=1e-4)
    assert fused_gradients.keys() == reference_gradients.keys()
    # Rounding errors are in proportion to a tensor's largest value.
    for name, reference in reference_gradients.items():
        torch.testing.assert_close(fused_gradients[name], reference, atol=1e-4 * float(reference.abs().max()), rtol=0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("command", "flags"), [("lora", {"quantize": "nf4"}), ("int8", {}), ("int8", {"use_dora": True})]
)
def test_fused_layers_follow_peft_over_a_quantized_base(train, model_of, command, flags):
    fused_run, reference_run = (
        train(command, model=model_of(hidden_size=64), fused_layers=is_fused, **flags) for is_fused in (True, False)
    )
    assert fused_run.losses == pytest.approx(reference_run.losses, abs=5e-3)
    assert fused_run.series("grad_norm")[0] == pytest.approx(reference_run.series("grad_norm")[0], rel=1e-3)


def test_the_plan_sees_a_heavy_step_late_in_the_run(tunecrate, model, tmp_path):
    def activations(late_length):
        lengths = [8] * 400 + [late_length] * 4 + [8] * 96
        rows = [{"input_ids": [10 + number % 200] + [7] * length} for number, length in enumerate(lengths)]
        flags = {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "shuffle": False, "global_batch_size": 4}
        return tunecrate("lora", model=model, dry_run=True, json=True, device_memory=24, **flags).json["memory"]

    assert activations(400)["activations"] > 40 * activations(8)["activations"]


def test_fused_layers_drop_out_as_peft_does(train):
    fused_run, reference_run = (train("lora", lora_dropout=0.3, fused_layers=is_fused) for is_fused in (True, False))
    assert fused_run.losses == pytest.approx(reference_run.losses, abs=1e-5)
    assert fused_run.losses != pytest.approx(train("lora").losses, abs=1e-5)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {}),
        ("lora", {"lora_dropout": 0.1}),
        ("lora", {"lora_target_modules": "layers.1.mlp.up_proj"}),
        ("int8", {}),
        ("dyntrain", {}),
    ],
)
def test_recomputation_changes_no_bit(train, model_of, command, flags):
    model = model_of(attention_dropout=0.1)
    runs = [
        train(command, model=model, **flags, **how)
        for how in ({}, {"gradient_checkpointing": True}, {"recompute_layers": 1})
    ]
    assert len({run.sha for run in runs}) == 1
    assert [run.record["settings"]["recompute_layers"] for run in runs] == [0, 2, 1]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("command", ["sft", "lora", "dyntrain"])
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_half_precision_follows_fp32_and_resumes(train, command, precision, rounding):
    train = functools.partial(train, learning_rate=1e-3)
    half, full = train(command, **{precision: True}), train(command)
    followed = [*half.series("grad_norm"), None].index(None) + 1  # fp16 skips a step whose gradient overflows.
    assert half.losses[:followed] == pytest.approx(full.losses[:followed], rel=rounding)
    assert half.losses[0] != full.losses[0]
    train(command, stop_at_step=2, exits=75, **{precision: True}).again().assert_same_as(half)


@pytest.mark.slow
def test_fp16_skips_steps_that_overflow_halves_its_scale_and_resumes_in_between(train, monkeypatch):
    monkeypatch.setattr(loop, "LossScale", functools.partial(loop.LossScale, value=2.0**22))
    flags = {"fp16": True, "max_steps": 12, "global_batch_size": 13, "shuffle": False}
    run = train("lora", **flags)
    skipped = next(step for step, norm in enumerate(run.series("grad_norm")) if norm)
    assert skipped >= 2
    assert run.series("loss_scale")[: skipped + 1] == [2.0 ** (22 - step) for step in range(skipped + 1)]
    assert set(run.losses[: skipped + 1]) == {run.losses[0]}
    assert run.losses[-1] < run.losses[0]
    train("lora", stop_at_step=1, exits=75, **flags).again().assert_same_as(run)


def test_masters_keep_updates_that_bf16_would_lose(train, model_of):
    model = model_of(dtype="bfloat16")
    trained = train(model=model, bf16=True, learning_rate=1e-6, save_dtype="float32").weights
    name = "model.layers.0.mlp.up_proj.weight"
    assert (trained[name] != load(model).state_dict()[name]).float().mean() > 0.95
    assert train(model=model).weights[name].dtype == torch.bfloat16


def test_divergence_exits_3_and_keeps_the_last_good_checkpoint(train):
    run = train(learning_rate=1e30, max_grad_norm=0, save_steps=1, max_steps=9, exits=3)
    assert "diverged" in run.err
    assert run.record["status"] == "failed"
    assert not (run.path / "model").exists()
    from safetensors.torch import load_file

    assert run.checkpoints
    assert all(
        value.isfinite().all() for path in run.path.glob("checkpoints/*/weights*") for value in load_file(path).values()
    )


def test_gemma_3_is_refused_in_fp16(train, model_of):
    assert "overflow" in train(model=model_of("gemma3_text"), fp16=True, exits=2).err


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sft", "lora"])
def test_full_logits_are_never_held(train, model_of, command):
    from torch.utils._python_dispatch import TorchDispatchMode

    vocabulary, rows = 256_000, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if function is torch.ops.aten.mm.default and output.shape[-1] == vocabulary:
                rows.append(len(output))
            return output

    model = model_of(vocab_size=vocabulary, hidden_size=8, tie_word_embeddings=True)
    with Watch():
        run = train(
            command,
            model=model,
            max_steps=1,
            global_batch_size=7,
            train_on_inputs=True,
            val_set_size=6,
            micro_batch_tokens=4096,
        )
    assert max(rows) <= head.rows_at_once(vocabulary, "cpu") < run.series("trained_tokens")[0]


def test_one_micro_batch_is_freed_before_the_next(train, monkeypatch):
    forward, losses, alive = ModelRunner.forward, [], []

    def watched(*arguments, **options):
        alive.extend(loss() is not None for loss in losses)
        loss = forward(*arguments, **options)
        losses.append(weakref.ref(loss))
        return loss

    monkeypatch.setattr(ModelRunner, "forward", watched)
    train("int8", max_steps=1, per_device_train_batch_size=2)
    assert alive
    assert not any(alive)


@pytest.mark.parametrize("training", [True, False])  # When it isn't training, a CPU runs the GPU's function.
def test_an_int8_layer_keeps_no_input(model, training):
    layer = loading.load(ModelSource(str(model)), torch.float32, "cpu", "int8").model.layers[0].mlp.up_proj
    leaf = torch.randn(1, 5, layer.in_features, requires_grad=True)
    inputs = leaf * 1
    output, kept = layer.train(training)(inputs), weakref.ref(inputs)
    del inputs
    assert kept() is None
    output.sum().backward()
    expected = load(model).model.layers[0].mlp.up_proj.weight.sum(0).expand_as(leaf)
    torch.testing.assert_close(leaf.grad, expected, atol=0.01 * expected.abs().max().item(), rtol=0.02)


@pytest.mark.slow
def test_a_base_without_a_template_learns_chatml_and_stops_by_itself(train, tunecrate, model_of, tmp_path):
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "old maps"}]
    data = tiny.write_rows(tmp_path / "one.jsonl", [{"messages": turns}])
    for tied in (True, False):
        run = train(
            "lora",
            model=model_of(template=None, tie_word_embeddings=tied, initializer_range=0.3),
            data=data,
            max_steps=60,
        )
        tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
        assert "ChatML" in run.err
        assert sum("trainable_tokens" in name for name in run.weights) == 2 - tied
        assert (
            tokenizer.convert_tokens_to_ids("<|im_end|>")
            in GenerationConfig.from_pretrained(run.path / "model").eos_token_id
        )
        assert tunecrate("eval", model=run.path, prompt="red", json=True).json == {
            "answer": "old maps",
            "stopped": True,
        }
    assert "noresize" in train(model=model_of(template=None), data=data, noresize=True, exits=2).err


def test_an_adapter_that_learned_nothing_is_not_delivered(train):
    run = train("lora", learning_rate=0, exits=3)
    assert "all zero" in run.err
    assert not (run.path / "model").exists()


def test_missing_weights_are_refused(train, tmp_path):
    config = tiny.save_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    assert "missing" in train(model=config.parent, exits=2).err
