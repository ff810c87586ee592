"""`deploy/` under a real Job controller and a real Slurm."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from benchmarks import forked, servers, tiny
from tests.support import kubernetes, slurm
from tests.support.helpers import ROOT, Run, until, words
from trainer.storage.buckets import address
from trainer.storage.buckets.store import Store

pytestmark = [
    pytest.mark.service,
    pytest.mark.skipif(not (ROOT / "deploy").exists(), reason="the image has no deploy/"),
]
on_kubernetes, on_slurm = pytest.mark.xdist_group("kubernetes"), pytest.mark.xdist_group("slurm")
# A reward function can keep a run in its fourth step, where each test disturbs it.
REWARD = """
import time
from pathlib import Path

def waits_once(completion_ids, trainer_state):
    here = Path(__file__).parent
    if trainer_state.global_step == 3 and (here / "wait").exists():
        (here / "waiting").touch()
        time.sleep(250)
    return [sum(ids) % 7 for ids in completion_ids]
"""


class Work:
    def __init__(self, model, folder):
        self.folder = folder
        (folder / "reward.py").write_text(REWARD)
        self.flags = {"model": model, "data": tiny.write_rows(folder / "prompts.jsonl", tiny.prompts(13))}
        self.flags |= {"reward": f"{folder}/reward.py:waits_once", "max_completion_length": 4, "use_lora": True}
        self.flags |= {"max_steps": 5, "save_steps": 2, "learning_rate": 1e-2, "elastic": True}
        assert forked.wait(forked.start(self.words(output_dir=folder / "unbroken"), folder / "unbroken.log")) == 0
        self.unbroken = Run(folder / "unbroken")
        (folder / "wait").touch()

    def words(self, **flags):
        return words("grpo", **self.flags | flags)

    def is_waiting(self):
        """Once it is, the next start won't."""
        if found := (self.folder / "waiting").exists():
            (self.folder / "wait").unlink(missing_ok=True)
        return found


@pytest.fixture
def work(model, tmp_path):
    return Work(model, tmp_path)


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with kubernetes.control_plane(tmp_path_factory.mktemp("kubernetes")) as config:
        yield config


@pytest.fixture
def job(kubeconfig, tmp_path):
    space = kubernetes.Namespace(kubeconfig, f"test-{os.urandom(4).hex()}", tmp_path)

    def apply(overlay, arguments):
        """With the user's own command, as the manual says."""
        shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
        patch = [{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": arguments}]
        patches = [{"target": {"kind": "Job"}, "patch": json.dumps(patch)}]
        (own := tmp_path / "own").mkdir()
        (own / "kustomization.yaml").write_text(json.dumps({"resources": [f"../deploy/{overlay}"], "patches": patches}))
        space.kubectl("apply", "-k", own)
        return space

    space.apply = apply
    yield space
    for pod, process in space.running.items():
        if process.exitcode is None:
            space.signal_all(pod, signal.SIGKILL)


def first_steps(record):
    return [start["first_step"] for start in record["starts"]]


def failures(job):
    return job.get("jobs")[0]["status"].get("failed", 0)


@pytest.mark.ci_cases(2)
@on_kubernetes
@pytest.mark.parametrize(
    ("is_evicted", "number", "code", "counted", "resumes_at"),
    [
        pytest.param(False, signal.SIGTERM, 75, 0, 3, id="stopped"),
        pytest.param(True, signal.SIGTERM, 75, 0, 3, id="preempted"),
        pytest.param(True, signal.SIGKILL, 137, 0, 2, id="preempted with no time to save"),
        pytest.param(False, signal.SIGKILL, 137, 1, 2, id="killed"),
    ],
)
def test_a_job_replaces_its_pod(job, work, tmp_path, is_evicted, number, code, counted, resumes_at):
    job.apply("job", work.words()).run_until(work.is_waiting)
    (pod,) = job.running
    if is_evicted:
        job.evict(pod)
    job.signal_all(pod, number)
    job.run_until(job.outcome)
    assert (job.outcome(), job.exits, failures(job)) == ("Complete", [code, 0], counted)
    run = Run(tmp_path / "tunecrate-outputs/grpo")
    run.assert_same_as(work.unbroken)
    assert first_steps(run.record) == [0, resumes_at]


@on_kubernetes
def test_bad_input_fails_the_job_at_once_and_the_pod_says_why(job, model):
    job.apply("job", words("lora", model=model, data="missing.csv")).run_until(job.outcome)
    assert (job.outcome(), job.exits) == ("Failed", [2])
    assert "missing.csv" in job.kubectl("describe", "pods").partition("Message:")[2]


@on_kubernetes
def test_one_node_of_two_is_lost(job, work, tmp_path):
    job.apply("multi-node", work.words(nnodes=2, peer_timeout=10, sampling_batch_size=8)).run_until(work.is_waiting)
    _, lost = sorted(job.running)
    job.signal_all(lost, signal.SIGSTOP)
    job.run_until(lambda: job.exits)
    job.evict(lost)
    job.signal_all(lost, signal.SIGKILL)
    job.run_until(job.outcome)
    assert (job.outcome(), job.exits, failures(job)) == ("Complete", [1, 137, 0, 0], 1)
    run = Run(tmp_path / "tunecrate-outputs/grpo")
    assert (run.sha, first_steps(run.record)) == (work.unbroken.sha, [0, 2])


@on_kubernetes
def test_the_bucket_overlay_needs_no_claim(job, work, tmp_path, monkeypatch):
    with servers.minio(tmp_path / "minio") as port:
        for name, value in (keys := servers.s3_environment(port)).items():
            monkeypatch.setenv(name, value)
        job.kubectl(
            "create", "secret", "generic", "tunecrate", *(f"--from-literal={name}={keys[name]}" for name in keys)
        )
        bucket = Store(address.parse(url := f"s3://{servers.BUCKET}"))
        bucket.write_if("rows.jsonl", work.flags["data"].read_bytes(), None)
        job.apply("bucket", work.words(data=f"{url}/rows.jsonl", output_dir=f"{url}/run")).run_until(work.is_waiting)
        (pod,) = job.running
        job.evict(pod)
        job.signal_all(pod, signal.SIGTERM)
        job.run_until(job.outcome)
        record = json.loads(bucket.read("run/run.json")[0])
    assert (job.exits, job.get("persistentvolumeclaims"), list(tmp_path.glob("tunecrate-cache"))) == ([75, 0], [], [])
    assert (record["weights_sha256"], first_steps(record)) == (work.unbroken.sha, [0, 3])


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster():
        yield


@pytest.fixture
def sbatch(cluster, work, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def submit(*options):
        command = work.words(output_dir=tmp_path / "run")
        log = f"--output={tmp_path}/slurm.log"
        number = slurm.call("sbatch", "--parsable", log, *options, ROOT / "deploy/slurm.sbatch", *command)
        return number, lambda: slurm.call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={number}")

    return submit


@on_slurm
def test_two_slurm_nodes_save_before_the_time_limit_and_requeue(sbatch, work, tmp_path):
    _, state = sbatch("--nodes=2", "--time=3", "--signal=USR1@90")
    until(work.is_waiting)
    until(lambda: state() in ("COMPLETED", "FAILED", "TIMEOUT"), 300, pause=1)
    assert state() == "COMPLETED", (tmp_path / "slurm.log").read_text()
    record = Run(tmp_path / "run").record
    assert (record["weights_sha256"], first_steps(record)) == (work.unbroken.sha, [0, 3])
    assert [start["hardware"]["ranks"] for start in record["starts"]] == [2, 2]


@on_slurm
def test_a_cancelled_slurm_job_saves_and_stays_cancelled(sbatch, work, tmp_path):
    number, state = sbatch()
    until(work.is_waiting)
    slurm.call("scancel", number)
    until(lambda: state() not in ("RUNNING", "COMPLETING"), pause=1)
    run = Run(tmp_path / "run")
    assert (state(), run.record["status"], run.checkpoints[-1]) == ("CANCELLED", "stopped", 3)
