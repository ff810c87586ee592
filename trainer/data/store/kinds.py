"""Stored examples, seen as preference pairs, as labelled completions, or as prompts."""

from pathlib import Path
from typing import Literal

import numpy as np

from trainer.data.store.examples import Examples
from trainer.storage import files

LABELS = "labels.bin"
DataKind = Literal["supervised", "pairs", "labelled", "prompts"]
PREFERENCE_KINDS: tuple[DataKind, ...] = ("pairs", "labelled")


class PreferencePairs(Examples):
    """Indexing gives the chosen sequences. Lengths and token counts are of both."""

    def __init__(self, chosen: Examples, rejected: Examples) -> None:
        super().__init__(chosen._tokens, chosen._trained, chosen.index)
        self.chosen = chosen
        self.rejected = rejected

    def select(self, positions: np.ndarray | slice) -> "PreferencePairs":
        return PreferencePairs(self.chosen.select(positions), self.rejected.select(positions))

    @property
    def lengths(self) -> np.ndarray:
        return self.chosen.lengths + self.rejected.lengths

    @property
    def trained_tokens(self) -> np.ndarray:
        return self.chosen.trained_tokens + self.rejected.trained_tokens

    @property
    def digests(self) -> np.ndarray:
        return self.chosen.digests ^ (self.rejected.digests >> 1)

    @property
    def longest(self) -> int:
        return max(self.chosen.longest, self.rejected.longest)

    def checksum(self) -> str:
        return files.fingerprint([self.chosen.checksum(), self.rejected.checksum()])


class LabelledCompletions(Examples):
    def __init__(self, completions: Examples, is_good: np.ndarray) -> None:
        super().__init__(completions._tokens, completions._trained, completions.index)
        self.completions = completions
        self.is_good = is_good

    def select(self, positions: np.ndarray | slice) -> "LabelledCompletions":
        return LabelledCompletions(self.completions.select(positions), self.is_good[positions])

    def checksum(self) -> str:
        return files.fingerprint([self.completions.checksum(), np.packbits(self.is_good).tobytes().hex()])


class Prompts(Examples):
    """Each is a prompt, then its reference completion if it has one, then a stop token."""

    def select(self, positions: np.ndarray | slice) -> "Prompts":
        return Prompts(self._tokens, self._trained, self.index[positions])

    def prompt(self, position: int) -> np.ndarray:
        entry = self.index[position]
        return self._tokens[entry["offset"] : entry["offset"] + entry["completion_start"]]

    def together_with(self, others: Examples) -> "Prompts":
        """Of one store, and in its order."""
        index = np.concatenate([self.index, others.index])
        return Prompts(self._tokens, self._trained, index[np.argsort(index["offset"])])

    @property
    def with_references(self) -> Examples:
        return super().select(self.index["completion_end"] > self.index["completion_start"])


def view(kind: DataKind, stored: Examples, folder: Path) -> Examples:
    if kind == "prompts":
        return Prompts(stored._tokens, stored._trained, stored.index)
    if kind == "pairs":
        return PreferencePairs(stored.select(slice(0, None, 2)), stored.select(slice(1, None, 2)))
    if kind == "labelled":
        return LabelledCompletions(stored, np.fromfile(folder / LABELS, dtype=bool))
    return stored


def preferred(examples: Examples) -> Examples:
    """The completions that a model should give."""
    if isinstance(examples, LabelledCompletions):
        return examples.completions.select(examples.is_good)
    return examples.chosen if isinstance(examples, PreferencePairs) else examples
