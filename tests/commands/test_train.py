"""`train` chooses for the user."""

import shlex

import pytest
from transformers import LlamaConfig

from benchmarks import tiny
from tests.support.helpers import Run
from trainer.setup import defaults


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.chats(150))


@pytest.mark.slow
def test_it_equals_the_command_that_it_prints_and_a_resume_keeps_its_choices(
    tunecrate, model, rows, tmp_path, monkeypatch
):
    first, second = Run(tmp_path / "first"), Run(tmp_path / "second")
    stopped = tunecrate("train", model=model, data=rows, output_dir=first.path, stop_at_step=9, exits=75)
    monkeypatch.setattr(defaults, "MEASURED_LEARNING_RATE", 0.5)
    assert "--generate --compare" in tunecrate("train", model=model, data=rows, output_dir=first.path).out
    program, *words = shlex.split(stopped.err.partition("This stands for:\n")[2].splitlines()[0])
    tunecrate(*(word for word in words if not word.startswith(("--stop_at", "--output_dir"))), output_dir=second.path)
    first.assert_same_as(second)
    record = first.record
    assert (program, record["command"], record["data"]["counts"]["train"]["held_out"]) == ("tunecrate", "lora", 15)
    assert first.lines[0]["step"] == 0 and len(record["samples"]) == 3 and record["best_step"]


def test_any_flag_overrides_a_choice(tunecrate, model, rows, chats):
    flags = {"max_steps": 3, "warmup_steps": 1, "eval_data": chats, "per_device_train_batch_size": 2, "use_lora": False}
    plan = tunecrate("train", model=model, data=rows, dry_run=True, json=True, **flags).json
    expected = {"warmup_ratio": 0, "val_set_size": 0, "global_batch_size": 2, "learning_rate": 1e-4, "eval_steps": 1}
    assert {name: plan["settings"][name] for name in expected} == expected
    assert plan["steps"] == 3 and plan["trainable_parameters"] == plan["parameters"]


@pytest.mark.parametrize(("gib", "quantize"), [(24, None), (12, "nf4")])
def test_it_quantizes_only_if_the_plan_needs_it(tunecrate, rows, tmp_path, gib, quantize):
    LlamaConfig(num_hidden_layers=8, intermediate_size=60000, dtype="bfloat16").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    plan = tunecrate("train", model=tmp_path, data=rows, dry_run=True, json=True, device_memory=gib).json
    assert plan["fits"] and (plan["settings"]["quantize"], plan["settings"]["learning_rate"]) == (quantize, 2e-4)


def test_a_handful_of_rows_is_trained_without_a_score(tunecrate, model, tmp_path):
    rows = tiny.write_rows(tmp_path / "few.jsonl", tiny.chats(3))
    outcome = tunecrate("train", model=model, data=rows, output_dir=tmp_path / "run", json=True)
    assert "too few new prompts" in outcome.err and (outcome.json["step"], outcome.json["eval_loss"]) == (10, None)


def test_on_a_gpu_it_trains_and_goes_on(tunecrate, model, rows, tmp_path):
    for start, folder in ((model, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        tunecrate("train", model=start, data=rows, max_steps=3, eval_samples=0, nproc=1, output_dir=folder)
    first, second = (Run(tmp_path / name).series("eval_loss") for name in ("first", "second"))
    assert second[0] == min(first[1:])
