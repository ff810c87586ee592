"""Held-out rows are new to the model, and stay with the run."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny, tiny_reward
from trainer.data import held_out


def questions(numbers):
    return [{"prompt": f"question {number}", "completion": tiny.WORDS[number % 7]} for number in numbers]


def kept_prompts(run):
    lines = (run.path / "held_out.rows").read_text().splitlines()
    return [json.loads(line)["original"]["columns"]["prompt"] for line in lines]


@given(st.lists(st.integers(1, 12), min_size=2, max_size=40), st.integers(1, 10), st.integers(0, 9), st.data())
def test_no_prompt_is_on_both_sides_or_was_seen(prompts, count, seed, data):
    prompts = np.array(prompts, dtype=np.uint64)
    seen = np.array(data.draw(st.lists(st.integers(1, 12), max_size=3)), dtype=np.uint64)
    edge = data.draw(st.integers(0, len(prompts) - 1))
    sources = [part for part in np.split(np.arange(len(prompts)), [edge]) if len(part)]
    chosen = held_out.by_prompt(prompts, count, seed, sources, seen)
    assert set(prompts[chosen]).isdisjoint({*prompts[~chosen], *seen})
    assert all(not chosen[source].all() for source in sources)


def test_equal_prompts_stay_on_one_side(train, tmp_path):
    rows = [row | {"completion": answer} for row in questions(range(8)) for answer in ("red", "old", "red")]
    run = train("lora", data=tiny.write_rows(tmp_path / "rows.jsonl", rows), val_set_size=6)
    assert len(kept_prompts(run)) == 6 and len(set(kept_prompts(run))) == 2


@pytest.mark.slow
def test_an_edit_moves_few_rows(train, tmp_path):
    rows = questions(range(100))
    before = train("lora", data=tiny.write_rows(tmp_path / "before.jsonl", rows), val_set_size=20)
    edited = [row | {"completion": "corrected"} for row in rows[2:] + questions([100, 101])]
    random.Random(0).shuffle(edited)
    after = train("lora", data=tiny.write_rows(tmp_path / "after.jsonl", edited), val_set_size=20, system_prompt="Hi")
    assert len(set(kept_prompts(before)) & set(kept_prompts(after))) >= 16
    assert kept_prompts(before.again(seed=1, overwrite=True)) != kept_prompts(after)


def test_rows_with_one_prompt_cannot_be_split(train, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Say a word.", "completion": w} for w in tiny.WORDS])
    assert "they all have the same prompt" in train("lora", data=data, val_set_size=2, exits=2).err
    assert "not scored" in train("train", data=data).err


@pytest.mark.slow
@pytest.mark.parametrize("through", ["run", "adapter", "merged"])
def test_a_continued_run_holds_out_only_what_no_parent_trained_on(train, tunecrate, tmp_path, through):
    first = train("lora", data=tiny.write_rows(tmp_path / "first.jsonl", questions(range(30))))
    start = {"run": first.path, "adapter": first.path / "model", "merged": tmp_path / "merged"}[through]
    if through == "merged":
        tunecrate("merge", first.path, output_dir=start, check=False)
    second = train("lora", model=start, data=tiny.write_rows(tmp_path / "second.jsonl", questions(range(30, 40))))
    pairs = [{"prompt": row["prompt"], "chosen": "red", "rejected": "old"} for row in questions(range(46))]
    flags = {"model": second.path, "data": tiny.write_rows(tmp_path / "pairs.jsonl", pairs), "val_set_size": 4}
    third = train("dpo", stop_at_step=2, exits=75, **flags)
    assert len(kept_prompts(third)) == 4 and all(int(text.split()[1]) >= 40 for text in kept_prompts(third))
    (second.path / "prompts.hashes").unlink()
    assert "Resuming from step 2" in third.again().err


def test_a_file_that_the_parent_trained_on_has_nothing_to_hold_out(train):
    parent = train("lora")
    assert "has trained on them" in train("lora", model=parent.path, val_set_size=3, exits=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows", "flags"),
    [
        ("lora", tiny.chats, {}),
        ("dpo", tiny.pairs, {"use_lora": True}),
        ("kto", tiny.labelled, {"use_lora": True}),
        (
            "grpo",
            tiny.chats,
            {"use_lora": True, "reward": tiny_reward.NAME, "max_completion_length": 4},
        ),
    ],
)
def test_eval_scores_the_same_rows_after_the_file_has_changed(train, tunecrate, tmp_path, command, rows, flags):
    files = [tiny.write_rows(tmp_path / f"{seed}.jsonl", rows(12, seed)) for seed in (0, 5)]
    run = train(command, data=",".join(map(str, files)), val_set_size=6, **flags)
    options = {"generate": True, "metric": tiny_reward.NAME, "max_new_tokens": 4, "json": True}
    kept = (run.path / "held_out.rows").read_bytes()
    (run.path / "held_out.rows").write_bytes(kept[:-9])
    from_the_files = tunecrate("eval", run.path, output_dir=tmp_path / "scores", **options).json
    assert "held_out.rows is missing or has changed" in tunecrate("verify", run.path, exits=4).err

    (run.path / "held_out.rows").write_bytes(kept)
    tiny.write_rows(files[0], rows(3))
    files[1].unlink()
    assert tunecrate("eval", run.path, output_dir=tmp_path / "scores", **options).json == from_the_files


def test_a_large_group_stays_in_training():
    prompts = np.array([1] * 39 + [2], dtype=np.uint64) << np.uint64(40)
    for seed in range(8):
        assert held_out.by_prompt(prompts, 4, seed, [np.arange(40)], held_out.NO_PROMPTS).sum() == 1


def test_another_system_message_makes_no_prompt_new(train, tmp_path):
    parent = train("lora", data=tiny.write_rows(tmp_path / "first.jsonl", questions(range(20))), system_prompt="Hi")
    rows = [row | {"system": "Hi"} for row in questions(range(24))]
    child = train("lora", model=parent.path, data=tiny.write_rows(tmp_path / "second.jsonl", rows), val_set_size=4)
    assert kept_prompts(child) == [row["prompt"] for row in rows[20:]]


def test_prompts_that_differ_only_in_their_system_message_can_be_split(train, tmp_path):
    rows = [{"system": word, "prompt": "Which word?", "completion": word} for word in tiny.WORDS]
    run = train("lora", data=tiny.write_rows(tmp_path / "rows.jsonl", rows), val_set_size=3, stop_at_step=1, exits=75)
    assert len(kept_prompts(run.again())) == 3


def test_a_merged_model_whose_run_was_replaced_knows_its_files_names(train, tunecrate, tmp_path):
    files = [tiny.write_rows(tmp_path / f"{n}.jsonl", questions(range(n, n + 10))) for n in (0, 10)]
    run = train("lora", data=files[0])
    tunecrate("merge", run.path, output_dir=tmp_path / "merged", check=False)
    run.again(data=files[1], overwrite=True)
    child = train("lora", model=tmp_path / "merged", data=",".join(map(str, files)), val_set_size=4)
    assert all(int(text.split()[1]) >= 10 for text in kept_prompts(child))
