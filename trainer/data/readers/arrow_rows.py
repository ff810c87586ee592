"""Stream rows out of Parquet and Arrow files, and out of a `datasets.Dataset`."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

from trainer.data.readers.rows import Cells, Row, without_nulls
from trainer.errors import UsageError, first_line
from trainer.storage.decoding import open_bytes, refuse_non_text

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow import RecordBatch, Schema

BATCH_ROWS = 256
BINARY_BATCH_ROWS = 8  # A cell may be a photo.


def read_arrow(path: Path, file_format: str) -> Iterator[Row]:
    """`file_format` is "parquet" or "arrow"."""
    import pyarrow

    partition = _partition_columns(path)
    read_batches = _parquet_batches if file_format == "parquet" else _ipc_batches
    with open_bytes(path) as file:
        try:
            batches = read_batches(file if file.seekable() else io.BytesIO(file.read()))
            rows = _rows_of(batches)
            if partition:
                rows = (row | {name: text for name, text in partition.items() if name not in row} for row in rows)
            yield from _numbered(rows)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
            refuse_non_text(path)
            raise UsageError(
                f"{path} is not a readable {file_format.title()} file ({first_line(error)}). Copy it again."
            ) from None


def read_dataset(dataset: "Dataset") -> Iterator[Row]:
    dataset = dataset.with_format(None)  # A copy, also of its features.
    _turn_off_decoding(dataset.info.features)
    batches = dataset.iter(_batch_rows(dataset.data.schema))  # Each has a list of values for each column.
    rows = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    names = _class_names(dataset.info.features.to_dict())
    return _numbered(_with_class_names(row, names) for row in rows)


def _rows_of(batches: Iterator["RecordBatch"]) -> Iterator[Cells]:
    names = None
    for batch in batches:
        if names is None:
            stored = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
            names = _class_names(stored.get("info", {}).get("features", {}))
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            yield _with_class_names(row, names)


def _class_names(features: dict[str, Any]) -> dict[str, dict[int, str]]:
    """Of a data set of images, which stores a folder's name as a number."""
    described = {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    if not any(feature.get("_type") == "Image" for feature in described.values()):
        return {}
    return {
        name: dict(enumerate(each["names"])) for name, each in described.items() if each.get("_type") == "ClassLabel"
    }


def _with_class_names(row: Cells, names: dict[str, dict[int, str]]) -> Cells:
    """An unlabelled row has -1."""
    for column, by_number in names.items():
        if isinstance(row.get(column), int):
            row[column] = by_number.get(row[column])
    return row


def _turn_off_decoding(feature: object) -> None:
    """Then an image comes as its bytes and its path."""
    from datasets import Image

    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _turn_off_decoding(inner)
    elif inner := getattr(feature, "feature", None):
        _turn_off_decoding(inner)


def _batch_rows(schema: "Schema") -> int:
    return BINARY_BATCH_ROWS if any("binary" in str(column.type) for column in schema) else BATCH_ROWS


def _numbered(rows: Iterable[Cells]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield Row({name: without_nulls(value) for name, value in row.items()}, number, "row")


def _parquet_batches(file: BinaryIO) -> Iterator["RecordBatch"]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    yield from reader.iter_batches(_batch_rows(reader.schema_arrow))


def _ipc_batches(file: BinaryIO) -> Iterator["RecordBatch"]:
    from pyarrow import ipc

    has_index = file.read(6) == b"ARROW1"  # Feather has one; the streams that `datasets` saves don't.
    file.seek(0)
    if has_index:
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        rows = _batch_rows(batch.schema)
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _partition_columns(path: Path) -> dict[str, str | None]:
    """Read Hive partition columns from the folder names, as in `system=Be%20brief/part-0.parquet`."""
    columns: dict[str, str | None] = {}
    for folder in path.absolute().parents:
        name, is_column, text = folder.name.partition("=")
        if not is_column:
            break
        columns.setdefault(unquote(name), None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text))
    return columns
