"""Runs in a real MinIO."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
import uuid
from contextlib import closing

import pytest

from benchmarks import bucket_faults, forked, servers
from benchmarks.servers import free_port
from tests.support.helpers import Run, until, words
from trainer.run.remote.publish import SupersededError
from trainer.storage.buckets import address
from trainer.storage.buckets.store import Store

pytestmark = pytest.mark.service
FLAGS = {"max_steps": 6, "global_batch_size": 4, "learning_rate": 1e-2, "warmup_ratio": 0, "save_steps": 2}
LONG = {"max_steps": 10_000, "save_steps": 5}
ROTATING = {"max_instant_params": 0.016, "reshuffle_steps": 2, "churn_percent": 50}


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio") / "data") as port:
        yield port


@pytest.fixture
def proxy(minio):
    with closing(servers.Proxy(minio)) as between:
        yield between


class Place(Store):
    @property
    def url(self):
        return str(self.address)

    def json(self, key):
        return json.loads(self.read(key)[0].strip() or "{}")

    @property
    def steps(self):
        manifests = [key for key, entry in self.list().items() if key.endswith("manifest.json") and entry.size > 1]
        return sorted(int(key.split("/")[-2][5:]) for key in manifests)

    def downloaded(self, folder):
        for key in self.list():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.read(key)[0])
        return Run(folder)

    def put(self, key, content):
        self.write_if(key, content, self.head(key))


@pytest.fixture
def place(minio, proxy, monkeypatch):
    """The test looks at the store directly, and commands go through the proxy."""
    for name, value in (servers.s3_environment(minio) | {"TUNECRATE_LEASE_SECONDS": "1.5"}).items():
        monkeypatch.setenv(name, value)
    found = Place(address.parse(f"s3://{servers.BUCKET}/my runs/{uuid.uuid4().hex}"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
    return found


@pytest.fixture
def anywhere(train, place, tmp_path):
    """Each call has an empty disk."""
    disks = (tmp_path / f"disk-{number}" for number in itertools.count())
    return lambda command="lora", **flags: train(
        command, **FLAGS | {"output_dir": place.url, "cache_dir": next(disks)} | flags
    )


@pytest.fixture
def start(place, proxy, model, chats, tmp_path):
    started = []

    def process(name, command="lora", port=None, variables=None, **flags):
        usual = {"model": model, "data": chats, "output_dir": place.url, "cache_dir": tmp_path / name}
        environment = servers.s3_environment(port or proxy.port) | (variables or {})
        started.append(forked.start(words(command, **usual | FLAGS | flags), tmp_path / f"{name}.log", environment))
        return started[-1]

    yield process
    for own in started:
        own.kill()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("lora", {"val_set_size": 4, "eval_steps": 1, "load_best_model_at_end": True}),
        ("dyntrain", ROTATING),
        ("train", {}),
    ],
)
def test_an_empty_machine_resumes_and_a_copy_is_a_run_folder(
    anywhere, train, tunecrate, place, tmp_path, command, flags
):
    unbroken = train(command, **FLAGS | flags)
    anywhere(command, stop_at_step=3, exits=75, **flags)
    assert (place.json("run.json")["status"], place.steps[-1]) == ("stopped", 3)
    resumed = anywhere(command, **flags)
    assert "Resuming from step 3" in resumed.err
    assert f"Result   {place.url}/model" in resumed.outcome.out
    place.downloaded(tmp_path / "copy").assert_same_as(unbroken)
    assert place.steps[-1] == 6 and len(place.steps) <= 3
    tunecrate("verify", tmp_path / "copy")
    assert "already finished" in anywhere(command, **flags).err
    assert not any(servers.PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_data_and_runs_are_read_from_a_bucket(anywhere, train, tunecrate, place, chats, tmp_path, monkeypatch):
    place.put("data/chats.jsonl", chats.read_bytes())
    place.put("data/notes.txt", b"Not data")
    run, expected = f"{place.url}/run", train("lora", **FLAGS)
    for data in ("chats.jsonl", "*.jsonl"):
        anywhere(data=f"{place.url}/data/{data}", output_dir=run, overwrite=True)
        assert place.json("run/run.json")["weights_sha256"] == expected.sha
    for disk in tmp_path.glob("disk-*"):
        shutil.rmtree(disk)
    monkeypatch.setenv("TUNECRATE_CACHE", str(tmp_path / "elsewhere"))
    tunecrate("verify", run)
    remote, local = (tunecrate("eval", model=model, data=chats, json=True) for model in (run, expected.path))
    assert remote.json["loss"] == local.json["loss"]
    assert ("report now shows" in remote.err, "report now shows" in local.err) == (False, True)
    compared = tunecrate("compare", run, expected.path, output_dir=f"{place.url}/compared")
    assert f"The page: {place.url}/compared/compare.html" in compared.err
    assert len({line.index("finished") for line in compared.out.splitlines() if "finished" in line}) == 1
    for _ in range(2):
        tunecrate("merge", run, output_dir=f"{place.url}/merged")
    assert {"compared/compare.html", "merged/model.safetensors"} <= place.list().keys()
    assert train("lora", model=run).record["parent"]["weights_sha256"] == expected.sha
    assert f"nothing at {place.url}/none.csv" in train(data=f"{place.url}/none.csv", exits=2).err


def test_a_base_in_a_bucket_is_named_by_its_url(train, tunecrate, place, model, tmp_path, monkeypatch):
    for path in model.iterdir():
        place.put(f"base/{path.name}", path.read_bytes())
    run = train("lora", model=f"{place.url}/base", cache_dir=tmp_path / "disk", **FLAGS)
    shutil.rmtree(tmp_path / "disk")
    config = json.loads((run.path / "model/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == f"{place.url}/base"
    card = (run.path / "model/README.md").read_text()
    assert "Download the base" in card
    assert "tunecrate-buckets" not in card
    monkeypatch.setenv("TUNECRATE_CACHE", str(tmp_path / "elsewhere"))
    tunecrate("verify", run.path)
    tunecrate("merge", run.path, output_dir=tmp_path / "merged")


def test_an_output_inside_a_run(anywhere, tunecrate, place):
    anywhere()
    before = place.list()
    for part in ("model", "checkpoints/mine"):
        assert "belongs to the run" in tunecrate("merge", place.url, output_dir=f"{place.url}/{part}", exits=2).err
    assert place.list() == before
    tunecrate("merge", place.url, output_dir=f"{place.url}/merged")
    anywhere()
    assert "merged/model.safetensors" in place.list()


def test_a_path_with_a_users_model_is_refused_untouched(anywhere, place, tmp_path):
    place.put("model/weights.bin", b"Mine")
    assert "holds model but no run.json" in anywhere(exits=2).err
    assert (list(place.list()), list(tmp_path.rglob("weights.bin"))) == (["model/weights.bin"], [])


@pytest.mark.parametrize("url", ["s3:/runs/one", "S3://runs/one"])
def test_a_mistyped_url_is_shown_its_form(anywhere, url):
    assert "Write it as s3://BUCKET/PATH" in anywhere(output_dir=url, exits=2).err


def test_a_sweep_resumes(anywhere, place):
    flags = {"sweep": "{lora_r: [2, 4]}", "val_set_size": 4}
    anywhere(stop_at_step=3, exits=75, **flags)
    anywhere(**flags)
    records = [place.json(key) for key in place.list() if key.endswith("run.json")]
    assert [record["status"] for record in records] == ["finished"] * 2
    assert [start["first_step"] for start in records[0]["starts"]] == [0, 3]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(anywhere, train, place):
    anywhere(stop_at_step=2, exits=75)
    anywhere(stop_at_step=4, exits=75)
    place.put("checkpoints/step-4/weights.safetensors", b"damaged")
    assert "Resuming from step 2" in anywhere().err
    assert place.json("run.json")["weights_sha256"] == train("lora", **FLAGS).sha


def test_overwrite_replaces_the_run_and_keeps_the_users_files(anywhere, place):
    anywhere()
    mine = {"notes.txt", "plots/a.png", "model/LICENSE", "checkpoints/step-6/why.txt"}
    for key in mine:
        place.put(key, b"mine")
    refusal = anywhere(seed=1, exits=2).err
    assert f"{place.url} holds a run that differs" in refusal
    anywhere(seed=1, overwrite=True, stop_at_step=1, exits=75)
    assert place.steps == [1]
    assert {key for key in place.list() if key in mine or key.startswith("model/")} == mine


def test_dyntrain_uploads_only_the_groups_that_changed(anywhere, place, proxy, tmp_path):
    flags = ROTATING | {"max_steps": 40, "save_steps": 100, "reshuffle_steps": 4}
    anywhere("dyntrain", stop_at_step=21, exits=75, **flags)
    proxy.sent_bytes = 0
    anywhere("dyntrain", stop_at_step=22, exits=75, **flags)
    sizes = {key: entry.size for key, entry in place.list("checkpoints/step-22").items()}
    groups = sum(size for key, size in sizes.items() if "group-" in key)
    assert groups > 50_000
    assert proxy.sent_bytes < sum(sizes.values()) + 100_000 - groups / 2
    assert "Resuming from step 22" in anywhere("dyntrain", **flags).err


@pytest.mark.parametrize(("variable", "url"), [("AWS_SECRET_ACCESS_KEY", None), ("UNUSED", "s3://no-such-bucket/run")])
def test_access_is_tried_before_the_model(anywhere, place, monkeypatch, variable, url):
    monkeypatch.setenv(variable, "wrong-one")
    assert "Check that the bucket exists" in anywhere(output_dir=url or place.url, model="/no/model", exits=2).err


def test_keys_may_come_from_a_profile(anywhere, place, monkeypatch, tmp_path):
    assert not place.steps  # The test's own client gets its keys while they are in the environment.
    keys = [f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "credentials").write_text("\n".join(["[work]", *keys]))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    anywhere()
    assert place.steps[-1] == 6


def test_of_two_commands_at_once_one_runs(start, place, tmp_path):
    processes = [start(name, **LONG) for name in ("one", "two")]
    until(lambda: any(process.exitcode is not None for process in processes) and place.steps)
    (winner,) = [process for process in processes if process.exitcode is None]
    assert forked.wait(start("three", **LONG)) == 2
    assert "Another process" in (tmp_path / "three.log").read_text()
    winner.terminate()
    assert sorted(map(forked.wait, processes)) == [2, 75]
    assert place.steps[-1] == place.json("run.json")["step"]


@pytest.mark.parametrize("held", ["manifest.json", "run.json"])
def test_a_paused_holder_publishes_nothing_once_replaced(start, place, proxy, minio, tmp_path, held):
    """It is paused with a request under way, which arrives after the takeover."""
    first, paused, go_on = start("first", **LONG), threading.Event(), threading.Event()
    until(lambda: place.steps)

    def pause(line):
        if line.startswith("PUT") and held in line and not paused.is_set():
            os.kill(first.pid, signal.SIGSTOP)
            paused.set()
            go_on.wait(120)

    proxy.on_request = pause
    assert paused.wait(60)
    assert forked.wait(start("second", port=minio, seed=5, **LONG)) == 2  # It takes over, and then changes nothing.
    before = place.list()
    go_on.set()
    time.sleep(0.5)
    os.kill(first.pid, signal.SIGCONT)
    assert forked.wait(first) == 1
    assert "Another command has taken over" in (tmp_path / "first.log").read_text()
    assert place.list() == before


@pytest.mark.parametrize("parts_sent", [0, 3])
def test_an_upload_that_its_reader_ends_leaves_no_object(place, parts_sent):
    def parts(length):
        yield from [bytes(length)] * parts_sent
        raise SupersededError

    with pytest.raises(SupersededError):
        place.upload("large", 1 << 30, parts)
    assert not place.list()


@pytest.fixture
def step_after_an_outage(start, place, proxy, tmp_path):
    """Of a run that was stopped while the store was down. Its cache is `disk`."""
    process = start("disk", variables={"TUNECRATE_LEASE_SECONDS": "0.5"}, **LONG)
    until(lambda: place.steps)
    proxy.is_down = True
    until(lambda: "are saved only on this machine" in (tmp_path / "disk.log").read_text())
    process.terminate()
    assert forked.wait(process) == 1
    (folder,) = (path.parent for path in (tmp_path / "disk").rglob("run.json"))
    step, proxy.is_down = Run(folder).record["step"], False
    assert place.steps[-1] < step
    assert "retry_timeout" not in (tmp_path / "disk.log").read_text()
    return step


def test_steps_that_another_writer_overtook_are_reported(step_after_an_outage, anywhere, place, tmp_path):
    anywhere(stop_at_step=(step := place.steps[-1] + 1), exits=75, **LONG)
    again = anywhere(cache_dir=tmp_path / "disk", stop_at_step=step + 1, exits=75, **LONG)
    assert f"Steps {step + 1} to {step_after_an_outage} are saved only on this machine, and are dropped" in again.err


def test_an_outage_is_reported_and_loses_nothing(step_after_an_outage, anywhere, place, tmp_path):
    step = step_after_an_outage
    again = anywhere(cache_dir=tmp_path / "disk", stop_at_step=step + 1, exits=75, **LONG)
    assert f"Resuming from step {step} " in again.err
    assert place.steps[-1] == step + 1


def test_slow_uploads_skip_to_the_newest(anywhere, place, proxy):
    manifests, proxy.delay = [], 0.1
    proxy.on_request = lambda line: line.startswith("PUT") and "manifest" in line and manifests.append(line)
    anywhere(max_steps=40, save_steps=1)
    assert len(manifests) < 20
    assert place.steps[-1] == 40


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {"fsdp": True, "val_set_size": 4, "eval_steps": 1, "load_best_model_at_end": True}),
        ("dyntrain", ROTATING),
    ],
)
def test_two_nodes_share_no_disk(start, place, model, chats, tmp_path, command, flags):
    shared = words(command, model=model, data=chats, output_dir=tmp_path / "shared", **FLAGS | flags)
    forked.run_ranks(shared, tmp_path / "log", free_port())
    for name, code, more in (("first", 75, {"stop_at_step": 3}), ("second", 0, {}), ("third", 0, {})):
        nodes = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()} | flags | more
        processes = [start(f"{name}-{node}", command, node_rank=node, **nodes) for node in range(2)]
        assert list(map(forked.wait, processes)) == [code] * 2, [
            log.read_text() for log in tmp_path.glob(f"{name}*.log")
        ]
    place.downloaded(tmp_path / "copy").assert_same_as(Run(tmp_path / "shared"))


def test_killed_runs_end_on_the_same_bits(minio, place, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{minio}")
    bench = bucket_faults.Bench(tmp_path, minio)
    assert [bench.trial(seed)[1] for seed in range(7)] == [None] * 7
