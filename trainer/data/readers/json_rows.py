"""Stream rows out of JSON Lines, a JSON array or a run of objects, whatever the file is called."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRowError, Cell, Cells, Row, WrittenFloat
from trainer.errors import UsageError
from trainer.storage.decoding import encoding_problem, open_text

CHUNK = 1 << 20  # Characters.
MAX_DEPTH = 64
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels. Flatten it"
SPACE = re.compile(r"[\s\ufeff]+")
WRAPPER = re.compile(r'\{\s*"(?:data|rows|train|examples|items|records)"\s*:\s*(?=\[)')
# By the character at which parsing failed.
SYNTAX_HINTS = {
    "'": "use double quotes",
    "“": "use straight quotes",
    "/": "remove comments",
    "#": "remove comments",
    "`": "remove the Markdown fence",
    "": "it is cut short",
}


class _RepeatedKeyError(Exception):
    """`json` alone would keep the second value and lose the first."""


def _parse_object(pairs: list[tuple[str, Cell]]) -> Cells:
    value = dict(pairs)
    if len(value) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKeyError(f"the key {key!r} appears twice in one object. Keep one")
    return value


def _parse_int(written: str) -> int | float:
    return WrittenFloat(written) if written == "-0" or len(written) > 1000 else int(written)


DECODER = json.JSONDecoder(
    parse_float=WrittenFloat,
    parse_int=_parse_int,
    parse_constant=lambda word: None if word == "NaN" else word,  # pandas writes NaN for an empty cell.
    object_pairs_hook=_parse_object,
    strict=False,
)
LENIENT_DECODER = json.JSONDecoder(parse_int=_parse_int, strict=False)  # Finds the end of a row with a repeated key.


def parse(text: str) -> Cell:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRowError(encoding_problem(text) or _syntax_problem(error)) from None
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except _RepeatedKeyError as error:
        raise BadRowError(str(error)) from None
    if problem := _value_problem(value, text):
        raise BadRowError(problem)
    return value


def _syntax_problem(error: json.JSONDecodeError) -> str:
    character = error.doc[error.pos : error.pos + 1]
    hint = SYNTAX_HINTS.get(character, "look for a missing quote or bracket, or a stray comma")
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); {hint}"


def _value_problem(value: object, text: str) -> str | None:
    if len(text) > MAX_ROW_CHARACTERS:
        return TOO_LARGE
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_deeper_than(value, MAX_DEPTH):
        return TOO_DEEP
    return encoding_problem(text)


def _is_deeper_than(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children if isinstance(child, dict | list))


def read_json(path: Path, is_named_jsonl: bool, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        has_row_per_line = _has_row_per_line(file.read(CHUNK), is_named_jsonl)
    with open_text(path, encoding) as file:
        yield from _read_lines(file) if has_row_per_line else _Stream(file, path).rows()


def _has_row_per_line(head: str, is_named_jsonl: bool) -> bool:
    lines = [line for line in head.split("\n", 50)[:50] if line.strip("\ufeff \t")]
    if not lines:
        return True
    first = lines[0].strip("\ufeff \t")
    second = lines[1] if len(lines) > 1 else ""
    if first.startswith("[") or WRAPPER.match(first):
        return first.endswith("]") and second.startswith("[")
    is_pretty_printed = first == "{" or (second.startswith((" ", "\t", '"')) and not first.endswith("}"))
    if is_pretty_printed:
        return False
    return is_named_jsonl or (bool(second) and not first.endswith(","))


def _read_lines(file: TextIO) -> Iterator[Row]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS + 1:
            yield Row(None, number, problem=TOO_LARGE)
            while line and not line.endswith("\n"):
                line = file.readline(CHUNK)
        elif text := line.strip().strip("\ufeff\x1a"):  # Concatenated files keep their BOMs and EOF marks.
            try:
                row = Row(parse(text.removesuffix(",")), number)
            except BadRowError as error:
                row = Row(None, number, problem=str(error))
            yield row


class _Stream:
    """Reads one JSON value at a time from a sliding window. A syntax error is fatal: the next row can't be found."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.window = ""
        self.position = 0  # In the window.
        self.line = 1

    def rows(self) -> Iterator[Row]:
        while character := self._peek():
            if character == "[":
                yield from self._array()
            elif wrapper := WRAPPER.match(self.window, self.position):
                self._move_to(wrapper.end())
                yield from self._array()
                self._expect("}", "the list of rows has other keys beside it; keep only the list")
            else:
                yield self._value()
                if self._peek() == ",":
                    self._move_to(self.position + 1)

    def _array(self) -> Iterator[Row]:
        self._move_to(self.position + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() != "]":
                self._expect(",", "not valid JSON: a comma or a closing ] is missing, or the file is cut short")
        self._move_to(self.position + 1)

    def _value(self) -> Row:
        try:
            value, end = self._decode(DECODER)
            problem = _value_problem(value, self.window[self.position : end])
        except _RepeatedKeyError as error:
            value, end = self._decode(LENIENT_DECODER)
            problem = str(error)
        row = Row(value, self.line, problem=problem)
        self._move_to(end)
        return row

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Cell, int]:
        """Return the next value and where it ends. The window grows until it holds all of it."""
        while True:
            try:
                return decoder.raw_decode(self.window, self.position)
            except RecursionError:
                raise self._fatal(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self.window) - 16
                if ran_out and len(self.window) - self.position > MAX_ROW_CHARACTERS:
                    raise self._fatal(TOO_LARGE) from None
                if ran_out and self._refill():
                    continue
                problem = encoding_problem(self.window[error.pos : error.pos + 2]) or _syntax_problem(error)
                self._move_to(error.pos)
                raise self._fatal(problem) from None

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            if space := SPACE.match(self.window, self.position):
                self._move_to(space.end())
            if self.position < len(self.window) or not self._refill():
                return self.window[self.position : self.position + 1]

    def _expect(self, character: str, problem: str) -> None:
        if self._peek() != character:
            raise self._fatal(problem)
        self._move_to(self.position + 1)

    def _move_to(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _refill(self) -> bool:
        chunk = self.file.read(CHUNK)
        if chunk:
            self.window = self.window[self.position :] + chunk
            self.position = 0
        return bool(chunk)

    def _fatal(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line}: {problem}.")
