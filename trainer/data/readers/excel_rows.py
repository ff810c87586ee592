"""Stream rows out of an Excel workbook. Every cell becomes the text that Excel shows."""

from __future__ import annotations

import io
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from trainer.data.readers import headers
from trainer.data.readers.excel_formats import UnknownFormatError, format_datetime, format_number
from trainer.data.readers.headers import IsHeader
from trainer.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    Cells,
    DroppedRowError,
    ReadOptions,
    Row,
    TypedCell,
    UnreadableCell,
)
from trainer.errors import UsageError, first_line, nearest
from trainer.storage.decoding import open_bytes, refuse_non_text

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_ROWS = 1 << 20  # Excel's own limit.
MAX_COLUMNS = 1000
MAX_UNPACKED_BYTES = 2 << 30
MAX_CELL_BYTES = 4 * MAX_ROW_CHARACTERS
BLOCK_BYTES = 1 << 20
# These follow the computer's region, so no text is the right one. ISO 8601 is the one that can't be misread.
REGIONAL_DATES = re.compile(r"(?i)mm-dd-yy|m/d/yy h:mm|\[\$-(f[48]00|x-sys\w+)\].*|general")
FIRST_READER_FORMATS = re.compile(r"0+(\.0+)?%?")
NOTES_SHEET = re.compile(r"(?i)read.?me|notes?|about|info|legend|cover|change.?log")
ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # How the file spells a control character.
MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')

Merges = dict[int, list[tuple[int, int]]]  # By first row: the column (from 0) and the last row of each merged cell.


class _StoredRow(NamedTuple):
    number: int
    cells: list[Cells]  # The arguments of a `ReadOnlyCell` each.
    is_hidden: bool


class _TextRow(NamedTuple):
    number: int
    texts: list[str]
    problem: str | None
    is_hidden: bool


def read_workbook(path: Path, is_header: IsHeader, options: ReadOptions) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        content = file.read()  # It is compressed, and Excel allows a million rows.
    try:
        _refuse_oversized(content, path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that it skips.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
            sheet = _named_sheet(book, options.sheet, path) if options.sheet else _only_sheet(book, path, options.notes)
            rows = _fill_merged_cells(_text_rows(sheet, path, options), _merges(sheet))
            yield from _rows_below_header(rows, is_header, path, options)
    except UsageError:
        raise
    except Exception as error:  # From zipfile, the XML parser or openpyxl.
        if not content.startswith(b"PK"):
            refuse_non_text(path)
        raise UsageError(f"{path} is not a readable Excel workbook ({first_line(error)}). Save it again.") from None


def sheet_titles(path: Path) -> list[str]:
    """List the visible sheets without loading any. Empty if the file is broken, which reading it will explain."""
    from openpyxl.reader.excel import ExcelReader

    with open_bytes(path) as file:
        content = file.read()
    try:
        _refuse_oversized(content, path)
        reader = ExcelReader(io.BytesIO(content), read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        return [sheet.name for sheet in reader.parser.sheets if sheet.state == "visible"]
    except Exception:
        return []


def count_pictures(path: Path) -> int:
    with open_bytes(path) as file, zipfile.ZipFile(io.BytesIO(file.read())) as archive:
        return sum(name.startswith("xl/media/") for name in archive.namelist())


def is_same_title(first: str, second: str) -> bool:
    return first.strip().lower() == second.strip().lower()


def _refuse_oversized(content: bytes, path: Path) -> None:
    """Check the limits before openpyxl, which holds each text whole, and all shared ones at once."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} unpacks to over the limit of 2 GB. Save it as CSV, or split it.")
        for part in parts:
            if part.file_size <= MAX_CELL_BYTES:
                continue
            with archive.open(part) as xml:
                if _has_oversized_cell(xml):
                    limit = f"{MAX_ROW_CHARACTERS:,} characters"
                    raise UsageError(f"{path} has a cell over the limit of {limit}, in {part.filename}. Split it.")


def _has_oversized_cell(xml: IO[bytes]) -> bool:
    cell_bytes = 0
    while block := xml.read(BLOCK_BYTES):
        ends_cell = b"si>" in block or b"c>" in block
        cell_bytes = 0 if ends_cell else cell_bytes + len(block)
        if cell_bytes > MAX_CELL_BYTES:
            return True
    return False


def _named_sheet(book: Workbook, name: str, path: Path) -> ReadOnlyWorksheet:
    titles = [sheet.title for sheet in book.worksheets]
    for title in titles:
        if is_same_title(title, name):
            return book[title]
    raise UsageError(
        f"{path} has no sheet '{name}'.{nearest(name, titles)} Give --sheet with one of: {', '.join(titles)}."
    )


def _only_sheet(book: Workbook, path: Path, notes: list[str]) -> ReadOnlyWorksheet:
    """The one sheet with rows, apart from hidden ones and those that are named as notes."""
    filled = [sheet for sheet in book.worksheets if any(row.cells for row in _stored_rows(sheet, computed=False))]
    filled = [sheet for sheet in filled if sheet.sheet_state == "visible"] or filled
    if len(filled) <= 1:
        return (filled or book.worksheets)[0]
    tables = [sheet for sheet in filled if not NOTES_SHEET.fullmatch(sheet.title.strip())]
    if len(tables) != 1:
        listing = ", ".join(sheet.title for sheet in filled)
        raise UsageError(f"{path} has rows in several sheets. Give --sheet with one of: {listing}.")
    notes.append(f"{path}: sheet {tables[0].title} is read, and the others are named as notes.")
    return tables[0]


def _rows_below_header(
    rows: Iterator[_TextRow], is_header: IsHeader, path: Path, options: ReadOptions
) -> Iterator[Row]:
    head = list(itertools.islice(rows, headers.SEARCHED_LINES))
    if not head:
        return
    start = head[0].number
    texts_by_number = {row.number: row.texts for row in head}
    table = [texts_by_number.get(start + offset, []) for offset in range(headers.SEARCHED_LINES)]
    header = headers.find({"": table}, is_header)
    header_number = start + header.lines_above
    names = headers.column_names(header, path, f"row {header_number}", options)
    previous = header_number
    for number, texts, problem, is_hidden in itertools.chain(head, rows):
        if number <= header_number:
            continue
        if options.is_verbatim:
            for blank in range(previous + 1, number):
                yield headers.make_row(names, [""] * len(names), blank)._replace(unit="row")
        previous = number
        if is_hidden and options.hidden_rows == "skip":
            yield Row(DroppedRowError("hidden"), number, "row")
            continue
        if is_hidden and not (options.hidden_rows or options.first_reader):
            raise UsageError(
                f"{path}, row {number} is hidden or filtered out. Give --hidden_rows skip to leave such rows out, "
                "or --hidden_rows read to use them."
            )
        if len(texts) > len(names) and not options.is_verbatim:
            problem = problem or "a cell is to the right of the last named column. Name its column"
        padded = texts + [""] * len(names)
        unnamed = [""] * (len(texts) - len(names)) if options.is_verbatim else []
        row = headers.make_row(names + unnamed, padded[: max(len(names), len(texts))], number)
        yield row._replace(unit="row", problem=problem or row.problem)


def _stored_rows(sheet: ReadOnlyWorksheet, computed: bool) -> Iterator[_StoredRow]:
    """With `computed`, a formula's cell has its result. `iter_rows` would also make every absent row and cell."""
    from openpyxl.worksheet._reader import WorkSheetParser

    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=computed)
        for number, cells in parser.parse():
            dimensions = parser.row_dimensions.pop(str(number), {})
            is_hidden = dimensions.get("hidden") in ("1", "true") or float(dimensions.get("ht", 1)) < 1
            yield _StoredRow(number, [cell for cell in cells if computed or cell["value"] is not None], is_hidden)


def _text_rows(sheet: ReadOnlyWorksheet, path: Path, options: ReadOptions) -> Iterator[_TextRow]:
    """Yield the rows that hold anything."""
    from openpyxl.cell.read_only import ReadOnlyCell

    # Formulas and results load separately. It takes both to spot a formula that was never computed.
    computed_rows = _stored_rows(sheet, computed=True)
    for number, cells, is_hidden in _stored_rows(sheet, computed=False):
        if number > MAX_ROWS:
            raise UsageError(f"{path} has a row {number:,}, past Excel's limit of {MAX_ROWS:,}. Save it again.")
        results: dict[int, Cells] = {}
        if any(cell["data_type"] == "f" for cell in cells):
            computed = next(row for row in computed_rows if row.number == number)
            results = {cell["column"]: cell for cell in computed.cells}
        texts: dict[int, str] = {}
        row_problem = None
        for stored in cells:
            cell = ReadOnlyCell(sheet, **results.get(stored["column"], stored))
            texts[cell.column] = _cell_text(cell, sheet.parent, options.first_reader)
            problem = _cell_problem(cell)
            if options.first_reader:
                row_problem = row_problem or problem
            elif problem and options.is_verbatim and isinstance(stored["value"], str):
                texts[cell.column] = UnreadableCell(cell.value or stored["value"], problem)  # A formula, as text.
            elif problem:
                texts[cell.column] = UnreadableCell(cell.value or "#N/A", problem)
            elif options.is_verbatim and type(texts[cell.column]) is str and not isinstance(cell.value, str | None):
                texts[cell.column] = TypedCell(texts[cell.column], _exact_value(cell, sheet.parent), cell.number_format)
        width = max((column for column, text in texts.items() if text.strip()), default=0)
        if width > MAX_COLUMNS:
            raise UsageError(f"{path}, row {number} is over the limit of {MAX_COLUMNS:,} columns. Remove the others.")
        if width or row_problem:
            yield _TextRow(number, [texts.get(column, "") for column in range(1, width + 1)], row_problem, is_hidden)


def _merges(sheet: ReadOnlyWorksheet) -> Merges:
    """Search the XML for them, since openpyxl streams only the cells."""
    from openpyxl.utils import range_boundaries

    references = set()
    overlap = b""
    with sheet._get_source() as source:
        while block := source.read(BLOCK_BYTES):
            references.update(MERGED.findall(overlap + block))
            overlap = block[-100:]
    merges = defaultdict(list)
    for reference in references:
        column, first_row, _, last_row = range_boundaries(reference.decode())
        merges[first_row].append((column - 1, last_row))
    return merges


def _fill_merged_cells(rows: Iterator[_TextRow], merges: Merges) -> Iterator[_TextRow]:
    """Repeat a merged cell's text in each row that it covers."""
    open_merges: dict[int, tuple[str, int]] = {}  # By column: the text and the last row.
    for row in rows:
        texts = row.texts
        open_merges = {column: (text, last) for column, (text, last) in open_merges.items() if last >= row.number}
        for column, (text, _) in open_merges.items():
            texts.extend([""] * (column + 1 - len(texts)))
            texts[column] = text
        for column, last in merges.get(row.number, ()):
            if column < len(texts):
                open_merges[column] = (texts[column], last)
        yield row


def _cell_problem(cell: ReadOnlyCell) -> str | None:
    if cell.data_type == "e":
        return f"cell {cell.coordinate} holds the error {cell.value}. Correct it"
    if cell.value is None and cell.data_type == "n":
        return f"the formula in {cell.coordinate} has no saved result. Save the file in Excel"
    return None


def _exact_value(cell: ReadOnlyCell, book: Workbook) -> object:
    from openpyxl.utils.datetime import from_excel

    if type(cell.value) in (int, float) and cell._style_id in book._date_formats:
        return from_excel(cell.value, book.epoch, timedelta=cell._style_id in book._timedelta_formats)
    return cell.value


def _cell_text(cell: ReadOnlyCell, book: Workbook, first_reader: bool) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower() if first_reader else str(value).upper()
    number_format = cell.number_format
    if first_reader and not FIRST_READER_FORMATS.fullmatch(number_format):
        number_format = "General"
    try:
        if isinstance(value, int | float) and cell._style_id not in book._date_formats:
            return format_number(value, number_format)
        return _datetime_text(cell, book, number_format)
    except (UnknownFormatError, OverflowError, ValueError):
        return UnreadableCell(
            str(value),
            f"cell {cell.coordinate} has the number format {number_format}, and what Excel shows for it isn't known. "
            "Save the sheet as CSV UTF-8, or give the cell another format",
        )


def _datetime_text(cell: ReadOnlyCell, book: Workbook, number_format: str) -> str:
    from openpyxl.utils.datetime import from_excel, to_excel

    days = cell.value if isinstance(cell.value, int | float) else to_excel(cell.value, book.epoch)
    if REGIONAL_DATES.fullmatch(number_format):
        moment = from_excel(days, book.epoch, timedelta=cell._style_id in book._timedelta_formats)
        is_whole_day = isinstance(moment, datetime) and moment.time() == time()
        return str(moment.date() if is_whole_day else moment)
    elapsed = timedelta(seconds=round(days * 86400))
    moment = from_excel(elapsed / timedelta(days=1), book.epoch)
    if isinstance(moment, time):
        moment = datetime.combine(date.min, moment)
    return format_datetime(moment, elapsed, number_format)
