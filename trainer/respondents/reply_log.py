"""Replies as they arrive, so that nothing is asked twice. The file is JSON Lines, and only grows."""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.runtime import console


class ReplyLog:
    """Several processes may add to it. A line that a kill cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[str, int] = {}
        self._indexed = 0  # Bytes.

    def get(self, key: str) -> dict[str, Any] | None:
        if key not in self._offsets:
            self._index_new_lines()
        if key not in self._offsets:
            return None
        with self.path.open("rb") as file:
            file.seek(self._offsets[key])
            return json.loads(file.readline())

    def entries(self) -> Iterator[dict[str, Any]]:
        self._index_new_lines()
        return filter(None, map(self.get, self._offsets))

    def add(self, key: str, entry: Mapping[str, object]) -> None:
        line = console.json_line({"key": key, **entry}).encode() + b"\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab+") as file:
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for any other process that is asking the same, such as another point of a sweep."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            with suppress(OSError):  # The file system has no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _index_new_lines(self) -> None:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._indexed)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                with suppress(ValueError, LookupError, TypeError):
                    self._offsets.setdefault(json.loads(line)["key"], self._indexed)
                self._indexed += len(line)
