import json
import os
import signal
import subprocess
import sys

import openai
import psutil
import pytest

from benchmarks.servers import free_port
from tests.support import tickets
from tests.support.helpers import ROOT, words

pytestmark = pytest.mark.service
KEY = "a-long-made-up-key"


@pytest.mark.parametrize("key", [KEY, ""])
def test_the_openai_client_gets_chats_answers(tunecrate, sorter_of, model_of, key):
    run = sorter_of(base=model_of(for_gguf=True))
    command = [sys.executable, ROOT / "entrypoint.py", *words("serve", run.path, port=free_port(), json=True)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TUNECRATE_API_KEY": key})
    try:
        served = json.loads(process.stdout.readline())
        children = psutil.Process(process.pid).children(recursive=True)
        client = openai.OpenAI(base_url=served["url"], api_key=KEY)
        assert [model.id for model in client.models.list()] == ["sorter"]
        for row in tickets.rows(4, 9):
            expected = tunecrate("chat", run.path, turns=json.dumps([row["message"]]), json=True).json["answer"]
            request = {"model": "sorter", "messages": [{"role": "user", "content": row["message"]}]}
            (choice,) = client.chat.completions.create(**request).choices
            chunks = client.chat.completions.create(**request, stream=True)
            streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
            assert (choice.message.content, choice.finish_reason, streamed) == (expected, "stop", expected)
        stranger = client.with_options(api_key="another", default_headers={"Origin": "https://page.invalid"})
        with pytest.raises(openai.AuthenticationError if key else openai.PermissionDeniedError):
            stranger.chat.completions.create(**request)
    finally:
        process.send_signal(signal.SIGTERM)
        code = process.wait(30)
    assert code == 0
    assert children and not any(child.is_running() for child in children)
