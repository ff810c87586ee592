"""Training, the saved model and every command stop at the same tokens."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from benchmarks import tiny
from tests.support.templating import NAMED, TOOL, answers, assistant, encode, model_for, tokenizer_for, user
from trainer.data.templates.formatter import Formatter
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SampledCompletion
from trainer.settings.groups.data import DataSettings

CHAT = [user("a"), assistant("red"), user("b"), assistant("old")]
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", ["<|return|>", "</s>", "<|call|>"]),
        ("glm4moe", ["<|user|>", "</s>", "<|observation|>"]),
        ("gemma4", ["<turn|>", "</s>", "<|tool_response>"]),
        ("qwen3", ["<|im_end|>", "</s>"]),
    ],
)
def test_each_turn_ends_in_a_stop_token_and_has_no_other(tmp_path, name, stops):
    tokenizer = tokenizer_for(name)
    call = assistant("", tool_calls=[{"function": {"name": "add", "arguments": {"n": 1}}}], reasoning="Add.")
    messages = [user("a"), call, {"role": "tool", "content": "2"}, assistant("red", reasoning="So."), *CHAT[2:]]
    found = encode(tokenizer, {"messages": messages, "tools": [TOOL]}, tmp_path)
    assert tokenizer.convert_ids_to_tokens(found.formatter.stop_ids()) == stops
    turns = [text for _, text in answers(tokenizer, found.train)]
    assert [(sum(map(text.count, stops)), text.endswith(tuple(stops))) for text in turns] == [(1, True)] * 3


@pytest.mark.parametrize(
    "source",
    [
        NAMED["llama3"].read_text(),
        NAMED["qwen2_5"].read_text(),
        "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
        "{{ '### assistant\n' if add_generation_prompt }}",
    ],
    ids=["llama3", "qwen2_5", "headings"],
)
def test_eos_ends_an_answer_where_the_templates_stop_is_not_a_token(tmp_path, source):
    tokenizer = tiny.tokenizer(source)
    assert answers(tokenizer, encode(tokenizer, {"messages": CHAT}, tmp_path).train) == [
        (tokenizer.apply_chat_template(CHAT[:count], add_generation_prompt=True, return_dict=False), f"{text}</s>")
        for count, text in ((1, "red"), (3, "old"))
    ]


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("gptoss", HARMONY.format("Hm.", "4"), "<think>\nHm.\n</think>\n\n4"),
        ("gptoss", "<|channel|>final<|message|>4", "4"),
        ("gptoss", "<|channel|>analysis<|message|>It is 4", "<think>\nIt is 4"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<think>\nHm.\n</think>\n\n"),
        ("gptoss", "<|channel|>fin", ""),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>4", "<think>\nHm.\n</think>\n\n4"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]4", "<think>\nHm.\n</think>\n\n4"),
        ("cohere2", "4<|END_RESPONSE|>", "4"),
        ("qwen3", "<think>Hm.</think>4", "<think>Hm.</think>4"),
    ],
)
def test_every_familys_turn_reads_as_a_thought_and_an_answer(name, written, read):
    assert Formatter(tokenizer_for(name), DataSettings()).normalize_completion(written) == read


def test_gpt_oss_answers_after_its_reasoning_and_the_final_channel_is_scored(train, tunecrate, tmp_path, monkeypatch):
    model = model_for("gptoss", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    end, stop, call = tokenizer.convert_tokens_to_ids(["<|end|>", "<|return|>", "<|call|>"])
    GenerationConfig(eos_token_id=[stop, end]).save_pretrained(model)  # As version 1 saved it.
    rows = [{"messages": [user(text), assistant(text, reasoning="Hm.")]} for text in ("red", "old", "north")]
    data, seen = tiny.write_rows(tmp_path / "rows.jsonl", rows), []

    def sample(generator, prompts, *_):
        seen.append(generator.stop_ids)
        ids = tokenizer.encode(HARMONY.format("Hm.", "red") + "<|return|>", add_special_tokens=False)
        assert generator.scored_text(SampledCompletion(ids, stopped=True)) == "<think>\nHm.\n</think>\n\nred"
        return [SampledCompletion(ids, stopped=True) for _ in prompts]

    monkeypatch.setattr(Generator, "_sample", sample)
    run = train(model=model, data=data, max_steps=1, val_set_size=1, eval_samples=1)
    saved = json.loads((run.path / "model/generation_config.json").read_text())["eos_token_id"]
    assert saved == [stop, tokenizer.eos_token_id, call]
    scores = tunecrate("eval", run.path, data=data, generate=True, json=True).json
    assert scores["exact_match"] == pytest.approx(1 / 3)
    assert len(seen) >= 3 and all(stops == saved for stops in seen)
