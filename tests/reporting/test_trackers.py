import json
import shlex
import socket
from html import unescape

import pytest

from benchmarks import tiny
from trainer.reporting.trackers import processes
from trainer.reporting.trackers.follower import Follower
from trainer.run.folder import RunFolder

SECRET = "dummy0secret0123456789abcdef0123456789ab"


def wandb_history(folder):
    """Each offline start's run id, and all logged rows. A .wandb file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, rows = [], []
    for path in sorted(folder.rglob("offline-run-*/run-*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            at += -at % 32768 if -at % 32768 < 7 else 0
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                record, pending = Record.FromString(pending), b""
                ids += [record.run.run_id] if record.HasField("run") else []
                rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}]
    return ids, [row for row in rows if "loss" in row]


@pytest.mark.slow
def test_trackers_hold_one_run_across_a_resume_and_no_secret(train, chats, monkeypatch):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": "",
        "HF_TOKEN": f"hf_{SECRET}",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(processes, "WAIT_SECONDS", dict.fromkeys(processes.WAIT_SECONDS, 120))
    flags = {
        "report_to": "wandb,mlflow,tensorboard",
        "wandb_api_key": SECRET,
        "wandb_watch": "gradients",
        "wandb_log_model": True,
    }
    stopped = train("lora", eval_data=chats, eval_steps=2, stop_at_step=2, exits=75, **flags)
    run = stopped.again()
    expected, folder = list(enumerate(run.losses, 1)), run.path / "trackers"
    assert "not reached" not in stopped.err + run.err

    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    client = MlflowClient((folder / "mlruns").as_uri())
    (tracked,) = client.search_runs([client.get_experiment_by_name("tunecrate").experiment_id])
    assert [(point.step, point.value) for point in client.get_metric_history(tracked.info.run_id, "loss")] == expected
    assert [point.step for point in client.get_metric_history(tracked.info.run_id, "eval_loss")] == [2, 4]
    assert (tracked.info.status, tracked.data.params["lora_r"], tracked.data.tags["weights_sha256"]) == (
        "FINISHED",
        "16",
        run.sha,
    )

    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(step, pytest.approx(loss)) for step, loss in expected]

    ids, rows = wandb_history(folder)
    assert len(set(ids)) == 1 < len(ids)
    assert [(row["step"], row["loss"]) for row in rows] == expected
    assert any(name.startswith("gradients/") for name in rows[0])

    assert SECRET not in stopped.err + run.err + run.outcome.out
    assert [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_a_hanging_tracker_stops_nothing_and_catches_up_later(train, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://user:{SECRET}@127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr(processes, "WAIT_SECONDS", dict.fromkeys(processes.WAIT_SECONDS, 0.5))
        run = train(report_to="mlflow")
    assert run.record["status"] == "finished"
    assert "too slow" in run.err
    assert SECRET not in run.err
    run.again()
    (history,) = run.path.glob("trackers/mlruns/*/*/metrics/loss")
    assert len(history.read_text().splitlines()) == 4


def test_a_tracker_that_dies_is_named(train, monkeypatch):
    start = processes.Trackers.start

    def start_and_kill(self, names):
        start(self, names)
        self._running["tensorboard"][0].kill()

    monkeypatch.setattr(processes.Trackers, "start", start_and_kill)
    assert "The tensorboard tracker died (Killed)" in train(report_to="tensorboard").err


def test_passwords_in_addresses_are_hidden():
    from trainer.runtime import console

    assert console.redact("at https://me:p@ss@host/x and a:b@c") == "at https://me:***@host/x and a:b@c"
    assert console.printable("::stop-commands::x\n##[error]\x1b[0m") == ":\\:stop-commands::x\n#\\#[error]\\x1b[0m"


@pytest.mark.slow
def test_the_report_escapes_text_marks_stops_and_reproduces_the_run(train, tunecrate, tmp_path):
    hostile = "<script>alert('x')</script> $(id)"
    data = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"{hostile} {word}", "completion": word} for word in tiny.WORDS]
    )
    run = train("lora", data=data, system_prompt=hostile, val_set_size=2, eval_samples=1, stop_at_step=2, exits=75)
    assert "stopped" in (run.path / "report.html").read_text()
    page = (run.again().path / "report.html").read_text()
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert page.count("<svg") == page.count('class="stop"') == 5
    command = shlex.split(unescape(page.split("<pre>")[-1].split("</pre>")[0]).replace("\\\n", ""))
    assert tunecrate(*command[1:], output_dir=tmp_path / "again", json=True).json["weights_sha256"] == run.sha


def follow(name, run):
    """What the tracker's process does, in this one."""
    Follower(name, RunFolder(run.path), print).finish()


@pytest.mark.slow
def test_mlflow_takes_every_metric_and_no_row(train, tmp_path, monkeypatch):
    for name, value in {"ALLOW_FILE_STORE": "true", "TRACKING_URI": (tmp_path / "mlruns").as_uri()}.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    rows = [{"prompt": f"zebra {word}", "completion": f"zebra {word}"} for word in tiny.WORDS]
    sources = [tiny.write_rows(tmp_path / f"{name}.jsonl", rows[at::2]) for at, name in enumerate(("a+b", "a=b"))]
    (tmp_path / "reward.py").write_text("def vary(completions, **_):\n    return list(range(len(completions)))\n")
    flags = {"reward": f"{tmp_path / 'reward.py'}:vary", "max_completion_length": 4, "max_steps": 2}
    runs = [
        train("grpo", data=",".join(map(str, sources)), val_set_size=4, eval_samples=1, **flags),
        train(data=sources[0], eval_data=",".join(map(str, sources)), eval_samples=1, eval_prompt="zebra the"),
    ]
    for run in runs:
        assert "zebra" in (run.path / "report.html").read_text()
        record = run.record
        record["starts"][0]["message"] = "A reward failed on the row: zebra"
        (run.path / "run.json").write_text(json.dumps(record))
        (run.path / "trackers").mkdir()
        follow("mlflow", run)
        (folder,) = tmp_path.glob(f"mlruns/*/{json.loads((run.path / 'trackers/mlflow.json').read_text())['id']}")
        logged = [name for line in run.lines for name, value in line.items() if isinstance(value, int | float)]
        histories = [path.read_text().splitlines() for path in (folder / "metrics").iterdir()]
        assert len([name for name in logged if "/" in name]) > 1
        assert sorted(map(len, histories)) == sorted(logged.count(name) for name in set(logged) - {"step"})
        assert "<svg" in (folder / "artifacts/report.html").read_text()
        assert json.loads((folder / "artifacts/run.json").read_text())["weights_sha256"] == run.sha
    assert [path for path in tmp_path.glob("mlruns/**/*") if path.is_file() and b"zebra" in path.read_bytes()] == []


@pytest.mark.slow
def test_wandb_gets_the_result_alone_and_no_row(train, model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(processes, "WAIT_SECONDS", dict.fromkeys(processes.WAIT_SECONDS, 120))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"zebra {w}", "completion": w} for w in tiny.WORDS])
    flags = {"report_to": "wandb", "wandb_log_model": True, "val_set_size": 3, "eval_samples": 1}
    run = train("lora", data=data, stop_at_step=2, exits=75, **flags)
    (run.path / "model").mkdir()
    (run.path / "model/notes.txt").write_text("zebra")
    run.again()
    sent = [path.read_bytes() for path in run.path.glob("trackers/wandb/**/*") if path.is_file()]
    assert not any(b"zebra" in content for content in sent)
    (config,) = (json.loads(content) for content in sent if b'"base_model_name_or_path": ' in content)
    assert config["base_model_name_or_path"] == f"./{model.name}"
