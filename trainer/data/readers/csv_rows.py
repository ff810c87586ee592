"""Stream rows out of CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainer.data.readers import headers
from trainer.data.readers.headers import IsHeader, Table
from trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, ReadOptions, Row
from trainer.errors import UsageError
from trainer.storage.decoding import open_text

DELIMITERS = ",;\t|"
HEAD_CHARACTERS = 1 << 16
SWALLOWED_ROWS = (
    "a quote opens here and closes in line {last}, which makes one row of lines that each look like a row. If the "
    'quotes are part of the text, put each such cell in "quotes" and double the quotes inside. If this is one row, '
    "save the table as .xlsx or JSON Lines"
)
MARKDOWN_RULE = re.compile(r"\s*(?::?-+:?)?\s*")


def read_csv(
    path: Path, default_delimiter: str, is_header: IsHeader, encoding: str | None, options: ReadOptions
) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, encoding) as file:
        head = itertools.islice(io.StringIO(file.read(HEAD_CHARACTERS)), headers.SEARCHED_LINES)
    first_lines = ["" if line.lower().startswith("sep=") else line for line in head]  # Excel's hint is no header.
    header = headers.find(split_lines(first_lines, default_delimiter + DELIMITERS), is_header)
    header_number = header.lines_above + 1
    with open_text(path, encoding) as file:
        lines = itertools.islice(_bounded_lines(file, path), header.lines_above, None)
        header_line = next(lines, "")  # The search may have seen only its start.
        header = header._replace(cells=_split(header_line, header.delimiter))
        names = headers.column_names(header, path, f"line {header_number}", options)
        body = _Body(path, names, header.delimiter, header_line, options)
        yield from body.rows(lines, header_number)


def split_lines(lines: list[str], delimiters: str) -> dict[str, Table]:
    return {delimiter: [_split(line, delimiter) for line in lines] for delimiter in delimiters}


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line


class _Body:
    """Reads the lines below the header, in the style that the header is written in."""

    def __init__(self, path: Path, names: list[str], delimiter: str, header_line: str, options: ReadOptions) -> None:
        self.path = path
        self.names = names
        self.lowered_names = {name.lower() for name in names}
        self.delimiter = delimiter
        self.first_reader = options.first_reader
        self.keeps_blank_rows = options.is_verbatim
        self.is_spaced = 0 < header_line.count(delimiter) == header_line.count(f"{delimiter} ")  # As in "a, b".
        self.is_markdown = delimiter == "|" and header_line.startswith("|") and not self.first_reader

    def rows(self, lines: Iterator[str], header_number: int) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=self.is_spaced)
        blank_lines: list[int] = []
        while True:
            first_line = header_number + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                yield self._broken_row(error, first_line, header_number + reader.line_num)
                continue
            if cells is None:
                return
            if self.is_markdown:
                if all(map(MARKDOWN_RULE.fullmatch, cells)):
                    continue
                cells = [cell.strip() for cell in cells]
            if any(cell.strip() for cell in cells):
                yield from (headers.make_row(self.names, [""] * len(self.names), line) for line in blank_lines)
                blank_lines.clear()
                yield self._row(cells, first_line, header_number + reader.line_num)
            elif self.keeps_blank_rows and (cells or len(self.names) == 1):  # A spreadsheet's blank row has its commas.
                blank_lines.append(first_line)

    def _row(self, cells: list[str], first_line: int, last_line: int) -> Row:
        if not self.first_reader:
            if last_line > first_line and self._swallows_rows(cells):
                return Row(None, first_line, problem=SWALLOWED_ROWS.format(last=last_line))
            if self._repeats_header(cells):
                return Row(None, first_line, problem=headers.REPEATED_HEADER)
        return headers.make_row(self.names, cells, first_line)

    def _broken_row(self, error: csv.Error, first_line: int, last_line: int) -> Row:
        problem = f"a quote is out of place ({error}); {headers.QUOTING_ADVICE}"
        if "field limit" in str(error):
            problem = TOO_LARGE
        if last_line > first_line:  # The open quote consumed later lines, so their rows can't be counted.
            raise UsageError(f"{self.path}, line {first_line}: {problem}.") from None
        return Row(None, first_line, problem=problem)

    def _repeats_header(self, cells: list[str]) -> bool:
        """Whether this is the header of a file that was appended, with its byte-order mark or in another order."""
        first = cells[0][:200].strip('\ufeff" ').lower()
        if first not in self.lowered_names:
            return False
        if len(cells) == 1 and not cells[0].startswith("\ufeff"):
            return False
        return {first, *(cell.strip().lower() for cell in cells[1:])} == self.lowered_names

    def _swallows_rows(self, cells: list[str]) -> bool:
        """Whether each line of a row would be a whole row without the quotes, as when two stray quotes pair up."""
        delimiter = self.delimiter
        lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line.strip()]
        if len(cells) < 2 or len(lines) < 2:
            return False
        if any(line[0][:1].isspace() for line in lines):
            return False
        # In prose, a space follows a comma. Between cells, none does.
        if any(len(line) != len(cells) for line in lines):
            return all(sum(bool(piece[:1].strip()) for piece in line[1:]) == len(cells) - 1 for line in lines)
        if self.is_spaced or delimiter == "\t" or len(lines) > 2:
            return True
        quoted = "\n".join(cell for cell in cells if "\n" in cell)
        return bool(re.search(re.escape(delimiter) + r"\S", quoted))
