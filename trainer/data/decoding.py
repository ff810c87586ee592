"""Open text however it was saved: gzipped or not, UTF-8, -16 or -32, with any line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trainer.errors import UsageError

GZIP = b"\x1f\x8b"
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an old Office document. Save it as CSV UTF-8",
    b"%PDF-": "a PDF. Export its text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
UNDECODED = re.compile("[\x00\ud800-\udfff]")
LARGEST_SMALL_FILE = 1 << 20


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except (PermissionError, IsADirectoryError, FileNotFoundError) as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that aren't UTF-8 come through as surrogates, so that `encoding_problem` can name their row."""
    with open_bytes(path) as file:
        head = file.read(4096)
        file.seek(0)
        for magic, verdict in FOREIGN.items():
            if head.startswith(magic):
                raise UsageError(f"{path} is {verdict}.")
        encoding = _encoding(head)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            yield io.TextIOWrapper(file, encoding=encoding, errors=errors)  # type: ignore[type-var]
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is damaged {encoding.upper()} ({error.reason}). Save it as UTF-8.") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 > min(even, odd) * 2:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def encoding_problem(text: str) -> str | None:
    match = UNDECODED.search(text) if not text.isascii() or "\x00" in text else None
    if not match:
        return None
    if match[0] == "\x00":
        return "it holds NUL bytes, so it is binary or damaged. Save the file as UTF-8 text"
    return f"byte 0x{ord(match[0]) & 0xFF:02X} is not UTF-8 (Windows-1252 or Latin-1?). Save the file as UTF-8"


def read_small_text(path: Path) -> str:
    """A recipe or a template."""
    with open_text(path) as file:
        text = file.read(LARGEST_SMALL_FILE + 1)
    if len(text) > LARGEST_SMALL_FILE:
        raise UsageError(f"{path} is over 1 MB, too large for a recipe or a template. Is it the right file?")
    if problem := encoding_problem(text):
        raise UsageError(f"{path}: {problem}.")
    return text
