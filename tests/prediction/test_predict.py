import datetime
import json
import os
import signal
from functools import partial

import openpyxl
import pandas
import pyarrow
import pytest
from pyarrow import parquet

import tunecrate as library
from benchmarks import forked, tiny
from tests.support import tickets
from tests.support.helpers import snapshot, words
from trainer.prediction.journal import Journal
from trainer.setup.inference import predict as setup

NEW = [{"note": f"n{row['id']}", "message": row["message"], "expected": row["team"]} for row in tickets.rows(20, 5)]


@pytest.fixture
def predict(tunecrate, sorter_of, tmp_path):
    def call(data=None, output="out.csv", model=None, **flags):
        data = data or tickets.write(tmp_path / "new.csv", NEW)
        return tunecrate("predict", model or sorter_of().path, data=data, output=tmp_path / output, **flags)

    return call


def read(path):
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [{name: "" if cell is None else cell for name, cell in zip(header, row, strict=True)} for row in rows]
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    return parquet.read_table(path).to_pylist() if path.suffix == ".parquet" else tickets.read(path)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
def test_every_row_and_column_is_kept_and_a_row_without_a_prompt_is_marked(predict, tmp_path, suffix):
    rows = [*NEW[:3], {"note": "007", "message": "", "expected": 'a "b",\nc'}, *NEW[3:]]
    result = predict(tickets.write(tmp_path / "new.csv", rows), f"out.{suffix}", json=True).json
    written = read(tmp_path / f"out.{suffix}")
    assert list(written[0]) == ["note", "message", "expected", "prediction", "confidence", "error"]
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    marked = written.pop(3)
    assert (marked["prediction"], marked["error"]) == ("", "its prompt is empty")
    assert (result["rows"], result["errors"]) == (21, 1)
    assert "line 5" in result["first_error"]
    assert [row["prediction"] for row in written] == [row["expected"] for row in NEW]
    assert all(0.25 < float(row["confidence"]) <= 1 and not row["error"] for row in written)


def test_formulas_stay_text_and_typed_cells_keep_their_types(predict, tmp_path):
    book = openpyxl.Workbook()
    day = datetime.datetime(2024, 3, 1)
    book.active.append(["message", "day", "amount", "note"])
    book.active.append(["the old boat", day, -2.5, "=1+1"])
    book.active["D2"].data_type = "s"
    book.save(tmp_path / "new.xlsx")
    predict(tmp_path / "new.xlsx", "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[1:4]] == [(day, "d"), (-2.5, "n"), ("=1+1", "s")]
    predict(tmp_path / "new.xlsx", "out.csv")
    (row,) = read(tmp_path / "out.csv")
    assert (row["amount"], row["note"]) == ("-2.5", "'=1+1")


def test_a_workbooks_cells_are_not_rounded_and_none_is_made_up(predict, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["message", "phone", "day", "zip", "sum"])
    book.active.append(["old boat", 4915112345678, datetime.datetime(2024, 3, 15, 10, 30), 123, "=1+1", "aside"])
    for cell, number_format in {"B2": "0.00E+00", "C2": "mmm-yy", "D2": "00000"}.items():
        book.active[cell].number_format = number_format
    book.save(tmp_path / "new.xlsx")
    for output in ("out.jsonl", "out.parquet"):
        predict(tmp_path / "new.xlsx", output)
        cells = list(read(tmp_path / output)[0].values())
        assert cells[1:7] == [4915112345678, "2024-03-15 10:30:00", "00123", "=1+1", "aside", "Ships"]


def test_a_chat_without_a_question_is_marked(predict, tmp_path):
    chats = [{"messages": [{"role": role, "content": "old boat"}]} for role in ("system", "user")]
    predict(tiny.write_rows(tmp_path / "new.jsonl", chats))
    assert [row["error"] for row in read(tmp_path / "out.csv")] == ["its prompt is empty", ""]


def test_parquet_keeps_its_schema(predict, tmp_path):
    table = pyarrow.table({"message": ["a red boat"], "n": pyarrow.array([3], "int8"), "tags": [["a", "b"]]})
    parquet.write_table(table, tmp_path / "new.parquet")
    predict(tmp_path / "new.parquet", "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").select(table.column_names).equals(table)


def test_it_replaces_neither_its_input_nor_a_file_of_the_user(predict, tmp_path):
    data = tickets.write(tmp_path / "new.csv", NEW)
    (tmp_path / "mine.csv").write_text("mine")
    before = snapshot(tmp_path)
    assert "also the data" in predict(data, "new.csv", overwrite=True, exits=2).err
    assert "mine.csv" in predict(data, "mine.csv", overwrite=True, exits=2).err
    assert snapshot(tmp_path) == before
    predict(data)
    assert "already holds" in predict(data).err
    other = tickets.write(tmp_path / "other.csv", NEW[:2])
    assert "--overwrite" in predict(other, exits=2).err
    predict(other, overwrite=True)
    with (tmp_path / "out.csv").open("a") as file:
        file.write("my edit\n")
    predict(other, overwrite=True, exits=2)
    assert (tmp_path / "out.csv").read_text().endswith("my edit\n")


def test_a_file_without_the_runs_columns_is_refused(predict, tmp_path):
    message = predict(tickets.write(tmp_path / "new.csv", [{"a": "x", "b": "y"}]), exits=2).err
    assert "lacks `message`" in message and "--prompt_columns" in message
    assert not (tmp_path / "out.csv").exists()


def test_free_text_is_what_chat_answers_and_a_cut_answer_is_marked(predict, tunecrate, sorter_of, tmp_path):
    predict(classes=False, max_new_tokens=8)
    written = read(tmp_path / "out.csv")
    turn = tunecrate("chat", sorter_of().path, turns=json.dumps([NEW[0]["message"]]), json=True).json
    assert (written[0]["prediction"], written[0]["error"]) == (turn["answer"], "")
    assert "--max_new_tokens 8" in written[1]["error"]
    assert "confidence" not in written[0]


def test_objects_parse_and_have_their_fields_even_from_a_model_that_has_learned_little(predict, sorter_of, tmp_path):
    predict(model=sorter_of("team,urgent", steps=2).path, output="out.jsonl")
    for row in read(tmp_path / "out.jsonl"):
        assert json.loads(row["prediction"]) == {"team": row["prediction/team"], "urgent": row["prediction/urgent"]}
        assert row["prediction/team"] in tickets.TEAMS.values()
        assert 0 < row["confidence/urgent"] < 1


def _small_chunks(killed_after=None):
    setup.CHUNK_ROWS["cpu"] = 4
    append = Journal.append

    def dying(journal, chunk, entries):
        append(journal, chunk, entries)
        if chunk == killed_after:
            with journal._path(chunk).open("r+") as file:
                file.truncate(journal._path(chunk).stat().st_size - 9)
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.append = dying


@pytest.mark.slow
def test_killed_twice_it_writes_the_same_file(model, tmp_path):
    data = tickets.write(tmp_path / "new.csv", [{"prompt": row["message"]} for row in NEW])

    def run(output, killed_after=None):
        argv = words("predict", model, data=data, output=tmp_path / output, temperature=1, max_new_tokens=6)
        return forked.wait(forked.start(argv, tmp_path / "log", prepare=partial(_small_chunks, killed_after)))

    assert [run("whole.csv"), run("out.csv", 1), run("out.csv", 3), run("out.csv")] == [0, -9, -9, 0]
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert "Resuming after 12 rows" in (tmp_path / "log").read_text()
    assert not list(tmp_path.glob(".*/"))


@pytest.mark.slow
def test_two_workers_write_what_one_does(predict, tmp_path):
    data = tiny.write_rows(tmp_path / "new.jsonl", tickets.rows(600, 7))
    predict(data, "one.csv")
    predict(data, "two.csv", nproc=2)
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "two.csv").read_bytes()


@pytest.mark.slow
def test_a_data_frame_goes_in_and_comes_out(sorter_of):
    frame = pandas.DataFrame(NEW, index=range(100, 120)).assign(day=pandas.Timestamp("2024-03-01"))
    answered = library.predict(sorter_of().path, frame)
    assert answered[frame.columns].equals(frame)
    assert answered["prediction"].tolist() == frame["expected"].tolist()


def test_an_infinite_number_is_kept(tunecrate, model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "red", "cost": -float("inf")}])
    tunecrate("predict", model, data=data, output=tmp_path / "out.csv", max_new_tokens=1)
    assert tickets.read(tmp_path / "out.csv")[0]["cost"].endswith("-Infinity")
