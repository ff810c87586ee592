"""Runs that an earlier release stopped go on with its defaults and its split. Never write their fixtures again."""

import json
import shutil

import numpy as np
import pytest

from tests.support.helpers import ROOT, Run
from trainer.objectives.episode_record import EpisodeRecord
from trainer.respondents.connection import Connection
from trainer.respondents.reply_log import ReplyLog
from trainer.runtime import console
from trainer.settings import redaction

FIXTURES = ROOT / "tests/fixtures"
# Release 1.1 stopped each at step 2. `runs.json` has the command, and the metrics of the same run without a stop.
RUNS = json.loads((FIXTURES / "format-1-defaults/runs.json").read_text())
SECRET = "made-up-secret"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format-1-defaults", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/base", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "FORMER_SECRETS", {})
    monkeypatch.setattr(redaction, "_restored", {})
    return tmp_path


def resume(tunecrate, name, **flags):
    return tunecrate(*RUNS[name]["command"].split(), model="base", output_dir=name, **flags)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"secret"}))
def test_a_run_at_the_old_defaults_ends_as_it_would_have(tunecrate, stored, name):
    assert "Resuming from step 2" in resume(tunecrate, name).err
    for metric in ("loss", "eval_loss", "learning_rate"):
        tolerance = {"rel": 1e-6} if metric == "learning_rate" else {"abs": 1e-3 if name == "int8" else 2e-5}
        assert Run(stored / name).series(metric) == pytest.approx(RUNS[name][metric], **tolerance)
    assert "already finished" in resume(tunecrate, name).err
    tunecrate("verify", name)


def test_another_rate_is_still_refused(tunecrate, stored):
    assert "learning_rate was 5e-05" in resume(tunecrate, "lora", learning_rate=1e-3, exits=2).err


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_run_that_kept_no_hashes_still_passes_on_what_it_trained_on(tunecrate, stored, is_edited):
    resume(tunecrate, "lora")
    held_out = (stored / "lora/held_out.rows").read_text().splitlines()
    (stored / "lora/prompts.hashes").unlink()
    flags = {"model": "lora", "data": "chats.jsonl", "val_set_size": 4, "max_steps": 2, "output_dir": "next"}
    if is_edited:
        rows = (stored / "chats.jsonl").read_text().splitlines(keepends=True)
        (stored / "chats.jsonl").write_text("".join(rows[1:]))
        assert "has trained on them" in tunecrate("lora", exits=2, **flags).err
        return
    tunecrate("lora", **flags)
    assert (stored / "next/held_out.rows").read_text().splitlines() == held_out


@pytest.mark.slow
def test_a_secret_in_an_old_runs_prompt_is_restored_and_never_written(tunecrate, stored, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "rotated-since")
    resume(tunecrate, "secret")
    run = Run(stored / "secret")
    assert run.losses == pytest.approx(RUNS["secret"]["loss"], abs=2e-5)
    assert [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    console.FORMER_SECRETS.clear()
    assert "Set DB_PASSWORD" in tunecrate("eval", run.path, exits=2).err

    monkeypatch.setenv("DB_PASSWORD", SECRET)
    loss = tunecrate("eval", run.path, json=True).json["loss"]
    assert loss == pytest.approx(run.record["saved_scores"]["eval_loss"], abs=1e-5)
    further = tunecrate("sft", model=run.path, data="chats.jsonl", output_dir="next", exits=2)
    assert "--system_prompt holds the value of DB_PASSWORD" in further.err


@pytest.mark.parametrize(
    "run", ["format-2/sft", "format-2/dpo", *(f"format-2-commands/{name}" for name in ("lora", "dyntrain", "simpo"))]
)
def test_a_run_of_format_2_ends_as_it_would_have(tunecrate, stored, run):
    fixture, name = run.split("/")
    shutil.copytree(FIXTURES / fixture, stored / "new")
    expected = json.loads((stored / "new/runs.json").read_text())[name]
    resumed = tunecrate(*expected["command"].split(), model="base", output_dir=f"new/{name}")
    assert "Resuming from step 2" in resumed.err
    for metric in ("loss", "eval_loss", "learning_rate"):
        assert Run(stored / "new" / name).series(metric) == pytest.approx(expected[metric], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distill", "agent"])
def test_a_teachers_answers_and_episodes_of_format_2_are_read(tunecrate, stored, name):
    shutil.copytree(FIXTURES / "format-2-answers", stored, dirs_exist_ok=True)
    expected = json.loads((stored / "runs.json").read_text())[name]
    assert "Resuming from step 2" in tunecrate(*expected["command"].split(), output_dir=name).err
    for metric in ("grad_norm", "eval_loss"):
        assert Run(stored / name).series(metric) == pytest.approx(expected[metric], rel=1e-3)
    if name == "agent":
        groups = EpisodeRecord(stored / "agent/episodes").read("step-1")
        assert any(sample.given for group in groups for sample in group.samples)
        assert np.mean([group.rewards for group in groups]) == pytest.approx(Run(stored / name).series("reward")[0])


def test_paid_replies_and_grades_of_format_2_are_read(tunecrate, stored, monkeypatch):
    shutil.copytree(FIXTURES / "format-2-replies", stored, dirs_exist_ok=True)
    monkeypatch.setattr(Connection, "post", lambda *_: pytest.fail("A stored answer was asked for again."))
    command = json.loads((stored / "runs.json").read_text())["distill"]["command"]
    tunecrate(*command.split(), model="base", output_dir="distill")
    lines = map(json.loads, (stored / "distill/teacher/answers.jsonl").read_text().splitlines())
    assert [line["messages"][-1]["content"] for line in lines] == ["red boat", "maps boat"]
    assert [entry["judge"] for entry in ReplyLog(stored / "judge.grades").entries()] == ["judge"] * 2


def test_a_finished_run_of_format_2_is_scored_without_its_data(tunecrate, tmp_path):
    run = Run(shutil.copytree(FIXTURES / "format-2/finished", tmp_path / "run"))
    loss = tunecrate("eval", run.path, json=True).json["loss"]
    assert loss == pytest.approx(run.record["saved_scores"]["eval_loss"], abs=1e-5)


def test_model_rules_opens_in_a_stored_recipe_and_is_explained_as_a_flag(tunecrate, stored):
    (stored / "old.yaml").write_text("model_rules: 2\n")
    flags = {"model": "base", "data": "chats.jsonl", "dry_run": True, "json": True}
    legacy = tunecrate("lora", recipe="old.yaml", **flags).json["settings"]["legacy"]
    assert "split_by_position" in legacy
    assert "unquantized_experts" not in legacy
    assert "leave it out" in tunecrate("lora", model_rules=2, exits=2, **flags).err
