"""Find images by their id: those of a token cache entry on disk, and a few in memory."""

import json
import mmap
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from trainer.data.images import locating
from trainer.data.images.image import MARK, Image, id_in
from trainer.data.readers.rows import BadRowError

INDEX_FILE = "images.index"
SOURCES_FILE = "images.bin"  # Each image's content, or its path.
WATCHED_FILE = "images.watched"  # A line for each path that the rows name.
FILES = (INDEX_FILE, SOURCES_FILE, WATCHED_FILE)
INDEX = np.dtype([("id", "<i8"), ("offset", "<i8"), ("length", "<i4"), ("is_path", "<i4")])


class TableWriter(ExitStack):
    """Data without images gets no file."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._watched: set[int] = set()
        self.numbers: dict[int, int] = {}  # By id: the image's place in the table.

    def add(self, images: Iterable[Image]) -> None:
        for image in images:
            if image.id not in self.numbers:
                self._append(image)

    def _append(self, image: Image) -> None:
        self.numbers[image.id] = len(self.numbers)
        content = os.fsencode(image.source) if isinstance(image.source, Path) else image.source
        sources = self._file(SOURCES_FILE)
        entry = (image.id, sources.tell(), len(content), isinstance(image.source, Path))
        self._file(INDEX_FILE).write(np.array(entry, dtype=INDEX).tobytes())
        sources.write(content)

    def watch(self, path: Path) -> None:
        """The entry holds only while this file stays as it is, or stays missing."""
        key = xxhash.xxh3_64_intdigest(os.fsencode(path))
        if key not in self._watched:
            self._watched.add(key)
            self._file(WATCHED_FILE).write(json.dumps([str(path), _status(path), _id_at(path)]).encode() + b"\n")

    def _file(self, name: str) -> BinaryIO:
        if name not in self._files:
            self._files[name] = self.enter_context((self._folder / name).open("wb"))
        return self._files[name]


def _status(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _id_at(path: Path) -> int | None:
    with suppress(BadRowError):
        return locating.read_file(path).id
    return None


def changes(folder: Path) -> str | None:
    """A fingerprint of how the image files differ from when this entry was made. None if they don't."""
    changed = []
    with suppress(FileNotFoundError), (folder / WATCHED_FILE).open("rb") as lines:
        for name, status, image_id in map(json.loads, lines):
            path = Path(name)
            locating.fetch(path)
            if _status(path) != status and (now := _id_at(path)) != image_id:
                changed.append((name, now))
    return xxhash.xxh3_128_hexdigest(json.dumps(changed).encode()) if changed else None


class ImageTable:
    def __init__(self, folder: Path) -> None:
        self._index = np.empty(0, INDEX)
        if (folder / INDEX_FILE).exists():
            self._index = np.fromfile(folder / INDEX_FILE, INDEX)
            with (folder / SOURCES_FILE).open("rb") as file:
                self._sources = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.ids = self._index["id"].copy()
        self._order = self.ids.argsort()

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, image_id: int) -> Image | None:
        place = np.searchsorted(self.ids, image_id, sorter=self._order)
        if place == len(self) or self.ids[self._order[place]] != image_id:
            return None
        _, offset, length, is_path = self._index[self._order[place]].tolist()
        content = self._sources[offset : offset + length]
        self._sources.madvise(mmap.MADV_DONTNEED)  # Or the pages of all images would count as this process's memory.
        return Image(image_id, Path(os.fsdecode(content)) if is_path else content)

    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.ids.tobytes())


class ImageLibrary:
    def __init__(self) -> None:
        self.tables: dict[Path, ImageTable] = {}  # By the entry's folder.
        self.loose: dict[int, Image] = {}  # Those of a chat, or of the rows that are being answered.

    def __bool__(self) -> bool:
        return bool(self.tables or self.loose)

    def marked_in(self, text: str) -> list[Image]:
        return [self[id_in(mark)] for mark in MARK.finditer(text)]

    def __getitem__(self, image_id: int) -> Image:
        if image_id in self.loose:
            return self.loose[image_id]
        for table in reversed(self.tables.values()):
            if image := table.find(image_id):
                return image
        raise KeyError(image_id)
