"""The token cache: one entry per content of data, tokenizer and settings."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainer import console, files
from trainer.data.store import FILES, Examples

META = "meta.json"


def code_version() -> str:
    """Any change to how rows become tokens makes old entries unreachable."""
    return files.checksum(*sorted(Path(__file__).parent.glob("*.py")))


def fetch(root: Path, key: str, build: Callable[[Path], dict[str, Any]]) -> tuple[Examples, dict[str, Any]]:
    """`build` fills a folder and returns what to remember about it. Of two runs, one builds and the other waits."""
    entry = root / "tokens" / key
    meta = _sound_meta(entry)
    if meta is None:
        files.require_writable(entry.parent, "--cache_dir")
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock"), mode=0o666):
            meta = _sound_meta(entry)
            if meta is None:
                if entry.exists():
                    console.notice(f"The cached tokens in {entry} are damaged, so they are made again.")
                    shutil.rmtree(entry)
                with files.atomic_folder(entry) as folder:
                    meta = build(folder)
                    files.write_json(folder / META, {"meta": meta, "checksum": _checksum(folder, meta)})
    return Examples.open(entry), meta


def _checksum(folder: Path, meta: dict[str, Any]) -> str:
    return files.fingerprint([meta, files.checksum(*(folder / name for name in FILES))])


def _sound_meta(entry: Path) -> dict[str, Any] | None:
    try:
        stored = files.read_json(entry / META)
        return stored["meta"] if stored["checksum"] == _checksum(entry, stored["meta"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
