"""`--sampler_endpoint`, against a stand-in for vLLM that samples with plain transformers and peft."""

import copy
import threading
from contextlib import contextmanager

import pytest
import torch
from peft import PeftModel

from tests.agents.conftest import episodes_of
from tests.support import endpoint
from tests.support.helpers import load


@contextmanager
def vllm(folder, bias=0.0):
    base = load(folder)
    adapters = {}
    lock = threading.Lock()

    @torch.no_grad()
    def complete(body):
        ids = []
        log_probs = []
        random = torch.Generator().manual_seed(body["seed"])
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            logits = adapters[body["model"]](torch.tensor([body["prompt"] + ids])).logits[0, -1].log_softmax(-1)
            ids.append(int(logits.exp().multinomial(1, generator=random)))
            log_probs.append(float(logits[ids[-1]]) + bias)
        return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": log_probs}}]}

    def respond(path, body):
        with lock:
            if path == "/v1/load_lora_adapter":
                adapters[body["lora_name"]] = PeftModel.from_pretrained(copy.deepcopy(base), body["lora_path"])
            elif path == "/v1/unload_lora_adapter":
                del adapters[body["lora_name"]]
            else:
                return complete(body)
        return {}

    with endpoint.serving(None, respond) as server:
        yield server
    assert not adapters


@pytest.mark.slow
def test_each_step_samples_from_its_own_adapter(play, usual, tunecrate):
    with vllm(usual["model"]) as server:
        run = play(sampler_endpoint=server.url, use_lora=True, max_steps=3, learning_rate=0.05)
    assert max(run.series("sampler_gap")) < 1e-4
    assert any(episode["sample"]["given"] for episode in episodes_of(run))
    assert all(isinstance(token, int) for body in server.requests for token in body.get("prompt", ()))
    assert tunecrate("verify", run.path, replay=True, json=True).json["first_different_step"] is None


@pytest.mark.slow
def test_the_gradient_is_corrected_for_the_servers_log_probabilities(play, usual):
    runs = []
    for bias in (0, -0.05):
        with vllm(usual["model"], bias) as server:
            runs.append(play(sampler_endpoint=server.url, use_lora=True, max_steps=1, tools=None, max_turns=None))
    plain, biased = (run.lines[0] for run in runs)
    assert biased["sampler_gap"] == pytest.approx(0.05, abs=1e-4)
    assert biased["grad_norm"] == pytest.approx(plain["grad_norm"] * torch.tensor(0.05).exp().item(), rel=1e-3)


@pytest.mark.slow
def test_another_base_is_refused_before_it_gets_a_row(play, usual, tmp_path):
    other = load(usual["model"])
    other.lm_head.weight.data *= 0.5
    other.save_pretrained(tmp_path / "other")
    with vllm(tmp_path / "other") as server:
        assert "has another base" in play(sampler_endpoint=server.url, use_lora=True, exits=2).err
    assert len({tuple(body["prompt"]) for body in server.requests if "prompt" in body}) == 1
    assert "needs --use_lora" in play(sampler_endpoint=server.url, exits=2).err
