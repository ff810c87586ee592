"""`predict` for rows that stay in Python: they go through files in the cache, and come back with their answers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.storage import files, paths
from tunecrate import _values
from tunecrate._process import call


def absolute(name: str) -> str:
    return name if paths.is_in_bucket(name) else str(Path(name).absolute())


def predicted(model: object, data: Any, flags: Mapping[str, Any]) -> Any:
    """The output is named after the call, so that the same call resumes."""
    cache = paths.cache(os.fspath(flags.get("cache_dir") or ""))
    given = {"model": model, "data": _values.stored(data, "data", "data", cache), **flags}
    output = cache.absolute() / "answers" / f"{files.fingerprint(_values.as_words('predict', given))}.jsonl"
    call("predict", given | {"output": output, "overwrite": flags.get("overwrite") or output.exists()})
    with output.open(encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    output.unlink()
    # Ours are the last columns. The caller's own stay as they are, with their types and a frame's index.
    names = list(rows[0])
    added = {name: [row[name] for row in rows] for name in names[names.index("prediction") :]}
    if isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
        return [
            answered | {name: cell for name, cell in row.items() if name not in added}
            for row, answered in zip(data, rows, strict=True)
        ]
    if not (hasattr(data, "iloc") or hasattr(data, "iter_rows")):
        return rows
    renamed = {name: f"{name} (input)" for name in added if name in data.columns}
    if hasattr(data, "iloc"):
        return data.rename(columns=renamed).assign(**added)
    return data.rename(renamed).hstack(type(data)(added))
