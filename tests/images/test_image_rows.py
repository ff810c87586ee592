"""The forms in which rows hold images, and what is refused."""

import base64
import contextlib
import csv
import io
import json
import random
import re
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from benchmarks import gcs, tiny
from benchmarks.servers import BUCKET
from tests.support import pictures
from trainer.data.batching.sampler import Sampler
from trainer.data.images import decoding
from trainer.data.images.image import Image as RowImage
from trainer.data.images.locating import Folders, Locator
from trainer.data.readers.rows import BadRowError
from trainer.settings.groups.training import BatchSettings

ANSWER = {"role": "assistant", "content": "old maps"}


@pytest.fixture
def folder(tmp_path):
    pictures.save(tmp_path / "data" / "pics" / "a.png", pictures.noise(0))
    pictures.save(tmp_path / "data" / "pics" / "b.png", pictures.noise(1, (9, 30)))
    return tmp_path / "data"


@pytest.fixture
def look(tunecrate, sighted, folder):
    """Preview rows, or a file."""

    def preview(data, exits=0, **flags):
        if isinstance(data, list):
            data = tiny.write_rows(folder / "rows.jsonl", data)
        outcome = tunecrate("preview", exits=exits, **{"model": sighted(), "data": data, "json": True} | flags)
        return outcome.err if exits else outcome.lines

    return preview


def ask(image="pics/a.png", prompt="the boat"):
    return {"image": image, "prompt": prompt, "completion": "old maps"}


def chat(*parts, **columns):
    return {
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "the boat"}]}, ANSWER],
        **columns,
    }


def tokens(examples):
    return [(example["input_ids"], example["labels"]) for example in examples]


def test_every_form_gives_the_same_example(look, folder):
    content = (folder / "pics/a.png").read_bytes()
    encoded = base64.b64encode(content).decode()
    url = f"data:image/png;base64,{encoded}"
    turns = [{"from": "human", "value": "<image>\nthe boat"}, {"from": "gpt", "value": "old maps"}]
    forms = [
        ask(),
        ask("pics\\a.png"),
        ask(str(folder / "pics/a.png"), "<image>the boat"),
        ask(url),
        {"images": ["pics/a.png"], "question": "the boat", "answer": "old maps"},
        {"id": 7, "image": "pics/a.png", "conversations": turns},
        chat({"type": "image"}, images=["pics/a.png"]),
        chat({"type": "image", "image": "pics/a.png"}),
        chat({"type": "image", "url": f"file://{folder}/pics/a.png"}),
        chat({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        chat({"type": "input_image", "image_url": url}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        {"messages": [{"role": "user", "content": "the boat", "images": [encoded]}, ANSWER]},
        {"prompt": [{"type": "image"}, {"type": "text", "text": "the boat"}], "completion": "old maps", "image": url},
    ]
    examples = look(forms, limit=0)
    assert tokens(examples) == tokens(examples[:1]) * len(forms)
    assert examples[0]["images"] == [{"file": str(folder / "pics/a.png"), "width": 20, "height": 12, "tokens": 20}]
    assert min(examples[0]["input_ids"]) >= 0

    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Image", "prompt", "completion"], ['["pics/a.png"]', "the boat", "old maps"]])
    book = openpyxl.Workbook()
    for row in (["photo", "prompt", "completion"], list(ask().values())):
        book.active.append(row)
    book.save(folder / "rows.xlsx")
    parquet.write_table(pyarrow.Table.from_pylist([ask({"bytes": content, "path": "gone.png"})]), folder / "a.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([ask(content)]), folder / "b.parquet")
    datasets.Dataset.from_list([ask(Image.open(folder / "pics/a.png"))]).save_to_disk(folder / "saved")
    for name in ("rows.csv", "a.parquet", "b.parquet", "saved"):
        assert tokens(look(folder / name)) == tokens(examples[:1]), name
    assert "--image_columns photo" in look(folder / "rows.xlsx", exits=2)
    assert tokens(look(folder / "rows.xlsx", image_columns="photo")) == tokens(examples[:1])


def test_a_row_may_have_several_images_or_none(look):
    rows = [ask(["pics/b.png", "pics/a.png"], "a <image> and <image>"), ask(""), ask(None, "a <image> tag")]
    two, none = look(rows[:2])
    assert [image["width"] for image in two["images"]] == [9, 20]
    assert "images" not in none
    assert "places for 1 image(s), and its columns have 0" in look(rows, exits=2)


def test_a_placeholder_in_a_rows_text_stays_text(look, sighted):
    token = json.loads((sighted("Qwen3-VL") / "config.json").read_text())["image_token_id"]
    (example,) = look([ask(prompt="is <|image_pad|> red")], model=sighted("Qwen3-VL"))
    assert example["input_ids"].count(token) == example["images"][0]["tokens"]


def test_a_folder_has_a_class_for_each_subfolder_and_may_have_splits(tunecrate, sighted, tmp_path):
    for split, count in (("train", 9), ("val", 3), ("test", 3)):
        pictures.colour_folder(tmp_path / split, count)
    (tmp_path / "README.md").write_text("Colours.")
    shown = tunecrate("preview", model=sighted(), data=tmp_path, limit=1)
    assert "⟦ north<end_of_utterance>⟧" in shown.out
    assert "north/2.png: 16x16 pixels, 20 tokens" in shown.out
    assert "3 example(s) that are marked for validation" in shown.err
    assert "test is left out" in shown.err


@pytest.mark.parametrize("column", ["label", "caption", "text"])
def test_a_label_or_a_caption_needs_no_prompt(look, column):
    assert tokens(look([{"image": "pics/a.png", column: "old maps"}])) == tokens(look([ask(prompt="")]))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("pics/none.png", "there is no image"),
        ("../secret.png", "outside the data's folder"),
        ("link.png", "outside the data's folder"),
        ("https://127.0.0.1:9/a.png", "not fetched"),
        ("cut.png", "is damaged"),
        ("text.png", "none of the formats"),
        ("pages.tif", "several pages"),
        ("data:image/png;base64,A", "base64"),
        (7, "is no image"),
    ],
)
def test_a_bad_image_is_a_broken_row(look, folder, image, message):
    (folder / "link.png").symlink_to(pictures.save(folder.parent / "secret.png", pictures.noise(2)))
    (folder / "cut.png").write_bytes((folder / "pics/a.png").read_bytes()[:300])
    (folder / "text.png").write_text("Not found")
    pictures.save(folder / "pages.tif", pictures.noise(0), save_all=True, append_images=[pictures.noise(1)])
    error = look([ask(), ask(image)], exits=2)
    assert "line 2" in error and message in error
    assert len(look([ask(), ask(image)], skip_bad_rows=True)) == 1


def test_a_flag_allows_another_folder(look, folder):
    secret = pictures.save(folder.parent / "elsewhere" / "c.png", pictures.noise(2))
    examples = look([ask("c.png"), ask(str(secret)), ask()], image_folder=secret.parent)
    assert [example["images"][0]["file"] for example in examples] == [str(secret)] * 2 + [str(folder / "pics/a.png")]


def test_cached_tokens_follow_the_images(look, folder):
    rows = [ask(), ask("pics/c.png")]
    assert len(look(rows, skip_bad_rows=True)) == 1
    pictures.save(folder / "pics/c.png", pictures.noise(3))
    pictures.save(folder / "pics/a.png", pictures.noise(3, (7, 7)))
    assert [example["images"][0]["width"] for example in look(rows, skip_bad_rows=True)] == [7, 20]


@pytest.mark.parametrize("edge", [9500, 60_000])
def test_a_decompression_bomb_is_refused_by_its_header(edge):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", edge, edge, 8, 0, 0, 0, 0))
    with pytest.raises(BadRowError, match="over 80,000,000 pixels"):
        decoding.checked(RowImage.of(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b"")))


def decoded(picture, file_format, **options):
    content = io.BytesIO()
    picture.save(content, file_format, **options)
    image = RowImage.of(content.getvalue())
    result = decoding.checked(image)
    assert (result.mode, result.size) == ("RGB", decoding.size_of(image))
    return np.asarray(result).astype(int)


def test_photos_are_read_as_people_see_them():
    upright = pictures.noise(0)
    expected = np.asarray(upright)
    exif = Image.Exif()
    exif[274] = 6
    for file_format, options in (("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {})):
        assert (decoded(upright.rotate(90, expand=True), file_format, exif=exif, **options) == expected).all()
    assert (decoded(upright.convert("CMYK"), "TIFF") == expected).all()
    assert np.abs(decoded(Image.new("RGB", (8, 8), (200, 30, 30)).convert("CMYK"), "JPEG") - (200, 30, 30)).max() < 4
    grey = expected[..., 0]
    assert (decoded(Image.fromarray(grey.astype(np.uint16) * 257), "PNG") == grey[..., None]).all()
    assert (decoded(Image.fromarray(grey.astype(np.float32) / 255), "TIFF") == grey[..., None]).all()
    assert (decoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG") == 255).all()
    assert (decoded(Image.new("P", (4, 4), 0), "GIF", transparency=0) == 255).all()


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_file_decodes_or_is_a_broken_row(file_format):
    content = io.BytesIO()
    pictures.noise(0).save(content, file_format)
    rng = random.Random(0)
    outcomes = set()
    for _ in range(60):
        damaged = bytearray(content.getvalue()[: rng.choice([None, rng.randrange(400)])])
        for _ in range(rng.randrange(4) * bool(damaged)):
            damaged[rng.randrange(min(len(damaged), 200))] = rng.randrange(256)
        try:
            outcomes.add(decoding.checked(RowImage.of(bytes(damaged))).mode)
        except BadRowError:
            outcomes.add("broken")
    assert outcomes == {"RGB", "broken"}


@given(
    st.lists(st.sampled_from(["..", ".", "data", "secret.png", "/", "\\", "file://", "%2e%2e", "~", "\0"]), max_size=6)
)
def test_no_path_leads_out_of_the_folder(tmp_path_factory, pieces):
    top = tmp_path_factory.getbasetemp() / "paths"
    pictures.save(top / "secret.png", pictures.noise(0))
    inside = pictures.save(top / "data" / "secret.png", pictures.noise(1))
    locator = Locator(Folders(inside.parent, inside.parent), None)
    for name in ("".join(pieces), "/".join(pieces)):
        with contextlib.suppress(BadRowError):
            assert locator.image(name).source == inside


def test_an_example_is_never_cut_inside_an_image(look, sighted):
    token = json.loads((sighted() / "config.json").read_text())["image_token_id"]
    turns = [pictures.user("pics/a.png", "the"), ANSWER, pictures.user("pics/a.png", "boat"), ANSWER]
    (whole,) = look([{"messages": turns}], train_on_inputs=True)
    assert token not in whole["labels"]
    counts = set()
    for length in range(len(whole["input_ids"]) - 50, len(whole["input_ids"]), 7):
        (example,) = look([{"messages": turns}], max_length=length)
        counts.add(example["input_ids"].count(token))
    assert counts == {20, 40}
    (cut,) = look([ask(prompt="the red boat " * 9)], dataset_type="s2s", chat_template="smolvlm", source_max_len=55)
    assert cut["input_ids"].count(token) == 20 and set(cut["labels"][:55]) == {-100} != set(cut["labels"][:56])


def test_what_cant_take_images_says_so(look, model):
    for row in (ask(), chat({"type": "image", "image": "pics/a.png"}), {"image": "pics/a.png", "label": "red"}):
        assert "this model takes only text" in look([row], model=model, exits=2)
    assert "only text and images" in look([chat({"type": "audio", "audio": "a.wav"})], exits=2)
    assert "only text and images" in look([ask() | {"video": "a.mp4"}], exits=2)
    assert "chat template" in look([ask()], chat_template="chatml", exits=2)
    answer = {"role": "assistant", "content": [{"type": "image", "image": "pics/a.png"}]}
    assert "Move it to the user's" in look([{"messages": [pictures.user("hi"), answer]}], exits=2)


@pytest.mark.parametrize(
    ("family", "max_pixels", "expected"),
    [("SmolVLM", 256, 4), ("SmolVLM", 64, 1), ("Qwen3-VL", 100, 3), ("Mistral 3", 256, 4), ("Llama 4", 256, 4)],
)
def test_max_pixels_bounds_an_images_tokens(look, sighted, family, max_pixels, expected):
    (example,) = look([ask()], model=sighted(family), max_pixels=max_pixels)
    assert example["images"][0]["tokens"] == expected
    assert "at least" in look([ask()], model=sighted(family), max_pixels=3, exits=2)


def test_rows_about_one_image_come_together_and_each_once():
    subjects = np.repeat(np.arange(20), [4] * 19 + [40])
    sampler = Sampler(np.ones(len(subjects)), BatchSettings(global_batch_size=8), 10, subjects)
    steps = [sampler.examples(step) for step in range(1, sampler.steps_per_epoch + 1)]
    assert sorted(example for step in steps for example in step) == list(range(len(subjects)))
    assert all(len(set(subjects[step])) <= 2 for step in steps)
    assert sum(19 in subjects[step] for step in steps) > 5


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (ask(), {"prompt_columns": "image,prompt"}, "Name it only in --image_columns image"),
        ({"file": "a.png", "prompt": "the boat", "completion": "old"}, {}, "--image_columns file"),
        ({"meta": {"shot": "pics/a.png"}, "prompt": "the boat", "completion": "old"}, {}, "--image_columns meta.shot"),
        ({"prompt": "<image>\nthe boat", "completion": "old"}, {}, "has no image"),
        ({"prompt": "see <img>pics/a.png</img>", "completion": "old"}, {}, "its text holds an image"),
        ({"prompt": "see ![a](data:image/png;base64,AAAA)", "completion": "old"}, {}, "its text holds an image"),
    ],
)
def test_a_row_is_never_trained_without_its_image(look, row, flags, message):
    assert message in look([row], exits=2, **flags)


def test_text_about_images_stays_text(look):
    row = {"image": "python:3.11", "prompt": "what is an <image> in SVG", "completion": "old"}
    (example,) = look([row], prompt_columns="image,prompt")
    assert "images" not in example


def test_images_that_no_row_names_are_not_passed_over(look, model, tmp_path):
    folder = pictures.colour_folder(tmp_path / "colours")
    (folder / "labels.txt").write_text("red, old and north")
    assert "holds 12 images" in look(folder, exits=2)
    assert len(look(f"{folder}/**/*.png", limit=0)) == 12
    assert len(look(folder, model=model)) == 1

    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    for number, path in enumerate(sorted(folder.glob("red/*")), 2):
        book.active.append([f"boat {number}", "red"])
        book.active.add_image(openpyxl.drawing.image.Image(path), f"C{number}")
    book.save(tmp_path / "pasted.xlsx")
    assert "pictures pasted" in look(tmp_path / "pasted.xlsx", exits=2)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("set/train/red set/train/old set/test/red", ["old", "red"]),
        ("seg_train/seg_train/red seg_train/seg_train/old seg_test/seg_test/north", ["old", "red"]),
        ("train/red train/old test", ["old", "red"]),
        ("all/red all/old", ["old", "red"]),
        ("train boat", ["boat", "train"]),
        ("red old test", "would train as a class"),
        ("red/train red/test old/train old/test", "would train as a class"),
        ("train/red train/old test/red extra", "belong to none"),
        ("red red/dark old", "also has a subfolder"),
    ],
)
def test_test_images_never_train(tunecrate, sighted, tmp_path, folders, expected):
    for number, name in enumerate(folders.split()):
        pictures.save(tmp_path / name / "0.png", pictures.noise(number))
    shown = tunecrate("preview", model=sighted(), data=tmp_path, limit=0, exits=2 * isinstance(expected, str))
    if isinstance(expected, str):
        assert expected in shown.err
    else:
        assert sorted(re.findall("⟦ (.*?)<", shown.out)) == expected


def test_a_class_label_gives_its_name(look, folder):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["boat", "old maps"]))
    rows = datasets.Dataset.from_list([{"image": Image.open(folder / "pics/a.png"), "label": 1}], features)
    rows.save_to_disk(folder / "saved")
    rows.to_parquet(folder / "rows.parquet")
    assert tokens(look(folder / "saved")) == tokens(look(folder / "rows.parquet")) == tokens(look([ask(prompt="")]))


def test_a_scan_of_12_bits_is_not_black():
    scan = np.array([[0, 2048, 4095]], dtype=np.uint16)
    assert decoded(Image.fromarray(scan), "PNG")[0, :, 0].tolist() == [0, 128, 255]


def test_predict_marks_a_row_without_an_image_if_training_always_had_one(train, tunecrate, sighted, folder):
    run = train("lora", model=sighted(), data=tiny.write_rows(folder / "rows.jsonl", [ask()] * 2), max_steps=1)
    (folder / "new.csv").write_text("image,prompt\npics/b.png,the boat\n,the boat\n")
    flags = {"data": folder / "new.csv", "output": folder / "out.jsonl", "max_new_tokens": 2}
    tunecrate("predict", run.path, **flags)
    errors = [json.loads(line)["error"] for line in (folder / "out.jsonl").read_text().splitlines()]
    assert ["no image" in error for error in errors] == [False, True]


def test_rows_and_images_may_be_in_a_bucket(look, folder, monkeypatch):
    table = tiny.write_rows(folder / "rows.jsonl", [ask(), ask("pics/b.png")])
    pictures.colour_folder(folder / "colours", 3)
    with gcs.running(write_interval=0) as bucket:
        for name, value in gcs.environment(bucket.port).items():
            monkeypatch.setenv(name, value)
        for path in filter(Path.is_file, folder.rglob("*")):
            bucket.put(f"set/{path.relative_to(folder)}", path.read_bytes())
        for local in (table, folder / "colours"):
            remote = look(f"gs://{BUCKET}/set/{local.name}")
            assert tokens(remote) == tokens(look(local))
            assert all(example["images"] for example in remote)
