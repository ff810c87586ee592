"""`--elastic`, the overlapped gradient sum, and a worker that vanishes."""

import os
import re
import signal
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import forked, tiny, tiny_reward
from benchmarks.servers import free_port
from tests.support.helpers import Run, words
from trainer.data.batching.micro_batches import MicroBatcher
from trainer.data.store.examples import Tokens
from trainer.distributed import ranks
from trainer.errors import UsageError
from trainer.settings import slurm
from trainer.settings.groups.machine import MachineSettings
from trainer.storage.buckets import address

FLAGS = {"max_steps": 6, "learning_rate": 1e-2, "micro_batch_tokens": 96, "elastic": True}
SCORED = {"val_set_size": 6, "eval_steps": 2, "load_best_model_at_end": True}
ADAPTED = {"use_lora": True, "lora_dropout": 0.1}
SAMPLED = {"reward": tiny_reward.NAME, "max_completion_length": 6, "beta": 0.1, "sampling_batch_size": 3}
slow = pytest.mark.slow


@pytest.fixture
def on(tmp_path):
    def run(workers, command, name, exits=0, **flags):
        forked.run_ranks(
            words(command, output_dir=tmp_path / name, **flags), tmp_path / "log", free_port(), exits, workers
        )
        return Run(tmp_path / name)

    return run


@pytest.mark.slow
@pytest.mark.ci_cases(2)
@pytest.mark.parametrize(
    ("command", "rows", "flags"),
    [
        ("lora", tiny.chats, ADAPTED),
        ("dpo", tiny.pairs, ADAPTED),
        pytest.param("kto", tiny.labelled, ADAPTED, marks=slow),
        pytest.param("grpo", tiny.prompts, ADAPTED | SAMPLED, marks=slow),
        pytest.param("sft", tiny.chats, {"architecture": "qwen3_moe", "router_aux_loss_coef": 0.1}, marks=slow),
        pytest.param("dyntrain", tiny.chats, {"max_instant_params": 0.016, "reshuffle_steps": 3}, marks=slow),
    ],
)
def test_a_run_moved_from_three_workers_to_one_to_two(on, model_of, tmp_path, command, rows, flags):
    flags = FLAGS | SCORED | flags | {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows(27))}
    flags["model"] = model_of(flags.pop("architecture", "llama"), dtype="bfloat16", attention_dropout=0.1)
    on(3, command, "moved", 75, stop_at_step=2, **flags)
    on(1, command, "moved", 75, stop_at_step=4, **flags)
    on(2, command, "moved", **flags).assert_same_as(on(1, command, "alone", **flags))
    assert "not bit for bit" not in (tmp_path / "log").read_text()


@pytest.mark.gpu
@slow
def test_on_cards(train, cards):
    cards(2)
    flags = FLAGS | ADAPTED | {"max_steps": 3}
    train("lora", nproc=2, **flags).assert_same_as(train("lora", nproc=1, **flags))


@pytest.mark.gpu
@slow
def test_an_overlapped_sum_on_cards_is_the_ordered_one(train, cards):
    cards(2)
    flags = FLAGS | {"max_steps": 2, "nproc": 2}
    ordered, overlapped = (train("sft", **flags | {"elastic": choice}) for choice in (True, False))
    assert overlapped.series("grad_norm") == pytest.approx(ordered.series("grad_norm"), rel=0.02)


@pytest.mark.parametrize("command", ["sft", "lora"])
def test_it_is_the_same_gradient(train, command):
    elastic, plain = (train(command, **FLAGS | {"elastic": choice}) for choice in (True, False))
    for name in ("loss", "grad_norm"):
        assert elastic.series(name) == pytest.approx(plain.series(name), abs=1e-4)


@pytest.mark.parametrize(
    ("shared", "own", "limit", "batches"),
    [(0, 200, 2000, 8), (0, 50, 500, 6), (0, 10, 100, 5), (600, 50, 1500, 5), (0, 200, 10_000, 1)],
)
def test_a_step_is_cut_finer_only_where_that_adds_little_work(shared, own, limit, batches):
    rows = [np.array([1] * shared + [2 + number] * (own + 1), dtype=np.int32) for number in range(48)]
    examples, batcher = [Tokens(row, row > 1) for row in rows], MicroBatcher(limit, elastic=True)
    (alone,) = batcher.split(examples)
    assert len(alone) == batches
    assert batcher.split(examples, 3) == [alone[rank::3] for rank in range(3)]


def test_it_is_refused_with_fsdp_and_chosen_by_train(train):
    assert "--elastic can't take effect with --fsdp" in train(elastic=True, fsdp=True, exits=2).err
    assert train("train").record["settings"]["elastic"]
    assert not train("train", use_lora=False).record["settings"]["elastic"]


def _small_buckets_sent_early():
    from trainer.training.gradient_sums import OverlappedSum

    ranks.BUCKET_ELEMENTS, got = 1000, OverlappedSum._on_gradient

    def watched(self, bucket):
        if sum(self._missing) == 1:
            print(f"{len(self._sent)} of {len(self._buckets)} sent before the last gradient")
        got(self, bucket)

    OverlappedSum._on_gradient = watched


@pytest.mark.slow
def test_buckets_are_summed_during_the_last_backward_pass(train, model_of, chats, tmp_path):
    flags = FLAGS | {
        "elastic": False,
        "warmup_ratio": 0,
        "global_batch_size": 4,
        "model": model_of(tie_word_embeddings=True),
        "data": chats,
    }
    argv, log = words("sft", output_dir=tmp_path / "two", gradient_checkpointing=True, **flags), tmp_path / "log"
    workers = [
        forked.start(argv, log, own, _small_buckets_sent_early) for own in forked.rank_environments(2, free_port())
    ]
    assert list(map(forked.wait, workers)) == [0, 0]
    counts = re.findall(r"(\d+) of (\d+) sent", log.read_text())
    assert counts and all(int(sent) == int(buckets) - 1 > 3 for sent, buckets in counts), counts
    assert Run(tmp_path / "two").series("grad_norm") == pytest.approx(train(**flags).series("grad_norm"), abs=1e-4)


def _slow_saves():
    from trainer.model.loading import tensor_files

    write = tensor_files.write
    tensor_files.write = lambda *arguments: time.sleep(4) or write(*arguments)


@slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_silent_worker_is_noticed_and_a_slow_save_is_not(model, chats, tmp_path, lost):
    flags = {"model": model, "data": chats, "max_steps": 10**5, "save_steps": 5, "logging_steps": 1, "peer_timeout": 3}
    argv, log = words("lora", output_dir=tmp_path / "run", **flags), tmp_path / "log"
    workers = [forked.start(argv, log, own, _slow_saves) for own in forked.rank_environments(2, free_port())]
    try:
        Run(tmp_path / "run").wait_for_step(6)
        os.kill(workers[lost].pid, signal.SIGSTOP)  # Its connections stay open, as those of a machine without power.
        assert forked.wait(workers[1 - lost], 60) == 1
        assert f"Rank {lost} has been silent for 3 seconds" in log.read_text()
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize(
    ("hosts", "first"), [("a1", "a1"), ("gpu[07-09,12],big1", "gpu07"), ("b,c[1-2]", "b"), ("r[1-2]n[03,05]", "r1n03")]
)
def test_slurm_places_a_node(monkeypatch, hosts, first):
    given = {"STEP_NUM_NODES": 3, "STEP_NUM_TASKS": 3, "NODEID": 2, "STEP_NODELIST": hosts, "JOB_ID": 41}
    for name, value in given.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    expected = {"nnodes": 3, "node_rank": 2, "master_addr": first, "master_port": 20041}
    assert slurm.placement(MachineSettings(), False) == expected
    assert slurm.placement(MachineSettings(), True) == {}
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "6")
    with pytest.raises(UsageError, match="--ntasks-per-node 1"):
        slurm.placement(MachineSettings(), False)


@given(st.text("ab./@?=:\n é", max_size=12))
def test_a_url_is_refused_or_has_a_copy_inside_the_cache(tmp_path_factory, rest):
    root = tmp_path_factory.getbasetemp().resolve()
    try:
        found = address.parse(f"s3://{rest}")
    except UsageError:
        return
    assert found.under(root).resolve().is_relative_to(root / "s3" / found.bucket)
    assert address.parse(str(found)) == found
