"""Open a file however it was saved: compressed or not, in Unicode or Windows-1252, with any line ends."""

import codecs
import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trainer import console
from trainer.errors import UsageError, first_line

# With more candidates, charset_normalizer mistakes French cp1252 for cp1250.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
MAX_CHAOS = 0.2  # charset_normalizer's default limit on its "chaos" score, which rates how garbled a text is.
SAMPLE = 1 << 16
WHOLE_CHARACTERS = re.compile(rb"(?s)(?:.{4})*(?=[\0-\x7f]{2})|.*")  # Ends on a boundary in each of the encodings.
MISREAD = re.compile("\0|Ã[\xa0-\xbf]|â€|ï»¿")  # What UTF-16 and UTF-8 look like in another encoding.
FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or name it .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office document. Save it as .xlsx without a password, or as CSV",
    b"%PDF-": "a PDF. Export its text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
UNDECODED = re.compile("[\x00\ud800-\udfff]")
ENCODING_ADVICE = (
    "Name the file's encoding with --encoding (such as cp1252, cp1251, gbk or shift_jis), or save it as UTF-8"
)
LARGEST_SMALL_FILE = 1 << 20


class _Decompressed(io.RawIOBase):
    """Wraps a decompressor to turn its errors, which share no base class, into one UsageError."""

    def __init__(self, stream: Any, path: Path) -> None:
        self.stream, self.path = stream, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self.stream.readinto(buffer)
        except Exception as error:
            raise UsageError(
                f"{self.path} is a damaged or unfinished gzip, bzip2, xz or zstd file ({first_line(error)}). "
                "Copy it again."
            ) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    from xopen import xopen

    try:
        # Pass a descriptor, so that xopen goes by content: a browser may unpack a file and keep its name.
        with path.open("rb") as named, os.fdopen(named.fileno(), "rb", closefd=False) as file:
            stream = xopen(file, "rb", threads=0)
            yield file if stream is file else io.BufferedReader(_Decompressed(stream, path), SAMPLE)
    except (PermissionError, IsADirectoryError, FileNotFoundError) as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path and its permissions.") from None


def refuse_foreign(path: Path) -> None:
    """Raise UsageError if the file starts like a known non-text format, such as zip or PDF."""
    with open_bytes(path) as file:
        head = file.read(32)
    for magic, kind in FOREIGN.items():
        if head.startswith(magic):
            raise UsageError(f"{path} is {kind}.")


def find_encoding(path: Path) -> tuple[str, str | None]:
    """Detect the encoding from the first non-ASCII block. Also return a note for the user if it is a guess."""
    from charset_normalizer import from_bytes

    with open_bytes(path) as file:
        sample = file.read(SAMPLE)
        while sample.isascii() and b"\0" not in sample and (more := file.read(SAMPLE)):
            sample = more
    if len(sample) == SAMPLE:
        sample = WHOLE_CHARACTERS.match(sample)[0]  # type: ignore[index]
    # Disable the threshold, or it would discard unusual but valid UTF-8 such as "é→".
    readings = from_bytes(sample, steps=16, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False)
    for reading in sorted(readings, key=lambda reading: (not reading.bom, reading.encoding != "utf_8")):
        if reading.bom or (reading.encoding == "utf_8" and "\0" not in str(reading)):
            return reading.encoding, None
        if reading.chaos < MAX_CHAOS and not MISREAD.search(str(reading)):
            return reading.encoding, _guess_note(path, reading.encoding, str(reading))
    return "utf_8", None  # `encoding_problem` will report the first row that isn't UTF-8.


def _guess_note(path: Path, encoding: str, text: str) -> str:
    name = "Windows-1252 (cp1252)" if encoding == "cp1252" else encoding.upper().replace("_", "-")
    unusual = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)
    example = f", as in '{unusual[0]}'" if unusual else ""
    return f"{path} is read as {name}{example}. If that is wrong, give --encoding."


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file as text. Undecodable bytes become surrogates, so that `encoding_problem` can find their row."""
    refuse_foreign(path)
    name = codecs.lookup(encoding or find_encoding(path)[0]).name
    errors = "strict" if name.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if name == "utf-8" else name, errors)  # type: ignore[type-var]
        except UnicodeError as error:
            raise UsageError(f"{path} is not valid {name.upper()} ({first_line(error)}). {ENCODING_ADVICE}.") from None


def encoding_problem(text: str) -> str | None:
    match = UNDECODED.search(text) if not text.isascii() or "\x00" in text else None
    if not match:
        return None
    if match[0] == "\x00":
        return "it holds NUL bytes, so it is binary or damaged. Save the file as UTF-8 text, or give --encoding"
    return f"byte 0x{ord(match[0]) & 0xFF:02X} doesn't fit the encoding that the file is read in. {ENCODING_ADVICE}"


def read_small_text(path: Path) -> str:
    """Read a recipe or a template, of at most 1 MB."""
    encoding, guess = find_encoding(path)
    with open_text(path, encoding) as file:
        text = file.read(LARGEST_SMALL_FILE + 1)
    if len(text) > LARGEST_SMALL_FILE:
        raise UsageError(f"{path} is over 1 MB, too large for a recipe or a template. Is it the right file?")
    if encoding_problem(text):  # --encoding is for data alone.
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if guess:
        console.notice(guess.replace("give --encoding", "save it as UTF-8"))
    return text
