"""Rows train what their author meant, or are refused."""

import json
import re
import shlex

import pytest

from benchmarks import tiny
from benchmarks.tiny import write_rows
from tests.data.templates.test_templates import spans, tokenizer_for
from trainer.data import preparation
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings

TOKENIZER = tiny.tokenizer()
QWEN = tokenizer_for("qwen3")
PAIR = {"prompt": "red", "completion": "boat"}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def prepare_file(data, tokenizer=TOKENIZER, **flags):
    return preparation.prepare(tokenizer, DataSettings(**{"data": (str(data),), "max_length": 4096} | flags), None)


@pytest.fixture
def prepare(tmp_path):
    return lambda *rows, **flags: prepare_file(write_rows(tmp_path / "a.jsonl", rows), **flags)


def answers(prepared):
    """The trained texts of each example."""
    tokenizer = prepared.formatter.tokenizer
    return [
        [text.removesuffix("<|end|>") for text in spans(tokenizer, *prepared.train[index])]
        for index in range(len(prepared.train))
    ]


def text(prepared):
    return prepared.formatter.tokenizer.decode(prepared.train[0].ids)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        *(("label", True, False), ("Label", 1, 0), ("kto_tag", "true", "False"), ("thumbs", "up", "down")),
        *(("userFeedback", "positive", "negative"), ("rating", "Thumbs-Up", "Thumbs-Down"), ("vote", "👍🏽", "👎🏽")),
        *(("score", 1, 0), ("reward", 1.0, -1.0), ("rejected", False, True), ("is_bad", 0, 1)),
    ],
)
def test_bad_answers_are_refused_until_they_are_dropped(prepare, column, good, bad):
    rows = [PAIR | {column: good}, chat(user("red"), assistant("wrong")) | {column: bad}]
    with pytest.raises(UsageError, match=r"line 2.*`kto`") as refusal:
        prepare(*rows, skip_bad_rows=True)
    kept = prepare(*rows, drop_rows=shlex.split(re.search(r"--drop_rows (\S+)", str(refusal.value))[1]))
    assert (answers(kept), kept.counts["train"]["excluded"]) == ([["boat"]], 1)
    assert len(prepare(*rows, ignore_columns=(column,)).train) == 2


def test_a_class_is_no_verdict(prepare):
    assert len(prepare(*(PAIR | {"label": label} for label in range(3))).train) == 3
    assert answers(prepare({"text": "red boat", "label": False})) == [["false"]]
    assert len(prepare(*(PAIR | {"label": label} for label in ("positive", "negative"))).train) == 2
    assert len(prepare(*(PAIR | {"score": score, "wrong": score} for score in (0, 1, 0.5))).train) == 3
    pair = {"prompt": "red", "chosen": "no", "rejected": "yes"}
    assert answers(prepare(pair, columns=("completion=chosen",))) == [["no"]]


def test_the_worse_answer_of_a_pair_is_never_suggested(prepare):
    with pytest.raises(UsageError, match=r"--columns completion=response_j$"):
        prepare({"question": "red", "response_j": "boat", "response_k": "wrong"})


EARLIER = [user("old"), assistant("maps"), user("red")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red", "chosen": "boat"},
        {"prompt": EARLIER, "chosen": [assistant("boat")]},
        {"prompt": json.dumps(EARLIER), "chosen": json.dumps([assistant("boat")])},
        {"messages": EARLIER, "chosen": "boat"},
        {"conversations": EARLIER, "chosen": {"from": "gpt", "value": "boat"}},
        {"prompt": "red", "chosen": [user("red"), assistant("boat")]},
        {"chosen": [user("red"), assistant("boat")]},
    ],
)
def test_preference_pairs_are_refused_until_the_chosen_answer_is_mapped(prepare, row):
    with pytest.raises(UsageError, match=r"`dpo`.*--columns completion=chosen$"):
        prepare(row | {"rejected": "wrong"})
    prepared = prepare(row | {"rejected": "wrong"}, columns=("completion=chosen",))
    assert (answers(prepared), text(prepared).count("red")) == ([["boat"]], 1)


def test_messages_that_end_in_a_question_take_the_answer_column(prepare):
    assert answers(prepare(chat(*EARLIER, response="boat"))) == [["boat"]]
    assert answers(prepare(chat(user("red"), assistant("It is 42."), answer="42"))) == [["It is 42."]]
    assert answers(prepare(chat(user("red"), assistant("wrong"), fix="boat"), columns=("completion=fix",))) == [
        ["boat"]
    ]


@pytest.mark.parametrize(
    "row",
    [
        chat(user("<image>red"), assistant("boat"), images=["a.png"]),
        PAIR | {"audio": {"path": "a.wav"}},
        chat(user("red", images=["a.png"]), assistant("boat")),
        chat(user([{"type": "image_url", "image_url": {"url": "a.png"}}]), assistant("boat")),
    ],
)
def test_audio_is_refused_and_so_are_images_for_a_text_model(prepare, row):
    with pytest.raises(UsageError, match=r"line 2.*(takes only text|only text and images can be trained)"):
        prepare(PAIR | {"images": []}, row)


@pytest.mark.parametrize(
    "flag",
    [
        *({"loss": False}, {"Train": "false"}, {"training": 0}, {"loss_weight": 0.0}, {"masked": True}),
        *({"label": False}, {"rating": "bad"}, {"userFeedback": "Thumbs down"}, {"is_rejected": True}),
    ],
)
def test_other_names_for_weight_and_unread_keys(prepare, capsys, flag):
    prepared = prepare(chat(user("red", mood="calm"), assistant("wrong", **flag), user("red"), assistant("boat")))
    assert answers(prepared) == [["boat"]]
    assert capsys.readouterr().err.endswith("not used: mood (of a message)\n")


def test_a_part_that_must_not_be_trained_is_refused(prepare):
    parts = [{"type": "text", "text": "wrong", "train": False}, {"type": "text", "text": "boat", "train": True}]
    with pytest.raises(UsageError, match="only whole messages can be left out"):
        prepare(chat(user("red"), assistant(parts)))
    assert answers(prepare(chat(user(parts), assistant(parts, weight=0), user("red"), assistant(parts[1:])))) == [
        ["boat"]
    ]


def test_messages_in_a_cell_are_never_trained_as_text(prepare):
    asked = [user("red")]
    answer = [{"content": "boat", "role": "assistant"}]
    for row in ({"messages": str(asked + answer)}, PAIR | {"prompt": str(asked)}, PAIR | {"completion": str(answer)}):
        with pytest.raises(UsageError, match="as Python prints them"):
            prepare(row)
    indented = prepare({"prompt": json.dumps(asked, indent=1), "completion": json.dumps(answer, indent=1)})
    assert text(indented) == text(prepare(PAIR))
    assert answers(prepare(PAIR | {"completion": "[{'role': 'cook'}]"})) == [["[{'role': 'cook'}]"]]


TIDE = call("tide", port="north")
ONE_TURN = chat(user("red"), assistant("Looking.", reasoning_content="Think.", tool_calls=[TIDE, call("wind")]))


@pytest.mark.parametrize(
    "turn",
    [
        [
            assistant("Looking.", thinking="Think."),
            {"role": "tool_call", "content": json.dumps(TIDE["function"])},
            {"role": "tool_call", "content": {"name": "wind"}},
        ],
        [assistant("Looking.", tool_calls=[TIDE]), assistant("", reasoning="Think.", tool_calls=[call("wind")])],
        [assistant("", reasoning="Think."), assistant("Looking.", tool_calls=[TIDE, call("wind", hours=None)])],
        [
            assistant(
                [
                    {"type": "reasoning", "value": "Think."},
                    {"type": "text", "value": "Looking."},
                    {"type": "tool_call", "value": json.dumps(TIDE["function"])},
                    {"type": "tool_use", "name": "wind", "input": {}},
                ]
            )
        ],
        [
            assistant(
                "Looking.",
                reasoning="Think.",
                tool_calls=[{"name": "tide", "arguments": json.dumps(json.dumps({"port": "north"}))}, call("wind")],
            )
        ],
    ],
)
def test_every_spelling_of_a_turn_with_calls_gives_the_templates_tokens(prepare, turn):
    prepared = prepare(chat(user("red"), *turn), tokenizer=QWEN)
    assert prepared.train[0].ids.tolist() == QWEN.apply_chat_template(ONE_TURN["messages"], return_dict=False)
    assert len(answers(prepared)[0]) == 1


def test_calls_that_cannot_be_kept_are_refused(prepare):
    with pytest.raises(UsageError, match="`weight` differs"):
        prepare(chat(user("red"), assistant("", tool_calls=[TIDE]), assistant("", tool_calls=[TIDE], weight=0)))
    results = [{"role": "tool", "content": "low"}, {"role": "tool", "content": "calm"}]
    row = chat(user("red"), assistant("", tool_calls=[TIDE, TIDE]), *results, assistant("boat"))
    with pytest.raises(UsageError, match="drops 1 of the 2 tool calls"):
        prepare(row, tokenizer=tokenizer_for("gptoss"))


def test_null_padding_in_tools_is_not_trained(prepare):
    tool = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}, "hours": None}}}
    assert "hours" not in text(prepare(chat(user("red"), assistant("boat"), tools=[tool]), tokenizer=QWEN))


def test_template_variables_come_from_the_row_or_the_flag(prepare):
    rows = [PAIR | {"chat_template_kwargs": {"reasoning_effort": "high", "colour": "red"}}, PAIR]
    tokenizer = tokenizer_for("gptoss")
    prepared = prepare(*rows, tokenizer=tokenizer, chat_template_kwargs="{reasoning_effort: low}")
    efforts = [re.search(r"Reasoning: (\w+)", tokenizer.decode(prepared.train[index].ids))[1] for index in range(2)]
    assert (efforts, prepared.counts["train"]["kwargs_unused"]) == (["high", "low"], 1)
    # Without thinking, the empty thought belongs to the generation prompt.
    assert answers(prepare(PAIR | {"chat_template_kwargs": '{"enable_thinking": false}'}, tokenizer=QWEN)) == [
        ["boat<|im_end|>"]
    ]


def test_eval_asks_with_the_template_variables_of_the_run(train, tunecrate, chats):
    flags = {"chat_template": "{{ mood if mood is defined }}" + tiny.TEMPLATE, "max_steps": 1}
    assert "no variable `moon`" in train(chat_template_kwargs='{"moon": 1}', exits=2, **flags).err
    run = train(chat_template_kwargs='{"mood": "calm"}', **flags)
    inherited, same, other = (
        tunecrate("eval", model=run.path, data=chats, limit=2, json=True, chat_template_kwargs=kwargs).json["loss"]
        for kwargs in (None, '{"mood": "calm"}', '{"mood": "north"}')
    )
    assert inherited == same != other


def turns(*lines):
    return [dict(zip(("conversation_id", "role", "content"), line.split(), strict=True)) for line in lines]


@pytest.mark.parametrize("column", ["conversation_id", "Conversation ID", "conversationId", "thread-id"])
def test_interleaved_turns_make_whole_conversations(prepare, column):
    rows = turns("1 user red", "2 user old", "1 assistant boat", "2 assistant maps")
    prepared = prepare(*({column: row.pop("conversation_id"), **row} for row in rows))
    expected = prepare(PAIR, {"prompt": "old", "completion": "maps"})
    assert prepared.train.checksum() == expected.train.checksum()


def test_a_turn_column_gives_the_order(prepare):
    def numbered(rows, *numbers):
        return [row | {"Turn": number} for row, number in zip(rows, numbers, strict=True)]

    rows = turns("1 system old", "1 user red", "1 assistant boat", "2 user red", "2 assistant maps")
    expected = prepare(*rows).train.checksum()
    shuffled = [numbered(rows, 0, "9", "10", 1, 2)[index] for index in (2, 4, 0, 3, 1)]
    assert prepare(*shuffled).train.checksum() == expected
    assert prepare(*numbered(rows, 0, 1, 1, 1, 1)).train.checksum() == expected
    with pytest.raises(UsageError, match=r"line 1.*repeat and are out of order"):
        prepare(*numbered(turns("1 user red", "1 assistant boat") * 2, 1, 2, 1, 2))


@pytest.mark.parametrize(
    "bad", ['{"conversation_id": "2", "role": "narrator", "content": "a"}', '{"conversation_id": ']
)
@pytest.mark.parametrize("index", range(2, 6))
def test_a_bad_turn_takes_its_conversation_with_it(tmp_path, bad, index):
    second = ["2 user old", "2 assistant maps"] * 2
    lines = list(map(json.dumps, turns("1 user red", "1 assistant boat", *second, "3 user red", "3 assistant sails")))
    lines[index] = bad
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    prepared = prepare_file(tmp_path / "a.jsonl", skip_bad_rows=True)
    assert answers(prepared) == [["boat"], ["sails"]]
    assert [prepared.counts["train"][name] for name in ("read", "used", "dropped")] == [8, 4, 4]


@pytest.mark.parametrize("answer", [2, "2"])
def test_an_ambiguous_choice_needs_its_format(prepare, answer):
    row = {"question": "red", "options": ["1", "2", "3", "4"], "answer": answer}
    with pytest.raises(UsageError, match=r"ambiguous.*--answer_format index"):
        prepare(row)
    assert [answers(prepare(row, answer_format=form)) for form in ("index", "text")] == [[["C"]], [["B"]]]
    assert answers(prepare(row | {"options": ["0", "1", "2"]}, row | {"options": ["x", "y", "z"]})) == [["C"], ["C"]]
    assert answers(prepare(row | {"options": {"1": "x", "2": "y", "3": "z"}})) == [["B"]]


def test_an_object_as_answer_is_its_json_text(tmp_path):
    written = '{"role": "café", "price": 1.10, "tags": ["a", null, true]}'
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "red", "completion": {written}}}', encoding="utf-8")
    assert answers(prepare_file(tmp_path / "a.jsonl")) == [[written]]


def test_tokens_are_trained_as_given(prepare):
    row = {"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0]}
    row |= {"position_ids": [0, 1, 2, 3, 0], "seq_lengths": [4]}
    train = prepare(row, {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}, {"input_ids": [5, 6]}).train
    assert train[0].ids.tolist() == [5, 6, 7, 8]
    assert [train[index].labels for index in range(3)] == [[-100, -100, 7, 8], [-100, -100, 7], [-100, 6]]
    for change, message in (
        ({"input_ids": [len(TOKENIZER), 6, 7, 8, 0]}, "outside the tokenizer"),
        ({"input_ids": [-1, 6, 7, 8, 0]}, "no token id"),
        ({"labels": [6, 7, 8, 0, -100]}, "not shifted"),
        ({"labels": [5]}, "has 1 entries"),
        ({"attention_mask": [1, 1, 2, 2, 0]}, "`attention_mask` shows several packed"),
        ({"position_ids": [0, 1, 0, 1, 0]}, "`position_ids` shows several packed"),
        ({"seq_lengths": [2, 2]}, "`seq_lengths` shows several packed"),
    ):
        with pytest.raises(UsageError, match=message):
            prepare(row | change)


@pytest.mark.parametrize(
    "row", [{"Ticket ID": 1, "User's text": "red", "Reply, final": "boat"}, {"prompt": "red", "My reply": "boat"}]
)
def test_a_suggested_mapping_can_be_pasted(tunecrate, preview, model, tmp_path, row):
    data = write_rows(tmp_path / "a.jsonl", [row])
    error = tunecrate("preview", model=model, data=data, columns="completion=Replies", exits=2).err
    assert f"names 'Replies', and there is no such column. The columns: {', '.join(row)}" in error
    (mapping,) = shlex.split(re.search(r"yours: --columns (.*)", error)[1])
    assert preview(data, columns=mapping) == preview(write_rows(tmp_path / "b.jsonl", [PAIR]))


def test_source_max_len_cuts_the_text_and_not_the_template(prepare):
    row = {"input": "the red boat " * 30, "output": "north"}
    limits = {"dataset_type": "s2s", "source_max_len": 30}
    template = json.dumps({"input": "Task:\n", "output": "\nAnswer:\n"})
    for flags, ending in (
        ({"prompt_template": template}, "\nAnswer:\n"),
        ({"chat_template": "own"}, "<|assistant|>\n"),
    ):
        prepared = prepare(row, **limits, **flags)
        example = prepared.train[0]
        assert (example.trained.argmax(), prepared.counts["train"]["cut"]) == (30, 1)
        assert TOKENIZER.decode(example.ids[:30]).endswith(ending)
        assert "the red boat" in text(prepared)
    with pytest.raises(UsageError, match="the template alone is longer"):
        prepare(row, prompt_template=template, **limits | {"source_max_len": 3})
