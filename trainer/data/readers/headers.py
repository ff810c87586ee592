"""Find a table's header, below any titles and notes, and pair the cells of a row with it."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer.data.readers.rows import ReadOptions, Row
from trainer.errors import UsageError
from trainer.storage.decoding import encoding_problem

SEARCHED_LINES = 20
COLUMN_NAME = re.compile(r"\s*(?:[^\W\d][\w.-]*)?\s*")
TITLE = re.compile(r"\d{4}|:")  # As in "Exported: 2024".
QUOTING_ADVICE = (
    'put a cell that holds the separator, a quote or a line break in "quotes", and double the quotes inside'
)
REPEATED_HEADER = "the header is repeated here. Remove it, or give joined files to --data one by one"

IsHeader = Callable[[list[str]], bool]  # Whether columns of these names make a dataset format.
Table = list[list[str]]  # The cells of each line.


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    cells: list[str]


def find(tables: dict[str, Table], is_header: IsHeader) -> Header:
    """Take the first line with known columns, else the first with several, else the first with any.

    `tables` has the file's first lines, split by each possible delimiter. The one that gives the most cells wins.
    """
    candidates = [
        Header(lines_above, delimiter, cells)
        for delimiter, table in tables.items()
        for lines_above, cells in enumerate(table)
        if count_filled(cells)
    ]
    if not candidates:
        return Header(0, next(iter(tables)), [])
    known = [
        line
        for line in candidates
        if is_header(line.cells) and not any(_is_data_row(line, table, is_header) for table in tables.values())
    ]
    wide = [line for line in candidates if count_filled(line.cells) > 1]
    return min(known or wide or candidates[:1], key=lambda line: (line.lines_above, -len(line.cells)))


def _is_data_row(line: Header, table: Table, is_header: IsHeader) -> bool:
    """Whether a line with a cell such as `text` is no header, but a row of a table that began above it."""
    width = count_filled(line.cells)

    def is_as_wide(cells: list[str]) -> bool:
        return len(cells) >= len(line.cells) and count_filled(cells) >= min(2, width)

    earlier = table[: line.lines_above]
    above = list(itertools.takewhile(is_as_wide, reversed(earlier)))  # The nearest comes first.
    one_name_suffices = any(is_header([cell]) for cell in line.cells)
    if len(above) > 1 and width > 1:
        return True
    if above and are_column_names(above[-1]):
        return True
    if not one_name_suffices:  # Two known names in one line are seldom an accident.
        return False
    if len(above) > 1:
        return True
    if above and width > 1 and not TITLE.search("".join(above[0])):
        return True
    return any(is_as_wide(cells) and are_column_names(cells) and count_filled(cells) > 1 for cells in earlier)


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def are_column_names(cells: list[str]) -> bool:
    return all(map(COLUMN_NAME.fullmatch, cells))


def column_names(header: Header, path: Path, position: str, options: ReadOptions) -> list[str]:
    """Check the header's names, and note any lines that it skips. `position` is such as "line 3"."""
    names = [cell.strip() for cell in header.cells]
    if problem := encoding_problem(" ".join(names)):
        raise UsageError(f"{path}, {position}: {problem}.")
    lowered = [name.lower() for name in names if name]
    if len(set(lowered)) < len(lowered):
        raise UsageError(f"{path}, {position}: a column name appears twice. Rename one.")
    if header.lines_above:
        options.notes.append(f"{path}: {position} is taken for the header, and what is above it is left out.")
    if options.is_verbatim:  # Such a column keeps its place even where it is blank.
        named = max((number for number, name in enumerate(names, 1) if name), default=0)
        names[:named] = [name or f"column {number}" for number, name in enumerate(names[:named], 1)]
    return names


def make_row(names: list[str], cells: list[str], number: int) -> Row:
    """A filled cell under a blank name gets the column name `column N`."""
    problem = encoding_problem(" ".join(cells))
    if cells == ["```"] and len(names) > 1:
        problem = "this is the end of a Markdown fence. Remove the fence"
    elif any(cells[len(names) :]) or any(names[len(cells) :]):
        missing = "add the missing separators, or " if len(cells) < len(names) else ""
        problem = f"the row has {len(cells)} cells and the header {len(names)}; {missing}{QUOTING_ADVICE}"
    elif len(cells) > 1 and [cell.strip() for cell in cells] == names:
        problem = REPEATED_HEADER
    row = dict(zip(names, cells, strict=False))
    if "" in row or len(cells) > len(names):
        row.pop("", None)
        for column, (name, cell) in enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1):
            if not name and cell.strip():
                row[f"column {column}"] = cell
    return Row(row, number, problem=problem)
