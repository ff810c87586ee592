"""The precision that a GPU without bf16 computes in."""

import io
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from trainer.model.runner import ModelRunner
from trainer.settings import request as requests
from trainer.setup import device

pytestmark = pytest.mark.gpu
SHORT = {"max_steps": 3, "learning_rate": 1e-3, "nproc": 1}
T4 = "7.5"


@pytest.fixture(autouse=True)
def t4(cards, simulated):
    cards(capability=T4)


@pytest.fixture
def dtypes(monkeypatch):
    """The precisions in which models have computed."""
    seen = set()
    autocast = ModelRunner.autocast

    def recording(runner):
        seen.add(runner.dtype)
        return autocast(runner)

    monkeypatch.setattr(ModelRunner, "autocast", recording)
    return seen


@pytest.mark.parametrize(
    ("capability", "family", "flags", "expected"),
    [
        (T4, "qwen3", {}, torch.float16),
        (T4, "qwen3", {"recipe": "qlora"}, torch.float16),
        (T4, "qwen3", {"fp16": "false"}, torch.float32),
        (T4, "qwen3", {"bf16": "false"}, torch.float32),
        (T4, "qwen3", {"recipe": "qlora", "fp16": "false"}, torch.float32),
        (T4, "qwen3", {"use_cpu": "true"}, torch.float32),
        (T4, "gemma3", {"recipe": "qlora"}, torch.float32),
        (T4, "gemma3n_text", {}, torch.float32),
        (T4, "gemma4_text", {}, torch.float32),
        (T4, "gpt_oss", {}, torch.float32),
        (T4, "gpt_oss", {"fp16": "true"}, torch.float16),
        ("8.0", "qwen3", {}, torch.bfloat16),
        ("8.0", "qwen3", {"fp16": "false"}, torch.bfloat16),
        ("8.0", "qwen3", {"bf16": "false"}, torch.float32),
    ],
)
def test_the_precision_follows_the_gpu_the_family_and_the_flags(cards, capability, family, flags, expected):
    cards(capability=capability)
    request, machine = device.choose(requests.resolve("lora", flags))
    request, machine = device.for_model(request, machine, AutoConfig.for_model(family))
    assert machine.dtype == expected
    assert (request.settings.fp16, request.settings.bf16) == (expected == torch.float16, expected == torch.bfloat16)


@pytest.mark.slow
def test_a_run_takes_fp16_with_a_loss_scale_and_resumes_in_it(train, cards, tmp_path, dtypes):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("bf16: true\nwarmup_ratio: 0\n")
    stopped = train("lora", recipe=recipe, stop_at_step=1, exits=75, **SHORT)
    assert "fp16 was" in stopped.again(fp16=False, exits=2).err
    stopped.again(fp16=None, stop_at_step=2, exits=75)
    shutil.copytree(stopped.path, tmp_path / "moved")
    stopped.again().assert_same_as(train("lora", fp16=True, **SHORT))

    cards(capability="9.0")
    stopped.again(output_dir=tmp_path / "moved")
    assert dtypes == {torch.float16}


def test_a_run_from_when_fp32_was_the_default_resumes_in_fp32(train, dtypes):
    stopped = train("lora", fp16=False, stop_at_step=1, exits=75, **SHORT)
    assert stopped.record["requested"]["fp16"] is False  # As every earlier release recorded its default.
    stopped.again(fp16=None).assert_same_as(train("lora", bf16=False, **SHORT))
    assert dtypes == {torch.float32}


def test_a_run_that_moves_from_a_cpu_gets_a_loss_scale(train):
    run = train("lora", use_cpu=True, stop_at_step=1, exits=75, **SHORT).again(use_cpu=None, stop_at_step=2, exits=75)
    (state,) = run.path.glob("checkpoints/step-*2/state.json")
    assert run.record["settings"]["fp16"]
    assert json.loads(state.read_text())["loss_scale"]["value"] > 1


def test_eval_and_chat_take_fp16(tunecrate, model, chats, monkeypatch, dtypes):
    loss = tunecrate("eval", model=model, data=chats, json=True).json["loss"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"red\n")))
    assert tunecrate("chat", model, max_new_tokens=2, json=True).lines
    assert dtypes == {torch.float16}
    on_cpu = tunecrate("eval", model=model, data=chats, use_cpu=True, json=True).json["loss"]
    assert loss == pytest.approx(on_cpu, abs=0.01)


@pytest.mark.parametrize("everywhere", [True, False], ids=["at the self-test", "only in the data"])
def test_an_overflow_names_the_flag_that_cures_it(train, tunecrate, model, tmp_path, everywhere):
    folder = shutil.copytree(model, tmp_path / "overflowing")
    weights = load_file(folder / "model.safetensors")
    rare_token = 4
    weights["model.embed_tokens.weight"][slice(None) if everywhere else rare_token, 0] = 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    ids = [7, rare_token, 8, 9]
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"input_ids": ids, "labels": ids}))

    scored = tunecrate("eval", model=folder, data=data, exits=3)
    assert "--fp16 false" in scored.err
    assert ("test input" in scored.err) == everywhere
    assert "--fp16 false" in train("lora", model=folder, data=data, exits=3, **SHORT).err
    assert tunecrate("eval", model=folder, data=data, fp16=False, json=True).json["loss"] > 0
