import functools
import gc
import itertools
import os

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error", OMP_NUM_THREADS="1"
)
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_")) or name == "TUNECRATE_DATA"]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each child process compiles the project again.

from trainer.runtime import allocator, hub_kernels

allocator.spare_full_collections()
hub_kernels.guard_bitsandbytes()

import pytest
import torch
from hypothesis import settings

from benchmarks import families, tiny, vision_families
from tests import simulated_gpu
from tests.support import tickets
from tests.support.helpers import Outcome, Run, words
from trainer import cli

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # `eval` and `merge` collect garbage, and would go through every imported object each time.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(simulated_gpu.unavailable_reason() or "`pytest -m gpu` runs this on a simulated GPU")


@pytest.fixture(scope="session", autouse=True)
def places(tmp_path_factory):
    os.environ["TUNECRATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TUNECRATE_OUTPUTS"] = str(tmp_path_factory.mktemp("outputs"))
    os.environ["TUNECRATE_TERMINATION_LOG"] = os.devnull


@pytest.fixture(autouse=True)
def hide_gpus(request, monkeypatch):
    """The other tests compare numbers at fp32's precision."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def quick_kernels(request, monkeypatch):
    """Triton's interpreter takes three quarters of a simulated run, so a test has to ask for it."""
    monkeypatch.setenv(simulated_gpu.KERNELS, "interpreted" if request.node.get_closest_marker("triton") else "plain")


@pytest.fixture
def cards(monkeypatch):
    """Request certain GPUs. The simulator is configured to match; on real GPUs that fall short, the test is skipped."""

    def require(count=1, capability=None, gib=None):
        if simulated_gpu.is_installed():
            wanted = {simulated_gpu.CARDS: count, simulated_gpu.CAPABILITY: capability, simulated_gpu.MEMORY: gib}
            for name, value in wanted.items():
                monkeypatch.setenv(name, str(value or simulated_gpu.DEFAULTS[name]))
        elif gib or torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPU(s)" + f" of {gib} GiB" * bool(gib))

    return require


@pytest.fixture
def simulated():
    if not simulated_gpu.is_installed():
        pytest.skip("looks inside the simulated GPU")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def make(architecture="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return make


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    @functools.cache
    def make(family, **changes):
        return families.save(tmp_path_factory.mktemp("family"), family, **changes)

    return make


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    @functools.cache
    def make(family="SmolVLM"):
        return vision_families.save(tmp_path_factory.mktemp("sighted"), family)

    return make


@pytest.fixture(scope="session")
def model(model_of):
    return model_of()


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chats(13))


@pytest.fixture(scope="session")
def sorter_of(model, tmp_path_factory):
    """A run that has learned the tickets' teams. Three of its rows, on the lines 12, 22 and 32, have a wrong one."""

    @functools.cache
    def make(answers="team", steps=90, base=model):
        folder = tmp_path_factory.mktemp("sorter")
        rows = tickets.rows(120)
        for index in (10, 20, 30):
            rows[index]["team"] = rows[index + 1]["team"]
        rows = [row | {"urgent": "yes" if "red" in row["message"] else "no"} for row in rows]
        flags = {"model": base, "data": tickets.write(folder / "tickets.csv", rows), "output_dir": folder / "sorter"}
        flags |= {"prompt_columns": "message", "completion_columns": answers, "val_set_size": 12, "seed": 1}
        flags["eval_samples"] = 2
        assert cli.main(words("sft", max_steps=steps, learning_rate=1e-2, global_batch_size=8, **flags)) == 0
        return Run(folder / "sorter")

    return make


@pytest.fixture
def tunecrate(capsys):
    """Run a command in this process, and assert its exit code."""

    def call(*arguments, exits=0, **flags):
        capsys.readouterr()
        code = cli.main(words(*arguments, **flags))
        outcome = Outcome(*capsys.readouterr())
        assert code == exits, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return call


@pytest.fixture
def train(tunecrate, model, chats, tmp_path):
    """A short run. Its `again` repeats the command, with changes."""
    numbers = itertools.count()

    def start(command="sft", exits=0, **flags):
        usual = {"model": model, "data": chats, "max_steps": 4, "global_batch_size": 4, "learning_rate": 1e-2}
        if command != "train" and "warmup_steps" not in flags and "recipe" not in flags:
            usual["warmup_ratio"] = 0  # As in the plain loop that the numbers are checked against.
        flags = usual | {"output_dir": tmp_path / f"run-{next(numbers)}"} | flags
        outcome = tunecrate(command, exits=exits, **flags)
        return Run(
            flags["output_dir"], outcome, lambda **changes: start(command, **flags | {"stop_at_step": None} | changes)
        )

    return start


@pytest.fixture
def preview(tunecrate, model):
    def examples(data, **flags):
        return tunecrate("preview", **{"model": model, "data": data, "json": True, "limit": 0} | flags).lines

    return examples
