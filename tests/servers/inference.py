"""Ollama and llama-server, used as docs/serving.md says."""

import os
import subprocess
from contextlib import contextmanager

from benchmarks.servers import free_port, program, running
from tests.servers import ask
from trainer.serving import llama_cpp


class Ollama:
    def __init__(self, home):
        self.host = f"127.0.0.1:{free_port()}"
        self.environment = {"OLLAMA_HOST": self.host, "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}

    def running(self):
        is_ready = lambda: ask(f"http://{self.host}/api/version")  # noqa: E731
        return running([program("ollama"), "serve"], is_ready, **self.environment, OLLAMA_MAX_LOADED_MODELS="1")

    def create(self, name, modelfile):
        command = [program("ollama"), "create", name, "-f", modelfile]
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, most=1, **body):
        options = {"num_predict": most, "num_thread": 1}
        return ask(f"http://{self.host}/api/chat", model=name, messages=messages, stream=False, options=options, **body)

    def render(self, name, messages):
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def llama_server(gguf):
    """Yields a function that sends a chat, and returns the reply with the prompt's tokens."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"

    def chat(messages, most=1):
        reply = ask(f"{address}/v1/chat/completions", messages=messages, max_tokens=most)
        prompt = ask(f"{address}/apply-template", messages=messages)["prompt"]
        ids = ask(f"{address}/tokenize", content=prompt, add_special=True)["tokens"]
        return reply, ids

    command = [llama_cpp.locate().server, "--model", gguf, "--temp", 0, "--port", port, "--offline", "--threads", 1]
    with running([*command, "--ctx-size", 2048], lambda: ask(f"{address}/health")):
        yield chat
