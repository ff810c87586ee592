"""Rows read equal rows trained plus rows counted as dropped, in every format."""

import csv
import json
import re
import tempfile
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from tests.data.test_meaning import answers, assistant, prepare_file, turns, user
from trainer.data.readers import file_rows


def save(path, rows):
    """Every row has every column, as in a table."""
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (list(rows[0]), *(list(row.values()) for row in rows)):
            book.active.append(row)
        book.save(path)
    elif path.suffix in (".parquet", ".arrow"):
        write = parquet.write_table if path.suffix == ".parquet" else feather.write_feather
        write(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


# Each gives its rows, and whether they should train. An answer holds its number, which shows that it did.
KINDS = {
    "pair": lambda n: ([{"prompt": "red", "completion": f"n{n}n"}], True),
    "cut": lambda n: ([{"prompt": "red", "completion": f"n{n}n" + " boat" * 60}], True),
    "chat": lambda n: ([{"messages": json.dumps([user("red"), assistant(f"n{n}n")])}], True),
    "text": lambda n: ([{"text": f"n{n}n" + " boat" * 60}], True),
    "turns": lambda n: (turns(f"c{n} user red", f"c{n} assistant n{n}n"), True),
    "unanswered": lambda n: ([{"messages": json.dumps([user(f"n{n}n")])}], False),
    "too long": lambda n: ([{"prompt": "red " * 60, "completion": f"n{n}n"}], False),
    "unreadable": lambda n: ([{"messages": f"[n{n}n"}], False),
    "excluded": lambda n: ([{"prompt": "red", "completion": f"n{n}n", "label": "false"}], False),
    "bad turn": lambda n: (turns(f"c{n} user red", f"c{n} nobody a", f"c{n} assistant n{n}n"), False),
    "lone turns": lambda n: (turns(f"c{n} system red", f"c{n} user n{n}n"), False),
}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(KINDS)), max_size=9), st.randoms())
def test_rows_read_are_rows_trained_plus_rows_dropped_in_every_format(kinds, rng):
    groups = [KINDS[kind](number) for number, kind in enumerate(["pair", *kinds])]
    order = [number for number, (rows, _) in enumerate(groups) for _ in rows]
    rng.shuffle(order)
    queues = [iter(rows) for rows, _ in groups]
    rows = [next(queues[number]) for number in order]
    rows = [dict.fromkeys(("prompt", "completion", *(name for row in rows for name in row))) | row for row in rows]
    checksums = set()
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow"):
            data = save(Path(folder, f"a.{suffix}"), rows)
            prepared = prepare_file(data, max_length=40, skip_bad_rows=True, drop_rows=("label=false",))
            trained = set(map(int, re.findall(r"n(\d+)n", str(answers(prepared)))))
            assert trained == {number for number, (_, trains) in enumerate(groups) if trains}, suffix
            counts = prepared.counts["train"]
            used = sum(len(groups[number][0]) for number in trained)
            assert (counts["read"], counts["used"], counts["dropped"]) == (len(rows), used, len(rows) - used), suffix
            checksums.add(prepared.train.checksum())
    assert len(checksums) == 1


@pytest.mark.parametrize(("content", "used"), [("\n" * 250 + "red boat " * 50, 2), ("\n" * 250, 1)])
def test_a_text_file_counts_as_one_row(tmp_path, monkeypatch, content, used):
    monkeypatch.setattr(file_rows, "PASSAGE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_text("old maps")
    (tmp_path / "b.txt").write_text(content)
    counts = prepare_file(tmp_path, max_length=20).counts["train"]
    assert (counts["read"], counts["used"], counts["dropped"]) == (2, used, 2 - used)
