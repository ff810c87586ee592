"""Every command on images."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import tunecrate as api
from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.support import pictures
from tests.support.helpers import ROOT, Run, words
from trainer import cli
from trainer.model.vision import feature_cache, tower
from trainer.runtime import processes


@pytest.fixture
def rows(tmp_path):
    return pictures.mixed_rows(tmp_path / "data")[0]


@pytest.fixture(scope="module")
def sorter(sighted, tmp_path_factory):
    """A run that has learned the colours. One picture is in the wrong folder."""
    folder = tmp_path_factory.mktemp("colours")
    data = pictures.colour_folder(folder / "data", 48)
    (data / "red" / "0.png").rename(data / "old" / "wrong.png")
    flags = {"model": sighted(), "data": data, "output_dir": folder / "run", "max_pixels": 256, "seed": 1}
    flags |= {"val_set_size": 6, "eval_samples": 2, "max_steps": 60, "learning_rate": 3e-3, "global_batch_size": 8}
    assert cli.main(words("sft", **flags)) == 0
    return Run(folder / "run")


def preference_rows(folder):
    pictures.mixed_rows(folder)
    rows = [{"image": f"{number}.png", "chosen": "the red boat", "rejected": "the old maps"} for number in range(4)]
    return tiny.write_rows(folder / "pairs.jsonl", rows)


WAYS = {
    "sft": ("sft", "Gemma 3", {}),
    "sft with its tower": ("sft", "Llama 4", {"train_vision": True}),
    "lora": ("lora", "SmolVLM", {"lora_dropout": 0.2}),
    "nf4": ("lora", "Qwen3-VL", {"quantize": "nf4", "gradient_checkpointing": True}),
    "nf4 with its tower": ("lora", "Gemma 4", {"quantize": "nf4", "train_vision": True}),
    "dyntrain": ("dyntrain", "Mistral 3", {}),
    "dpo": ("dpo", "Qwen3.5", {"use_lora": True}),
    "kto": ("kto", "Gemma 3", {"use_lora": True, "train_vision": True}),
    "grpo": ("grpo", "Qwen3-VL", {"reward": f"{ROOT}/benchmarks/grpo.py:varied", "max_completion_length": 6}),
}


@pytest.mark.quick_cases(1)
@pytest.mark.ci_cases(3)
@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_a_run_resumes_to_the_same_bits_on_an_empty_cache(train, tunecrate, sighted, rows, tmp_path, way, on):
    command, family, flags = WAYS[way]
    data = preference_rows(tmp_path / "pairs") if command in ("dpo", "kto") else rows
    flags = flags | {"model": sighted(family), "data": data, "eval_data": data, "cache_dir": tmp_path / "cache"}
    flags |= {"max_steps": 3, "learning_rate": 1e-3, "nproc": 1}
    unbroken = train(command, **flags)
    stopped = train(command, stop_at_step=1, exits=75, **flags)
    shutil.rmtree(tmp_path / "cache")
    stopped.again().assert_same_as(unbroken)
    if on == "gpu" and command != "grpo":
        assert unbroken.losses[0] == pytest.approx(train(command, use_cpu=True, **flags).losses[0], rel=0.02)
    if command in ("sft", "lora") and on == "cpu":
        shutil.rmtree(data.parent)  # The run has its own copy of the held-out images.
        scored = tunecrate("eval", model=unbroken.path, json=True).json["loss"]
        assert scored == pytest.approx(unbroken.record.get("saved_scores", {}).get("eval_loss", scored), abs=1e-4)
        assert scored == pytest.approx(unbroken.series("eval_loss")[-1], abs=0.05)


@pytest.mark.slow
def test_a_killed_run_resumes_on_an_empty_cache(train, sighted, rows, tmp_path):
    flags = {"model": sighted(), "data": rows, "max_steps": 150, "global_batch_size": 2, "save_steps": 5}
    flags |= {"learning_rate": 1e-2, "warmup_ratio": 0, "cache_dir": tmp_path / "cache"}
    folder = tmp_path / "killed"
    command = [sys.executable, ROOT / "entrypoint.py", *words("lora", output_dir=folder, **flags)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        processes.wait_until(lambda: any(folder.glob("checkpoints/step-*")) or process.poll() is not None)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache")
    assert train("lora", output_dir=folder, **flags).sha == train("lora", **flags).sha


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"elastic": True, "train_vision": True}, {"fsdp": True}, {"train_vision": True}])
def test_two_workers_train_what_one_does(train, sighted, rows, tmp_path, flags):
    flags = flags | {"model": sighted(), "data": rows, "max_steps": 4, "global_batch_size": 2, "warmup_ratio": 0}
    flags |= {"learning_rate": 1e-2, "micro_batch_tokens": 40}
    forked.run_ranks(words("lora", output_dir=tmp_path / "two", nproc=2, **flags), tmp_path / "log", free_port(), 0)
    one = train("lora", **flags | {"fsdp": None})
    assert Run(tmp_path / "two").losses == pytest.approx(one.losses, abs=0.01 if "fsdp" in flags else 1e-4)
    assert Run(tmp_path / "two").sha == one.sha or "elastic" not in flags


@pytest.mark.slow
def test_a_changed_image_is_changed_data(train, tunecrate, sighted, rows):
    stopped = train("lora", model=sighted(), data=rows, stop_at_step=2, exits=75)
    original = (rows.parent / "2.png").read_bytes()
    pictures.save(rows.parent / "2.png", pictures.noise(9, pictures.SIZES[2]))
    assert "an image of the data has changed" in stopped.again(exits=2).err
    assert tunecrate("verify", stopped.path, json=True, exits=4).json["checks"]["images"] == ["one has changed"]
    (rows.parent / "2.png").write_bytes(original)
    assert tunecrate("verify", stopped.again(exits=0).path, json=True).json["ok"]


def test_classes_are_learned_predicted_and_audited(tunecrate, sorter, tmp_path):
    assert sorter.record["class_scores"]["accuracy"] > 0.8
    new = pictures.colour_folder(tmp_path / "new", 6)
    (new / "red" / "broken.png").write_bytes(b"")
    output = tmp_path / "answers.csv"
    tunecrate("predict", sorter.path, data=new, output=output)
    answers = list(csv.DictReader(output.open(encoding="utf-8-sig")))
    assert [row["image"] for row in answers if row["error"]] == ["red/broken.png"]
    assert [row["prediction"] for row in answers if not row["error"]] == ["north"] * 2 + ["old"] * 2 + ["red"] * 2
    pictures.save(new / "red" / "broken.png", pictures.noise(0))
    assert "other images" in tunecrate("predict", sorter.path, data=new, output=output, exits=2).err

    tunecrate("audit", sorter.path, output=tmp_path / "suspects.csv")
    first = next(csv.DictReader((tmp_path / "suspects.csv").open(encoding="utf-8-sig")))
    assert (first["image"], first["suggestion"]) == ("old/wrong.png", "red")


def test_chat_the_merged_model_and_python_see_what_training_saw(tunecrate, sorter, tmp_path):
    new = pictures.colour_folder(tmp_path, 3)
    paths = {colour: next((new / colour).iterdir()) for colour in pictures.COLOURS}
    for colour, path in paths.items():
        chat = [pictures.user(str(path))]
        inputs = pictures.plain_inputs(sorter.path / "model", chat, new, as_prompt=True)
        assert inputs["pixel_values"].shape[1] == 1  # Its processor has the run's max_pixels.
        ids = pictures.plain_model(sorter.path / "model").generate(**inputs, max_new_tokens=1)
        assert pictures.tokenizer(sorter.path / "model").decode(ids[0, -1:]).strip() == colour
    turns = json.dumps([f"/image {paths['old']}", "the"])
    assert tunecrate("chat", sorter.path, turns=turns, json=True).json["answer"] == "old"
    assert "no image" in tunecrate("chat", sorter.path, turns='["/image none.png", "the"]', exits=2).err


@pytest.mark.slow
def test_python_takes_pil_images(sorter, tmp_path):
    rows = [{"image": pictures.Image.new("RGB", (9, 9), colour)} for colour in pictures.COLOURS.values()]
    answered = api.predict(sorter.path, rows)
    assert [row["prediction"] for row in answered] == list(pictures.COLOURS)
    assert answered[0]["image"] is rows[0]["image"]


def test_the_report_shows_thumbnails(tunecrate, sorter):
    tunecrate("eval", model=sorter.path, generate=True, output_dir=sorter.path.parent / "eval")
    page = (sorter.path / "report.html").read_text()
    assert len(re.findall(r'<img src="data:image/jpeg;base64,[\w+/=]+"', page)) > 2


@pytest.mark.slow
def test_an_adapter_keeps_its_tower_when_it_is_trained_further(train, sighted, rows, chats):
    first = train("lora", model=sighted(), data=rows, train_vision=True)
    for data in (rows, chats):
        assert train("lora", model=first.path, data=data).weights.keys() == first.weights.keys()
    frozen = train("lora", model=sighted(), data=rows)
    assert (
        "lacks a part in the vision tower"
        in train("lora", model=frozen.path, data=rows, train_vision=True, exits=2).err
    )
    assert "no images" in train("lora", model=sighted(), train_vision=True, exits=2).err


def test_the_plan_counts_the_tower(tunecrate, sighted, rows, chats):
    def plan(data, **flags):
        return tunecrate("lora", model=sighted(), data=data, dry_run=True, json=True, **flags).json

    network = pictures.plain_model(sighted()).model
    weights = sum(weight.nbytes for part in (network.vision_model, network.connector) for weight in part.parameters())
    assert "vision tower" not in plan(chats)["memory"]
    assert weights < plan(rows)["memory"]["vision tower"] < 10 * weights
    assert plan(rows, train_vision=True)["trainable_parameters"] > plan(rows)["trainable_parameters"]


@pytest.mark.slow
def test_damaged_features_are_computed_again_and_warm_ones_need_no_tower(train, sighted, rows, tmp_path, monkeypatch):
    flags = {"model": sighted(), "data": rows, "cache_dir": tmp_path / "cache"}
    cold = train("lora", **flags)
    first, second, *_ = (tmp_path / "cache" / "features").glob("*/*")
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9])
    assert train("lora", **flags).sha == cold.sha
    monkeypatch.delattr(tower.FrozenTower, "_model")
    assert train("lora", **flags).sha == cold.sha


def test_the_feature_cache_keeps_to_its_budget_and_drops_old_files_first(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "BUDGET", 45_000)
    features = torch.arange(2500.0)
    old = feature_cache.FeatureCache(tmp_path, "old")
    for image_id in (-1, -2, -3):
        old.write(image_id, features)
    for path in tmp_path.glob("*/*/*"):
        os.utime(path, (0, 0))
    new = feature_cache.FeatureCache(tmp_path, "new")
    for image_id in range(-1, -9, -1):
        new.write(image_id, features)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) <= 45_000
    assert [new.has(image_id) for image_id in range(-1, -9, -1)] == [True] * 4 + [False] * 4
    assert torch.equal(new.read(-2), features)
