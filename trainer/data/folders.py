"""Find the data files in a folder, skipping notes and the outputs of runs and other programs."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from trainer import console
from trainer.data import readers
from trainer.errors import UsageError

MODEL_FILES = (
    *("*config.json", "*.index.json", "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "tunecrate*.json"),
    "trainer_state.json",
)
# If a folder has the marker file (key), files matching these patterns (value) are not data.
GENERATED = {
    "run.json": ("run.json", "metrics.jsonl", "checkpoints", "model", "merged", "masters", "trackers"),
    "eval.json": ("eval.json", "eval[-.]*.json", "predictions*.jsonl"),
    "config.json": MODEL_FILES,
    "adapter_config.json": MODEL_FILES,
    "tokenizer_config.json": MODEL_FILES,
    "tokens.bin": ("meta.json",),
    "state.json": ("state.json", "cache-*.arrow"),
    "dataset_dict.json": ("dataset_dict.json",),
    "pyvenv.cfg": ("*",),
}
OUR_RECORD = re.compile(rb'\{\n "(format_version|loss|[^"]*/[^"]*)": ')
HIDDEN = (".", "__MACOSX", "__pycache__", "~$")
ABOUT = ("readme", "license", "dataset_info", "dataset_infos")
NAMES_SHOWN = 8


def data_files(folder: Path) -> list[Path]:
    found, skipped = [], []
    for parent, folders, names in os.walk(folder):
        patterns = _generated_in(Path(parent))
        visible = [name for name in folders + names if not name.startswith(HIDDEN)]
        ours = {name for name in visible if any(fnmatch(name, pattern) for pattern in patterns)}
        skipped += [Path(parent, name) for name in ours]
        folders[:] = [name for name in folders if name not in ours and not name.startswith(HIDDEN)]
        found += [path for name in visible if name not in ours and (path := Path(parent, name)).is_file()]
    readable = [path for path in sorted(found) if readers.format_of(path) and path.stem.lower() not in ABOUT]
    # If there are structured files, treat text files as notes.
    chosen = [path for path in readable if readers.format_of(path) != "text"] or readable
    skipped = sorted({*skipped, *found} - set(chosen))
    if not chosen:
        others = f" Left out: {_listing(skipped, folder)}." if skipped else ""
        raise UsageError(f"{folder} holds no data file. The formats: {', '.join(readers.FORMATS)}.{others}")
    console.notice(f"Reading {len(chosen)} file(s) in {folder}: {_listing(chosen, folder)}")
    if skipped:
        skipped.sort(key=lambda path: path not in readable)
        console.notice(f"Left out as not data (to read one, name it in --data): {_listing(skipped, folder)}")
    return chosen


def without_generated(matches: list[Path]) -> list[Path]:
    """Drop generated files from a glob's matches: `**/*.jsonl` also finds a run's metrics."""
    patterns = {folder: _generated_in(folder) for folder in {parent for path in matches for parent in path.parents}}

    def is_generated(path: Path) -> bool:
        return any(fnmatch(part.name, name) for part in (path, *path.parents[:-1]) for name in patterns[part.parent])

    chosen = [path for path in matches if not is_generated(path)] or matches
    if skipped := sorted(set(matches) - set(chosen)):
        console.notice(f"Left out as not data (to read one, name it in --data): {_listing(skipped, Path())}")
    return chosen


def _generated_in(folder: Path) -> list[str]:
    return [name for marker, names in GENERATED.items() if _is_marker(folder / marker) for name in names]


def _is_marker(path: Path) -> bool:
    if path.name not in ("run.json", "eval.json"):
        return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises in a folder that can't be read)
    try:
        with path.open("rb") as file:  # A user's data can have these names too, so check the content.
            return bool(OUR_RECORD.match(file.read(64)))
    except OSError:
        return False


def _listing(paths: list[Path], folder: Path) -> str:
    names = [str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths[:NAMES_SHOWN]]
    return ", ".join(names) + (f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else "")
