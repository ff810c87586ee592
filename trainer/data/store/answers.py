"""A teacher's answers to a store's prompts: as JSON Lines for people, and as tokens for the student."""

import json
import mmap
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.store.examples import Examples, Tokens, memory_map
from trainer.data.store.kinds import Prompts
from trainer.data.store.originals import Original, Originals
from trainer.runtime import console
from trainer.storage import files
from trainer.storage.ownership import OutputFolder

ANSWERS = "answers.jsonl"
LEFT_OUT = "left_out.jsonl"
TOKENS = "tokens.bin"
INDEX_FILE = "index.bin"
SUMMARY = "teacher.json"
INDEX = np.dtype(
    [
        ("prompt", "<i8"),  # Its `offset` in the store.
        ("start", "<i8"),  # In `TOKENS`.
        ("line", "<i8"),  # The offset in `ANSWERS`.
        ("digest", "<u8"),  # Of the prompt's and the answer's tokens.
        ("length", "<i4"),  # With the stop token.
    ]
)


def token_type(top_k: int) -> np.dtype:
    """The last log-probability is that of all other tokens."""
    return np.dtype([("id", "<i4"), ("top_ids", "<i4", (top_k,)), ("log_probs", "<f4", (top_k + 1,))])


class AnswersFolder(OutputFolder):
    kind = "teacher"
    reserved = "|".join((ANSWERS, LEFT_OUT, TOKENS, INDEX_FILE, SUMMARY))
    markers = (SUMMARY,)

    def is_intact(self) -> bool:
        return self.holds_result() and self.ours() == self.listing().files


class AnswerWriter(ExitStack):
    """The prompts must come in the store's order."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        names = (ANSWERS, LEFT_OUT, TOKENS, INDEX_FILE)
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in names}
        self._tokens = 0

    def add(self, prompts: Prompts, position: int, tokens: np.ndarray, line: Mapping[str, object]) -> None:
        digest = Tokens.of(prompts.prompt(position), tokens["id"]).digest
        offset = prompts.index["offset"][position]
        entry = (offset, self._tokens, self._files[ANSWERS].tell(), digest, len(tokens))
        self._files[INDEX_FILE].write(np.array(entry, INDEX).tobytes())
        self._files[TOKENS].write(tokens.tobytes())
        self._tokens += len(tokens)
        self._write_line(ANSWERS, line)

    def leave_out(self, line: Mapping[str, object]) -> None:
        self._write_line(LEFT_OUT, line)

    def _write_line(self, name: str, line: Mapping[str, object]) -> None:
        self._files[name].write(console.json_line(line).encode() + b"\n")


class Answers:
    def __init__(self, folder: AnswersFolder) -> None:
        self.checksums = {name: str(checksum) for name, checksum in folder.listing().files.items()}
        self.summary: dict[str, Any] = files.read_json(folder.path / SUMMARY)
        self.index = memory_map(folder.path / INDEX_FILE, INDEX)
        self._tokens = memory_map(folder.path / TOKENS, token_type(self.summary["top_k"]))
        with (folder.path / ANSWERS).open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def to(self, prompts: Prompts) -> "AnsweredPrompts":
        """Those of the prompts that have an answer."""
        index = prompts.index[np.isin(prompts.index["offset"], self.index["prompt"])]
        entries = self._entries(index["offset"])
        index["trained"] = entries["length"]
        index["digest"] = entries["digest"]
        index["length"] = index["completion_end"] = index["completion_start"] + entries["length"]
        return AnsweredPrompts(prompts, index, self)

    def tokens(self, offset: int) -> np.ndarray:
        entry = self._entries(offset)
        return self._tokens[entry["start"] :][: entry["length"]]

    def text(self, offset: int) -> str:
        start = int(self._entries(offset)["line"])
        return json.loads(self._lines[start : self._lines.find(b"\n", start)])["messages"][-1]["content"]

    def _entries(self, offsets: np.ndarray | int) -> Any:
        return self.index[np.searchsorted(self.index["prompt"], offsets)]


class AnsweredPrompts(Prompts):
    """The teacher's answer takes the place of each reference."""

    def __init__(self, store: Examples, index: np.ndarray, answers: Answers) -> None:
        super().__init__(store._tokens, store._trained, index)
        self.answers = answers

    def __getitem__(self, position: int) -> Tokens:
        return Tokens.of(self.prompt(position), self.answer(position)["id"])

    def answer(self, position: int) -> np.ndarray:
        """A `token_type` for each token."""
        return self.answers.tokens(self.index["offset"][position])

    def select(self, positions: np.ndarray | slice) -> "AnsweredPrompts":
        return AnsweredPrompts(self, self.index[positions], self.answers)

    @property
    def with_references(self) -> Examples:
        return self


class AnsweredOriginals(Originals):
    def __init__(self, asked: Originals) -> None:
        self._asked = asked

    def of(self, examples: Examples, position: int) -> Original:
        original = self._asked.of(examples, position)
        if not isinstance(examples, AnsweredPrompts):
            return original
        return original._replace(reference=examples.answers.text(examples.index["offset"][position]))
