import json
import math
import os
import shutil

import pytest
import torch

from benchmarks import tiny
from tests.support.helpers import load, mean_loss
from trainer.evaluation import preferences


@pytest.mark.parametrize("flags", [{}, {"batch_size": 1}, {"micro_batch_tokens": 70}, {"share_prefixes": False}])
def test_loss_and_accuracy_equal_a_plain_loop(tunecrate, preview, model_of, chats, flags):
    model, rows = model_of("gemma2"), preview(chats)
    scores, network = tunecrate("eval", model=model, data=chats, json=True, **flags).json, load(model)
    guesses = [
        network(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(1) == torch.tensor(row["labels"][1:])
        for row in rows
    ]
    assert scores["loss"] == pytest.approx(mean_loss(network, rows).item(), abs=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert scores["tokens"] == sum(label != -100 for row in rows for label in row["labels"])
    assert scores["token_accuracy"] == pytest.approx(torch.cat(guesses).sum().item() / scores["tokens"])


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("command", ["lora", "int8", "sft"])
def test_a_run_folder_brings_its_template_and_held_out_rows(train, tunecrate, tmp_path, command):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": word, "completion": word * 2} for word in tiny.WORDS])
    template = tiny.write_rows(tmp_path / "template.json", [{"instruction": "Q:", "output": "A:"}])
    run = train(command, data=data, prompt_template=template, system_prompt="Be brief.", val_set_size=4)
    template.unlink()
    assert tunecrate("eval", model=run.path, json=True).json["loss"] == pytest.approx(
        run.series("eval_loss")[-1], abs=1e-6
    )
    data.write_text(data.read_text().replace('"}', '!"}'))
    assert tunecrate("eval", model=run.path, json=True).json["loss"] == pytest.approx(run.series("eval_loss")[-1])


@pytest.mark.slow
def test_generation_compares_with_the_base_and_gates(train, tunecrate, tmp_path):
    rows = [
        {"prompt": "red", "completion": '{"a": 1}'},
        {"question": "old", "options": ["boat", "maps"], "answer": "maps"},
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    flags = {
        "model": train(data=data, max_steps=60).path,
        "data": data,
        "generate": True,
        "max_new_tokens": 12,
        "output_dir": tmp_path,
    }
    scores = tunecrate("eval", compare=True, json=True, fail_under="exact_match=1", **flags).json
    assert [scores[name] for name in ("exact_match", "rouge_l", "json_valid", "stop_rate", "choice_accuracy")] == [
        1,
        1,
        0.5,
        1,
        1,
    ]
    assert scores["base"]["exact_match"] == 0
    assert scores["comparison"]["loss"]["difference_interval"][1] < 0
    predictions = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert [line["prediction"] for line in predictions] == ['{"a": 1}', "B"]
    assert "95%" in tunecrate("eval", compare=True, **flags).out
    assert "json_valid is 0.5" in tunecrate("eval", fail_under="json_valid=0.9", exits=4, **flags).err
    assert "loss is" in tunecrate("eval", fail_over=0, exits=4, **flags).err
    assert "Did you mean loss" in tunecrate("eval", fail_over="los=1", exits=2, **flags).err


def test_generation_is_seeded_and_batching_changes_no_answer(tunecrate, model, chats, tmp_path):
    def predictions(**flags):
        tunecrate(
            "eval", model=model, data=chats, generate=True, max_new_tokens=5, limit=4, output_dir=tmp_path, **flags
        )
        return (tmp_path / "predictions.jsonl").read_text()

    assert predictions() == predictions(batch_size=1)
    assert predictions(temperature=1) == predictions(temperature=1) != predictions(temperature=1, seed=1)


def test_a_local_harness_task(tunecrate, model, tmp_path):
    data = tiny.write_rows(
        tmp_path / "task.jsonl", [{"q": word, "choices": ["red", "old maps"], "label": 0} for word in ("the", "a")]
    )
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
    }
    task |= {
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    tiny.write_rows(tmp_path / "mine.yaml", [task])
    scores = tunecrate(
        "eval", model=model, tasks="mine", include_path=tmp_path, json=True, fail_under="mine/acc=1"
    ).json
    assert scores["mine/acc"] == 1  # One token is far likelier than two.


@pytest.mark.parametrize("changed", ["base", "parent"])
def test_a_reference_that_changes_while_it_is_scored_is_refused(
    train, tunecrate, model, tmp_path, monkeypatch, changed
):
    """Neither is named on the command line: preference data brings them in."""
    start = folder = shutil.copytree(model, tmp_path / "base")
    if changed == "parent":
        start = train("lora", max_steps=1).path
        folder = start / "model"
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(4))
    run = train("dpo", model=start, data=pairs, max_steps=1)
    rewards = preferences.rewards

    def after_a_write(*arguments):
        os.utime(next(folder.glob("*.safetensors")), (0, 0))
        return rewards(*arguments)

    monkeypatch.setattr(preferences, "rewards", after_a_write)
    assert "changed or removed while it was in use" in tunecrate("eval", run.path, data=pairs, exits=1).err


def test_without_its_copy_a_run_reads_only_its_eval_data_again(train, tunecrate, tmp_path):
    data = tiny.write_rows(tmp_path / "train.jsonl", tiny.chats(4))
    eval_data = tiny.write_rows(tmp_path / "eval.jsonl", tiny.chats(3, 5))
    run = train(data=data, eval_data=eval_data, max_steps=1)
    (run.path / "held_out.rows").unlink()
    data.unlink()
    assert tunecrate("eval", run.path, json=True).json["loss"] == pytest.approx(run.series("eval_loss")[-1], abs=1e-6)
    tiny.write_rows(eval_data, tiny.chats(3, 6))
    assert "held-out rows are lost" in tunecrate("eval", run.path, exits=2).err
