import io
import itertools
import json
import os
import pty
import random
import select
import signal
import subprocess
import sys
import time

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import tiny
from tests.support.helpers import ROOT, words
from trainer.model.generation.padded_decoder import ConversationDecoder
from trainer.runtime import console

TURNS = ["the red boat", "and, seven old maps", "north"]


def reference(model, tokenizer, turns, system=None, tokens=6):
    messages = [{"role": "system", "content": system}] if system else []
    answers = []
    for text in turns:
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        new = model.generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=[1, 2])[0, ids.shape[1] :]
        answers.append(tokenizer.decode([token for token in new.tolist() if token not in (1, 2)]).strip())
        messages.append({"role": "assistant", "content": answers[-1]})
    return answers


@pytest.fixture
def chat(tunecrate, monkeypatch):
    def talk(model, lines, **flags):
        typed = lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return tunecrate("chat", model, **{"max_new_tokens": 6} | flags)

    return talk


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "mamba"])
def test_each_answer_is_generates_for_the_conversation_so_far(chat, model_of, architecture):
    folder = model_of(architecture)
    expected = reference(AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), TURNS)
    assert [line["answer"] for line in chat(folder, TURNS, json=True).lines] == expected
    assert chat(folder, ["", *TURNS]).out == "".join(console.printable(answer) + "\n" for answer in expected)


@pytest.mark.parametrize("flags", [{}, {"use_dora": True}, {"add_tokens": "<new>"}, {"modules_to_save": "lm_head"}])
def test_a_run_chats_with_its_system_prompt_beside_its_base(chat, train, model, flags):
    run = train("lora", system_prompt="old maps", **flags)
    tokenizer, base = AutoTokenizer.from_pretrained(run.path / "model"), AutoModelForCausalLM.from_pretrained(model)
    of_base = reference(base, tokenizer, TURNS, "old maps")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = reference(PeftModel.from_pretrained(base, run.path / "model"), tokenizer, TURNS, "old maps")
    lines = chat(run.path, TURNS, json=True, compare=True).lines
    assert [line["answer"] for line in lines] == tuned != of_base
    assert [line["base_answer"] for line in lines] == of_base


def test_earlier_turns_are_not_computed_again(chat, model, monkeypatch):
    computed, start = [], ConversationDecoder._start

    def counting(self, prompts):
        before = self.runner.sampled_tokens
        start(self, prompts)
        computed.append((len(prompts[0]), self.runner.sampled_tokens - before))

    monkeypatch.setattr(ConversationDecoder, "_start", counting)
    chat(model, TURNS)
    assert [new <= whole - earlier for (earlier, _), (whole, new) in itertools.pairwise(computed)] == [True, True]


def test_a_prompt_template_answers_each_turn_alone_as_eval_does(chat, train, tunecrate, tmp_path):
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a boat", "completion": word} for word in tiny.WORDS])
    run = train(data=rows, prompt_template=json.dumps({"instruction": "Q: ", "output": "\nA:"}))
    outcome = chat(run.path, TURNS, json=True)
    assert "stands alone" in outcome.err
    asked = tunecrate("eval", run.path, prompt=TURNS[-1], max_new_tokens=6, json=True)
    assert outcome.lines[-1]["answer"] == asked.json["answer"]


def test_old_turns_are_forgotten_aloud_and_a_turn_past_the_limit_is_refused(chat, model_of):
    short = model_of("gpt2", n_positions=40)
    outcome = chat(short, TURNS * 2, json=True)
    assert len(outcome.lines) == 6 and "oldest turn" in outcome.err
    assert "the model takes 39" in chat(short, ["boat " * 50], exits=2).err


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (b"fine\ncaf\xe9\n", {}, "Turn 2 is not valid UTF-8"),
        ([], {"turns": "hello"}, "JSON list"),
        ([], {"top_p": 0.5}, "--top_p can't take effect"),
        ([], {"micro_batch_tokens": 5}, "one prompt at a time"),
        ([], {"data": "rows.jsonl"}, "--data"),
    ],
)
def test_bad_input_is_refused(chat, model, lines, flags, message):
    assert message in chat(model, lines, exits=2, **flags).err


def test_a_text_printed_in_pieces_is_as_safe_as_the_whole(capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "sesame street")
    parts = ["\x1b[2J", "\r", "\n", " ", "::error::", "##[", "sesame street", "ses", "http://a:b@c", "é", "\u202e", "x"]
    for seed in range(300):
        text = "".join(random.Random(seed).choices(parts, k=8))
        output = console.GrowingResult()
        for length in range(len(text) + 1):
            output.show(text[:length])
        output.finish(text)
        in_pieces = capsys.readouterr().out
        console.result(text)
        assert in_pieces == capsys.readouterr().out


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_stops_the_answer_and_not_the_chat(model_of, tmp_path):
    endless = AutoModelForCausalLM.from_pretrained(model_of(max_position_embeddings=100_000))
    with torch.no_grad():
        endless.lm_head.weight[:3] = 0
    endless.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "entrypoint.py", *words("chat", tmp_path, max_new_tokens=90_000)]

    def read_until(is_enough):
        seen, deadline = b"", time.monotonic() + 120
        while not is_enough(seen):
            assert time.monotonic() < deadline and process.poll() is None, seen
            seen += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(lambda seen: seen.endswith(b"> "))
            for _ in range(2):
                os.write(ours, b"the red boat\n")
                read_until(lambda seen: len(seen) > 60)
                process.send_signal(signal.SIGINT)
                read_until(lambda seen: seen.endswith(b"\n> ") or seen.endswith(b"h> "))
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.gpu
def test_chat_on_a_gpu_follows_the_cpu(chat, train):
    run = train("lora", bf16=False)
    on_gpu = chat(run.path, TURNS, json=True, compare=True, bf16=False)
    assert on_gpu.lines == chat(run.path, TURNS, json=True, compare=True, use_cpu=True).lines
