"""Rows that the base never learned train, even under an adapter."""

import json
import shutil
import textwrap

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoTokenizer

from benchmarks import tiny
from tests.model.test_families import logits
from tests.support.helpers import served, tensors_in


def changed_rows(run, base, name="model.embed_tokens.weight"):
    old, new = tensors_in(base)[name], tensors_in(run.path / "merged")[name]
    return (old != new[: len(old)]).any(1).nonzero().flatten().tolist()


@pytest.fixture
def tagged(tmp_path):
    return tiny.write_rows(tmp_path / "tagged.jsonl", [{"prompt": "the boat", "completion": "[TOOL] north<a,b>"}] * 4)


def test_added_tokens_in_spare_rows_train(train, preview, base_of, tagged):
    base, flags = base_of("Llama 3"), {"add_tokens": '["[TOOL]", "<a,b>"]'}
    run = train("lora", model=base, data=tagged, save_merged_model=True, **flags)
    ids = AutoTokenizer.from_pretrained(run.path / "merged").convert_tokens_to_ids(["[TOOL]", "<a,b>"])
    assert changed_rows(run, base) == changed_rows(run, base, "lm_head.weight") == ids == [312, 313]
    assert {*ids} < {*preview(tagged, model=base, **flags)[0]["labels"]}
    assert "The rows of 2 added" in run.err


def test_brackets_are_part_of_a_token_and_an_unused_one_is_named(train, tagged):
    run = train("lora", data=tagged, add_tokens="[TOOL],[IDLE]", max_steps=1)
    assert run.record["settings"]["add_tokens"] == ["[TOOL]", "[IDLE]"]
    assert "The data never has [IDLE]" in run.err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma 4", "Qwen3.5"])
def test_a_multimodal_model_grows(train, tunecrate, base_of, tagged, tmp_path, family):
    base, tokens = base_of(family), ",".join([*(f"<{number}>" for number in range(18)), "[TOOL]"])
    run = train("lora", model=base, data=tagged, add_tokens=tokens, save_merged_model=True, save_dtype="fp32")
    merged, grown = served(run.path / "merged"), served(base)
    size = len(AutoTokenizer.from_pretrained(run.path / "merged"))
    assert merged.config.text_config.vocab_size == size > grown.config.text_config.vocab_size
    grown.resize_token_embeddings(size)
    torch.testing.assert_close(
        logits(merged), logits(PeftModel.from_pretrained(grown, run.path / "model")), atol=1e-4, rtol=0
    )
    losses = [
        tunecrate("eval", model, data=tagged, json=True).json["loss"] for model in (run.path, run.path / "merged")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_new_templates_tokens_train(train, model_of, tmp_path):
    (tmp_path / "template.jinja").write_text(tiny.TEMPLATE)
    base = model_of(template=None)
    run = train("lora", model=base, chat_template=tmp_path / "template.jinja", save_merged_model=True)
    assert changed_rows(run, base) == [2, 3, 4, 5]


def test_a_base_that_ships_a_template_it_never_learned(train, model, tmp_path):
    assert not [name for name in train("lora", max_steps=1).weights if "lora_" not in name]
    base = shutil.copytree(model, tmp_path / "base")
    tensors = {name: value.clone() for name, value in tensors_in(base).items()}
    tensors["lm_head.weight"][[2, 5]] = tensors["lm_head.weight"].mean(0) + 1e-3 * torch.randn(2, 32)
    save_file(tensors, base / "model.safetensors")
    assert changed_rows(train("lora", model=base, save_merged_model=True), base) == [2, 5]


def test_ids_that_the_config_reserves_are_skipped_and_the_card_loads_the_adapter(train, base_of, tagged):
    base, tokens = base_of("Gemma 3"), [f"<{number}>" for number in range(20)]
    run = train("lora", model=base, data=tagged, add_tokens=",".join(tokens), max_steps=1)
    ids = AutoTokenizer.from_pretrained(run.path / "model").convert_tokens_to_ids(tokens)
    assert set(range(ids[0], ids[-1])) - set(ids) == {323, 327}
    code = (run.path / "model/README.md").read_text().partition("tunecrate\n\n")[2].partition("\nThe licences")[0]
    names = {}
    exec(
        textwrap.dedent(code).replace("BASE_MODEL", str(base)).replace("PATH_OF_THIS_FOLDER", str(run.path / "model")),
        names,
    )
    assert logits(names["model"]).shape[-1] == ids[-1] + 1
    stops = json.loads((run.path / "model/generation_config.json").read_text())["eos_token_id"]
    assert names["model"].generation_config.eos_token_id == stops


def test_the_side_without_an_adapter_trains_its_rows(train, base_of, tagged):
    base, flags = base_of("Llama 3"), {"add_tokens": "[TOOL]", "lora_target_modules": "q_proj,embed_tokens"}
    assert changed_rows(
        train("lora", model=base, data=tagged, save_merged_model=True, **flags), base, "lm_head.weight"
    ) == [312]


def test_tables_for_speculative_decoding_grow_too(train, model, tagged, tmp_path):
    base, tensors = shutil.copytree(model, tmp_path / "base"), tensors_in(model)
    save_file(
        tensors | {"model.layers.2.shared_head.head.weight": tensors["lm_head.weight"] + 1}, base / "model.safetensors"
    )
    carried = train(model=base, data=tagged, add_tokens="[TOOL]").weights["model.layers.2.shared_head.head.weight"]
    assert torch.equal(carried[:-1], tensors["lm_head.weight"] + 1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{"add_tokens": "[TOOL]"}, {"quantize": "nf4"}])
def test_a_tied_model_spread_over_cards(train, cards, base_of, tagged, flags):
    cards(2)
    flags = flags | {"model": base_of("Qwen3"), "data": tagged, "max_steps": 2}
    assert train("lora", device_map="auto", **flags).losses == pytest.approx(
        train("lora", nproc=1, **flags).losses, abs=0.02
    )
