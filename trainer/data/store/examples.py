"""Tokenized examples on disk, read through memory maps."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from trainer.data.images.library import TableWriter

IGNORED = -100
NO_COMPLETION = (0, 0)  # The span of a completion that is cut short, or not to be generated.
SCAN_CHUNK = 1 << 22  # Tokens.
TOKENS_FILE = "tokens.bin"
MASKS_FILE = "trained.bin"
INDEX_FILE = "index.bin"
FILES = (TOKENS_FILE, MASKS_FILE, INDEX_FILE)
INDEX = np.dtype(
    [
        ("offset", "<i8"),  # Of its first token in the store.
        ("digest", "<u8"),  # Of the tokens alone.
        ("prompt", "<u8"),  # The hash that decides the held-out split.
        ("length", "<i4"),
        ("trained", "<i4"),  # Tokens with a loss.
        ("completion_start", "<i4"),  # With the next: the span of the last completion, or `NO_COMPLETION`.
        ("completion_end", "<i4"),
        ("options", "<i4"),  # Of a multiple-choice question.
        ("follows", "<i4"),  # 1 if it is of the same conversation as the example before it.
    ]
)


class Tokens(NamedTuple):
    ids: np.ndarray  # A negative one is an image's: see `data/images/`.
    trained: np.ndarray  # The loss mask: whether predicting each token has a loss.

    @classmethod
    def of(cls, prompt: Sequence[int] | np.ndarray, completion: Sequence[int] | np.ndarray) -> "Tokens":
        prompt = np.asarray(prompt)
        ids = np.concatenate([prompt, np.asarray(completion, dtype=prompt.dtype)])
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    @property
    def labels(self) -> list[int]:
        return np.where(self.trained, self.ids, IGNORED).tolist()

    @property
    def digest(self) -> int:
        """As in the store's index."""
        return _digest(self.ids)


def _digest(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<i8" if ids.min(initial=0) < 0 else "<i4").tobytes())


class StoreWriter(ExitStack):
    """Appends examples to the files of a new store."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._tokens = self.enter_context((folder / TOKENS_FILE).open("wb"))
        self._trained = self.enter_context((folder / MASKS_FILE).open("wb"))
        self._index = self.enter_context((folder / INDEX_FILE).open("wb"))
        self.images = self.enter_context(TableWriter(folder))  # It must have an example's images first.
        self._offset = 0
        self.count = 0

    def add(
        self,
        ids: Sequence[int],
        trained: bytes,
        completion: tuple[int, int] = NO_COMPLETION,
        options: int = 0,
        prompt_hash: int | None = None,
        follows: bool = False,
    ) -> None:
        """Without a `prompt_hash`, the digest of the tokens decides the held-out split."""
        tokens = np.array(ids, dtype=np.int64)
        digest = _digest(tokens)
        if self.images.numbers:
            tokens[tokens < 0] = [-1 - self.images.numbers[image_id] for image_id in tokens[tokens < 0].tolist()]
        entry = (self._offset, digest, prompt_hash or digest, len(ids), trained.count(1), *completion, options, follows)
        self._tokens.write(tokens.astype("<i4").tobytes())
        self._trained.write(trained)
        self._index.write(np.array(entry, dtype=INDEX).tobytes())
        self._offset += len(ids)
        self.count += 1


class _StoredTokens:
    """The file has 32 bits for a token, and so for an image its place in the table and not its id."""

    def __init__(self, stored: np.ndarray, image_ids: np.ndarray) -> None:
        self._stored = stored
        self._image_ids = image_ids

    def __getitem__(self, span: slice) -> np.ndarray:
        if not len(self._image_ids):
            return self._stored[span]
        ids = self._stored[span].astype(np.int64)
        ids[ids < 0] = self._image_ids[-1 - ids[ids < 0]]
        return ids


class Examples:
    """A selection of a store's examples."""

    def __init__(self, tokens: _StoredTokens, trained: np.ndarray, index: np.ndarray) -> None:
        self._tokens = tokens
        self._trained = trained
        self.index = index  # An `INDEX` entry for each example.

    @classmethod
    def open(cls, folder: Path, image_ids: np.ndarray) -> "Examples":
        tokens = _StoredTokens(memory_map(folder / TOKENS_FILE, np.dtype("<i4")), image_ids)
        trained = memory_map(folder / MASKS_FILE, np.dtype(bool))
        return cls(tokens, trained, memory_map(folder / INDEX_FILE, INDEX))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Tokens:
        entry = self.index[position]
        span = slice(entry["offset"], entry["offset"] + entry["length"])
        return Tokens(self._tokens[span], self._trained[span])

    def select(self, positions: np.ndarray | slice) -> "Examples":
        return Examples(self._tokens, self._trained, self.index[positions])

    @property
    def lengths(self) -> np.ndarray:
        return self.index["length"]

    @property
    def trained_tokens(self) -> np.ndarray:
        return self.index["trained"]

    @property
    def digests(self) -> np.ndarray:
        return self.index["digest"]

    @property
    def prompt_hashes(self) -> np.ndarray:
        return self.index["prompt"]

    @property
    def row_starts(self) -> np.ndarray:
        """The position of each row's first example. Only a conversation may have several."""
        return np.flatnonzero(self.index["follows"] == 0)

    @property
    def rows(self) -> np.ndarray:
        """For each example, the number of its row."""
        return np.cumsum(self.index["follows"] == 0) - 1

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def occurring(self, ids: set[int]) -> set[int]:
        """Those of `ids` that occur in the store, up to the end of this selection."""
        if not ids:
            return set()
        end = int((self.index["offset"] + self.lengths).max(initial=0))
        wanted = np.array(sorted(ids))
        present = set()
        for start in range(0, end, SCAN_CHUNK):
            chunk = self._tokens[start : min(end, start + SCAN_CHUNK)]
            present.update(np.unique(chunk[np.isin(chunk, wanted)]).tolist())
        return present

    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.index["digest"].tobytes() + self.index["trained"].tobytes())


def memory_map(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.stat().st_size:  # An empty file can't be mapped.
        return np.empty(0, dtype)
    return np.memmap(path, dtype, "r").view(np.ndarray)
