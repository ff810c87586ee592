"""Write rows that were passed from Python to a JSONL file in the cache."""

import io
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from trainer.errors import UsageError, first_line
from trainer.storage import files

PANDAS_CHUNK_ROWS = 1000


def store(data: object, flag: str, folder: Path) -> Path:
    """The file is named by its checksum, so the same rows resume the same run, and `verify` finds them later."""
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        advice = "Pick one split, or give a list of rows" if isinstance(data, Mapping) else "Give a path, or rows"
        raise UsageError(f"`{flag}` is of type {type(data).__name__}. {advice}: dicts, a Dataset or a DataFrame.")
    files.require_writable(folder, "--cache_dir")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "rows")
        with partial.open("w", encoding="ascii") as file:
            for number, row in enumerate(_rows(data, flag), 1):
                file.write(_as_json(row, f"Row {number} of `{flag}`", folder) + "\n")
        if not partial.stat().st_size:
            raise UsageError(f"`{flag}` has no rows.")
        target = folder.absolute() / f"rows-{files.checksum(partial)}.jsonl"
        if not target.exists():  # Another run may be reading it.
            files.sync(partial)
            partial.replace(target)
    return target


def _rows(data: Iterable[object], flag: str) -> Iterable[object]:
    if hasattr(data, "iter_rows"):  # polars
        return data.iter_rows(named=True)
    if hasattr(data, "iloc"):
        return _pandas_rows(data, flag)
    return data


def _pandas_rows(frame: Any, flag: str) -> Iterator[object]:
    if getattr(frame, "ndim", 2) != 2 or frame.columns.has_duplicates:
        raise UsageError(f"`{flag}` must be a DataFrame whose columns have different names.")
    # pandas turns a column of integers into floats when a cell is missing, and 7 would be trained as "7.0".
    with_gaps = (name for name, column in frame.items() if column.dtype.kind == "f" and column.hasnans)
    frame = frame.astype({name: "Int64" for name in with_gaps if (frame[name].dropna() % 1 == 0).all()})
    for start in range(0, len(frame), PANDAS_CHUNK_ROWS):
        chunk = frame.iloc[start : start + PANDAS_CHUNK_ROWS].astype(object)
        yield from chunk.where(chunk.notna(), None).to_dict("records")


def _as_json(row: object, place: str, folder: Path) -> str:
    if not isinstance(row, Mapping):
        raise UsageError(f"{place} is a {type(row).__name__}. Each row must be a dict.")
    cells = {name: None if isinstance(cell, float) and math.isnan(cell) else cell for name, cell in row.items()}
    try:
        return json.dumps(cells, default=lambda value: _encodable(value, folder))
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(f"{place} can't be stored: {first_line(error)}.") from None


def _encodable(value: object, folder: Path) -> object:
    """Convert values that JSON can't encode: numpy and torch values, dates, paths and images."""
    if isinstance(value, bytes) or hasattr(value, "getexif"):
        return _stored_image(value, folder)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict")


def _stored_image(image: Any, folder: Path) -> str:
    """Write a file's bytes or a PIL image beside the rows, and return its path from there."""
    from trainer.data.images import decoding

    if not isinstance(image, bytes):
        buffer = io.BytesIO()
        decoding.as_seen(image).save(buffer, "PNG", compress_level=1)
        image = buffer.getvalue()
    name = f"images/{xxhash.xxh3_128_hexdigest(image)}.png"
    if not (folder / name).exists():
        (folder / name).parent.mkdir(exist_ok=True)
        with files.replacing(folder / name) as partial:
            partial.write_bytes(image)
    return name
