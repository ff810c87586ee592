"""Find the image that a cell or a content part names. A row can reach no file outside the data's folder."""

import base64
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from trainer.data.images.image import Image
from trainer.data.readers.rows import BadRowError, Cell
from trainer.errors import UsageError
from trainer.storage import paths

MAX_BYTES = 256 << 20
MOST_SUBFOLDERS = 50
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "source", "data", "base64", "path")
DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
BASE64_START = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/]{24}")  # Of JPEG, PNG, GIF and WebP.
WEB_ADDRESS = re.compile(r"(https?|ftp)://", re.IGNORECASE)


class Folders(NamedTuple):
    """Where a source's images are."""

    base: Path  # Paths are relative to it.
    root: Path | None  # They must stay inside it. None if we listed the files ourselves.


def source_in(part: Cell) -> Cell:
    """The path, URL or bytes in a cell or a content part, however it is nested. None if it has none."""
    if not isinstance(part, dict):
        return part or None
    return next((source for key in SOURCE_KEYS if (source := source_in(part.get(key)))), None)


def fetch(path: Path) -> None:
    """If it stands for an object in a bucket, bring all such files of its folder: that takes only one listing."""
    if paths.is_in_bucket(str(path)):
        with suppress(UsageError):  # There is none, which makes a broken row.
            paths.fetched(str(path.parent / f"*{path.suffix}"))


def read_file(path: Path) -> Image:
    try:
        if not path.is_file():
            raise BadRowError(f"there is no image {path}. Correct the path, or name its folder in --image_folder")
        if path.stat().st_size > MAX_BYTES:
            raise BadRowError(f"the image {path} has over {MAX_BYTES >> 20} MB. Scale it down")
        return Image.of(path.read_bytes(), path)
    except OSError as error:
        raise BadRowError(f"the image {str(path)[:300]} can't be read: {error.strerror}") from None


class Locator:
    def __init__(
        self, folders: Folders, image_folder: str | None, on_file: Callable[[Path], None] = lambda _: None
    ) -> None:
        """`on_file` learns of each path that is looked at, before it is read, and even if there is no such file."""
        self._folders = [folders]
        if image_folder:
            folder = paths.find_input(image_folder)
            if not (folder and folder.is_dir()):
                raise UsageError(f"--image_folder {image_folder} is not a folder.")
            self._folders.append(Folders(folder, folder))
        self._roots = [root.resolve() for _, root in self._folders if root]
        self._on_file = on_file
        self._file = lru_cache(1024)(self._find_file)

    def image(self, source: Cell) -> Image:
        if isinstance(source, bytes):
            return Image.of(source)
        if not isinstance(source, str):
            raise BadRowError(f"{str(source)[:40]} is no image. Give a file's path, a data: URL or bytes")
        text = source.strip()
        url = DATA_URL.match(text)
        if not (url or BASE64_START.match(text)):
            return self._file(text)
        try:
            return Image.of(base64.b64decode(text[url.end() if url else 0 :]))
        except ValueError:
            raise BadRowError("an image's base64 is cut short or damaged. Encode it again") from None

    def has_file(self, name: str) -> bool:
        """Also one folder further down, where a table's images often are."""
        return any(os.path.isfile(folder / name.strip()) for folder in self._nearby)  # noqa: PTH113 (it never raises)

    @cached_property
    def _nearby(self) -> list[Path]:
        bases = [base for base, _ in self._folders]
        return bases + [folder for base in bases for folder in sorted(base.glob("*/"))[:MOST_SUBFOLDERS]]

    def _find_file(self, name: str) -> Image:
        if WEB_ADDRESS.match(name):
            raise BadRowError("its image is a web address, and those are not fetched. Download it, and give its path")
        if "\0" in name or "\n" in name or len(name) > 4000:
            raise BadRowError(f"{name[:40]!r} is no image. Give a file's path, a data: URL or bytes")
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else paths.local_copy(name)
        if self._folders[0].root is None:
            candidates = [self._folders[0].base.absolute() / name]
        else:
            candidates = self._allowed(name.replace("\\", "/"))
        for path in candidates:
            fetch(path)
            self._on_file(path)
            if os.path.exists(path):  # noqa: PTH110
                return read_file(path)
        return read_file(candidates[0])

    def _allowed(self, name: str) -> list[Path]:
        """Links are followed first, so that none leads out."""
        candidates = [Path(os.path.realpath(base / name)) for base, _ in self._folders]
        allowed = [path for path in candidates if any(map(path.is_relative_to, self._roots))]
        if not allowed:
            raise BadRowError(
                f"its image {name} is outside the data's folder. To allow that, give --image_folder with a folder "
                "that holds the images"
            )
        return allowed
