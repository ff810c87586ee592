import functools
import gzip
import json

import pytest

from benchmarks import tiny
from benchmarks import tiny_agent as agent


@pytest.fixture(scope="session")
def agent_of(tmp_path_factory):
    @functools.cache
    def make(architecture="llama", with_mistakes=False):
        return agent.save(tmp_path_factory.mktemp("agent"), architecture, with_mistakes)

    return make


@pytest.fixture(scope="session")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "offered.py"
    path.write_text(agent.TOOLS)
    return path


@pytest.fixture(scope="session")
def usual(agent_of, code):
    return {
        "model": agent_of(),
        "data": tiny.write_rows(code.with_name("prompts.jsonl"), agent.prompts(9)),
        "tools": code,
        "reward": f"{code}:reward",
        "num_generations": 4,
        "global_batch_size": 2,
        "max_completion_length": 150,
        "max_turns": 3,
        "max_steps": 2,
        "learning_rate": 1e-3,
    }


@pytest.fixture
def play(train, usual):
    return lambda **flags: train("grpo", **usual | flags)


def episodes_of(run, name="step-1"):
    lines = gzip.decompress((run.path / "episodes" / f"{name}.jsonl.gz").read_bytes()).splitlines()
    return [episode for line in lines for episode in json.loads(line)["episodes"]]
