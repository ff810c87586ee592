"""`serve` with a stand-in for vLLM. tests/services/test_serve.py has the real llama.cpp."""

import asyncio
import json
import os
import signal
import socket
import sys

import psutil
import pytest

from benchmarks import forked
from benchmarks.servers import free_port
from tests.support.helpers import until, words
from trainer.serving.middleware.tunecrate_api_key import RequireKey

VLLM = f"""#!{sys.executable}
import http.server, json, os, subprocess, sys
child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
with open(os.environ["STARTED"], "w") as file:
    json.dump(dict(argv=sys.argv, key=os.environ.get("VLLM_API_KEY"), pids=[os.getpid(), child.pid]), file)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


def test_another_address_needs_a_key_and_a_taken_port_is_named(tunecrate, model, monkeypatch):
    monkeypatch.delenv("TUNECRATE_API_KEY", raising=False)
    assert "TUNECRATE_API_KEY" in tunecrate("serve", model, host="0.0.0.0", exits=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in tunecrate("serve", model, port=taken.getsockname()[1], exits=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_merged"), [({}, False), ({"use_dora": True}, True)])
def test_vllm_gets_the_trained_model_and_a_signal_ends_its_children(train, model, tmp_path, flags, is_merged):
    run = train("lora", lora_r=12, **flags)
    (tmp_path / "vllm").write_text(VLLM)
    (tmp_path / "vllm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STARTED": str(tmp_path / "started")}
    log = tmp_path / "log"
    argv = words("serve", run.path, engine="vllm", port=free_port())
    process = forked.start(argv, log, environment | {"TUNECRATE_API_KEY": "a-long-made-up-key"})
    until(lambda: not process.is_alive() or (log.exists() and "serves the model" in log.read_text()))
    assert process.is_alive(), log.read_text()
    os.kill(process.pid, signal.SIGTERM)
    assert forked.wait(process) == 0
    started = json.loads((tmp_path / "started").read_text())
    until(
        lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in started["pids"]),
        5,
    )
    given = dict(zip(started["argv"], started["argv"][1:], strict=False))
    assert started["key"] == "a-long-made-up-key" not in " ".join(started["argv"]) + log.read_text()
    if is_merged:
        assert given["--served-model-name"] == run.path.name
        assert os.path.exists(f"{given['serve']}/model.safetensors")  # noqa: PTH110
    else:
        assert (given["serve"], given["--max-lora-rank"]) == (str(model), "16")
        assert json.loads(given["--lora-modules"]) == {"name": run.path.name, "path": str(run.path / "model")}
        assert given["--tokenizer"] == given["--generation-config"] == str(run.path / "model")


@pytest.mark.parametrize(
    ("path", "key", "status"), [("/invocations", b"", 401), ("/v1/models", b"Bearer k", 200), ("/health", b"", 200)]
)
def test_the_key_guards_every_route_of_vllm(monkeypatch, path, key, status):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    sent = []

    async def send(message):
        sent.append(message)

    async def app(scope, receive, send):
        await send({"status": 200})

    asyncio.run(RequireKey(app)({"type": "http", "path": path, "headers": [(b"authorization", key)]}, None, send))
    assert sent[0]["status"] == status
