import json
import re
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny
from benchmarks.tiny import write_rows
from tests.support.templating import NAMED, TOOL, answers, encode, spans, tokenizer_for
from trainer.data.formats.messages import Chat
from trainer.data.templates import masks, tokenizer_setup
from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant") * 2, ("QUEST1", "REPLY1", "QUEST2", "REPLY2"), strict=True)
]
THINKING_TAGS = re.compile(r"</?think>|\s")


def render(tokenizer, messages, **options):
    """Templates for vision models print nothing unless content is a list of parts."""
    parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, parts):
        try:
            if "QUEST1" in tokenizer.apply_chat_template(form, tokenize=False):
                return tokenizer.apply_chat_template(form, **options)
        except Exception:
            continue
    return None


@pytest.mark.slow
def test_every_template_that_trl_ships(tmp_path):
    renderable, whole, compared = [], [], []
    for name in (name for name in NAMED if not name.endswith("_training")):
        tokenizer = tokenizer_for(name)
        if (expected := render(tokenizer, CHAT, return_dict=False)) is None:
            continue
        renderable.append(name)
        found = encode(tokenizer, {"messages": CHAT}, tmp_path)
        asked, turns = zip(*answers(tokenizer, found.train), strict=True)
        assert [re.findall(r"QUEST\d|REPLY\d", turn) for turn in turns] == [["REPLY1"], ["REPLY2"]], name
        stops = tuple(tokenizer.convert_ids_to_tokens(found.formatter.stop_ids()))
        for count, prompt, turn in zip((1, 3), asked, turns, strict=True):
            served = render(tokenizer, CHAT[:count], add_generation_prompt=True, tokenize=False)
            assert tokenizer.decode(prompt).rstrip(" ") == served.rstrip(" ") and turn.endswith(stops), name
        if len(found.train) == 1 and tokenizer.decode(found.train[0].ids).startswith(tokenizer.decode(expected)):
            whole.append(name)
        if name in whole and f"{name}_training" in NAMED:
            compared.append(name)
            assert_agrees_with_trl(name, tokenizer, turns)
    assert len(renderable) > 90
    assert len(compared) > 30
    assert {"llama3_1", "qwen2_5", "qwen3", "gemma3", "mistral", "smollm2", "glm4moe"} <= set(whole)


def assert_agrees_with_trl(name, tokenizer, turns):
    """TRL's training templates are rewritten to render every turn alike, so five differences are expected:

    they train the white space after the end-of-turn token, which no model ever generates; they put empty thinking
    tags in every turn; some train the part of the header that the generation prompt supplies; OLMo's end the last
    turn like the others, not in EOS; and Phi's
    also train the EOS that follows the last end-of-turn token, where generation has already stopped.
    """
    marked = render(
        tokenizer, CHAT, chat_template=NAMED[f"{name}_training"].read_text(), return_assistant_tokens_mask=True
    )
    theirs = spans(tokenizer, marked["input_ids"], marked["assistant_masks"])
    prompt = THINKING_TAGS.sub("", render(tokenizer, CHAT[:1], add_generation_prompt=True, tokenize=False))
    for our_turn, their_turn in zip(turns, theirs, strict=True):
        ours, trl = THINKING_TAGS.sub("", our_turn), THINKING_TAGS.sub("", their_turn)
        ours = ours.replace("</s>", "<|im_end|>") if name.startswith("olmo3_instruct") else ours
        ours = ours.removesuffix("<|user|>" * ("<|user|>" not in trl))  # They have no stop in GLM's last turn.
        assert ours in trl, (name, our_turn, their_turn)
        before, _, after = trl.partition(ours)
        assert prompt.endswith(before), (name, our_turn, their_turn)
        assert after in ("", "</s>" * name.startswith("phi")), (name, our_turn, their_turn)


OWN_TEMPLATES = {
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}": "</s>",
    "{% for m in messages %}{{ '### Q\n' if m.role == 'user' else '### A\n' }}{{ m.content }}\n\n{% endfor %}"
    "{{ '### A\n' if add_generation_prompt }}": "\n\n",
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}": "</s>",
    tiny.TEMPLATE: "<|end|>",
}
TRICKY = st.lists(
    st.sampled_from(["a", "assistant: ", "<|end|>", "<|assistant|>\n", "### A\n", "</s>", "[/INST]", "é"]),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize("source", OWN_TEMPLATES)
def test_answers_are_never_found_by_their_text(source):
    template = tokenizer_setup.chat_template(tiny.tokenizer(source), date.today())

    @given(TRICKY.map(lambda parts: "".join(parts).strip()), st.integers(1, 3))
    def check(text, rounds):
        rendered = masks.render_at_once(
            template, Chat([{"role": role, "content": text} for role in ("user", "assistant") * rounds])
        )
        assert [rendered.text[start:end] for start, end in rendered.completions] == [
            text + OWN_TEMPLATES[source]
        ] * rounds

    check()


@pytest.mark.parametrize(
    "source", ["{{ messages[-1].content }}", "{% for m in messages %}{{ m.content[:3] }}{% endfor %}", "{% if %}"]
)
def test_a_template_without_a_findable_mask_is_refused(tmp_path, source):
    with pytest.raises(UsageError, match=r"No loss mask|not valid Jinja"):
        encode(tiny.tokenizer(source), {"messages": CHAT}, tmp_path)


def test_a_refused_system_message_is_folded_in_training_and_in_prompts(tmp_path):
    tokenizer = tokenizer_for("gemma")
    found = encode(tokenizer, {"messages": CHAT[:2]}, tmp_path, system_prompt="RULES")
    prompt = found.formatter.prompt_ids("QUEST1")
    assert "user\nRULES\n\nQUEST1" in tokenizer.decode(prompt)
    assert found.train[0].ids[: found.train[0].trained.argmax()].tolist() == prompt
    assert found.counts["train"]["system_folded"] == 1


def tool_chat(arguments):
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": arguments}}],
    }
    return {"messages": [CHAT[0], call, {"role": "tool", "content": "RESULT"}, CHAT[1]], "tools": [TOOL]}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "qwen3_coder", "olmo3_instruct"])
def test_tool_calls_train_and_their_results_dont(tmp_path, name):
    tokenizer = tokenizer_for(name)
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("QUEST1", '{"name": "add", "arguments": {"n": 7}}', "RESULT", "REPLY1"),
        strict=True,
    )
    share_gpt = {
        "conversations": [{"from": role, "value": text} for role, text in turns],
        "tools": json.dumps([TOOL["function"]]),
    }
    examples = [
        encode(tokenizer, row, tmp_path).train[0] for row in (tool_chat({"n": 7}), tool_chat('{"n": 7}'), share_gpt)
    ]
    messages = [{**message, "content": message["content"] or ""} for message in tool_chat({"n": 7})["messages"]]
    assert [example.ids.tolist() for example in examples] == [
        tokenizer.apply_chat_template(messages, [TOOL], return_dict=False)
    ] * 3
    call, answer = spans(tokenizer, *examples[0])
    assert (call.count("add"), "7" in call, "RESULT" in call + answer, "REPLY1" in answer) == (1, True, False, True)
    assert call.endswith(">")


def test_parquet_adds_no_null_arguments(preview, tmp_path):
    import datasets

    rows = [tool_chat({"n": 7}), tool_chat({"m": "x"})]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    lines = write_rows(tmp_path / "a.jsonl", rows)
    assert preview(tmp_path / "a.parquet", chat_template="qwen2_5") == preview(lines, chat_template="qwen2_5")


def test_a_template_that_drops_tool_calls_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"line 1: the chat template drops its tool calls.*qwen2_5"):
        encode(tiny.tokenizer(), {"messages": tool_chat({})["messages"]}, tmp_path)


def test_tool_definitions_that_a_template_drops_are_refused_until_ignored(tmp_path):
    row = {"messages": CHAT, "tools": [TOOL]}
    with pytest.raises(UsageError, match=r"line 1: .* drops its tool definitions.*--ignore_columns tools"):
        encode(tiny.tokenizer(), row, tmp_path)
    found = encode(tiny.tokenizer(), row, tmp_path, ignore_columns=("tools",))
    assert found.train[0].ids.tolist() == tiny.tokenizer().apply_chat_template(CHAT, return_dict=False)


def test_text_that_a_template_drops_beside_a_call_is_refused(tmp_path):
    row = tool_chat({"n": 7})
    row["messages"][1]["content"] = "Let me add."
    with pytest.raises(UsageError, match="drops the text beside the tool call in message 2"):
        encode(tokenizer_for("llama3_1"), row, tmp_path)


@pytest.mark.slow
def test_the_date_is_fixed_in_the_record(train, monkeypatch):
    from trainer.setup import inputs

    template = "{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE
    unbroken, stopped = train(chat_template=template), train(chat_template=template, stop_at_step=2, exits=75)
    monkeypatch.setattr(inputs, "date", type("Later", (), {"today": lambda: date(2099, 1, 2)}))
    stopped.again().assert_same_as(unbroken)
    assert train(chat_template=template).sha != unbroken.sha


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (NAMED["mistral"].read_text(), "</s> [INST] QUEST2 [/INST]"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}", "QUEST2</s>\nassistant:"),
    ],
    ids=["closes the question", "opens the answer"],
)
def test_a_template_that_ignores_add_generation_prompt_asks_as_it_trains(template, ending):
    tokenizer = tiny.tokenizer(template)
    prompt = Formatter(tokenizer, DataSettings()).render_prompt(Chat(CHAT, None)).text
    assert prompt.endswith(ending)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith(f"{prompt} REPLY2")
