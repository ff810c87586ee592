"""Faults that users have reported of other trainers and servers. The other kinds have tests beside their features."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import tiny
from tests.agents.test_using_tools import format_of
from tests.support import pictures, tickets
from tests.support.helpers import load
from trainer.agents.call_format import PROBE_TOOL, call_of
from trainer.data.images import decoding, locating


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3", "SmolVLM"])
def test_images_of_any_shape_or_mode_train_or_are_counted(train, sighted, tmp_path, family):
    """A mismatch of image tokens and features, from a cut, a pixel, a strip, or a side taken for the channels."""
    rows = [{"prompt": "no picture", "completion": "old"}]
    for number, (mode, size) in enumerate([("L", (1, 1)), ("RGBA", (3, 3)), ("P", (40, 3)), ("1", (1, 30))]):
        rows.append({"image": f"{number}.png", "prompt": "what", "completion": "red"})
        pictures.save(tmp_path / f"{number}.png", Image.new(mode, size))
    rows.append({"image": ["1.png"] * 30, "prompt": "what", "completion": "red"})
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = train("lora", model=sighted(family), data=data, max_length=150, max_steps=2)
    counts = run.record["data"]["counts"]["train"]
    assert (counts["examples"], counts["too_long"]) == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"on_policy": True}])
def test_a_teacher_with_spare_rows_in_its_head_teaches_the_same(train, sorter_of, tmp_path, flags):
    """As Qwen2.5's sizes have."""
    teacher = sorter_of().path / "model"
    padded = load(teacher)
    torch.manual_seed(0)
    padded.resize_token_embeddings(padded.config.vocab_size + 16)
    padded.save_pretrained(tmp_path / "padded")
    tiny.tokenizer().save_pretrained(tmp_path / "padded")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": row["message"]} for row in tickets.rows(8)])
    plain, wider = (
        train("distill", teacher=each, data=data, max_steps=1, max_completion_length=12, **flags)
        for each in (teacher, tmp_path / "padded")
    )
    assert wider.losses == pytest.approx(plain.losses, rel=0.02)  # These spare rows take a little of the probability.


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "lfm2_2_5_v3", "mistral_medium_3_5", "gemma4"])
def test_parallel_calls_keep_arguments_that_look_like_syntax(name):
    call_format, tokenizer = format_of(name)
    values = ['a "quoted" {brace}, [list]', "two\nlines: 007 é 中", "    return x\n", "\n\tit's f(a), g(b) "]
    calls = [call_of("probe_call", {"word": value, "count": 7}, number) for number, value in enumerate(values)]
    ids = tokenizer.encode(call_format._turn_text(calls), add_special_tokens=False)
    assert call_format.parse(ids, [PROBE_TOOL]).calls == calls


def test_predictions_keep_their_rows_and_are_the_same_in_any_batch(tunecrate, model, tmp_path):
    rows = [{"id": number, "prompt": row["prompt"][-1]["content"]} for number, row in enumerate(tiny.prompts(11))]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*rows, rows[0]])
    outputs = []
    for size in (1, 4):
        flags = {"output": tmp_path / f"{size}.jsonl", "per_device_eval_batch_size": size, "max_new_tokens": 8}
        tunecrate("predict", model, data=data, **flags)
        outputs.append(list(map(json.loads, flags["output"].read_text().splitlines())))
    assert outputs[0] == outputs[1]
    assert [row["id"] for row in outputs[0]] == [*range(11), 0]
    assert len({row["prediction"] for row in outputs[0]}) > 5


def test_the_transparent_value_of_a_16_bit_png_is_white(tmp_path):
    Image.fromarray(np.array([[15420, 30840]], np.uint16)).save(tmp_path / "scan.png", transparency=15420)
    assert np.asarray(decoding.decode(locating.read_file(tmp_path / "scan.png")))[0, :, 0].tolist() == [255, 120]


def test_on_policy_a_student_may_end_with_another_stop_token_than_its_teacher(train, sorter_of, tmp_path):
    """As a base model does. This one is its teacher, with the two stop tokens' rows of the head exchanged."""
    teacher = sorter_of().path / "model"
    student = load(teacher)
    stops = tiny.tokenizer().convert_tokens_to_ids(["<|end|>", "</s>"])
    head = student.lm_head.weight.data.clone()
    head[stops] = head[stops[::-1]]
    student.config.tie_word_embeddings = False
    student.lm_head.weight = torch.nn.Parameter(head)
    student.save_pretrained(tmp_path / "student")
    tiny.tokenizer().save_pretrained(tmp_path / "student")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": row["message"]} for row in tickets.rows(8)])
    flags = {"on_policy": True, "max_completion_length": 12, "max_steps": 2, "learning_rate": 1e-4}
    run = train("distill", model=tmp_path / "student", teacher=teacher, data=data, **flags)
    assert run.series("cut_answers")[0] < 1
    assert run.losses[0] == pytest.approx(0, abs=1e-5)


def test_predictions_tell_apart_images_of_one_name(tunecrate, sighted, tmp_path):
    names = ["test/red/0.png", "train/red/0.png"]
    for name in names:
        pictures.save(tmp_path / "pictures" / name, Image.new("RGB", (8, 8)))
    tunecrate("predict", sighted(), data=tmp_path / "pictures", output=tmp_path / "all.csv", max_new_tokens=1)
    assert [(row["image"], row["label"]) for row in tickets.read(tmp_path / "all.csv")] == [(n, "red") for n in names]
