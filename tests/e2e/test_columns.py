"""From a spreadsheet's columns to a score for each of them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from benchmarks import tiny
from trainer.evaluation import fields
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SampledCompletion

COLUMNS = {"prompt_columns": "subject,Mail Text", "completion_columns": "team,code"}


@pytest.fixture
def sheet(tmp_path):
    rows = [
        "1,red,the boat,north,007,no",
        "2,old,,home,1,no",
        "3,<b>maps</b>,sails,north,2,no",
        "4,a,b,,,no",
        "5,c,d,e,f,yes",
    ]
    (tmp_path / "sheet.csv").write_text("\n".join(["id;Subject;mail_text;team;code;answer".replace(";", ","), *rows]))
    return tmp_path / "sheet.csv"


def test_several_columns_become_json_and_one_stays_text(tunecrate, preview, model, sheet):
    decode = AutoTokenizer.from_pretrained(model).decode
    outcome = tunecrate("preview", model=model, data=sheet, json=True, limit=0, drop_rows="answer=yes", **COLUMNS)
    texts = [decode(row["input_ids"]) for row in outcome.lines]
    assert len(texts) == 3 and "not used: id" in outcome.err
    assert (
        '{"Subject": "red", "mail_text": "the boat"}<|end|>\n<|assistant|>\n{"team": "north", "code": "007"}'
        in texts[0]
    )
    assert "\nred<|end|>\n<|assistant|>\nno<|end|>" in decode(preview(sheet, prompt_columns="subject")[0]["input_ids"])


@pytest.mark.parametrize(
    "flags", [{"completion_columns": "teem"}, {"completion_columns": "team,teem"}, {"prompt_columns": "teem"}]
)
def test_a_misspelt_column_is_named(tunecrate, model, sheet, flags):
    message = tunecrate("preview", model=model, data=sheet, exits=2, **COLUMNS | flags).err
    assert "'teem'" in message and "Did you mean" in message


@pytest.fixture
def answered(train, sheet, monkeypatch):
    texts = ['{"code": "007", "team": "north"}', '{"team": "north", "code": 1}', "north <i>", '{"team": "e"}']

    def sample_by_length(generator, *_):
        encoded = (generator.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [SampledCompletion([*ids, generator.stop_ids[0]], stopped=True) for ids in encoded]

    monkeypatch.setattr(Generator, "sample_by_length", sample_by_length)
    return train("lora", data=sheet, max_steps=1, **COLUMNS)


def test_each_field_is_scored_and_the_report_shows_the_worst_first(tunecrate, answered, sheet):
    scores = tunecrate("eval", answered.path, data=sheet, generate=True, json=True, fail_under="field/team=0.5").json
    assert (scores["field/team"], scores["field/code"], scores["exact_match"]) == (0.5, 0.25, 0)
    assert [list(one.values()) for one in scores["confusions"]["code"]] == [
        ['"1"', "1", 1],
        ["2", "(not JSON)", 1],
        ["f", "(missing)", 1],
    ]
    worst = (answered.path / "report.html").read_text().partition("the worst first")[2]
    assert worst.index("north &lt;i&gt;") < worst.index("007") and "<b>maps" not in worst
    tunecrate("verify", answered.path)
    answered.again(overwrite=True, seed=1)
    assert "the worst first" not in (answered.path / "report.html").read_text()


@pytest.mark.slow
def test_a_users_metric_gets_the_rows_columns(tunecrate, answered, sheet, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def has_team(prompts, completions, team, id, **others):\n"
        "    return [None if n == '5' else wanted in text for text, wanted, n in zip(completions, team, id)]\n"
        "def breaks(completions, code):\n    return [1 / (int(value) - 2) for value in code]\n"
        "def short(completions):\n    return [1.0]\n"
        "def nan(completions):\n    return [float('nan')] * len(completions)\n"
        "def wants(completions, colour):\n    return []\n"
    )

    def score(name, exits):
        return tunecrate(
            "eval",
            answered.path,
            data=sheet,
            generate=True,
            json=True,
            metric=f"{tmp_path}/mine.py:{name}",
            exits=exits,
        )

    assert score("has_team", 0).json["has_team"] == 2 / 3
    assert "sheet.csv, line 4, breaks raised ZeroDivisionError" in score("breaks", 2).err
    assert "1 values for 4 answers" in score("short", 2).err
    assert "finite number" in score("nan", 2).err
    assert "takes `colour`" in score("wants", 2).err


def test_a_metric_gets_messages_for_the_held_out_chats(train, tunecrate, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def fits(prompts, completions, messages, reference):\n"
        "    rows = zip(prompts, completions, messages, reference)\n"
        "    return [p == m[:-1] and c[0]['role'] == 'assistant' and r == m[-1]['content'] for p, c, m, r in rows]\n"
    )
    run = train(val_set_size=4, max_steps=1)
    assert (
        tunecrate("eval", run.path, generate=True, max_new_tokens=2, json=True, metric=f"{tmp_path}/mine.py:fits").json[
            "fits"
        ]
        == 1
    )


def test_classes_have_confusions_too():
    scores, confusions = fields.score(["b", "b", "b", "c"], ["a", "a", "b", "b"])[:2]
    assert scores == [{}] * 4 and confusions["answer"][0] == {"expected": "a", "predicted": "b", "count": 2}


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(tiny.WORDS), inner),
)


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from(tiny.WORDS), VALUES), st.text())
def test_an_answer_is_right_in_any_spelling_and_any_text_can_be_scored(value, other):
    (same, _), *_ = fields.score([json.dumps(value, indent=2, sort_keys=True), other], [json.dumps(value)] * 2)
    assert set(same.values()) == ({1.0} if value else set())


def test_a_merged_cell_counts_for_each_of_its_rows(tunecrate, model, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in (("Ask", "Team", "Urgency"), ("a boat", "north", "old"), ("a river", None, "red"), ("maps", "home")):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "sheet.xlsx")
    flags = {"model": model, "data": tmp_path / "sheet.xlsx", "completion_columns": "Team,Urgency"}
    outcome = tunecrate("preview", prompt_columns="Ask", **flags)
    assert '{"Team": "north", "Urgency": "red"}' in outcome.out and "trained as blank: 1." in outcome.err
    assert "Give --prompt_columns too" in tunecrate("preview", exits=2, **flags).err
    assert "gives the answer away" in tunecrate("preview", exits=2, prompt_columns="Team", **flags).err
