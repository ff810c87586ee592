"""Sweeps, and `compare`."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import forked, tiny
from tests.support.helpers import ROOT, Run, words
from trainer.errors import UsageError
from trainer.objectives import averaging
from trainer.settings import sweep


def test_compare_ranks_runs_and_names_what_differs(train, tunecrate, chats, tmp_path):
    slow, quick = (
        train("lora", val_set_size=3, learning_rate=rate, system_prompt=text)
        for rate, text in ((1e-5, "<u>"), (1e-3, "<u>old"))
    )
    tunecrate("eval", quick.path, generate=True, max_new_tokens=2)
    outcome = tunecrate("compare", slow.path, quick.path, output_dir=tmp_path / "page", json=True)
    losses = {str(run.path): run.series("eval_loss")[-1] for run in (slow, quick)}
    assert [(run["run"], run["eval_loss"]) for run in outcome.json] == sorted(losses.items(), key=lambda pair: pair[1])
    own = next(run for run in outcome.json if run["run"] == str(quick.path))
    assert own["settings"] == {"learning_rate": 1e-3, "system_prompt": "<u>old"} and "exact_match" in own["intervals"]
    page = (tmp_path / "page/compare.html").read_text()
    assert page.count("<polyline") == 8 and "<u>" not in page


@pytest.mark.slow
def test_compare_says_when_the_rows_differ_and_takes_any_run(train, tunecrate, tmp_path):
    runs = (
        train(val_set_size=3),
        train(val_set_size=3, learning_rate=1e-3),
        train(val_set_size=3, seed=1),
        train(stop_at_step=1, exits=75),
    )
    assert "same rows" not in tunecrate("compare", runs[0].path, runs[1].path).err
    outcome = tunecrate(
        "compare", *(run.path for run in runs), ROOT / "tests/fixtures/format-1/lora", output_dir=tmp_path
    )
    assert (
        "not scored on the same rows" in outcome.err
        and "not scored on the same rows" in (tmp_path / "compare.html").read_text()
    )
    assert outcome.out.splitlines()[-2].split()[:3] == [str(runs[3].path), "stopped", "-"]
    assert "not a run folder" in tunecrate("compare", tmp_path, exits=2).err


def test_the_standard_error_agrees_with_the_bootstrap():
    random = np.random.RandomState(0)
    tokens = random.randint(1, 50, 300).astype(float)
    loss = tokens * random.gamma(4, 0.5, 300)
    error = averaging.over_tokens(np.column_stack([loss, tokens, tokens]), {})["eval_loss_error"]
    draws = random.randint(300, size=(1000, 300))
    assert error == pytest.approx((loss[draws].sum(1) / tokens[draws].sum(1)).std(), rel=0.07)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sweep": "{lr: [1e-3, 1e-4]}"}, "--sweep sets it"),
        ({"sweep": "{lora_rank: [1, 2]}"}, "Use lora_r"),
        ({"sweep": "{lora_r: [4, many]}"}, "point lora_r-many"),
        ({"sweep": "{weight_decay: [1e-3, 0.001]}"}, "are the same"),
        ({"sweep": "{lora_r: 4}"}, "needs a list"),
        ({"sweep": "{output_dir: [a, b]}"}, "can't vary"),
        ({"sweep": "{churn_percent: [50]}"}, "belongs to `dyntrain`"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(train, flags, message):
    run = train("lora", exits=2, **flags)
    assert message in run.err and not run.path.exists()


@pytest.mark.parametrize("setting", ["system_prompt: [a, Hunter2Secret]", "data: [a.csv, 'https://me:hunter2@h/x']"])
def test_a_secret_names_no_folder(train, monkeypatch, setting):
    monkeypatch.setenv("MY_TOKEN", "Hunter2Secret")
    run = train("lora", data=None if "data" in setting else "a.csv", sweep=f"{{{setting}}}", exits=2)
    assert "secret" in run.err and "hunter2" not in run.err.lower() and not run.path.exists()


def test_a_secret_that_all_points_share_is_refused_before_any_is_written(train):
    run = train("lora", system_prompt="See https://me:hunter2@host/", sweep="{seed: [1, 2]}", exits=2)
    assert "a URL with a password" in run.err and not run.path.exists()


@pytest.mark.parametrize("command", ["lora", "train"])
def test_a_finished_point_is_checked_without_a_process(train, chats, tmp_path, monkeypatch, command):
    data = tmp_path / "rows.jsonl"
    data.write_text(chats.read_text())
    points = [train(command, data=data, seed=seed, output_dir=tmp_path / f"grid/seed-{seed}") for seed in (1, 2)]
    monkeypatch.setattr(subprocess, "Popen", None)
    grid = train(command, data=data, sweep="{seed: [1, 2]}", output_dir=tmp_path / "grid", json=True)
    assert {run["run"] for run in grid.outcome.json} == {str(point.path) for point in points}
    assert "point seed-1" in (refusal := grid.again(weight_decay=0.5, exits=2).err) and "weight_decay was" in refusal
    tiny.write_rows(data, tiny.chats(13, seed=1))
    assert "rows.jsonl" in grid.again(exits=2).err


@given(st.text("{}[]:, \n&*'-0.1") | st.builds("{{seed: [{}]}}".format, st.text("[],{}:1a ")))
def test_a_grid_is_read_or_refused(text):
    try:
        assert all(isinstance(value, str) for values in sweep.read_grid(text, "lora").values() for value in values)
    except UsageError as error:
        assert "--sweep" in str(error)


def test_a_recipe_can_hold_a_sweep(tunecrate, model, chats, tmp_path):
    (tmp_path / "grid.yaml").write_text(
        "sweep:\n  lora_r: [2, 4]\n  lora_target_modules: [[q_proj], [q_proj, v_proj]]\n"
    )
    plans = tunecrate("lora", recipe=tmp_path / "grid.yaml", model=model, data=chats, dry_run=True, json=True).json
    assert [plan["trainable_parameters"] for plan in plans] == [256, 448, 512, 896]
    assert plans[1]["run"] == "lora_r-2_lora_target_modules-q_proj-v_proj"


@pytest.mark.slow
def test_a_sweeps_folder_keeps_its_points_however_they_are_spelled(train, tunecrate):
    first = train("lora", val_set_size=3, sweep="{weight_decay: [1e-3], seed: [1]}")
    assert "Each seed may hold out other rows" in first.err
    first.again(sweep="{seed: [1], weight_decay: [0.001]}")
    first.again(sweep="{lora_r: [2]}")
    found = tunecrate("compare", first.path, json=True).json
    assert {run["run"].rpartition("/")[2] for run in found} == {"weight_decay-1e-3_seed-1", "lora_r-2"}
    assert "holds a sweep" in first.again(sweep=None, exits=2).err
    assert "lora_r-2" in tunecrate("eval", first.path, exits=2).err


def test_runs_with_other_held_out_rows_are_ranked_by_a_shared_evaluation(train, tunecrate, chats):
    runs = [train(val_set_size=3, seed=seed, learning_rate=rate) for seed, rate in ((1, 1e-5), (2, 1e-2))]
    losses = [tunecrate("eval", run.path, data=chats, json=True) for run in runs]
    assert "The run trained on" in losses[0].err
    outcome = tunecrate("compare", *(run.path for run in runs), json=True)
    assert [run["scores"]["loss"] for run in outcome.json] == sorted(one.json["loss"] for one in losses)
    assert "compare again" not in outcome.err


def test_a_result_that_is_no_better_and_a_patience_that_cannot_run_out_are_noted(train, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"text": "1234567890" * 9}])
    run = train(eval_data=other, early_stopping_patience=50)
    assert "no better than" in run.err and "--early_stopping_patience has no effect" in run.err


def killed_at(argv, run, step, log):
    process = forked.start(argv, log)
    run.wait_for_step(step)
    os.kill(process.pid, signal.SIGKILL)
    assert forked.wait(process) == -signal.SIGKILL


@pytest.mark.slow
def test_a_sweep_survives_kills_and_a_point_that_diverges(train, tunecrate, model, chats, tmp_path):
    flags = {"max_steps": 150, "global_batch_size": 4, "val_set_size": 3, "eval_steps": 50, "save_steps": 7}
    flags["warmup_ratio"] = 0
    grid = {
        "sweep": "{learning_rate: [1e-3, 1e30, 1e-4]}",
        "output_dir": tmp_path / "grid",
        "cache_dir": tmp_path / "cache",
    }
    argv, points = (
        words("lora", model=model, data=chats, **flags, **grid),
        [Run(tmp_path / f"grid/learning_rate-{rate}") for rate in ("1e-3", "1e-4")],
    )
    for point in points:
        killed_at(argv, point, 20, tmp_path / "log")
    result = tunecrate(*argv, json=True)
    assert "has failed before" in result.err and [run["status"] for run in result.json] == [
        "finished",
        "finished",
        "failed",
    ]
    for point, rate in zip(points, (1e-3, 1e-4), strict=True):
        assert [start["outcome"] for start in point.record["starts"]] == ["killed", "finished"]
        point.assert_same_as(train("lora", learning_rate=rate, **flags))
    assert len(list(tmp_path.glob("cache/tokens/*/meta.json"))) == 1 and (tmp_path / "grid/compare.html").exists()


@pytest.mark.slow
def test_a_signal_stops_a_sweep(model, chats, tmp_path):
    argv = words("sft", model=model, data=chats, max_steps=10**5, sweep="{seed: [1, 2]}", output_dir=tmp_path / "grid")
    process, point = forked.start(argv, tmp_path / "log"), Run(tmp_path / "grid/seed-1")
    point.wait_for_step(2)
    os.kill(process.pid, signal.SIGTERM)
    assert forked.wait(process) == 75 and point.checkpoints and not (tmp_path / "grid/seed-2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixed", "early"])
def test_a_run_killed_twice_ends_on_the_same_bits(train, model, chats, tmp_path, kind):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.chats(6, seed=1))
    flags = {
        "model": model,
        "data": chats,
        "max_steps": 60,
        "global_batch_size": 4,
        "learning_rate": 1e-2,
        "save_steps": 3,
        "warmup_ratio": 0,
    }
    own = {
        "mixed": {"data": f"{chats},{other}", "data_weights": "2,1"},
        "early": {"eval_data": other, "eval_steps": 2, "early_stopping_patience": 12},
    }
    whole, run = train(**flags | own[kind]), Run(tmp_path / "killed")
    for step in (5, 14):
        killed_at(words("sft", **flags | own[kind], output_dir=run.path), run, step, tmp_path / "log")
    train(**flags | own[kind], output_dir=run.path).assert_same_as(whole)
    assert whole.record.get("stopped_early", False) == (kind == "early")


@pytest.mark.gpu
@pytest.mark.slow
def test_each_gpu_takes_a_point(train, cards):
    cards(2)
    grid = train("lora", sweep="{seed: [1, 2]}")
    assert "seed-1, on GPU 0" in grid.err and "seed-2, on GPU 1" in grid.err
    assert list(json.loads((grid.path / "sweep.json").read_text())["points"]) == ["seed-1", "seed-2"]
    assert "on GPU" not in grid.again().err
    Run(grid.path / "seed-2").assert_same_as(train("lora", seed=2, nproc=1))
