"""Local copies of objects. An index of what was transferred keeps an unchanged file from travelling twice."""

import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from filelock import FileLock

from trainer import console, files
from trainer.buckets import lease
from trainer.buckets.address import Address
from trainer.buckets.store import PARTS_AT_ONCE, Entry, Store
from trainer.errors import UsageError

WILDCARD = re.compile(r"[*?\[]")
ANNOUNCED_BYTES = 1 << 26
ONLY_FOR_RESUMING = re.compile(r"(.*/)?checkpoints/step-\d+/[^/]+")


class Copies:
    """The objects of `store`, as files in `folder`."""

    def __init__(self, store: Store, folder: Path, index: Path) -> None:
        self.store, self.folder, self._index = store, folder, index
        self.known: dict[str, list[int | str]] = {}  # By key: the file's size and time, and the object's tag.
        self.writer: str | None = None  # The holder of the lease that this folder last worked for.
        with suppress(OSError, ValueError):
            self.known, self.writer = files.read_json(index)

    def save(self) -> None:
        files.write_json(self._index, [self.known, self.writer])

    def note(self, key: str, status: os.stat_result, entry: Entry) -> None:
        self.known[key] = [status.st_size, status.st_mtime_ns, entry.e_tag]

    def is_unchanged(self, key: str, status: os.stat_result) -> bool:
        return self.known.get(key, [])[:2] == [status.st_size, status.st_mtime_ns]

    def fetch(self, wanted: dict[str, Entry]) -> None:
        def is_current(key: str) -> bool:
            path = self.folder / key
            return path.is_file() and self.is_unchanged(key, path.stat()) and self.known[key][2] == wanted[key].e_tag

        def download(key: str) -> None:
            path = self.folder / key
            path.parent.mkdir(parents=True, exist_ok=True)
            self.store.download(key, wanted[key], files.aside(path))
            files.sync(files.aside(path))
            self.note(key, files.aside(path).replace(path).stat(), wanted[key])

        missing = [key for key in wanted if not is_current(key)]
        if (size := sum(wanted[key].size for key in missing)) > ANNOUNCED_BYTES:
            console.say(f"Downloading {console.size(size)} from {self.store.address}.")
        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
                list(pool.map(download, missing))
        finally:
            self.save()

    def keep_only(self, keys: Collection[str], within: str = "") -> None:
        top = self.folder / within
        for path in [*sorted(top.rglob("*"), reverse=True), top]:
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            elif (key := path.relative_to(self.folder).as_posix()) not in keys:
                path.unlink(missing_ok=True)
                self.known.pop(key, None)


def fetch_input(address: Address, root: Path, with_checkpoints: bool) -> None:
    """Bring the copy of an object, a folder or a glob's matches up to date."""
    bucket = replace(address, key="")
    store, folder = Store(bucket), bucket.under(root)
    files.require_writable(folder, "--cache_dir")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(files.aside(folder, "lock"), mode=0o666):
        copies = Copies(store, folder, files.aside(folder, "index"))
        if entry := address.key and store.head(address.key):
            top, present = address.key, {address.key: entry}
        else:
            top = "/".join(takewhile(lambda part: not WILDCARD.search(part), address.key.split("/")))
            present = store.list(top)
        patterns = (address.key, address.key.replace("**/", ""))
        wanted = {
            key: entry
            for key, entry in present.items()
            if top == address.key or key.startswith(f"{address.key}/") or any(fnmatchcase(key, own) for own in patterns)
            if with_checkpoints or not ONLY_FOR_RESUMING.fullmatch(key.removeprefix(top))
            if Path(key).name != lease.KEY
        }
        if not wanted:
            raise UsageError(f"There is nothing at {address}. Check the path.")
        copies.keep_only(present, top)
        copies.fetch(wanted)
