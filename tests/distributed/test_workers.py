import os
import signal
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file

from benchmarks import forked
from benchmarks.servers import free_port
from tests.support.helpers import ROOT, Run, words

# Thirteen examples, so each epoch's last batch has one, and a rank gets nothing.
FLAGS = {"max_steps": 6, "global_batch_size": 4, "learning_rate": 1e-3, "val_set_size": None, "micro_batch_tokens": 64}
FLAGS |= {"warmup_ratio": 0}


@pytest.fixture
def two_ranks(model, chats, tmp_path):
    """Two real processes over gloo, with the environment that torchrun gives them."""

    def run(command, name, exits=0, **flags):
        argv = words(
            command, output_dir=tmp_path / name, **{"model": model, "data": chats, "eval_data": chats} | FLAGS | flags
        )
        forked.run_ranks(argv, tmp_path / "log", free_port(), exits)
        return Run(tmp_path / name)

    return run


@pytest.mark.slow
@pytest.mark.ci_cases(3)
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {}),
        ("sft", {"fsdp": True}),
        ("lora", {}),
        ("lora", {"fsdp": True, "gradient_checkpointing": True}),
        ("dyntrain", {"quantize": True}),
    ],
)
def test_two_ranks_match_one_and_resume_exactly(train, two_ranks, chats, command, flags):
    alone, unbroken = train(command, eval_data=chats, **FLAGS | flags), two_ranks(command, "unbroken", **flags)
    for name in ("loss", "eval_loss", "grad_norm"):
        assert unbroken.series(name) == pytest.approx(alone.series(name), abs=1e-4)
    assert {name: value.shape for name, value in unbroken.weights.items()} == {
        name: value.shape for name, value in alone.weights.items()
    }
    two_ranks(command, "stopped", exits=75, stop_at_step=3, **flags)
    two_ranks(command, "stopped", **flags).assert_same_as(unbroken)
    if "fsdp" in flags:
        shards = [load_file(path) for path in (unbroken.path / "checkpoints" / "step-6").glob("weights.*")]
        whole = alone.record["plan"]["trainable_parameters"]
        assert [sum(value.numel() for value in shard.values()) for shard in shards] == pytest.approx(
            [whole / 2] * 2, rel=0.01
        )


@pytest.mark.slow
def test_fsdp_shards_by_a_class_that_has_a_fused_form(train, two_ranks):
    run = two_ranks("lora", "run", fsdp=True, fsdp_transformer_layer_cls_to_wrap="LlamaAttention")
    assert run.losses == pytest.approx(train("lora", **FLAGS).losses, abs=1e-4)


@pytest.mark.slow
def test_fsdp_scores_the_rounded_weights_that_it_saves(two_ranks, tunecrate, model_of):
    flags = {"model": model_of(dtype="bfloat16"), "fsdp": True}
    run = two_ranks("sft", "run", **flags)
    saved = tunecrate("eval", run.path, json=True).json["loss"]
    assert run.record["saved_scores"]["eval_loss"] == pytest.approx(saved, abs=1e-5)
    assert two_ranks("sft", "unscored", eval_data=None, **flags).sha == run.sha


@pytest.mark.slow
def test_int8_trains_on_two_ranks(train, two_ranks):
    assert two_ranks("int8", "run").losses == pytest.approx(train("int8", **FLAGS).losses, abs=1e-2)


@pytest.mark.parametrize("fsdp", [None, True])
@pytest.mark.slow
def test_resume_on_another_number_of_ranks(train, two_ranks, chats, fsdp):
    flags = {"global_batch_size": None, "per_device_train_batch_size": 2, "fsdp": fsdp, "eval_data": chats}
    expected = train(**FLAGS).losses
    shrunk = two_ranks("sft", "shrunk", exits=75, stop_at_step=3, **flags)
    train(output_dir=shrunk.path, **FLAGS | flags)
    flags["gradient_accumulation_steps"] = 2
    grown = train(stop_at_step=3, exits=75, **FLAGS | flags)
    two_ranks("sft", grown.path.name, **flags)
    for run, ranks in ((shrunk, [2, 1]), (grown, [1, 2])):
        assert run.losses == pytest.approx(expected, abs=1e-4)
        assert [start["hardware"]["ranks"] for start in run.record["starts"]] == ranks


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(argv, **environment):
        with (tmp_path / "launchers.log").open("a") as log:
            started.append(
                subprocess.Popen(
                    [sys.executable, ROOT / "entrypoint.py", *argv], stderr=log, env=os.environ | environment
                )
            )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_two_nodes_survive_sighup_and_sigkill(launch, two_ranks, model, chats, tmp_path):
    flags = FLAGS | {"max_steps": 150, "lora_dropout": 0.1, "save_steps": 10, "eval_data": None}
    run = Run(tmp_path / "run")
    argv = words("lora", model=model, data=chats, output_dir=run.path, nnodes=2, **flags)

    def nodes():
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return [launch(argv, JOB_COMPLETION_INDEX=index, **meeting) for index in "01"]

    first, second = nodes()
    run.wait_for_step(3)
    second.send_signal(signal.SIGHUP)
    assert [first.wait(60), second.wait(60)] == [75, 75]
    assert run.checkpoints[-1] == run.record["step"] == len(run.losses)

    step = run.record["step"]
    first, second = nodes()
    run.wait_for_step(step + 3)
    (worker,) = psutil.Process(second.pid).children()
    second.kill()
    assert first.wait(60) == 1
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

    assert [node.wait(120) for node in nodes()] == [0, 0]
    run.assert_same_as(two_ranks("lora", "unbroken", **flags))


@pytest.mark.slow
def test_a_signal_to_one_worker_stops_the_launcher_with_75(launch, model, chats, tmp_path):
    run = Run(tmp_path / "run")
    launcher = launch(words("sft", model=model, data=chats, output_dir=run.path, nproc=2, max_steps=99999, epochs=1))
    run.wait_for_step(2)
    psutil.Process(launcher.pid).children()[-1].terminate()
    assert launcher.wait(60) == 75
    assert (tmp_path / "launchers.log").read_text().count("note: max_steps sets") == 1
    assert run.checkpoints == [len(run.losses)]


def test_a_rank_that_waits_for_its_peers_can_be_stopped(model, chats, tmp_path):
    port = free_port()
    meeting = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    rank = forked.start(words("sft", model=model, data=chats, output_dir=tmp_path / "run"), tmp_path / "log", meeting)
    while rank.is_alive() and not psutil.Process(rank.pid).net_connections():
        rank.join(0.05)
    rank.terminate()
    assert forked.wait(rank, 30) == 75


def test_the_launcher_waits_for_a_long_save_but_not_after_a_failure(monkeypatch):
    from trainer.distributed import launcher
    from trainer.runtime.signals import StopRequest

    class Worker:
        def __init__(self, ends_at, code):
            self.ends_at, self.code, self.signals = ends_at, code, []

        def poll(self):
            return self.code if clock[0] >= self.ends_at else None

        def send_signal(self, number):
            self.signals.append(number)

    clock, stop = [0.0], StopRequest()
    stop.reason = "SIGTERM"
    fake_time = {"monotonic": lambda: clock[0], "sleep": lambda _: clock.__setitem__(0, clock[0] + 1)}
    monkeypatch.setattr(launcher.processes, "time", type("Time", (), fake_time))
    workers = [Worker(1, 75), Worker(900, 75)]
    assert launcher._wait(workers, stop) == [75, 75]
    assert len(workers[1].signals) == 1
    assert launcher._wait([Worker(0, 3), Worker(9999, 0)], StopRequest()) == [3]
    assert clock[0] < 930
