"""A run's own copy of its held-out examples, so that they can be scored after the data has changed."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from trainer.data.dataset import Dataset, SourceSpan
from trainer.data.dataset_record import DataRecord, data_kind
from trainer.data.images.image import Image, ids_among
from trainer.data.store import cache, kinds, originals
from trainer.data.store.examples import Examples, StoreWriter
from trainer.data.store.kinds import LabelledCompletions, PreferencePairs
from trainer.data.store.originals import Originals
from trainer.data.templates.formatter import Formatter
from trainer.runtime import console
from trainer.storage import files, paths


class _Sequence(TypedDict):
    input_ids: list[int]  # A negative one is an image's.
    trained: list[list[int]]  # The start and the end of each span with a loss.
    answer: list[int]  # Those of the last completion.
    options: int
    follows: bool


class _Line(TypedDict):
    """One example, as a line of JSON."""

    source: str | None
    original: NotRequired[dict[str, Any]]  # The fields of an `Original`.
    is_good: NotRequired[bool]
    images: NotRequired[list[str]]  # The files of those that no earlier line has, in base64.
    sequences: NotRequired[list[_Sequence]]  # Always there, and last. A pair has two.


def write(path: Path, dataset: Dataset) -> None:
    with files.replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(console.json_line(line) + "\n" for line in _lines(dataset))


def _lines(dataset: Dataset) -> Iterator[_Line]:
    examples = dataset.held_out
    secrets = console.secrets()
    sides = [examples.chosen, examples.rejected] if isinstance(examples, PreferencePairs) else [examples]
    source_of: dict[int, str] = {}
    for name, positions in dataset.by_source(examples).items():
        source_of |= dict.fromkeys(positions.tolist(), name)
    written: set[int] = set()
    for position in range(len(examples)):
        line = _Line(source=source_of.get(position))
        if dataset.originals:
            line["original"] = console.fit_for_json(dataset.originals.of(examples, position)._asdict(), secrets)
        if isinstance(examples, LabelledCompletions):
            line["is_good"] = bool(examples.is_good[position])
        if new := [image_id for image_id in ids_among(sides[0][position].ids) if image_id not in written]:
            written.update(new)
            line["images"] = [base64.b64encode(dataset.image(image_id).read()).decode() for image_id in new]
        line["sequences"] = [_sequence(side, position) for side in sides]
        yield line


def _sequence(examples: Examples, position: int) -> _Sequence:
    tokens = examples[position]
    entry = examples.index[position]
    edges = np.flatnonzero(np.diff(tokens.trained, prepend=False, append=False))
    return {
        "input_ids": tokens.ids.tolist(),
        "trained": edges.reshape(-1, 2).tolist(),
        "answer": [int(entry["completion_start"]), int(entry["completion_end"])],
        "options": int(entry["options"]),
        "follows": bool(entry["follows"]),
    }


def read(path: Path, record: DataRecord, formatter: Formatter, cache_dir: str | None) -> Dataset:
    """A dataset with these held-out examples, and none to train on."""
    key = f"kept-{files.fingerprint([cache.code_version(), files.checksum(path)])}"
    entry = cache.open_entry(paths.cache(cache_dir), key, lambda folder: _build_cache_entry(path, folder))
    kind = data_kind(record)
    examples = kinds.view(kind, entry.examples, entry.folder)
    return Dataset(
        kind=kind,
        train=examples.select(slice(0)),
        held_out=examples,
        formatter=formatter,
        formats=record["shapes"],
        cache_entry=entry,
        originals=Originals(entry.folder, entry.examples) if entry.meta["has_originals"] else None,
        source_spans={"eval": [SourceSpan(name, start, end) for name, (start, end) in entry.meta["spans"].items()]},
    )


def _build_cache_entry(path: Path, folder: Path) -> dict[str, object]:
    spans: dict[str, list[int]] = {}  # By source: its first token, and its end.
    end = 0
    has_originals = True
    with (
        StoreWriter(folder) as writer,
        (folder / originals.FILE).open("w", encoding="utf-8") as originals_file,
        (folder / kinds.LABELS).open("wb") as labels_file,
        path.open("rb") as file,
    ):
        for text in file:
            line: _Line = json.loads(text)
            span = spans.setdefault(line["source"] or "", [end, end])
            has_originals &= "original" in line
            writer.images.add(Image.of(base64.b64decode(content)) for content in line.get("images", ()))
            for sequence in line["sequences"]:
                _add_sequence(writer, sequence)
                originals_file.write(json.dumps(list(line.get("original", {}).values())) + "\n")
                labels_file.write(bytes([line.get("is_good", True)]))
                end += len(sequence["input_ids"])
            span[1] = end
    return {"spans": spans, "has_originals": has_originals}


def _add_sequence(writer: StoreWriter, sequence: _Sequence) -> None:
    trained = bytearray(len(sequence["input_ids"]))
    for start, end in sequence["trained"]:
        trained[start:end] = b"\1" * (end - start)
    start, end = sequence["answer"]
    writer.add(sequence["input_ids"], bytes(trained), (start, end), sequence["options"], follows=sequence["follows"])
