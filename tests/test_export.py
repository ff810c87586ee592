"""What `export` does without llama.cpp. tests/test_serving.py has the rest."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny
from trainer.data import tokenizer as tokenizers
from trainer.data.formatter import Formatter
from trainer.data.shapes import Pair
from trainer.serving import gguf_template, llama_cpp, modelfile
from trainer.serving.cases import CHATS
from trainer.serving.prompt_format import PromptFormat
from trainer.serving.target import Target
from trainer.settings.groups import DataSettings

NAMED = tokenizers.named_templates()


def target_of(name, **settings):
    return Target(PromptFormat(Formatter(tiny.letter_tokenizer(NAMED[name].read_text()), DataSettings(**settings))))


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "gemma3", "qwen3", "phi3", "mistral"])
def test_the_layout_is_the_templates_own_text(name):
    target = target_of(name)
    tokenizer = target.format.formatter.tokenizer
    for chat in CHATS:
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert target.layout.render(chat) == expected.removeprefix(tokenizer.bos_token)


@given(st.text(min_size=1).filter(str.strip))
def test_any_system_prompt_is_text_in_both_templates(system):
    target = target_of("qwen2_5", system_prompt=system)
    tokenizer, chat = target.format.formatter.tokenizer, CHATS[2]
    expected = tokenizer.apply_chat_template([{"role": "system", "content": system}, *chat], tokenize=False)
    assert tokenizer.apply_chat_template(chat, chat_template=gguf_template.text(target), tokenize=False) == expected
    assert '"""' not in modelfile.template(target.layout)


def test_what_ollama_cannot_do_is_named():
    assert target_of("smollm2").limits() == []
    assert "trims the spaces" in modelfile.text(target_of("llama3"), "model.gguf", 0).splitlines()[0]
    assert any("reasoning" in limit for limit in target_of("qwen3").limits())
    shortening = tiny.letter_tokenizer(
        "{% for m in messages %}{{ m.role }}:{{ m.content[:300] }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert "shortens" in Target(PromptFormat(Formatter(shortening, DataSettings()))).limits()[0]


@pytest.mark.parametrize("answer", ["boat", "7"])
def test_a_space_at_the_end_of_a_prompt_template_is_the_answers(answer):
    template = json.dumps({"instruction": "Q: ", "output": " A: "})
    formatter, pair = (
        Formatter(tiny.letter_tokenizer(None), DataSettings(prompt_template=template)),
        Pair("red", "", answer),
    )
    trained = formatter.render(pair)
    assert trained.text == f"Q: red A: {answer}"
    assert formatter.render_prompt(pair).text == trained.text[: trained.answers[0][0]] == "Q: red A:"


def test_without_llama_cpp_the_message_says_how_to_get_it(tunecrate, model, tmp_path, monkeypatch):
    monkeypatch.setenv(llama_cpp.HOME, str(tmp_path))
    assert "make llama-cpp" in tunecrate("export", model, exits=2).err


def test_too_little_disk_is_named_before_any_program_runs(tunecrate, model, tmp_path, monkeypatch):
    monkeypatch.setenv(llama_cpp.HOME, str(tmp_path))
    for name in llama_cpp.PROGRAMS:
        (tmp_path / name).touch()
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Free some space" in tunecrate("export", model, output_dir=tmp_path / "gguf", exits=1).err
    assert not list(tmp_path.glob("*gguf"))
