"""Exit 0 means that the result is there, and was made from what the record says."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks import faults, forked, tiny
from tests.support.helpers import ROOT, Run, snapshot, words
from trainer.methods.base import Method
from trainer.model.saving import base_files
from trainer.training import logger
from trainer.training.step import Learner


@pytest.fixture
def after_step(monkeypatch):
    """Do something once, just after a step."""

    def arrange(step, action):
        take, pending = Learner.train_step, [action]

        def watched(self, current, *rest):
            line = take(self, current, *rest)
            if current == step and pending:
                pending.pop()()
            return line

        monkeypatch.setattr(Learner, "train_step", watched)

    return arrange


def lose_terminal():
    controller, terminal = os.openpty()
    for stream in (1, 2):
        os.dup2(terminal, stream)
    take = Learner.train_step

    def hang_up_at_step_2(self, step, *rest):
        if step == 2:
            os.close(controller)
        return take(self, step, *rest)

    Learner.train_step = hang_up_at_step_2


@pytest.mark.parametrize("loss", [faults.close_pipes, lose_terminal])
def test_a_run_outlives_its_output(model, chats, tmp_path, loss):
    argv = words("lora", model=model, data=chats, output_dir=tmp_path / "run", max_steps=3)
    assert forked.wait(forked.start(argv, tmp_path / "log", prepare=loss)) == 0
    assert Run(tmp_path / "run").weights


def test_a_closed_pipe_changes_no_exit_code(model, chats, tmp_path):
    argv = words("eval", model, data=chats, limit=1, fail_over="loss=0")
    assert forked.wait(forked.start(argv, tmp_path / "log", prepare=faults.close_pipes)) == 4


@pytest.mark.parametrize(
    ("ending", "code"),
    [("recipes >&- <&-", 0), ("nonsense 2>&-", 2), ("nonsense 2>/dev/full", 2), ("recipes >/dev/full", 1)],
)
def test_closed_and_full_streams(ending, code):
    done = subprocess.run(["sh", "-c", f'"$0" -m trainer {ending}', sys.executable], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout) == (code, b"")
    assert b"Traceback" not in done.stderr


@pytest.mark.slow
def test_a_finished_run_repairs_what_is_cut_short_or_missing(train, tunecrate, tmp_path):
    run = train("lora", save_merged_model=True, model_dir=tmp_path / "copy")
    names = ("model/adapter_model.safetensors", "model/tokenizer.json", "merged/model.safetensors", "report.html")
    for path in (*(run.path / name for name in names), tmp_path / "copy" / "config.json"):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        assert path.name in run.again().err
        assert path.read_bytes() == whole or path.read_text().endswith("</html>")
    (run.path / "report.html").unlink()
    run.again()
    assert "finished" in (run.path / "report.html").read_text()
    shutil.copy(run.path / "merged" / "model.safetensors", run.path / "model" / "mine.safetensors")
    tunecrate("verify", run.path)


def test_a_result_that_may_hold_the_users_work_is_not_repaired(train):
    run = train()
    config = run.path / "model" / "generation_config.json"
    config.write_text('{"temperature": 0.5}')
    assert "generation_config.json has changed" in run.again(exits=2).err
    config.unlink()
    shutil.rmtree(run.path / "checkpoints")
    before = snapshot(run.path)
    assert "no checkpoint is left" in run.again(exits=2).err
    assert snapshot(run.path) == before


def test_a_full_disk_in_the_final_save(train, monkeypatch):
    def full(*_, **__):
        raise Exception("No space left on device (os error 28)")  # As the tokenizers library raises it.

    with monkeypatch.context() as patch:
        patch.setattr(base_files, "write_tokenizer", full)
        run = train(exits=1)
    assert "The disk is full" in run.err
    assert not list(run.path.glob("*model*"))
    run.again().assert_same_as(train())


@pytest.mark.parametrize("fate", ["removed", "emptied", "replaced"])
@pytest.mark.parametrize("step", [2, 4])
def test_a_run_that_loses_its_folder_writes_no_more(train, after_step, tmp_path, fate, step):
    folder, left = tmp_path / "run", {}

    def lose():
        shutil.copytree(folder, tmp_path / "other")
        if fate == "emptied":
            subprocess.run("rm -r ./*", shell=True, cwd=folder, check=True)
        else:
            shutil.rmtree(folder)
        if fate == "replaced":
            (tmp_path / "other").rename(folder)
        left.update(snapshot(folder))

    after_step(step, lose)
    assert "was removed, moved or replaced" in train(output_dir=folder, save_steps=1, exits=1).err
    assert (snapshot(folder), folder.exists()) == (left, fate != "removed")


@pytest.mark.parametrize(
    ("command", "rate", "verdict"),
    [
        ("sft", 0, "equal the base's"),
        ("dyntrain", 0, "equal the base's"),
        ("sft", 1e-30, "equal the base's"),
        ("sft", 2e4, "ruined"),
        ("dyntrain", 2e4, "ruined"),
    ],
)
def test_an_untrained_or_ruined_model_is_not_saved(train, model_of, command, rate, verdict):
    run = train(command, model=model_of(dtype="bfloat16"), learning_rate=rate, max_steps=1, exits=3)
    assert verdict in run.err
    assert (run.record["status"], (run.path / "model").exists()) == ("failed", False)


def test_a_model_that_got_worse_is_delivered_with_a_note(train):
    assert "made the model worse" in train(learning_rate=0.3, max_steps=1).err


def overwrite_end(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))


@pytest.mark.parametrize("command", ["lora", "dyntrain"])
def test_a_base_that_is_overwritten_in_mid_run_reaches_no_checkpoint(train, after_step, model, tmp_path, command):
    base = shutil.copytree(model, tmp_path / "base")
    unbroken = train(command, model=base)
    after_step(3, lambda: overwrite_end(base / "model.safetensors"))
    run = train(command, model=base, save_steps=2, exits=1)
    assert "model.safetensors was changed" in run.err
    assert run.checkpoints == [2]
    run.again(exits=2)
    shutil.copy(model / "model.safetensors", base)
    run.again().assert_same_as(unbroken)


def test_a_base_that_is_overwritten_in_the_export_reaches_no_result(train, after_step, model, tmp_path, monkeypatch):
    base, export = shutil.copytree(model, tmp_path / "base"), Method.export
    after_step(1, lambda: (base / "model.safetensors").chmod(0o600))  # That alone is harmless.
    monkeypatch.setattr(Method, "export", lambda *given: (overwrite_end(base / "model.safetensors"), export(*given)))
    run = train(model=base, exits=1)
    assert (run.checkpoints, (run.path / "model").exists()) == ([4], False)


def test_cached_tokens_that_are_overwritten_in_mid_run_reach_no_checkpoint(train, after_step, tmp_path):
    unbroken = train()
    after_step(3, lambda: overwrite_end(next(tmp_path.glob("cache/tokens/*/tokens.bin"))))
    run = train(cache_dir=tmp_path / "cache", save_steps=2, exits=1)
    assert run.checkpoints == [2]
    run.again().assert_same_as(unbroken)


def test_another_runs_weights_are_not_taken_for_the_result(train):
    run = train()
    shutil.copytree(train(seed=1).path / "model", run.path / "model", dirs_exist_ok=True)
    assert "no longer the run's result" in run.again(exits=2).err


def test_the_held_out_loss_starts_at_the_base_and_both_run_times_agree(train, tunecrate, model, chats, monkeypatch):
    monkeypatch.setattr(logger.RunLogger, "runtime", lambda _: 40.0)
    run = train(eval_data=chats, eval_steps=1, stop_at_step=2, exits=75).again()
    base, page = tunecrate("eval", model, data=chats, json=True).json["loss"], (run.path / "report.html").read_text()
    final = run.series("eval_loss")[-1]
    assert f"{base:.4f} -> {final:.4f}" in run.err
    assert f"{base:.3f} → {final:.3f}" in page
    assert re.search(r"Run time +0:01:20", run.err)
    assert "0:01:20" in page


def test_a_changed_held_out_set_is_not_compared_with_the_old_ones_base(train, chats, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.chats(3, seed=1))
    assert "->" not in train(eval_data=chats, stop_at_step=2, exits=75).again(eval_data=other).err
