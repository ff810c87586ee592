"""Choose a file's reader, and read plain text, Parquet and Arrow."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.decoding import encoding_problem, open_bytes, open_text
from trainer.data.json_rows import read_json
from trainer.data.rows import Passage, Row
from trainer.data.table_rows import read_table
from trainer.errors import UsageError, first_line

FORMATS = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
PASSAGE = 1 << 18
# Cutting before a line break or a space that stands alone between words leaves the tokens as they were.
CUTS = (re.compile(r"(?s:.*)\w(?=\n\w)"), re.compile(r"(?s:.*)\S(?= \S)"))
ARROW_BATCH = 256


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower().removesuffix(".gz"))
    inner = FORMATS.get(Path(name.stem).suffix)  # Notepad saves data.jsonl as data.jsonl.txt.
    return inner if inner and name.suffix == ".txt" else FORMATS.get(name.suffix)


def read_file(path: Path, is_header: Callable[[list[str]], bool], as_text: bool = False) -> Iterator[Row]:
    kind = format_of(path) or ("text" if as_text else None)
    if kind == "text" and not as_text:
        kind = _disguised(path, is_header) or kind
    if kind in ("json", "jsonl"):
        return read_json(path, named_lines=kind == "jsonl")
    if kind in ("csv", "tsv"):
        return read_table(path, "," if kind == "csv" else "\t", is_header)
    if kind == "parquet":
        return _read_parquet(path)
    if kind == "text":
        return _read_text(path)
    with open_text(path):  # Names the formats that it recognises.
        raise UsageError(f"{path}: unknown format. Name it with one of {', '.join(FORMATS)}, optionally plus .gz.")


def _disguised(path: Path, is_header: Callable[[list[str]], bool]) -> str | None:
    """Spreadsheets export tables as .txt, and training on one as prose would be silently wrong."""
    with open_text(path) as file:
        line = file.readline(4096)
    if "\t" in line and is_header(line.split("\t")):
        return "tsv"
    return "jsonl" if line.startswith('{"') and is_header(re.findall(r'"(\w+)"\s*:', line)) else None


def _read_text(path: Path) -> Iterator[Row]:
    line, text = 1, ""
    with open_text(path) as file:
        while True:
            more = file.read(PASSAGE)
            text += more
            is_last = len(more) < PASSAGE
            cut = None if is_last else CUTS[0].match(text, len(text) - 4096) or CUTS[1].match(text, len(text) - 4096)
            end = cut.end() if cut else len(text)
            if encoding_problem(text):
                offset, problem = next((n, p) for n, p in enumerate(map(encoding_problem, text.split("\n"))) if p)
                raise UsageError(f"{path}, line {line + offset}: {problem}.")
            if text.strip() or line > 1:
                yield Row(Passage(text[:end], is_last), line)
            if is_last:
                return
            line, text = line + text.count("\n", 0, end), text[end:]


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    with open_bytes(path) as file:
        try:
            batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(ARROW_BATCH)
            yield from arrow_rows(batch.to_pylist() for batch in batches)
        except (pyarrow.ArrowException, OSError) as error:
            raise UsageError(f"{path} is not a readable Parquet file ({first_line(error)}). Copy it again.") from None


def read_dataset(dataset: Any) -> Iterator[Row]:
    batches = dataset.with_format(None).iter(ARROW_BATCH)
    return arrow_rows(
        [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)] for batch in batches
    )


def arrow_rows(batches: Iterable[list[dict[str, Any]]]) -> Iterator[Row]:
    rows = (row for batch in batches for row in batch)
    for number, row in enumerate(rows, 1):
        yield Row({name: _without_nulls(value) for name, value in row.items()}, number, "row")


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
