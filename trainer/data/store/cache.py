"""The token cache: one entry per content of data, tokenizer and settings."""

import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from filelock import FileLock

from trainer.data.images import library
from trainer.data.store import kinds, originals
from trainer.data.store.examples import FILES, Examples
from trainer.errors import CommandError
from trainer.runtime import console
from trainer.storage import decoding, files
from trainer.storage.guard import FileGuard

META = "meta.json"

Metadata = dict[str, Any]  # Whatever JSON the builder returns.


def code_version() -> str:
    """Checksum the data code, so that any change to it invalidates old entries."""
    return files.checksum(*sorted(Path(__file__).parents[1].rglob("*.py")), Path(decoding.__file__))


def _data_files(folder: Path) -> list[Path]:
    optional = (folder / name for name in (originals.FILE, kinds.LABELS, *library.FILES))
    return [*(folder / name for name in FILES), *filter(Path.exists, optional)]


class CacheEntry:
    """An open cache entry. Its files are memory-mapped, so a write to them would change the training data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with ExitStack() as opened:
            self._guard = FileGuard(opened.enter_context(_open_unbuffered(path)) for path in _data_files(folder))
            stored = files.read_json(folder / META)
            self.meta: Metadata = stored["meta"]
            self._checksum = stored["checksum"]
            if not self._matches_checksum():
                raise ValueError("wrong checksum")
            self.images = library.ImageTable(folder)
            self.examples = Examples.open(folder, self.images.ids)
            weakref.finalize(self, opened.pop_all().close)

    def require_unchanged(self) -> None:
        """Raise if the files were overwritten. Deleting them is harmless: they stay mapped."""
        with suppress(OSError):  # On a network mount, a deleted file can't be read even while open.
            if not self._guard.changed(self._matches_checksum):
                return
        raise CommandError(
            f"The cached tokens in {self.folder} were overwritten while in use, so the work since the last checkpoint "
            "is discarded. Run the same command again."
        )

    def _matches_checksum(self) -> bool:
        digest = xxhash.xxh3_128()
        for file in self._guard.files:
            file.seek(0)
            while block := file.read(files.BLOCK):
                digest.update(block)
        return self._checksum == _checksum(digest.hexdigest(), self.meta)


def _open_unbuffered(path: Path) -> BinaryIO:
    """A buffer could hide a later write."""
    return path.open("rb", buffering=0)


def open_entry(root: Path, key: str, build: Callable[[Path], Metadata]) -> CacheEntry:
    """Open a cache entry, building it if needed.

    `build` fills a folder and returns its metadata. A lock makes concurrent runs wait for the one that builds.
    """
    entry = _open_or_build(root, key, build)
    # Which image files count shows only once the rows are read, so a change to them leads on to another key.
    while changes := library.changes(entry.folder):
        key = files.fingerprint([key, changes])
        entry = _open_or_build(root, key, build)
    return entry


def _open_or_build(root: Path, key: str, build: Callable[[Path], Metadata]) -> CacheEntry:
    folder = root / "tokens" / key
    if entry := _valid_entry(folder):
        return entry
    files.require_writable(folder.parent, "--cache_dir")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock"), mode=0o666):
        if entry := _valid_entry(folder):
            return entry
        if folder.exists():
            console.notice(f"The cached tokens in {folder} are damaged, so they are rebuilt.")
            shutil.rmtree(folder)
        with files.atomic_folder(folder) as partial:
            meta = build(partial)
            content = files.checksum(*_data_files(partial))
            files.write_json(partial / META, {"meta": meta, "checksum": _checksum(content, meta)})
        return CacheEntry(folder)


def _checksum(content: str, meta: Metadata) -> str:
    return files.fingerprint([meta, content])


def _valid_entry(folder: Path) -> CacheEntry | None:
    try:
        return CacheEntry(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None
