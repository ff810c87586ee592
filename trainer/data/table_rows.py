"""Stream rows out of CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from trainer.data.decoding import encoding_problem, open_text
from trainer.data.rows import LARGEST_ROW, TOO_LARGE, Row
from trainer.errors import UsageError

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # Rows: titles and notes may stand above it.
QUOTING = 'put a cell that holds the separator, a quote or a line break in "quotes", and double the quotes inside'


def read_table(path: Path, usual_delimiter: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_ROW)
    with open_text(path) as file:
        delimiter, skipped = _find_header(file.read(1 << 16), usual_delimiter, is_header)
    with open_text(path) as file:
        lines = itertools.islice(_bounded_lines(file, path), skipped, None)
        first = next(lines, "")
        spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # Typed as "a, b", and so are the rows.
        header = [name.strip() for name in next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])]
        named = [name.lower() for name in header if name]
        if problem := encoding_problem("".join(header)):
            raise UsageError(f"{path}, line {skipped + 1}: {problem}.")
        if len(set(named)) < len(named):
            raise UsageError(f"{path}, line {skipped + 1}: a column name appears twice. Rename one.")
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        while True:
            number = skipped + 2 + reader.line_num
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cause = TOO_LARGE if "field limit" in str(error) else f"a quote is out of place ({error}); {QUOTING}"
                if skipped + 1 + reader.line_num > number:  # It swallowed later lines, which could not be counted.
                    raise UsageError(f"{path}, line {number}: {cause}.") from None
                yield Row(None, number, problem=cause)
                continue
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield _row(header, cells, number)


def _row(header: list[str], cells: list[str], number: int) -> Row:
    problem = encoding_problem("".join(cells))
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        problem = f"the row has {len(cells)} cells and the header {len(header)}; {QUOTING}"
    elif len(cells) > 1 and [cell.strip() for cell in cells] == header:
        problem = "the header is repeated here. Remove it"
    return Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, number, problem=problem)


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise UsageError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line


def _find_header(head: str, usual: str, is_header: Callable[[list[str]], bool]) -> tuple[str, int]:
    """The delimiter, and the lines above the first that names known columns (else above the widest)."""
    splits = [
        (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), delimiter, skipped)
        for skipped, line in enumerate(itertools.islice(io.StringIO(head), HEADER_WITHIN))
        for delimiter in (usual, *DELIMITERS)
        if line.strip() and not line.lower().startswith("sep=")
    ]
    known = [split for split in splits if is_header(split[0])]
    known = [split for split in known if split[2] == known[0][2]]
    wide = [split for split in splits if sum(map(bool, split[0])) > 1]
    fallback = [split for split in wide if split[2] == wide[0][2]] or splits[:1]
    _, delimiter, skipped = max(known or fallback, key=lambda split: len(split[0]), default=([], usual, 0))
    return delimiter, skipped
