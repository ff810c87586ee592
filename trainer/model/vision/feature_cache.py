"""A frozen tower's features on disk, a file for each image. It only saves time: a miss computes the same bits."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import xxhash
from torch import Tensor

BUDGET = 32 << 30  # For all models together, and at most half of the disk's room.
SURVEYS = 64  # Other processes write here too, so the files are counted this often while the budget fills.
CLOCK_SLACK = 2  # Seconds by which a file's time may lag.
CHECKSUM_BYTES = 16
SUFFIX = ".features"


class FeatureCache:
    def __init__(self, root: Path, key: str) -> None:
        """`key` stands for all that the features depend on, apart from the image."""
        self._root = root / "features"
        self._folder = self._root / key
        self._started = time.time() - CLOCK_SLACK
        self._allowance = 0  # The bytes that may be written before the next survey.
        self._is_full = False

    def has(self, image_id: int) -> bool:
        return self._path(image_id).exists()

    def read(self, image_id: int) -> Tensor | None:
        path = self._path(image_id)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        body = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != _checksum(image_id, body):
            return None
        with suppress(OSError):
            os.utime(path)
        return safetensors.torch.load(body)["features"]

    def write(self, image_id: int, features: Tensor) -> None:
        """A file that a kill cuts short fails its checksum. A full or read-only disk costs only time."""
        if self._is_full:
            return
        body = safetensors.torch.save({"features": features})
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            if len(body) + CHECKSUM_BYTES > self._allowance:
                self._make_room(len(body) + CHECKSUM_BYTES)
            if not self._is_full:
                self._allowance -= self._path(image_id).write_bytes(_checksum(image_id, body) + body)

    def _make_room(self, needed: int) -> None:
        """Delete what was used longest ago, but nothing that this command has used: its next epoch needs that."""
        entries = []
        for path in self._root.glob(f"*/*{SUFFIX}"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, str(path)))
        used = sum(size for _, size, _ in entries)
        budget = min(BUDGET, (shutil.disk_usage(self._root).free + used) // 2)
        wanted = max(needed, budget // SURVEYS)
        for last_use, size, name in sorted(entries):
            if used + wanted <= budget or last_use >= self._started:
                break
            Path(name).unlink(missing_ok=True)
            used -= size
        self._allowance = min(wanted, budget - used)
        self._is_full = self._allowance < needed

    def _path(self, image_id: int) -> Path:
        return self._folder / f"{-image_id:016x}{SUFFIX}"


def _checksum(image_id: int, body: bytes) -> bytes:
    return xxhash.xxh3_128_digest(body, seed=-image_id)
