"""A small update through each step of an export, and what else the converter must get right."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGUFReader
from transformers import AutoTokenizer

from benchmarks import tiny
from tests.support.servers.inference import convert_in_process, llama_server
from trainer.export.conversion import Conversion
from trainer.model.saving import rounding
from trainer.run import results
from trainer.settings.groups.model import ModelSettings

pytestmark = pytest.mark.service
SMALL_STEP = {"learning_rate": 1e-5, "max_steps": 2, "warmup_ratio": 0}


@pytest.fixture(autouse=True)
def quick_converter(monkeypatch):
    convert_in_process(monkeypatch)


@pytest.fixture
def rows(tmp_path):
    def write(*answers):
        questions = [tiny.sentence(random.Random(seed), 3) for seed in range(8)]
        pairs = [{"instruction": text, "output": answers[at % len(answers)]} for at, text in enumerate(questions)]
        data = tiny.write_rows(tmp_path / f"{answers[0]}.jsonl", pairs)
        return {"data": data, "eval_data": data}

    return write


@pytest.fixture
def base(train, rows, tmp_path):
    """In bf16, with answers that end."""
    untrained = tiny.save_model(tmp_path / "random", for_gguf=True, dtype="bfloat16", hidden_size=128, head_dim=32)
    return train(model=untrained, max_steps=20, learning_rate=3e-3, **rows("yes", "no")).path / "model"


@pytest.fixture
def export(tunecrate, tmp_path):
    def run(model, quantization, **flags):
        flags = {"quantization": quantization, "max_new_tokens": 16, "json": True} | flags
        return tunecrate("export", model, output_dir=tmp_path / f"gguf-{quantization}", **flags)

    return run


@pytest.mark.ci_cases(2)
@pytest.mark.parametrize("kind", ["adapter", "adapter over nf4", "merged", "full"])
def test_an_update_below_16_bits_survives(train, tunecrate, export, base, rows, tmp_path, kind):
    flags = {"full": {"command": "sft", "save_dtype": "float32"}, "adapter over nf4": {"quantize": "nf4"}}.get(kind, {})
    model = train(**{"command": "lora"} | flags, model=base, **SMALL_STEP, **rows("maybe")).path
    if kind == "merged":
        tunecrate("merge", model, output_dir=(model := tmp_path / "merged"))
    for quantization in ("bf16", "f16", "q8_0") if kind in ("adapter", "full") else ("q8_0",):
        check = export(model, quantization, data=rows("maybe")["data"]).json["check"]
        assert check["effect_kept"] - check["effect_margin"] >= 0.5
        assert abs(check["effect_kept"] - 1) <= 0.15 + check["effect_margin"]


@pytest.mark.parametrize(("quantization", "finer"), [("bf16", "f32"), ("q8_0", "f16")])
def test_an_erased_update_fails_and_leaves_nothing(
    train, export, base, rows, monkeypatch, tmp_path, quantization, finer
):
    run = train("lora", model=base, **SMALL_STEP, **rows("maybe")).path
    with monkeypatch.context() as patch:
        patch.setattr(rounding, "stochastic", lambda tensor, dtype, _seed: tensor.to(dtype))
        assert f"of what the training changed. Give --quantization {finer}." in export(run, quantization, exits=4).err
    assert not list(tmp_path.glob("*gguf*"))
    assert "of what the training changed is in the export" in export(run, finer, json=False).out


def test_a_second_run_is_measured_from_where_it_began(train, export, base, rows, monkeypatch, tmp_path):
    """The first run's large update survives any rounding, and must not hide the loss of the second's."""
    first = train("lora", model=base, learning_rate=3e-3, **rows("yes")).path
    pairs = [{"prompt": word, "chosen": "no", "rejected": "yes"} for word in tiny.WORDS]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    second = train("dpo", model=first, data=data, **SMALL_STEP).path
    assert export(second, "f32").json["check"]["effect_kept"] == pytest.approx(1, abs=0.1)
    write, earlier = Conversion.write, results.find(str(first), ModelSettings())
    monkeypatch.setattr(
        Conversion,
        "write",
        lambda conversion, weights, *files: write(conversion, replace(weights, adapter=earlier), *files),
    )
    assert "of what the training changed" in export(second, "f16", exits=4).err


def test_a_base_that_has_moved_is_said_and_can_be_named(train, export, base, rows, tmp_path):
    run = train(model=base, learning_rate=1e-3, **rows("yes")).path
    moved = base.rename(tmp_path / "moved")
    outcome = export(run, "bf16")
    assert outcome.json["check"]["effect_kept"] is None
    assert "give --base." in outcome.err
    assert export(run, "f16", base=moved).json["check"]["effect_kept"] == pytest.approx(1, abs=0.05)


def test_no_local_path_is_in_the_gguf_or_the_modelfile(train, export, base, rows, tmp_path):
    config = (base / "config.json").read_text()
    (base / "config.json").write_text(config.replace("{", '{"_name_or_path": "alice/private-folder",', 1))
    exported = export(train("lora", model=base, **rows("yes")).path, "q8_0", check=False, max_new_tokens=None).json
    assert GGUFReader(exported["gguf"]).fields["general.name"].contents() == "run-1"
    for path in (exported["gguf"], exported["modelfile"]):
        content = Path(path).read_bytes().lower()
        assert tmp_path.name.encode() not in content, path
        assert b"private" not in content, path


@pytest.fixture(scope="module")
def published_tokenizer():
    code = (
        "from huggingface_hub import snapshot_download as get;"
        "print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns='tokenizer*'))"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output([sys.executable, "-c", code], env=online, text=True).strip()


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])  # Ollama runs the second with a tokenizer of its own.
def test_added_tokens_that_are_in_the_converters_sample_text(
    published_tokenizer, train, export, rows, ollama, tmp_path, architecture
):
    folder = tiny.save_model(tmp_path / "base", architecture, template=None, vocab_size=49152, eos_token_id=2)
    AutoTokenizer.from_pretrained(published_tokenizer).save_pretrained(folder)
    run = train(model=folder, add_tokens="工作,🚀,3333,<tool>", max_steps=25, learning_rate=3e-2, **rows("工作🚀")).path
    exported = export(run, "f16").json
    tokenizer, chat = AutoTokenizer.from_pretrained(run / "model"), [{"role": "user", "content": "a 工作🚀<tool>3333"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert set(range(49152, 49156)) <= set(expected)
    with llama_server(exported["gguf"]) as served:
        reply, sent = served(chat, 8)
    assert sent == expected
    assert reply["choices"][0]["message"]["content"] == "工作🚀"
    ollama.create("added", exported["modelfile"])
    reply = ollama.chat("added", chat, 8)
    assert (reply["prompt_eval_count"], reply["message"]["content"]) == (len(expected), "工作🚀")
