"""Stream rows to CSV, TSV, xlsx, JSON Lines or Parquet. Text that a spreadsheet would run as a formula stays text."""

import base64
import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from pathlib import Path
from typing import Any

from trainer.data.formats.cell_text import as_json, as_text_or_json
from trainer.data.readers.excel_rows import MAX_ROWS
from trainer.data.readers.rows import Cell, Cells, TypedCell, column_key
from trainer.errors import UsageError
from trainer.runtime import console

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".parquet")
FORMULA = re.compile(r"\s*[=+\-@]\s*\S|[\t\r]")
NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?%?\s*", re.IGNORECASE)
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_EXCEL_CELL = 32_767
MOST_COLUMNS = 10_000
PARQUET_BATCH_ROWS = 4096


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"--output {path} is of no known type. End its name in one of {', '.join(SUFFIXES)}.")


@dataclass
class Table:
    """The user's columns, as one pass over the rows shows them, and then ours."""

    path: Path
    added: dict[str, type]  # Our columns, each of `str`, `int` or `float`.
    with_byte_order_mark: bool = False  # Excel needs one to read UTF-8.
    arrow_types: dict[str, Any] = field(default_factory=dict)  # Of the input's columns, if it has any.
    rows: int = 0
    _types: dict[str, set[type]] = field(default_factory=dict)
    _quoted: int = 0

    def see(self, cells: Cells, place: str) -> None:
        """Refuse now what the file couldn't hold."""
        self.rows += 1
        is_workbook = self.path.suffix.lower() == ".xlsx"
        for name, cell in cells.items():
            self._types.setdefault(name, set()).add(_kind(_unrounded(cell)))
            if is_workbook and len(_text(cell)) > LONGEST_EXCEL_CELL:
                raise UsageError(f"{place}: `{name}` is too long for a workbook's cell. Write .csv or .jsonl instead.")
        if is_workbook and self.rows >= MAX_ROWS:
            raise UsageError(f"A workbook holds {MAX_ROWS - 1:,} rows, and there are more. Write .csv or .parquet.")
        if len(self._types) > MOST_COLUMNS:
            raise UsageError(f"{place}: the rows have over {MOST_COLUMNS:,} different columns. Nest the rare ones.")

    def _names(self) -> dict[str, str]:
        """The name in the output of each of the user's columns."""
        taken = set(map(column_key, self.added))
        names = {}
        for name in self._types:
            names[name] = name
            while column_key(names[name]) in taken or (names[name] != name and names[name] in self._types):
                names[name] += " (input)"
        return names

    def write(self, target: Path, rows: Iterable[tuple[Cells, Cells]]) -> None:
        """Each row is the user's cells and ours."""
        names = self._names()
        for name, renamed in names.items():
            if renamed != name:
                console.notice(f"The data has a column `{name}` too. In {self.path} it is `{renamed}`.")
        columns = [*names.values(), *self.added]
        suffix = self.path.suffix.lower()
        merged = (
            {names[name]: cell if suffix == ".xlsx" else _unrounded(cell) for name, cell in cells.items()} | added
            for cells, added in rows
        )
        if suffix == ".xlsx":
            _write_workbook(target, columns, merged)
        elif suffix == ".parquet":
            self._write_parquet(target, names, merged)
        elif suffix in (".csv", ".tsv"):
            self._write_separated(target, columns, merged)
        else:
            with target.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(as_json(_plain(row), "row") + "\n" for row in merged)

    def _write_separated(self, target: Path, columns: Sequence[str], rows: Iterable[Cells]) -> None:
        encoding = "utf-8-sig" if self.with_byte_order_mark else "utf-8"
        with target.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter="," if self.path.suffix.lower() == ".csv" else "\t")
            writer.writerow(map(self._inert, columns))
            writer.writerows([self._inert(_text(row.get(name))) for name in columns] for row in rows)
        if self._quoted:
            console.notice(
                f"{self._quoted:,} cell(s) begin like a formula, so they got a leading apostrophe. "
                "In .xlsx, .jsonl and .parquet they stay as they are."
            )

    def _inert(self, text: str) -> str:
        if not FORMULA.match(text) or NUMBER.fullmatch(text):
            return text
        self._quoted += 1
        return f"'{text}"

    def _write_parquet(self, target: Path, names: dict[str, str], rows: Iterable[Cells]) -> None:
        import pyarrow
        from pyarrow import parquet

        scalars = {(int,): "int64", (float,): "double", (float, int): "double", (bool,): "bool", (bytes,): "binary"}
        kinds = {names[name]: types for name, types in self._types.items()}
        kinds |= {name: {kind} for name, kind in self.added.items()}
        types = {
            name: pyarrow.type_for_alias(scalars.get(tuple(sorted(seen - {type(None)}, key=str)), "string"))
            for name, seen in kinds.items()
        }
        types |= {names[name]: kind for name, kind in self.arrow_types.items() if name in names}
        texts = [name for name, kind in types.items() if kind == pyarrow.string()]
        schema = pyarrow.schema(types)
        remaining = iter(rows)
        with parquet.ParquetWriter(target, schema) as writer:
            while batch := list(itertools.islice(remaining, PARQUET_BATCH_ROWS)):
                for row in batch:
                    row |= {name: _encodable(_text(row[name])) for name in texts if row.get(name) is not None}
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))


def _unrounded(cell: Cell) -> Cell:
    """A workbook's cell as its value, since what Excel shows may be rounded. Leading zeros stay."""
    if not isinstance(cell, TypedCell):
        return cell
    if isinstance(cell.value, datetime) and cell.value.time() == time():
        return str(cell.value.date())
    if cell.startswith("0") and cell.isdigit() and len(cell) > 1 and int(cell) == cell.value:
        return str(cell)
    return cell.value if isinstance(cell.value, int | float) else str(cell.value)


def _kind(cell: Cell) -> type:
    if isinstance(cell, float):
        return float
    return str if type(cell) is int and abs(cell) >= 1 << 63 else type(cell)


def _plain(cell: Cell) -> Cell:
    """Of a kind that JSON has, or that has a usual spelling."""
    if isinstance(cell, dict):
        return {name: _plain(value) for name, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return cell if isinstance(cell, int | float | None) else str(cell)


def _text(cell: Cell) -> str:
    return as_text_or_json(_plain(cell), "cell")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode() if SURROGATE.search(text) else text


def _write_workbook(target: Path, columns: Sequence[str], rows: Iterable[Cells]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"

    def written(cell: Cell) -> object:
        if isinstance(cell, TypedCell):
            typed = WriteOnlyCell(sheet, cell.value)
            typed.number_format = cell.number_format
            return typed
        if isinstance(cell, int | float) and abs(cell) < 1e15:  # Excel keeps 15 digits.
            return float(cell) if isinstance(cell, float) else cell
        text = NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _encodable(_text(cell)))
        if not text:
            return None
        if len(text) > LONGEST_EXCEL_CELL:
            raise UsageError("An answer is too long for a workbook's cell. Write .csv or .jsonl instead.")
        as_text = WriteOnlyCell(sheet, text)
        as_text.data_type = "s"  # Or a leading = would make it a formula.
        return as_text

    sheet.append(list(map(written, columns)))
    for row in rows:
        sheet.append([written(row.get(name)) for name in columns])
    book.save(target)
