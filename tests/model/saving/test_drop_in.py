"""A result keeps its base's files, and adapters go to and from the checkpoint's own class."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks import families
from tests.model.test_families import assert_drop_in, logits
from tests.support.helpers import ROOT, load, mean_loss, served, tensors_in
from trainer.model.loading import load as loading
from trainer.model.loading import towers
from trainer.model.loading.source import ModelSource


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", ["Qwen3.5-MoE", "Llama 4"])
@pytest.mark.parametrize("made_on", [served, load])
def test_pefts_adapters_merge_and_score(tunecrate, preview, base_of, chats, tmp_path, family, made_on):
    """On the checkpoint's own class the targets match in the vision tower too."""
    base = base_of(family)
    targets = {"target_modules": ["q_proj", "v_proj", "qkv"], "target_parameters": ["experts.down_proj"]}
    config = LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm", "lm_head"], **targets)
    adapted = get_peft_model(made_on(base, dtype=torch.float32), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    tunecrate("merge", tmp_path / "adapter", base=base, output_dir=tmp_path / "merged", save_dtype="fp32")
    torch.testing.assert_close(logits(served(tmp_path / "merged")), logits(adapted), atol=1e-4, rtol=1e-4)
    old = tensors_in(base)
    new = tensors_in(tmp_path / "merged")
    assert any("vis" in name and not torch.equal(old[name].float(), new[name]) for name in old) == (made_on is served)
    scored = tunecrate("eval", tmp_path / "adapter", base=base, data=chats, json=True).json
    assert scored["loss"] == pytest.approx(mean_loss(adapted, preview(chats, model=base)).item(), abs=1e-4)


def test_an_adapter_of_release_1_acts_on_the_own_class(tunecrate, preview, tmp_path):
    fixture = ROOT / "tests/fixtures/format-1-multimodal"
    base = fixture / "base"
    data = fixture / "chats.jsonl"
    expected = json.loads((fixture / "losses.json").read_text())
    scored = tunecrate("eval", fixture / "adapter", base=base, data=data, json=True).json
    assert scored["loss"] == pytest.approx(expected["adapter"], abs=1e-5)
    tunecrate("merge", fixture / "adapter", base=base, output_dir=tmp_path, save_dtype="fp32")
    assert mean_loss(served(tmp_path), preview(data, model=base)).item() == pytest.approx(expected["adapter"], abs=1e-5)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_named_targets_match_in_the_text_model_only(train, base_of):
    base = base_of("Gemma 3")
    run = train("lora", model=base, max_steps=1, lora_target_modules="q_proj,v_proj", lora_modules_to_save="mlp")
    assert all("language_model" in name for name in run.weights)
    reloaded = PeftModel.from_pretrained(served(base), run.path / "model")
    assert not [name for name, _ in reloaded.named_parameters() if "vision" in name and ".default." in name]
    assert "Gemma3ForConditionalGeneration.from_pretrained" in (run.path / "model/README.md").read_text()


@pytest.mark.slow
def test_a_tower_that_needs_timm_is_carried_over_without_it(train, base_of, tmp_path):
    audio = {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "input_feat_size": 8}
    offsets = [{"vocab_offset": families.ROWS - size, "vocab_size": 4} for size in (8, 4)]
    parts = {"vision_config": {"hidden_size": 16} | offsets[0], "audio_config": audio | offsets[1]}
    config = AutoConfig.for_model("gemma3n", text_config=dict(families.GEMMA_3N), **parts)
    config.architectures = ["Gemma3nForConditionalGeneration"]
    base = shutil.copytree(base_of("Gemma 3n"), tmp_path / "base")
    config.save_pretrained(base)
    towers.do_without_timm(config)
    tensors = towers.auto_class(config).from_config(config, dtype=torch.bfloat16).state_dict()
    del tensors["lm_head.weight"]
    save_file(tensors | {"model.vision_tower.timm_model.conv_stem.weight": torch.ones(3)}, base / "model.safetensors")
    assert_drop_in(train("lora", model=base, quantize="nf4", max_steps=1, save_merged_model=True).path / "merged", base)
    assert_drop_in(train("sft", model=base, max_steps=1, weight_decay=0.1).path / "model", base)


def test_towers_never_reach_the_device(base_of):
    network = loading.load(ModelSource(str(base_of("Llama 4"))), torch.float32, "cpu")
    assert {name.split(".")[0] for name in network.state_dict()} == {"language_model"}


@pytest.fixture
def older_base(model_of, tmp_path):
    """As transformers 4 saved a model, with both tied tensors and one in another type."""
    base = shutil.copytree(model_of(tie_word_embeddings=True, dtype="bfloat16"), tmp_path / "base")
    config, words = (json.loads((base / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    del config["rope_parameters"]
    config |= {"rope_theta": 100000, "torch_dtype": config.pop("dtype")}
    words |= {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {}}
    words["chat_template"] = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "config.json").write_text(json.dumps(config))
    (base / "tokenizer_config.json").write_text(json.dumps(words))
    tensors = {name: value.clone() for name, value in tensors_in(base).items()}
    tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"].clone(), "model.norm.weight": torch.rand(32)}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    return base


def test_an_older_base_keeps_its_layout(train, older_base):
    assert_drop_in(train("lora", model=older_base, save_merged_model=True).path / "merged", older_base)
    result = train("sft", model=older_base).path / "model"
    assert_drop_in(result, older_base)
    assert torch.equal(*map(tensors_in(result).get, ("lm_head.weight", "model.embed_tokens.weight")))


def test_only_what_training_changed_is_rewritten(train, older_base):
    result = train("sft", model=older_base, chat_template="chatml", save_dtype="fp32").path / "model"

    def changes(name):
        old, new = (json.loads((folder / name).read_text()) for folder in (older_base, result))
        return {key for key in old | new if old.get(key) != new.get(key)}

    assert changes("config.json") == {"vocab_size", "torch_dtype"}
    assert changes("tokenizer_config.json") == {"chat_template", "added_tokens_decoder"}
    assert changes("tokenizer.json") == {"added_tokens"}
    tokenizer = AutoTokenizer.from_pretrained(result)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "red"}], return_dict=False)
    assert len(tokenizer) - 1 in ids and load(result).config.vocab_size == len(tokenizer)


def test_a_base_in_torchs_own_format_trains(train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    torch.save({name: value.clone() for name, value in tensors_in(base).items()}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    run = train(model=base)
    assert run.sha == train().sha and not list(run.path.glob("model/*.bin"))


def test_a_template_in_the_processors_file_is_used(train, preview, base_of, chats, tmp_path):
    base = shutil.copytree(base_of("Gemma 3"), tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    (base / "chat_template.jinja").unlink()
    assert preview(chats, model=base) == preview(chats, model=base_of("Gemma 3"))
    assert_drop_in(train(model=base, max_steps=1).path / "model", base)


def test_float32_applies_to_every_tensor(train, base_of):
    run = train("lora", model=base_of("DeepSeek-V3"), max_steps=1, save_merged_model=True, save_dtype="fp32")
    assert {tensor.dtype for tensor in tensors_in(run.path / "merged").values()} == {torch.float32}
