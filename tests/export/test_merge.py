import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from tests.support.helpers import load
from trainer.errors import CommandError
from trainer.model.saving import merger, text_files, weight_files

IDS = torch.tensor([[0, 7, 20, 33, 9, 150, 5, 2]])
TIED = {"tie_word_embeddings": True}
ELSEWHERE = {
    "lora": ("llama", {}, {}),
    "dora": ("llama", {}, {"use_dora": True}),
    "rslora": ("gemma", {}, {"use_rslora": True}),
    "patterns": ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 50}}),
    "transposed": ("gpt2", {}, {"use_dora": True, "fan_in_fan_out": True}),
    "biases": ("gpt_neox", {}, {"lora_bias": True, "target_modules": ["dense"]}),
    "trained biases": ("gpt2", {}, {"bias": "all"}),
    "embeddings": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied head alone": ("llama", TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "whole modules": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "mlp"]}),
    "whole tied head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "token rows": ("gemma", {}, {"trainable_token_indices": [7, 9]}),
    "fused experts": (
        "mixtral",
        {},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@torch.no_grad()
def logits(network, ids=IDS):
    return network.eval()(input_ids=ids).logits


def foreign_adapter(base, folder, grow=0, **options):
    network = load(base, dtype=torch.float32)
    if grow:
        network.resize_token_embeddings(network.config.vocab_size + grow)
    torch.manual_seed(1)
    adapted = get_peft_model(network, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    for value in adapted.parameters():
        if value.requires_grad:
            value.data += 0.05 * torch.randn_like(value)
    adapted.save_pretrained(folder, save_embedding_layers=bool(grow))
    return adapted


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("case", ELSEWHERE)
def test_adapters_from_peft_merge_as_peft_merges_them(tunecrate, model_of, tmp_path, case):
    architecture, changes, options = ELSEWHERE[case]
    adapted = foreign_adapter(model_of(architecture, **changes), tmp_path / "adapter", **options)
    expected = logits(adapted)
    facts = tunecrate("merge", adapter=tmp_path / "adapter", output_dir=tmp_path / "merged", json=True).json
    merged = logits(load(tmp_path / "merged"))
    torch.testing.assert_close(merged, expected, atol=1e-5, rtol=1e-5)
    assert facts["logit_gap"] < 2e-5
    if case != "tied head alone":  # There peft's merge writes into the embeddings too, and so changes the model.
        torch.testing.assert_close(merged, logits(adapted.merge_and_unload()), atol=1e-5, rtol=0)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "case", ["dora", "trained biases", "whole modules", "whole tied head", "token rows", "grown", "pissa"]
)
def test_a_float32_merge_into_a_bf16_base_rounds_nothing(tunecrate, model_of, tmp_path, case):
    more = {"grown": ("llama", TIED, {"grow": 3}), "pissa": ("llama", {}, {"init_lora_weights": "pissa"})}
    architecture, changes, options = (ELSEWHERE | more)[case]
    adapted = foreign_adapter(model_of(architecture, dtype="bfloat16", **changes), tmp_path / "adapter", **options)
    facts = tunecrate("merge", tmp_path / "adapter", output_dir=tmp_path / "merged", save_dtype="fp32", json=True).json
    torch.testing.assert_close(logits(load(tmp_path / "merged")), logits(adapted), atol=1e-5, rtol=1e-5)
    assert facts["logit_gap"] < 2e-5


@pytest.mark.parametrize(("tied", "whole"), [(True, None), (False, None), (True, "embed_tokens,lm_head")])
def test_a_float32_merge_keeps_the_trained_rows_of_added_tokens(train, model_of, tied, whole):
    base = model_of(template=None, tie_word_embeddings=tied, dtype="bfloat16")
    run = train("lora", model=base, max_steps=1, modules_to_save=whole, save_merged_model=True, save_dtype="fp32")
    merged = load(run.path / "merged")
    for end, module in (("embed_tokens", merged.model.embed_tokens), ("lm_head", merged.lm_head)):
        key = "embed_tokens" if tied else end
        trained = next(value for name, value in run.weights.items() if key in name and ("delta" in name or whole))
        assert not torch.equal(trained, trained.bfloat16().float())
        assert torch.equal(module.weight[-len(trained) :], trained)


def test_a_float32_merge_keeps_the_fp32_tensors_of_a_mostly_bf16_base(tunecrate, model_of, tmp_path):
    base = shutil.copytree(model_of(dtype="bfloat16"), tmp_path / "base")
    tensors = {name: value.clone() for name, value in load_file(base / "model.safetensors").items()}
    norm = tensors["model.norm.weight"] = 1 + torch.arange(32) / 1000
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    foreign_adapter(base, tmp_path / "adapter")
    tunecrate("merge", tmp_path / "adapter", output_dir=tmp_path / "merged", save_dtype="fp32")
    assert torch.equal(load(tmp_path / "merged").model.norm.weight, norm)


def test_the_check_sees_rounded_modules(tunecrate, model_of, tmp_path):
    base = model_of(dtype="bfloat16")
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    adapted = foreign_adapter(base, tmp_path / "adapter", **options)
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    weights = {name: value * ("lora_B" not in name) for name, value in load_file(path).items()}
    save_file(weights, path)  # Only the saved head differs from the base now.
    facts = tunecrate("merge", path.parent, output_dir=tmp_path / "merged", json=True).json
    assert facts["logit_gap"] > 1e-3
    with pytest.raises(CommandError, match="was rounded"):
        merger._require_unrounded(adapted.bfloat16(), weights)


def test_grown_embeddings_saved_by_peft(tunecrate, model_of, tmp_path):
    adapted = foreign_adapter(model_of(**TIED), tmp_path / "adapter", grow=3)
    tunecrate("merge", adapter=tmp_path / "adapter", output_dir=tmp_path / "merged")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), logits(adapted), atol=1e-5, rtol=0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("whole", [None, "embed_tokens,lm_head"])
def test_added_tokens_survive_merge_and_reload(train, model_of, tmp_path, tied, whole):
    run = train(
        "lora",
        model=model_of(template=None, tie_word_embeddings=tied),
        modules_to_save=whole,
        save_merged_model=True,
        model_dir=tmp_path / "copy",
    )
    tokenizer, merged = AutoTokenizer.from_pretrained(tmp_path / "copy"), load(tmp_path / "copy")
    ids = torch.tensor([tokenizer.apply_chat_template([{"role": "user", "content": "red"}], return_dict=False)])
    torch.testing.assert_close(
        logits(merged, ids),
        logits(AutoPeftModelForCausalLM.from_pretrained(run.path / "model"), ids),
        atol=1e-5,
        rtol=0,
    )
    assert merged.config.tie_word_embeddings == tied
    assert GenerationConfig.from_pretrained(run.path / "merged").eos_token_id[0] == len(tokenizer) - 1
    assert "## Origin" in (run.path / "merged" / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_an_adapter_over_a_quantized_base_merges_into_full_weights(train, tunecrate, tmp_path, monkeypatch, quantize):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 60_000)
    run = train("lora", quantize=quantize)
    outcome = tunecrate("merge", adapter=run.path, output_dir=tmp_path / "merged", json=True)
    expected = AutoPeftModelForCausalLM.from_pretrained(run.path / "model")
    for name, weight in expected.named_parameters():
        if quantize == "nf4" and "base_layer" in name:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    merged = logits(load(tmp_path / "merged"))
    torch.testing.assert_close(merged, logits(expected.merge_and_unload()), atol=1e-5, rtol=0)
    assert (outcome.json["quantized_logit_gap"] < 1e-4) == (quantize == "nf4")
    assert f"{quantize} base" in outcome.err
    assert (tmp_path / "merged" / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("fault", ["renamed", "missing", "other shape", "not finite"])
def test_an_adapter_that_doesnt_fit_is_fatal(tunecrate, model, chats, tmp_path, fault):
    foreign_adapter(model, tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    name, value = tensors.popitem()
    tensors |= {
        "renamed": {name.replace("layers.1", "layers.7"): value},
        "missing": {},
        "other shape": {name: value[1:]},
        "not finite": {name: value / 0},
    }[fault]
    save_file(tensors, path)
    assert "adapter" in tunecrate("merge", adapter=path.parent, output_dir=tmp_path / "merged", exits=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
    tunecrate("eval", model=path.parent, data=chats, exits=2)


def test_a_base_that_is_written_to_during_a_merge_publishes_nothing(tunecrate, model, tmp_path, monkeypatch):
    base = shutil.copytree(model, tmp_path / "base")
    foreign_adapter(base, tmp_path / "adapter")
    write_text_files = text_files.write

    def write_and_change_the_base(*arguments):
        write_text_files(*arguments)
        with (base / "model.safetensors").open("r+b") as file:
            file.seek(-4, 2)
            file.write(bytes(4))

    monkeypatch.setattr(text_files, "write", write_and_change_the_base)
    assert "was changed" in tunecrate("merge", tmp_path / "adapter", output_dir=tmp_path / "merged", exits=1).err
    assert not (tmp_path / "merged").exists()


def test_merge_replaces_only_its_own_output_and_notices_a_changed_base(train, tunecrate, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = train("lora", model=base)
    assert "didn't write" in tunecrate("merge", run.path, output_dir=base, overwrite=True, exits=2).err
    assert (
        "holds the adapter" in tunecrate("merge", run.path, output_dir=run.path / "model", overwrite=True, exits=2).err
    )
    tunecrate("merge", run.path, output_dir=tmp_path / "merged")
    assert "--overwrite" in tunecrate("merge", run.path, output_dir=tmp_path / "merged", exits=2).err
    (base / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | {"rms_norm_eps": 1e-3})
    )
    assert "has changed" in tunecrate("merge", run.path, output_dir=tmp_path / "merged", overwrite=True, exits=2).err
    tunecrate("merge", run.path, output_dir=tmp_path / "merged", overwrite=True, model=model, save_dtype="bf16")
    assert load(tmp_path / "merged").dtype == torch.bfloat16
