"""The run folder: its layout, its lock, and its record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer import console, files
from trainer.errors import UsageError

FORMAT_VERSION = 1
Record = dict[str, Any]
REQUIRED = {"format_version", "status", "step", "command", "settings", "requested", "data", "model", "starts"}
# A killed holder's lock goes with its process, which may take a moment more than its launcher did.
LOCK_WAIT_SECONDS = 2


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.merged = self.path / "merged"
        self.masters = self.path / "masters"
        self.trackers = self.path / "trackers"
        self.farewell = self.path / ".stopped"
        self._lock = self.path / ".lock"

    @property
    def contents(self) -> tuple[Path, ...]:
        """All that a run writes, in the order that is safe to remove it in."""
        return self.model, self.merged, self.checkpoints, self.masters, self.trackers, self.metrics, self.report

    def read(self) -> Record | None:
        if not self.record_file.exists():
            return None
        try:
            record = files.read_json(self.record_file)
            if record["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self.path} was written by a newer tunecrate. Upgrade to open it.")
            if not record.keys() >= REQUIRED:
                raise KeyError(min(REQUIRED - record.keys()))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.record_file} is damaged ({error}). Restore it, or start again with --overwrite."
            ) from None
        return record

    def require(self) -> Record:
        if record := self.read():
            return record
        raise UsageError(f"{self.path} has no run.json, so it is not a run folder.")

    def write(self, record: Record) -> None:
        files.write_json(self.record_file, console.fit_for_json(record))

    def refuse_foreign_files(self) -> None:
        if not self.record_file.exists() and (taken := [path.name for path in self.contents if path.exists()]):
            raise UsageError(
                f"{self.path} holds {taken[0]} but no run.json, so that is not a run's to replace. "
                "Move it away, or choose another --output_dir."
            )

    def clear(self) -> None:
        for path in self.contents:
            files.remove(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            with files.exclusive(self._lock) as free:
                if free:
                    try:
                        yield
                    finally:
                        if not self.record_file.exists():  # A run that never began leaves nothing behind.
                            self._lock.unlink(missing_ok=True)
                            with suppress(OSError):
                                if is_new:
                                    self.path.rmdir()
                    return
            time.sleep(0.1)
        raise UsageError(f"Another process is training in {self.path}. Stop it, or choose another --output_dir.")
