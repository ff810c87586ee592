"""The rows that readers yield, and the limits on one row."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy

MAX_ROW_CHARACTERS = 8_000_000  # Characters: about two million tokens.
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"

Cell = Any  # Whatever a user's file holds: a JSON value or, from Arrow, also a date, a decimal or bytes.
Cells = dict[str, Cell]  # A row by column, or an object inside one by key.


class BadRowError(Exception):
    """A row can't be used. The message has the cause and the fix; the caller adds the file and line."""


class ExcludedRowError(BadRowError):
    """The user asked for this row to be left out."""


class DroppedRowError(BadRowError):
    """The row is readable, but teaches nothing. Its argument is the key under which such rows are counted."""


class Row(NamedTuple):
    value: Cell  # Usually `Cells`. A `Passage` in a text file, and a `DroppedRowError` if the reader skips the row.
    number: int
    unit: str = "line"
    problem: str | None = None
    size: int = 1  # Rows of the file. A conversation with a message per row has several.

    def place(self, source: str) -> str:
        return f"{source}, {self.unit} {self.number}"


@dataclass
class ReadOptions:
    encoding: str | None = None
    sheet: str | None = None
    hidden_rows: str | None = None
    first_reader: bool = False  # The run keeps `Legacy.FIRST_READER`.
    is_verbatim: bool = False  # The rows are to be written again: blank ones count, and cells keep their types.
    notes: list[str] = field(default_factory=list)  # Readers add to these. They are kept with the cached tokens.

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        return cls(settings.encoding, settings.sheet, settings.hidden_rows, settings.keeps(Legacy.FIRST_READER))


class Passage(NamedTuple):
    """A chunk of a document. A text file is one document however long it is."""

    text: str
    is_last: bool


class WrittenFloat(float):
    """A JSON number that remembers its spelling: where text is expected, `1.10` stays `1.10`."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


class UnreadableCell(str):
    """A cell whose text is unknown. It breaks its row only if its column is used."""

    problem: str

    def __new__(cls, value: str, problem: str = "") -> "UnreadableCell":  # Pickle and copy pass only the value.
        cell = super().__new__(cls, value)
        cell.problem = problem
        return cell


class TypedCell(str):
    """A workbook's cell that isn't text, as Excel shows it."""

    value: object
    number_format: str

    def __new__(cls, shown: str, value: object = None, number_format: str = "") -> "TypedCell":
        cell = super().__new__(cls, shown)
        cell.value = value
        cell.number_format = number_format
        return cell


@lru_cache(1 << 12)
def column_key(name: str) -> str:
    """One spelling for `conversation_id`, `Conversation ID` and `conversationId`."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)", "_", name.strip())
    return re.sub(r"[\s_-]+", "_", snake_case).lower()


def as_list(value: Cell) -> list[Cell]:
    return value if isinstance(value, list) else [value]


def without(cells: Cells, *names: str) -> Cells:
    return {name: value for name, value in cells.items() if name not in names}


def without_nulls(value: Cell) -> Cell:
    """Drop null fields. Arrow pads each struct with the other rows' keys, and its JSON exports keep them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
