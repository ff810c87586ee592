"""The answers so far, kept until the output is written. Each chunk of rows has a file, with a line for each answer."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import UsageError
from trainer.respondents.reply_log import ReplyLog
from trainer.storage import files, ownership

INPUTS = "inputs.json"
FILES = r"inputs\.json|(\d+|endpoint)\.answers"

Entry = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.replies = ReplyLog(folder / "endpoint.answers")

    def begin(self, inputs: dict[str, str], overwrite: bool, output: Path) -> None:
        """`inputs` has a fingerprint of each thing that the answers depend on."""
        earlier = None
        with suppress(OSError, ValueError):
            earlier = files.read_json(self.folder / INPUTS)
        if earlier and not overwrite and any(self.folder.glob("*.answers")):
            require_same(earlier, inputs, f"The answers so far for {output} were made")
        if overwrite or earlier != inputs:
            for name in ownership.named(self.folder, FILES):
                (self.folder / name).unlink()
        files.write_json(self.folder / INPUTS, inputs)

    def read(self, chunk: int) -> dict[int, Entry]:
        """By the row's number in its chunk. A line that a kill cut short is left out."""
        entries = {}
        with suppress(FileNotFoundError), self._path(chunk).open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    number, entries[number] = json.loads(line)
        return entries

    def append(self, chunk: int, entries: Mapping[int, Entry]) -> None:
        with self._path(chunk).open("a", encoding="ascii") as file:
            file.write("".join(f"\n{json.dumps(item)}" for item in entries.items()))
            file.flush()
            os.fsync(file.fileno())

    def usage(self) -> dict[str, int]:
        """The tokens that an endpoint has counted."""
        usage: Counter[str] = Counter()
        for entry in self.replies.entries():
            usage.update({name: entry[name] for name in ("prompt_tokens", "completion_tokens")})
        return dict(usage)

    def remove(self) -> None:
        ownership.remove_named(self.folder, FILES)

    def _path(self, chunk: int) -> Path:
        return self.folder / f"{chunk}.answers"


def require_same(earlier: dict[str, str], inputs: dict[str, str], subject: str) -> None:
    for name, fingerprint in inputs.items():
        if earlier.get(name) != fingerprint:
            raise UsageError(
                f"{subject} with other {name}. Add --overwrite to start again, or choose another --output."
            )
