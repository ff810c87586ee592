import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import faults, forked, tiny
from tests.support.helpers import ROOT, Run, snapshot, words
from trainer.run import checkpoints
from trainer.storage import files
from trainer.training.step import Learner

DROPOUT = {"lora_dropout": 0.1}
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def signal_at(step, numbers, at_end):
    """In the child: send ourselves real signals inside a step, or just after it."""
    train_step = Learner.train_step

    def signalled(self, current, loss_scale, between):
        calls = []

        def fire():
            for number in numbers if current == step else ():
                os.kill(os.getpid(), number)

        def watched():
            calls.append(1)
            if len(calls) == 2 and not at_end:
                fire()
            between()

        line = train_step(self, current, loss_scale, watched)
        if at_end:
            fire()
        return line

    Learner.train_step = signalled


@pytest.fixture
def process(model_of, chats, tmp_path):
    def start(name, prepare=None, **flags):
        usual = {
            "model": model_of(attention_dropout=0.1),
            "data": chats,
            "epochs": 2,
            "global_batch_size": 4,
            "per_device_batch_size": 2,
            "save_steps": 3,
        }
        return forked.start(
            words("lora", output_dir=tmp_path / name, **usual | DROPOUT | flags), tmp_path / "log", prepare=prepare
        )

    return start


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL])
def test_a_signalled_run_ends_on_the_same_bits(process, tmp_path, number):
    assert forked.wait(process("unbroken")) == 0
    for step, at_end in ((6, False), (4, True)):  # An epoch has four steps.
        run = Run(tmp_path / f"at-{step}")
        code = forked.wait(process(run.path.name, partial(signal_at, step, [number], at_end)))
        killed = number == signal.SIGKILL
        assert (code, run.record["status"]) == ((-number, "running") if killed else (75, "stopped"))
        assert run.checkpoints[-1] == (3 if killed else step - (not at_end))
        assert not (run.path / "model").exists()
        assert forked.wait(process(run.path.name)) == 0
        run.assert_same_as(Run(tmp_path / "unbroken"))


def hang_up_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_at(2, [signal.SIGHUP], False)


def test_nohup_keeps_a_run_going(process, tmp_path):
    assert forked.wait(process("run", hang_up_under_nohup)) == 0
    assert Run(tmp_path / "run").record["status"] == "finished"


def test_a_second_interrupt_exits_at_once(process, tunecrate, tmp_path):
    assert forked.wait(process("run", partial(signal_at, 6, [signal.SIGINT] * 2, False))) == 75
    assert Run(tmp_path / "run").checkpoints == [3]
    assert tunecrate("verify", tmp_path / "run", json=True).json["ok"]


def test_a_signal_while_loading_exits_75(model, chats, tmp_path):
    log = tmp_path / "termination-log"
    command = [
        sys.executable,
        ROOT / "entrypoint.py",
        *words("sft", "--group_by_length", model=model, data=chats, output_dir=tmp_path / "run"),
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=os.environ | {"TUNECRATE_TERMINATION_LOG": str(log)}
    ) as child:
        assert b"not needed" in child.stderr.readline()
        child.terminate()
        assert child.wait() == 75
    assert "SIGTERM" in log.read_text()
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.slow
def test_a_second_process_is_refused_while_the_first_lives(process, tmp_path):
    first = process("run", epochs=9999)
    try:
        Run(tmp_path / "run").wait_for_step(1)
        assert forked.wait(process("run", epochs=9999)) == 2
    finally:
        first.kill()
    forked.wait(first)
    assert "Another process" in (tmp_path / "log").read_text()
    assert forked.wait(process("run", epochs=9999, max_runtime=0.01)) == 75


@pytest.mark.slow
def test_a_full_disk_says_how_much_and_harms_nothing(process, tmp_path):
    assert forked.wait(process("run", stop_at_step=2)) == 75
    assert forked.wait(process("run", partial(resource.setrlimit, resource.RLIMIT_FSIZE, (60_000, 60_000)))) == 1
    assert "a checkpoint needs 2" in (tmp_path / "log").read_text()
    assert Run(tmp_path / "run").checkpoints == [2]
    assert forked.wait(process("run")) == forked.wait(process("unbroken")) == 0
    Run(tmp_path / "run").assert_same_as(Run(tmp_path / "unbroken"))


def test_training_goes_on_while_a_checkpoint_reaches_the_disk(train, monkeypatch):
    usual = train(stop_at_step=2, exits=75)
    publish, train_step, stepped_on = files.publish, Learner.train_step, threading.Event()

    def slow_publish(partial, target):
        assert stepped_on.wait(30)
        publish(partial, target)

    def watched_step(self, step, *rest):
        line = train_step(self, step, *rest)
        if step == 3:
            stepped_on.set()
        return line

    monkeypatch.setattr(checkpoints, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(files, "publish", slow_publish)
    monkeypatch.setattr(Learner, "train_step", watched_step)
    run = train(save_steps=2, stop_at_step=3, exits=75)
    assert (run.checkpoints, run.record["step"]) == ([2, 3], 3)
    manifests = [(each.path / "checkpoints" / "step-2" / "manifest.json").read_text() for each in (run, usual)]
    assert manifests[0] == manifests[1]


def test_a_save_that_fails_in_the_background_ends_the_run(train, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train(max_steps=999, stop_at_step=2, exits=75)
    monkeypatch.setattr(checkpoints, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(files, "publish", refuse)
    assert "The disk is full" in run.again(save_steps=3, exits=1).err
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-2"]
    assert (run.record["status"], run.record["step"]) == ("failed", 2)


@pytest.mark.parametrize(("minutes", "saved"), [(2.5, [3, 6, 8]), (0, [8])])
def test_save_minutes_counts_from_the_last_checkpoint(train, monkeypatch, minutes, saved):
    train_step, clock = Learner.train_step, SimpleNamespace(now=0)

    def one_minute(*arguments):
        clock.now += 60
        return train_step(*arguments)

    monkeypatch.setattr(Learner, "train_step", one_minute)
    monkeypatch.setattr("trainer.training.state.time", SimpleNamespace(monotonic=lambda: clock.now))
    assert train(max_steps=8, save_minutes=minutes, save_total_limit=0).checkpoints == saved


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return faults.Bench(tmp_path_factory.mktemp("faults"))


@pytest.mark.slow
@pytest.mark.ci_cases(5)
@pytest.mark.parametrize("seed", range(len(faults.CASES)), ids=faults.CASES)
def test_fault_injection(bench, seed):
    assert bench.trial(seed).problem is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {"optim": "adamw_8bit"}),
        ("sft", {"optim": "sgd"}),
        ("int8", DROPOUT),
        ("lora", {"quantize": "nf4", "use_dora": True}),
    ],
)
def test_resume_and_evaluation_change_no_bit(train, chats, command, flags):
    unbroken = train(command, **flags)
    evaluated = train(
        command,
        eval_data=chats,
        eval_steps=1,
        eval_prompt="red",
        eval_samples=1,
        max_length=None,
        stop_at_step=2,
        exits=75,
        **flags,
    )
    evaluated.again(eval_prompt=None)
    assert (evaluated.sha, evaluated.losses) == (unbroken.sha, unbroken.losses)
    assert [line["step"] for line in evaluated.lines if "eval_loss" in line] == [1, 2, 3, 4]
    assert evaluated.series("eval_loss")[-1] < evaluated.series("eval_loss")[0]


@pytest.mark.parametrize("stop", [2, None])
@pytest.mark.parametrize("change", ["learning_rate", "global_batch_size", "data", "chat_template", "model"])
def test_a_changed_run_is_refused_and_untouched(train, model_of, chats, tmp_path, change, stop):
    data = shutil.copy(chats, tmp_path / "rows.jsonl")
    run = train(data=data, stop_at_step=stop, exits=75 if stop else 0)
    before = snapshot(run.path)
    if change == "data":
        tiny.write_rows(data, tiny.chats(13, seed=1))
    value = {
        "learning_rate": 0.5,
        "global_batch_size": 5,
        "data": data,
        "chat_template": "chatml",
        "model": model_of("qwen3"),
    }[change]
    assert change in run.again(exits=2, **{change: value}).err.rpartition("error:")[2]
    assert snapshot(run.path) == before


def test_finished_moved_and_overwritten_runs(train, chats, tmp_path):
    run = train()
    (run.path / "notes.txt").write_text("mine")
    before = snapshot(run.path)
    assert "already finished" in run.again(data=shutil.copy(chats, tmp_path / "moved.jsonl"), save_steps=1).err
    assert snapshot(run.path) == before
    assert len(run.again(overwrite=True, max_steps=2).losses) == 2
    assert (run.checkpoints, (run.path / "notes.txt").read_text()) == ([2], "mine")
    (run.path / "run.json").unlink()
    assert "won't replace it" in run.again(overwrite=True, exits=2).err


def test_data_that_a_newer_release_reads_differently_is_named_as_such(train):
    run = train(stop_at_step=2, exits=75)
    record = run.record
    del record["data"]["reader"]
    record["data"]["tokens_checksum"] = "of the older reader"
    files.write_json(run.path / "run.json", record)
    assert "this release reads the data differently" in run.again(exits=2).err


def test_a_checkpoint_each_epoch(train):
    assert train(save_strategy="epoch", max_steps=9, save_total_limit=0).checkpoints == [4, 8, 9]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(train, name):
    run = train(save_steps=1, stop_at_step=3, exits=75)
    (run.path / "checkpoints" / "step-3" / name).unlink()
    resumed = run.again()
    assert f"{name} is missing" in resumed.err
    assert "Resuming from step 2" in resumed.err
    resumed.assert_same_as(train())


def test_the_best_and_the_newest_both_survive(train, tunecrate, tmp_path):
    held_out = tiny.write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "completion": "XYZ QWV"}])
    run = train(
        eval_data=held_out, max_steps=7, save_steps=3, eval_steps=2, save_total_limit=1, load_best_model_at_end=True
    )
    best = min((line for line in run.lines if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert best["step"] < 7
    assert run.checkpoints == [best["step"], 7]
    assert tunecrate("eval", model=run.path, json=True).json["loss"] == pytest.approx(best["eval_loss"], abs=1e-6)


def test_out_of_memory_exits_3_and_resumes_smaller(train, monkeypatch):
    run = train(stop_at_step=2, exits=75)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "train_step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        assert "--micro_batch_tokens" in run.again(exits=3).err
    assert run.again(micro_batch_tokens=30, gradient_checkpointing=True).losses == pytest.approx(
        train().losses, abs=1e-5
    )


@pytest.mark.slow
def test_verify_names_what_differs(train, tunecrate, chats, tmp_path):
    data = shutil.copy(chats, tmp_path / "rows.jsonl")
    run = train("lora", data=data, system_prompt="red, boat", **DROPOUT)
    assert tunecrate("verify", run.path, "--replay", json=True).json["replayed_steps"] == 4
    lines = run.lines
    lines[1]["loss"] += 1e-9
    tiny.write_rows(run.path / "metrics.jsonl", lines)
    assert tunecrate("verify", "--replay", run.path, steps=3, json=True, exits=4).json["first_different_step"] == 2
    for path in (data, run.path / "model" / "tokenizer.json", run.path / "checkpoints" / "step-4" / "state.json"):
        path.write_bytes(path.read_bytes() + b" ")
    error = tunecrate("verify", run.path, exits=4).err
    assert all(name in error for name in ("rows.jsonl", "tokenizer.json", "state.json"))


@pytest.mark.parametrize("command", ["lora", "dyntrain"])
def test_run_folders_of_format_1_resume(tunecrate, tmp_path, command):
    """The fixtures were stopped at step 3 of 6. They stay as they are: never write them again."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    run = Run(tmp_path / command)
    assert run.record["format_version"] == 1
    resumed = tunecrate(command, recipe=tmp_path / f"{command}.yaml", model=tmp_path / "base", output_dir=run.path)
    assert "Resuming from step 3" in resumed.err
    assert run.losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text())[command], abs=1e-4)


@pytest.mark.parametrize("command", ["lora", "dyntrain"])
def test_a_multimodal_run_of_release_1_keeps_its_targets_under_the_new_names(tunecrate, tmp_path, command):
    """Stopped at step 2 of 4, on Qwen3.5-MoE's text-only class, with frozen experts and no balancing loss."""
    shutil.copytree(FIXTURE.with_name("format-1-multimodal"), tmp_path, dirs_exist_ok=True)
    run = Run(tmp_path / command)
    resumed = tunecrate(command, recipe=tmp_path / f"{command}.yaml", model=tmp_path / "base", output_dir=run.path)
    assert "Resuming from step 2" in resumed.err
    assert run.losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text())[command], abs=1e-4)
    assert any("model.language_model.layers" in name for name in run.weights)
    assert any(".experts." in name for name in run.weights) == (command == "dyntrain")


def test_a_stored_reference_is_read_and_not_computed_again(tunecrate, tmp_path):
    shutil.copytree(FIXTURE.with_name("format-1-kto"), tmp_path, dirs_exist_ok=True)
    run = Run(tmp_path / "kto")
    resumed = tunecrate("kto", recipe=tmp_path / "kto.yaml", model=FIXTURE / "base", output_dir=run.path)
    assert "Resuming from step 3" in resumed.err and "reference pass" not in resumed.err
    assert run.losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), abs=1e-4)
