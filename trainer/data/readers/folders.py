"""Find the data files in a folder, skipping notes and the outputs of runs and other programs."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from trainer.data.formats import advice
from trainer.data.images import image
from trainer.data.readers import file_rows
from trainer.errors import UsageError
from trainer.runtime import console
from trainer.storage import files, run_files

MODEL_FILES = (
    *("*config.json", "*.index.json", "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "tunecrate*.json"),
    *("trainer_state.json", "chat_template.json"),
)
# If a folder has the marker file (key), files matching these patterns (value) are not data.
GENERATED = {
    run_files.RECORD: run_files.ALL,
    run_files.SWEEP_RECORD: (run_files.SWEEP_RECORD, run_files.COMPARISON),
    "eval.json": ("eval.json", "eval[-.]*.json", "predictions*.jsonl"),
    "Modelfile": ("export.json",),
    "config.json": MODEL_FILES,
    "adapter_config.json": MODEL_FILES,
    "tokenizer_config.json": MODEL_FILES,
    "tokens.bin": ("meta.json", "rows.jsonl"),
    "state.json": ("state.json", "cache-*.arrow"),
    "dataset_dict.json": ("dataset_dict.json",),
    "pyvenv.cfg": ("*",),
}
CHECKED_BY_CONTENT = (run_files.RECORD, run_files.SWEEP_RECORD, "eval.json")  # A user's data can have these names too.
RECORD_START = re.compile(rb'\{\n "(format_version|loss|[^"]*/[^"]*)": ')
HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "~$")
METADATA_STEMS = ("readme", "license", "dataset_info", "dataset_infos")
NOTES = re.compile(
    r"(?i)(read.?me|licen[cs]e|copying|notice|citation|change.?log|contributing|requirements|datasheet|data.?card"
    r"|(notes?|todo|about)$)"
)
DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".htm", ".html", ".xls", ".xlsb", ".ods", ".numbers")
MAX_NAMES_SHOWN = 8


class DataFiles(NamedTuple):
    to_read: list[Path]  # Empty if the images are the data.
    images: list[Path]


def data_files(folder: Path, first_reader: bool) -> DataFiles:
    """Choose the files of rows, or else the plain texts, or beside mere notes the images."""
    candidates, generated = _scan(folder, follow_links=not first_reader)
    readable = [path for path in candidates if file_rows.format_of(path) and path.stem.lower() not in METADATA_STEMS]
    chosen = [path for path in readable if file_rows.format_of(path) != "text"] or readable
    images = [] if first_reader else [path for path in candidates if image.has_suffix(path.name)]
    has_only_notes = all(file_rows.format_of(path) == "text" and NOTES.match(path.stem) for path in chosen)
    are_images = bool(images) and has_only_notes
    if are_images:
        chosen = images
    has_rows = any(file_rows.format_of(path) not in (None, "text") for path in chosen)
    not_chosen = set(candidates).difference(chosen, images if has_rows else ())  # The rows may name them.
    skipped = sorted(not_chosen | generated)
    if not chosen:
        left_out = f" Left out: {_listing(skipped, folder)}." if skipped else ""
        raise UsageError(f"{folder} holds no data file. The formats: {', '.join(file_rows.FORMATS)}.{left_out}")
    if not (first_reader or are_images):
        _refuse_possible_data(folder, chosen, sorted(not_chosen))
    console.notice(f"Reading {len(chosen)} file(s) in {folder}: {_listing(chosen, folder)}")
    if skipped:
        skipped.sort(key=lambda path: path in generated or not file_rows.format_of(path))  # The likeliest data first.
        _report_skipped(skipped, folder)
    return DataFiles([] if are_images else chosen, images)


def without_generated(matches: list[Path]) -> list[Path]:
    """Drop generated files from a glob's matches: `**/*.jsonl` also finds a run's metrics."""
    parents = {parent for path in matches for parent in path.parents}
    patterns = {parent: _generated_patterns(parent) for parent in parents}

    def is_generated(path: Path) -> bool:
        return any(_matches_any(part.name, patterns[part.parent]) for part in (path, *path.parents[:-1]))

    chosen = [path for path in matches if not is_generated(path)] or matches
    if skipped := sorted(set(matches) - set(chosen)):
        _report_skipped(skipped, Path())
    return chosen


def _scan(folder: Path, follow_links: bool) -> tuple[list[Path], set[Path]]:
    """Return the user's files, sorted, and the generated files and folders. Hidden ones are in neither."""
    candidates = []
    generated = set()
    for parent, subfolders, names in _walk(folder, follow_links):
        patterns = _generated_patterns(parent)
        visible = [name for name in subfolders + names if not name.startswith(HIDDEN_PREFIXES)]
        generated_names = {name for name in visible if _matches_any(name, patterns)}
        kept = set(visible) - generated_names
        subfolders[:] = [name for name in subfolders if name in kept]
        generated |= {parent / name for name in generated_names}
        candidates += [parent / name for name in kept if (parent / name).is_file()]
    return sorted(candidates), generated


def _walk(folder: Path, follow_links: bool) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in sorted order, and without visiting a linked folder twice."""

    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise UsageError(
                f"Can't read {error.filename}: {error.strerror}. Check its permissions, or name the files."
            )

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=follow_links):
        subfolders.sort()
        real_path = Path(parent).resolve()
        if real_path in visited:
            subfolders.clear()
        else:
            visited.add(real_path)
            yield Path(parent), subfolders, names


def _generated_patterns(folder: Path) -> list[str]:
    patterns = [name for marker, names in GENERATED.items() if _is_marker(folder / marker) for name in names]
    with suppress(OSError, ValueError, LookupError, TypeError):
        for listing in folder.glob(run_files.listing("*")):
            patterns += map(glob.escape, files.read_json(listing)["files"])
    return patterns


def _is_marker(path: Path) -> bool:
    if path.name not in CHECKED_BY_CONTENT:
        return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises in a folder that can't be read)
    try:
        with path.open("rb") as file:
            return bool(RECORD_START.match(file.read(64)))
    except OSError:
        return False


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _refuse_possible_data(folder: Path, chosen: list[Path], others: list[Path]) -> None:
    """Beside files of rows, a text may be a note or the data itself, and only the user knows."""
    others = [path for path in others if not NOTES.match(path.stem)]
    if texts := [path for path in others if file_rows.format_of(path)]:
        raise UsageError(
            f"{folder} holds both files of rows ({_listing(chosen, folder)}) and texts ({_listing(texts, folder)}). "
            f"For the rows, give {_data_flag(chosen, folder)}\nFor the texts, give {_data_flag(texts, folder)}"
        )
    if documents := [path for path in others if path.suffix.lower() in DOCUMENTS]:
        raise UsageError(
            f"{folder} holds documents that can't be read ({_listing(documents, folder)}). Save them as .txt, .csv or "
            f".xlsx. To leave them out, give {_data_flag(chosen, folder)}"
        )


def _data_flag(paths: list[Path], folder: Path) -> str:
    if len(paths) <= MAX_NAMES_SHOWN:
        return advice.list_flag("data", map(str, paths))
    return advice.list_flag("data", (f"{glob.escape(str(folder))}/**/*{path.suffix}" for path in paths))


def _report_skipped(paths: list[Path], folder: Path) -> None:
    console.notice(f"Left out as not data (to read one, name it in --data): {_listing(paths, folder)}")


def _listing(paths: list[Path], folder: Path) -> str:
    shown = [path.relative_to(folder) if path.is_relative_to(folder) else path for path in paths[:MAX_NAMES_SHOWN]]
    more = f" and {len(paths) - len(shown):,} more" if len(paths) > len(shown) else ""
    return ", ".join(map(str, shown)) + more
