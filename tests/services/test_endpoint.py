"""A real llama-server as the endpoint, behind a proxy that counts the requests and adds faults."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from collections import Counter

import pytest

from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.support import endpoint, tickets
from tests.support.helpers import ROOT, Run, until, words
from trainer.respondents import connection

pytestmark = pytest.mark.service
CONCURRENCY = 3
FAULTS = {3: endpoint.error(429, retry_after_ms=5), 8: endpoint.error(500), 15: endpoint.HANG, 22: ""}


@pytest.fixture(scope="module")
def teacher(sorter_of, model_of):
    run = sorter_of(base=model_of(for_gguf=True))
    command = [sys.executable, ROOT / "entrypoint.py", *words("serve", run.path, port=free_port(), json=True)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TUNECRATE_API_KEY": ""}) as process:
        try:
            yield run, json.loads(process.stdout.readline())["url"]
        finally:
            process.send_signal(signal.SIGTERM)


@pytest.mark.parametrize("command", ["predict", "distill"])
def test_killed_twice_it_repeats_only_the_requests_in_flight(teacher, tunecrate, model, tmp_path, command):
    run, url = teacher
    prompts = list(dict.fromkeys(row["message"] for row in tickets.rows(60, 5)))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    answered = Counter()

    def forward(body, attempt):
        if attempt == 1 and (number := prompts.index(endpoint.question(body))) in FAULTS:
            return FAULTS[number]
        headers = {"content-type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
        ) as reply:
            answered[endpoint.question(body)] += 1
            return json.load(reply)

    with endpoint.serving(forward) as proxy:
        flags = {"model": "sorter", "endpoint": proxy.url, "output": tmp_path / "out.jsonl"}
        if command == "distill":
            flags = {"model": model, "teacher": "sorter", "teacher_endpoint": proxy.url, "output_dir": tmp_path / "run"}
        argv = words(command, data=data, concurrency=CONCURRENCY, **flags)
        for count in (12, 30):
            process = forked.start(argv, tmp_path / "log", {connection.TIMEOUT: "0.8"})
            until(lambda count=count: len(answered) >= count, pause=0.001)
            process.kill()
            assert forked.wait(process) == -signal.SIGKILL
        assert forked.wait(forked.start(argv, tmp_path / "log")) == 0, (tmp_path / "log").read_text()
    assert answered.keys() == set(prompts)
    assert answered.total() - len(prompts) <= 2 * CONCURRENCY

    tunecrate("predict", run.path, data=data, output=tmp_path / "local.jsonl", classes=False)
    expected = [json.loads(line)["prediction"] for line in (tmp_path / "local.jsonl").read_text().splitlines()]
    if command == "predict":
        assert [json.loads(line)["prediction"] for line in flags["output"].read_text().splitlines()] == expected
    else:
        lines = map(json.loads, (tmp_path / "run/teacher/answers.jsonl").read_text().splitlines())
        assert [line["messages"][-1]["content"] for line in lines] == expected
        assert Run(tmp_path / "run").losses
