"""Write a call's keywords as command-line flags. Rows, functions and classes go to files in the cache."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from trainer.errors import UsageError
from trainer.settings import arguments
from trainer.storage import paths
from tunecrate import _callables, _rows


class DataFrame(Protocol):
    """Of pandas or polars. A `datasets.Dataset` fits too."""

    def to_dict(self, *args: Any, **kwargs: Any) -> object: ...


StrPath = str | os.PathLike[str]
# One kind of iterable for paths and rows, or a type checker couldn't infer the type of a mixed list.
Data = StrPath | Iterable[StrPath | Mapping[str, object]] | DataFrame
Functions = str | Callable[..., object] | Sequence[str | Callable[..., object]]
Class = StrPath | type
Sweep = str | Mapping[str, object]


def as_words(command: str, flags: Mapping[str, object]) -> list[str]:
    """A value of None is left out."""
    _, names = arguments.known_flags(command)
    if unknown := [name for name in flags if name not in names]:
        raise UsageError(arguments.unknown_flags(unknown, names, command))
    cache = paths.cache(_as_text(flags.get("cache_dir") or ""))
    return [
        f"--{flag}={_as_text(stored(value, flag, names[flag], cache))}"
        for flag, value in flags.items()
        if value is not None
    ]


def stored(value: object, flag: str, setting: str, cache: Path) -> object:
    """Replace rows, functions and classes by the names of the files that now hold them."""
    if isinstance(value, str):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    code_folder = cache / "functions"
    if setting in ("data", "eval_data"):
        are_paths = items and all(map(_is_path, items))
        return value if are_paths else [_rows.store(value, flag, cache / "rows")]
    if setting in ("reward", "metric", "tools"):
        return [_callables.store(item, flag, code_folder) if callable(item) else item for item in items]
    if setting == "environment":
        return _callables.store(value, flag, code_folder) if callable(value) else value
    if setting in ("objective", "method"):
        return _stored_class(value, flag, code_folder)
    if setting == "callback":
        return [_stored_class(item, flag, code_folder) for item in items]
    return value


def _stored_class(value: object, flag: str, folder: Path) -> object:
    if _is_path(value):
        return value
    if not isinstance(value, type):
        raise UsageError(f"`{flag}` is of type {type(value).__name__}. Give a class itself, or FILE.py:CLASS.")
    return _callables.store(value, flag, folder)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return json.dumps(dict(value), ensure_ascii=False, default=str)
    if isinstance(value, set):
        return json.dumps(sorted(map(_as_text, value)), ensure_ascii=False)
    if isinstance(value, list | tuple):
        return json.dumps(list(map(_as_text, value)), ensure_ascii=False)
    return str(value)
