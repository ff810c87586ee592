"""Rows that are marked for testing or validation never train, and a folder loses nothing in silence."""

import json
import re
import shlex

import pytest

from benchmarks import tiny
from benchmarks.tiny import write_rows
from tests.support import endpoint
from tests.support.helpers import VERSION_1_1
from trainer.data import preparation
from trainer.data.readers import splits
from trainer.data.readers.splits import Use
from trainer.errors import UsageError
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.legacy import BY_MODEL_RULES
from trainer.storage import run_files

TOKENIZER = tiny.tokenizer()


def row(word, **more):
    return {"prompt": word, "completion": "boat", **more}


def read(*data, use=Use.TRAINING, **flags):
    """The prompts that train or are scored, and those that are held out."""
    settings = TrainSettings(data=tuple(map(str, data)), **flags)
    prepared = preparation.prepare(TOKENIZER, settings, None, eval_data=flags.get("eval_data", ()), use=use)
    return [
        [re.search("red|old|maps", TOKENIZER.decode(side[index].ids))[0] for index in range(len(side))]
        for side in (prepared.train, prepared.held_out)
    ]


def by_column(folder, mark):
    marks = {"red": "Train", "old": "dev", "maps": "TEST"}
    return write_rows(folder / "a.jsonl", [row(word, **mark(name)) for word, name in marks.items()])


def by_name(folder, *names):
    for name, word in zip(names, ("red", "old", "maps"), strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        write_rows(folder / name, [row(word)])
    return folder


LAYOUTS = {
    "column": lambda folder: by_column(folder, lambda name: {"Split": name}),
    "nested": lambda folder: by_column(folder, lambda name: {"extra_info": {"split": name}}),
    "switches": lambda folder: by_column(folder, lambda name: {f"is_{name.lower()}": True}),
    "files": lambda folder: by_name(folder, "train.jsonl", "validation.jsonl", "test.jsonl"),
    "shards": lambda folder: by_name(folder, "a_train_v2.jsonl", "val-00000-of-00001.jsonl", "a_test_clean.jsonl"),
    "folders": lambda folder: by_name(folder, "train/0.jsonl", "valid/0.jsonl", "test/0.jsonl"),
    "glob": lambda folder: by_name(folder, "train.jsonl", "dev.jsonl", "TestSet.jsonl") / "*.jsonl",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_marked_rows_never_train(tmp_path_factory, layout):
    data = LAYOUTS[layout](tmp_path_factory.mktemp("rows"))
    other = write_rows(tmp_path_factory.mktemp("other") / "test.jsonl", [row("maps", split="test")])
    assert read(data) == [["red"], ["old"]]
    assert read(data, eval_data=(str(other),)) == [["red"], ["maps"]]
    assert read(data, val_set_size=1) == [["red"], []]
    assert read(data, dataset_split="test") == [["maps"], []]
    assert sorted(read(data, dataset_split="all")[0]) == ["maps", "old", "red"]
    assert read(data, use=Use.SCORING) == [["maps"], []]
    assert sorted(read(data, legacy=VERSION_1_1)[0]) == ["maps", "old", "red"]


def test_data_of_one_split(tmp_path):
    assert read(write_rows(tmp_path / "test.jsonl", [row("red")])) == [["red"], []]
    assert read(write_rows(tmp_path / "a.jsonl", [row("red", split="train")]), use=Use.SCORING) == [["red"], []]
    with pytest.raises(UsageError, match=r"marked for testing.*--dataset_split all"):
        read(write_rows(tmp_path / "b.jsonl", [row("red", split="test")]))
    with pytest.raises(UsageError, match="No file of the data is for training"):
        read(tmp_path / "test.jsonl", write_rows(tmp_path / "dev.jsonl", [row("red")]))


@pytest.mark.parametrize("name", ["latest", "blood_test_questions", "contest", "devices", "values", "train_and_test"])
def test_a_word_inside_a_name_is_no_mark(name):
    assert splits.of_name(name) in (None, splits.TRAINING)


def test_texts_beside_rows_are_refused_until_one_kind_is_named(tunecrate, preview, model, tmp_path):
    for name in ("one.txt", "two.txt"):
        (tmp_path / name).write_text("the red boat sails home")
    (tmp_path / "index.csv").write_text("id,text\n1,old maps\n")
    error = tunecrate("preview", model=model, data=tmp_path, exits=2).err
    rows, texts = (shlex.split(flag)[0] for flag in re.findall(r"give --data (.*)", error))
    assert (len(preview(rows)), len(preview(texts))) == (1, 2)
    assert len(read_formats(tmp_path, legacy=VERSION_1_1)) == 1
    for name in ("one", "two"):
        (tmp_path / f"{name}.txt").rename(tmp_path / f"{name}.pdf")
    assert "can't be read (one.pdf, two.pdf)" in tunecrate("preview", model=model, data=tmp_path, exits=2).err


def read_formats(data, **flags):
    return preparation.prepare(TOKENIZER, TrainSettings(data=(str(data),), **flags), None).formats


def test_a_linked_folder_is_read_once_and_our_own_files_never(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    elsewhere = tmp_path_factory.mktemp("other")
    write_rows(elsewhere / "a.jsonl", [row("red")])
    (folder / "link").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder)
    (folder / "sweep.json").write_text(json.dumps({"format_version": 1, "points": {}}, indent=1))
    (folder / ".tunecrate-gguf.json").write_text(json.dumps({"files": {"export.json": "0"}}))
    (folder / "export.json").write_text('{"quantization": "q8_0"}')
    assert read(folder) == [["red"], []]


def test_a_glob_leaves_out_the_held_out_rows_of_a_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    write_rows(folder / "a.jsonl", [row("red")])
    (folder / "run").mkdir()
    (folder / "run" / run_files.RECORD).write_text(json.dumps({"format_version": 1, "step": 1}, indent=1))
    write_rows(folder / "run" / run_files.HELD_OUT, [row("old")])
    (folder / "run" / run_files.PROMPT_HASHES).write_bytes(bytes(8))
    assert read(folder / "**" / "*") == [["red"], []]


@pytest.mark.parametrize(
    ("content", "today"),
    [
        ("prompt,completion\nGröße?,Weiß\n".encode("cp1252"), "prompt,completion\nGröße?,Weiß\n"),
        ("prompt,completion\nred,boat\n".encode("utf-16-le"), "prompt,completion\nred,boat\n"),
        (b"prompt,output,answer,reasoning_content\nred,boat,maps,old\n", "prompt,output\nred,boat\n"),
        (b"instruction,question,answer\nred,old,boat\n", "prompt,output\nred,boat\n"),
        (b"text,label\nred boat,old\n", "text\nred boat\n"),
    ],
)
def test_a_run_of_version_1_keeps_its_examples(tmp_path, content, today):
    (tmp_path / "a.csv").write_bytes(content)
    (tmp_path / "b.csv").write_text(today, encoding="utf-8")
    earlier, expected = (
        preparation.prepare(
            TOKENIZER, TrainSettings(data=(str(tmp_path / name),), legacy=BY_MODEL_RULES[rules or 3]), None
        ).train
        for name, rules in (("a.csv", 2), ("b.csv", None))
    )
    assert earlier.checksum() == expected.checksum()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["column", "files"])
def test_train_holds_out_the_validation_rows_and_eval_scores_them(tunecrate, model, tmp_path, layout):
    (tmp_path / "rows").mkdir()
    data = LAYOUTS[layout](tmp_path / "rows")
    flags = {"model": model, "data": data, "output_dir": tmp_path / "run", "max_steps": 2, "require_gain": False}
    tunecrate("train", **flags)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["settings"]["val_set_size"], record["data"]["counts"]["eval"]["examples"]) == (0, 1)
    old = write_rows(tmp_path / "old.jsonl", [row("old")])
    kept, named = (tunecrate("eval", tmp_path / "run", data=rows, json=True).json["loss"] for rows in (None, old))
    assert kept == named
    tunecrate("verify", tmp_path / "run")


@pytest.mark.parametrize("layout", ["column", "files", "saved", "only training", "no test rows", "no test file"])
def test_eval_scores_no_training_row_here_or_at_an_endpoint(tunecrate, model, tmp_path, layout):
    data = tmp_path / "rows"
    data.mkdir()
    if layout == "saved":
        from datasets import Dataset, DatasetDict

        DatasetDict(train=Dataset.from_list([row("red")]), test=Dataset.from_list([row("maps")])).save_to_disk(data)
    elif layout == "no test rows":
        write_rows(data / "all.jsonl", [row("red", split="train"), row("maps", split="dev")])
    elif layout == "no test file":
        write_rows(data / "train.jsonl", [row("red")])
        write_rows(data / "dev.jsonl", [row("maps")])
    elif layout == "only training":
        write_rows(data / "all.jsonl", [row("maps", split="train")])
    else:
        data = LAYOUTS[layout](data)
    flags = {"data": data, "generate": True, "max_new_tokens": 1, "output_dir": tmp_path / "scores"}
    with endpoint.serving(lambda *_: "boat") as server:
        for name, more in ((model, {}), ("remote", {"endpoint": server.url})):
            tunecrate("eval", name, **flags, **more)
            lines = (tmp_path / "scores/predictions.jsonl").read_text().splitlines()
            asked = {re.search("red|old|maps", json.loads(line)["prompt"])[0] for line in lines}
            assert asked == {"maps"}
