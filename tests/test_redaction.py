"""Secrets reach no file, and stored settings still mean what they meant."""

import json
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny
from trainer import console, redaction
from trainer.run import resume
from trainer.run.folder import RunFolder

SECRET = "dummy&secret'1"
ADDRESS = "postgres://user:password@host/db"


@pytest.fixture(autouse=True)
def no_former_secrets(monkeypatch):
    monkeypatch.setattr(console, "FORMER_SECRETS", {})


@given(st.lists(st.sampled_from([SECRET, SECRET + "2", ADDRESS, f"x://a:{SECRET}@b", "***", "${A}", " ", "é", "\n"])))
def test_any_text_comes_back(pieces):
    record = {"settings": {"system_prompt": "".join(pieces), "data": [f"/{SECRET}/a"], "seed": 1}}
    with mock.patch.dict(os.environ, A_PASSWORD=SECRET, B_TOKEN=SECRET + "2"):
        stored = json.dumps(redaction.conceal(record))
        assert SECRET not in stored
        assert redaction.restore(json.loads(stored)) == record
    without_them = redaction.restore(json.loads(stored))
    entries = redaction.conceal(without_them)[redaction.KEY]
    assert sorted(map(str, entries)) == sorted(map(str, json.loads(stored)[redaction.KEY]))


def test_a_password_in_an_address_is_kept_only_in_the_models_text():
    stored = redaction.conceal({"run_name": ADDRESS, "message": ADDRESS})
    assert stored == dict.fromkeys(("run_name", "message"), "postgres://user:***@host/db")


def test_a_run_with_secrets_in_its_prompt_resumes_and_is_scored(train, tunecrate, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": word, "completion": word} for word in tiny.WORDS])
    flags = {"data": data, "system_prompt": f"Use {ADDRESS} or {SECRET}.", "val_set_size": 2, "eval_samples": 1}
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    run = train("lora", stop_at_step=2, exits=75, **flags)
    assert "system_prompt" in run.again(system_prompt=f"Use {ADDRESS.replace('pass', '')} or {SECRET}.", exits=2).err
    monkeypatch.setenv("DB_PASSWORD", "rotated-since")
    finished = run.again()
    assert "before" in run.record["samples"][0]
    console.FORMER_SECRETS.clear()
    for command in (("eval", run.path), ("verify", run.path, "--replay")):
        assert "Set DB_PASSWORD" in tunecrate(*command, exits=2).err
    tunecrate("merge", run.path, output_dir=tmp_path / "merged", check=False)

    monkeypatch.setenv("DB_PASSWORD", SECRET)
    assert resume.settings_of(RunFolder(run.path).require()).system_prompt == flags["system_prompt"]
    assert tunecrate("eval", run.path, json=True).json["loss"] == pytest.approx(run.series("eval_loss")[-1], abs=1e-6)
    losses = [tunecrate("eval", model, data=data, json=True).json["loss"] for model in (run.path, tmp_path / "merged")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert "dummy" not in finished.err
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"dummy" in path.read_bytes()] == []
    assert "user:password" not in (run.path / "report.html").read_text() + (run.path / "model/README.md").read_text()
