import json
import shlex
import socket
from html import unescape

import pytest

from benchmarks import tiny
from trainer.run import trackers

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
    monkeypatch.setattr(trackers, "WAIT_SECONDS", dict.fromkeys(trackers.WAIT_SECONDS, 120))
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


def test_a_hanging_tracker_stops_nothing_and_catches_up_later(train, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://user:{SECRET}@127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr(trackers, "WAIT_SECONDS", dict.fromkeys(trackers.WAIT_SECONDS, 0.5))
        run = train(report_to="mlflow")
    assert run.record["status"] == "finished"
    assert "too slow" in run.err
    assert SECRET not in run.err
    run.again()
    (history,) = run.path.glob("trackers/mlruns/*/*/metrics/loss")
    assert len(history.read_text().splitlines()) == 4


def test_a_tracker_that_dies_is_named(train, monkeypatch):
    start = trackers.Trackers.start

    def start_and_kill(self, names):
        start(self, names)
        self._running["tensorboard"][0].kill()

    monkeypatch.setattr(trackers.Trackers, "start", start_and_kill)
    assert "The tensorboard tracker died (Killed)" in train(report_to="tensorboard").err


def test_passwords_in_addresses_are_hidden():
    from trainer import console

    assert console.redact("at https://me:p@ss@host/x and a:b@c") == "at https://me:***@host/x and a:b@c"
    assert console.printable("::stop-commands::x\n##[error]\x1b[0m") == ":\\:stop-commands::x\n#\\#[error]\\x1b[0m"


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
    command = shlex.split(unescape(page.split("<pre>")[1].split("</pre>")[0]).replace("\\\n", ""))
    assert tunecrate(*command[1:], output_dir=tmp_path / "again", json=True).json["weights_sha256"] == run.sha
