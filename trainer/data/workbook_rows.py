"""Stream rows out of an Excel workbook. Every cell becomes the text that it stands for."""

import io
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from trainer.data.rows import ReadOptions, Row
from trainer.data.table_rows import HEADER_WITHIN, IsHeader, check_header, locate_header, table_row
from trainer.decoding import open_bytes, refuse_foreign
from trainer.errors import UsageError, first_line, nearest

DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")  # 00000, 0.00 or 0%.
ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # How the file spells a control character.
MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')

Cells = tuple[list[str], list[str]]  # A row's texts, and what is wrong with them.


def read_workbook(path: Path, is_header: IsHeader, options: ReadOptions) -> Iterator[Row]:
    with open_bytes(path) as file:
        content = file.read()  # It is compressed, and Excel allows a million rows.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that it skips.
            sheet = _choose_sheet(_load(content, data_only=False), options.sheet, path)
            yield from _rows(_filled_down(_cells(sheet, content), _merged(sheet)), is_header, path, options.notes)
    except UsageError:
        raise
    except Exception as error:  # From zipfile, the XML parser or openpyxl.
        if not content.startswith(b"PK"):
            refuse_foreign(path)
        raise UsageError(f"{path} is not a readable Excel workbook ({first_line(error)}). Save it again.") from None


def _load(content: bytes, data_only: bool) -> Any:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    return book


def _choose_sheet(book: Any, name: str | None, path: Path) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if name:
        if found := next((title for title in titles if title.strip().lower() == name.strip().lower()), None):
            return book[found]
        raise UsageError(
            f"{path} has no sheet '{name}'.{nearest(name, titles)} Give --sheet with one of: {', '.join(titles)}."
        )
    filled = [
        sheet
        for sheet in book.worksheets
        if any(value is not None for row in sheet.iter_rows(values_only=True) for value in row)
    ]
    filled = [sheet for sheet in filled if sheet.sheet_state == "visible"] or filled
    if len(filled) > 1:
        listing = ", ".join(sheet.title for sheet in filled)
        raise UsageError(f"{path} has rows in several sheets. Give --sheet with one of: {listing}.")
    return (filled or book.worksheets)[0]


def _rows(lines: Iterator[Cells], is_header: IsHeader, path: Path, notes: list[str]) -> Iterator[Row]:
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if not head:
        return
    _, skipped = locate_header({"": [texts for texts, _ in head]}, is_header)
    header = [name.strip() for name in head[skipped][0]]
    check_header(header, f"{path}, row {skipped + 1}")
    if any(text.strip() for texts, _ in head[:skipped] for text in texts):
        notes.append(f"{path}: row {skipped + 1} is taken for the header, and what is above it is left out.")
    for number, (texts, problems) in enumerate(itertools.chain(head[skipped + 1 :], lines), skipped + 2):
        if not problems and not any(text.strip() for text in texts):
            continue
        row = table_row(header, (texts + [""] * len(header))[: len(header)], number)._replace(unit="row")
        if any(text.strip() for text in texts[len(header) :]):
            row = row._replace(problem="a cell is to the right of the last named column. Name its column")
        yield row._replace(problem=next(iter(problems), row.problem))


def _cells(sheet: Any, content: bytes) -> Iterator[Cells]:
    """Yield each row's texts and errors.

    Formulas and results load separately; both are needed to spot a formula that was never computed.
    """

    def computed_rows() -> Iterator[tuple[int, Any]]:
        yield from enumerate(_load(content, data_only=True)[sheet.title].iter_rows())

    results = computed_rows()
    for number, written in enumerate(sheet.iter_rows()):
        cells, problems = written, []
        if any(cell.data_type == "f" for cell in written):
            cells = next(row for at, row in results if at == number)
        for source, cell in zip(written, cells, strict=True):
            if cell.data_type == "e":
                problems.append(f"cell {cell.coordinate} holds the error {cell.value}. Correct it")
            elif source.data_type == "f" and cell.value is None and cell.data_type == "n":
                problems.append(f"the formula in {source.coordinate} has no saved result. Save the file in Excel")
        yield list(map(_text, cells)), problems


def _merged(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """For each row where cells are merged downwards, their column and last row. openpyxl streams only the cells."""
    from openpyxl.utils import range_boundaries

    references, tail, found = set(), b"", defaultdict(list)
    with sheet._get_source() as source:
        while chunk := source.read(1 << 20):
            references.update(MERGED.findall(tail + chunk))
            tail = chunk[-100:]
    for column, first, _, last in (range_boundaries(reference.decode()) for reference in references):
        found[first].append((column - 1, last))
    return found


def _filled_down(lines: Iterator[Cells], merged: dict[int, list[tuple[int, int]]]) -> Iterator[Cells]:
    """Repeat a merged cell's text in each row that it covers, unless that row is otherwise empty."""
    spanning: dict[int, tuple[str, int]] = {}
    for number, (texts, problems) in enumerate(lines, 1):
        spanning = {column: span for column, span in spanning.items() if span[1] >= number}
        for column, (text, _) in spanning.items() if any(texts) else ():
            texts.extend([""] * (column + 1 - len(texts)))
            texts[column] = text
        spanning |= {column: (texts[column], last) for column, last in merged.get(number, ()) if column < len(texts)}
        yield texts, problems


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return _number(value, cell.number_format) if isinstance(value, int | float) else str(value)


def _number(value: float, number_format: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows 15 digits.
    if not (digits := DIGITS_FORMAT.fullmatch(number_format)):
        return f"{number:f}"
    whole, decimals, percent = digits.groups("")
    step = Decimal(1).scaleb(-len(decimals))
    rounded = number.scaleb(2 * len(percent)).quantize(step, ROUND_HALF_UP, Context(prec=400))
    return f"{rounded:0{len(number_format) - len(percent) + (rounded < 0) if len(whole) > 1 else 1}f}{percent}"
