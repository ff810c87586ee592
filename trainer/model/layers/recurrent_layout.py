"""Cut a packed sequence into pieces for recurrent layers, so that a shared prefix's state is computed once.

A piece starts from nothing, or from the last state of its parent. The pieces of one depth run together.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from trainer.data.batching.prefix_tree import PackedSequence

SHORTEST_SHARED = 64  # The delta rule works in chunks of this many tokens, so fewer are cheaper to read again.


class _Piece(NamedTuple):
    depth: int
    path: np.ndarray  # Its example's tokens up to its end, as indices in the packed sequence.
    start: int  # In the path.
    first_new: int  # In the path. Another piece has the outputs of the tokens before this.

    @property
    def tokens(self) -> np.ndarray:
        return self.path[self.start :]


class Level(NamedTuple):
    lengths: list[int]  # Of its pieces.
    parents: list[int]  # Of its pieces, among those of the level before. Empty for the first level.


@dataclass(frozen=True)
class RecurrentLayout:
    """Inputs and outputs are laid out piece after piece."""

    pieces: list[_Piece]

    @classmethod
    def of(cls, sequence: PackedSequence, shares_states: bool) -> "RecurrentLayout":
        paths = np.split(sequence.keys, sequence.key_edges[1:-1])
        prefixes = (np.diff(sequence.key_edges) - np.diff(sequence.query_edges)).tolist()
        is_fork = np.zeros(len(sequence.ids), dtype=bool)  # The state after this token is kept.
        sharing = np.argsort(prefixes, kind="stable") if shares_states else ()
        for segment in sharing:
            prefix = paths[segment][: prefixes[segment]]
            if len(prefix) - _after_last_fork(is_fork[prefix]) >= SHORTEST_SHARED:
                is_fork[prefix[-1]] = True

        pieces = []
        for path, prefix_length in zip(paths, prefixes, strict=True):
            forks = is_fork[path]
            start = _after_last_fork(forks[:prefix_length])
            ends = {*(np.flatnonzero(forks[start:]) + start + 1).tolist(), len(path)}
            for end in sorted(ends):
                pieces.append(_Piece(int(forks[:start].sum()), path[:end], start, max(start, prefix_length)))
                start = end
        return cls(sorted(pieces, key=lambda piece: piece.depth))

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([piece.tokens for piece in self.pieces])

    @cached_property
    def levels(self) -> list[Level]:
        levels = []
        by_last_token: dict[int, int] = {}
        for depth, of_depth in groupby(self.pieces, lambda piece: piece.depth):
            pieces = list(of_depth)
            parents = [by_last_token[piece.path[piece.start - 1]] for piece in pieces if depth]
            levels.append(Level([len(piece.tokens) for piece in pieces], parents))
            by_last_token = {piece.path[-1]: number for number, piece in enumerate(pieces)}
        return levels

    def with_context(self, context: int, filler: int) -> np.ndarray:
        """`tokens`, with each piece after the `context` tokens before it. `filler` stands before an example's start."""
        parts = []
        for piece in self.pieces:
            parts.append(np.full(max(0, context - piece.start), filler))
            parts.append(piece.path[max(0, piece.start - context) :])
        return np.concatenate(parts)

    def output_positions(self) -> np.ndarray:
        """Where each token of the packed sequence has its output."""
        is_new = np.concatenate([np.arange(piece.start, len(piece.path)) >= piece.first_new for piece in self.pieces])
        return np.flatnonzero(is_new)[np.argsort(self.tokens[is_new])]


def _after_last_fork(forks: np.ndarray) -> int:
    return int(np.flatnonzero(forks).max(initial=-1)) + 1
