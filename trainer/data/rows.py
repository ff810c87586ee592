"""What a reader hands on, and the limits on one row."""

from typing import Any, NamedTuple

LARGEST_ROW = 8_000_000  # Characters: about two million tokens.
DEEPEST_ROW = 64
TOO_LARGE = f"the row is over the limit of {LARGEST_ROW:,} characters. Split it"
TOO_DEEP = f"the row is nested over the limit of {DEEPEST_ROW} levels. Flatten it"


class BadRowError(Exception):
    """The cause and the mend. Whoever catches it adds the place."""


class Row(NamedTuple):
    value: Any
    number: int
    unit: str = "line"
    problem: str | None = None


class Passage(NamedTuple):
    """A stretch of a text file, which is one document however long it is."""

    text: str
    is_last: bool


class WrittenFloat(float):
    """A JSON number that remembers its spelling: where text is expected, `1.10` stays `1.10`."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


def too_deep(value: Any, room: int = DEEPEST_ROW) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return room == 0 or any(too_deep(child, room - 1) for child in children if isinstance(child, dict | list))
