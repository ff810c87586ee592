import itertools
import json
import os
import random
import signal
import subprocess
import sys

import openai
import psutil
import pytest

from benchmarks.servers import free_port
from tests.support import tickets
from tests.support.helpers import ROOT, words
from trainer.data.images import decoding, shapes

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


def test_a_model_that_learned_from_images_is_served_with_its_vision(tunecrate, tmp_path):
    """SmolVLM-256M, with small tiles, for which llama.cpp needs another table of positions."""
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    entrypoint = [sys.executable, ROOT / "entrypoint.py"]
    for colour, seed in itertools.product(("red", "blue"), range(8)):
        (tmp_path / "circles" / colour).mkdir(parents=True, exist_ok=True)
        shapes.draw(colour, "circle", random.Random(seed)).save(tmp_path / "circles" / colour / f"{seed}.png")
    flags = {"recipe": "vision-demo", "data": tmp_path / "circles", "system_prompt": "Name the colour."}
    flags |= {"learning_rate": 2e-4, "max_steps": 8, "global_batch_size": 4, "val_set_size": 2, "eval_samples": 0}
    subprocess.run([*entrypoint, *words("lora", output_dir=tmp_path / "run", **flags)], env=online, check=True)
    exported = tunecrate(
        "export", tmp_path / "run", output_dir=tmp_path / "gguf", limit=2, max_new_tokens=32, json=True
    ).json
    assert exported["check"]["image_prompts"] == 2
    assert exported["check"]["image_token_difference"] <= 1

    command = [*entrypoint, *words("serve", tmp_path / "gguf", port=free_port(), json=True)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            client = openai.OpenAI(base_url=json.loads(process.stdout.readline())["url"], api_key=KEY)
            for colour in ("red", "blue"):
                url = decoding.as_url(shapes.draw(colour, "circle", random.Random(9)), "PNG")
                messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
                (choice,) = client.chat.completions.create(model="gguf", messages=messages, max_tokens=8).choices
                assert colour in choice.message.content.lower()
        finally:
            process.terminate()
