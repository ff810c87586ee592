import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from benchmarks.tiny import write_rows
from tests.data.readers.reading import read_rows
from trainer.data.readers import json_rows, rows
from trainer.errors import UsageError

ROWS = [
    {"prompt": 'café, "007"; N/A\tnull', "completion": "1.10"},
    {"prompt": "two\nlines", "completion": "2024-01-02"},
]
CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1, max_size=12).filter(
    str.strip
)
TABLES = st.lists(
    st.fixed_dictionaries({"prompt": CELLS.map("a{}".format), "completion": CELLS}), min_size=1, max_size=5
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


def as_table(table, delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    cells = [(row["prompt"], row["completion"]) for row in table]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def as_lines(table):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table)


def read(name, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        return read_rows(Path(folder, name))


@pytest.mark.slow
@given(
    TABLES,
    st.sampled_from(",;\t|"),
    ENCODINGS,
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "My data\n\n", "sep=;\n"]),
)
def test_tables_round_trip(table, delimiter, encoding, newline, title):
    data = (title + as_table(table, delimiter)).replace("\n", newline).encode(encoding)
    assert [(row.value, row.problem) for row in read("a.csv", data)] == [(row, None) for row in table]


@pytest.mark.slow
@given(TABLES, ENCODINGS, st.sampled_from([None, 2]), st.integers(1, 9), st.booleans())
def test_json_round_trips_wherever_the_window_ends(table, encoding, indent, window, lines):
    text = as_lines(table) if lines else json.dumps(table, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK", 1 << 20 if lines else window)
        assert [row.value for row in read("a.json.gz", gzip.compress(text.encode(encoding)))] == table


@given(
    st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.txt", "a.parquet"]), st.binary(max_size=6), st.integers(0, 120)
)
def test_damage_gives_rows_or_a_message(name, junk, index):
    clean = {"a.csv": as_table(ROWS), "a.json": json.dumps(ROWS)}.get(name, as_lines(ROWS)).encode()
    try:
        assert all(row.number >= 1 for row in read(name, clean[:index] + junk + clean[index + 1 :]))
    except UsageError as error:
        assert name in str(error)


SAVED = {
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "lines-named.json": as_lines(ROWS).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "joined.jsonl": b"\r\n".join(codecs.BOM_UTF8 + json.dumps(row).encode() + b"\r\n" for row in ROWS),
    "notepad.jsonl.txt": as_lines(ROWS).encode("utf-16"),
    "table.txt": as_table(ROWS, ";").encode(),
    "list.txt": json.dumps(ROWS, indent=2).encode(),
    "UPPER.CSV": as_table(ROWS, header=(" Prompt", "COMPLETION ")).encode(),
    "excel.csv": ("Report;\n;\n" + as_table(ROWS, ";") + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "spaced.csv": b'"prompt", "completion"\n' + as_table(ROWS).split("\n", 1)[1].replace('",', '", ').encode(),
    "mac.tsv": as_table(ROWS, "\t").replace("\n", "\r").encode(),
    "unicode-text.txt": as_table(ROWS, "\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_table(ROWS).encode()),
    "packed.jsonl.xz": lzma.compress(as_lines(ROWS).encode()),
    "packed.tsv.bz2": bz2.compress(as_table(ROWS, "\t").encode("utf-16")),
    "packed.json.zst": pyarrow.compress(json.dumps(ROWS).encode(), "zstd", asbytes=True),
    "unpacked-by-a-browser.jsonl.gz": as_lines(ROWS).encode(),
    "dated-title.csv": ("Exported by Ann, 3 March\n" + as_table(ROWS)).encode(),
    "chosen.jsonl": as_lines([row | {"chosen": row["completion"], "rejected": "no"} for row in ROWS]).encode(),
    "number.jsonl": as_lines(ROWS).replace('"1.10"', "1.10").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_tokens(preview, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert preview(tmp_path / name) == preview(write_rows(tmp_path / "clean.jsonl", ROWS))


BROKEN = {
    "russian.csv": ("prompt,completion\nГде вокзал?,Налево у кафе\n".encode("cp1251"), "--encoding"),
    "western.csv": (as_table(ROWS, ";").encode("cp1252"), "line 2: byte 0xE9 doesn't fit the encoding, in 'caf\\xE9"),
    "no-mark.jsonl": (as_lines(ROWS).encode("utf-16-le"), "--encoding utf-16-le"),
    "ships.txt": (b"ship,port\nred,north\nold,south\n", "--dataset_type text"),
    "headless.txt": (b"a red boat\tnorth\nold maps\tsouth\nsails\teast\n", "looks like a table"),
    "stray.csv": (b'prompt,completion\n"Old,maps\nsails,north\nfive 11",yes\n', "line 2: a quote opens here"),
    "stray.tsv": (b'prompt\tcompletion\nred\t"boat\nsails\tnorth"\n', "line 2: a quote opens here"),
    "mixed.csv": (as_table(ROWS).encode() + "thé,b\n".encode("cp1252"), "line 5: byte 0xE9"),
    "cut.jsonl.xz": (lzma.compress(as_lines(ROWS).encode())[:-30], "damaged or unfinished"),
    "flipped.jsonl.bz2": (bz2.compress(as_lines(ROWS).encode())[:20] + b"x" * 99, "damaged or unfinished"),
    "junk.jsonl.zst": (b"\x28\xb5\x2f\xfd" + b"\xff" * 99, "damaged or unfinished"),
    "cut.xlsx": (b"PK\x03\x04...", "not a readable Excel workbook"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "junk.arrow": (b"ARROW1 and no more", "not a readable Arrow file"),
    "word.csv": (b"kind,body\nnote,a\ntext,b\nnote,c\n", "line 2: the columns (kind, body)"),
    "words.csv": (b"source,target\ninput,output\nup,down\n", "--columns prompt=source,completion=target"),
    "later.csv": (b"My question,My reply\na,b\nquestion,answer\nc,d\n", "(My question, My reply)"),
    "single.csv": (b"body\nfirst one\ntext\nlast one\n", "--columns text=body"),
    "book.csv": (b"PK\x03\x04...", "Excel"),
    "cut.json": (json.dumps(ROWS, indent=1).encode()[:-9], "line 8"),
    "cut.jsonl.gz": (gzip.compress(as_lines(ROWS).encode())[:-9], "gzip"),
    "python.jsonl": (b"{'prompt': 'a'}\n", "double quotes"),
    "twice.jsonl": (b'{"prompt": "a", "prompt": "b", "completion": "c"}', "twice"),
    "twice.json": (b'[{"prompt": "a", "completion": {"b": 1, "b": 2}}]', "the key 'b' appears twice"),
    "comma.csv": (b"prompt,completion\na, b,c\n", "line 2: the row has 3 cells"),
    "quote.csv": (b'prompt,completion\na,"b\nc,d\n', "line 2: a quote"),
    "empty.jsonl": (b"\n", "no rows"),
    "deep.jsonl": (b'{"prompt": ' + b"[" * 100_000, "nested"),
    "large.jsonl": (b'{"text": "' + b"a" * rows.MAX_ROW_CHARACTERS + b'"}\n', "over the limit"),
    "half.jsonl": (b'{"prompt": "\\ud83d", "completion": "c"}', "surrogate"),
    "other.jsonl": (b'{"query": "a", "reply": "b"}', "--columns prompt=query,completion=reply"),
    "role.jsonl": (b'{"conversations": [{"from": "narrator", "value": "a"}]}', "line 1: unknown role 'narrator'"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_unreadable_files_name_place_and_cause(tunecrate, model, tmp_path, name):
    data, message = BROKEN[name]
    (tmp_path / name).write_bytes(data)
    error = tunecrate("preview", model=model, data=tmp_path / name, exits=2).err
    assert name in error
    assert message in error


def test_bad_rows_are_skipped_only_on_request_and_counted(train, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(as_lines(ROWS) + "{broken\n" + as_lines(ROWS))
    assert "rows.jsonl, line 3" in train(data=data, exits=2).err
    counts = train(data=data, skip_bad_rows=True, max_steps=1).record["data"]["counts"]["train"]
    assert (counts["read"], counts["examples"], counts["dropped"], counts["duplicated"]) == (5, 4, 1, 2)


def test_parquet_saved_sets_folders_and_globs(preview, tmp_path):
    expected = preview(write_rows(tmp_path / "clean.jsonl", ROWS))
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS[:1]), other=datasets.Dataset.from_list(ROWS)
    ).save_to_disk(tmp_path / "saved")
    (tmp_path / "parts").mkdir()
    parts = [write_rows(tmp_path / "parts" / f"{index}.jsonl", [row]) for index, row in enumerate(ROWS)]
    (tmp_path / "parts" / "README.md").write_text("About this data")
    for source in ("a.parquet", "a.parquet.gz", "parts", "parts/*.jsonl"):
        assert preview(tmp_path / source) == expected
    assert preview(",".join(map(str, parts))) == expected
    assert preview(tmp_path / "saved", dataset_split="other") == expected


def test_hub_data_gets_its_config_split_and_revision(preview, tmp_path, monkeypatch):
    datasets.DatasetDict(sft=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "hub")
    asked = []

    def load_dataset(name, config, revision, cache_dir):
        asked.append((name, config, revision))
        return datasets.load_from_disk(tmp_path / "hub")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    examples = preview("owner/set", dataset_config="main", dataset_split="sft", dataset_revision="v1")
    assert examples == preview(write_rows(tmp_path / "clean.jsonl", ROWS))
    assert asked == [("owner/set", "main", "v1")]
