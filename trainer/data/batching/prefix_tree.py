"""Pack examples into one sequence in which each shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data.store.examples import Tokens

MIN_SHARED_LENGTH = 4  # Below this, gathering a prefix's keys costs more than computing them again.


@dataclass(frozen=True)
class PackedSequence:
    """Segment i holds tokens `query_edges[i:i+2]`, and attends to `keys[key_edges[i:i+2]]`: its prefix, then itself.

    The hidden state at `sources[j]` predicts `targets[j]` for example `owners[j]`. One shared position can be the
    source of several targets.
    """

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    query_edges: list[int]  # [segments + 1]
    key_edges: list[int]  # [segments + 1]
    keys: np.ndarray  # [key_edges[-1]], indices of tokens
    sources: np.ndarray  # [labels], indices of tokens
    targets: np.ndarray  # [labels]
    owners: np.ndarray  # [labels]
    uses: np.ndarray | None = None  # [tokens], how many examples each is part of
    histories: Sequence[np.ndarray] = ()  # For each segment, its ids after those of its prefix


def inputs_of(example: Tokens) -> np.ndarray:
    """The tokens to feed the model: those before the last trained token, since the rest predict no label."""
    last_trained = len(example.trained) - 1 - int(example.trained[::-1].argmax())
    return example.ids[:last_trained]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix, or 0 if it is too short to share."""
    limit = min(len(first), len(second))
    different = np.flatnonzero(first[:limit] != second[:limit])
    length = int(different[0]) if len(different) else limit
    return length if length >= MIN_SHARED_LENGTH else 0


def pack(examples: Sequence[Tokens], share: bool, whole: bool = False) -> PackedSequence:
    """Pack the examples. Each shares a prefix only with the previous one, which is optimal if they are sorted.

    With `whole`, the tokens that predict no label are packed too.
    """
    ids = []
    positions = []
    keys = []
    sources = []
    targets = []
    owners = []
    paths = []
    histories = []
    query_edges = [0]
    key_edges = [0]
    previous = np.empty(0, dtype=np.int64)  # The inputs of the last example that added a segment.
    path = np.empty(0, dtype=np.int64)  # Where those are in the packed sequence.
    for owner, example in enumerate(examples):
        inputs = example.ids if whole else inputs_of(example)
        shared = shared_length(previous, inputs) if share else 0
        if shared < len(inputs):
            start = query_edges[-1]
            end = start + len(inputs) - shared
            previous = inputs
            path = np.concatenate([path[:shared], np.arange(start, end)])
            ids.append(inputs[shared:])
            positions.append(np.arange(shared, len(inputs)))
            keys.append(path)
            histories.append(inputs)
            query_edges.append(end)
            key_edges.append(key_edges[-1] + len(path))
        trained = np.flatnonzero(example.trained)
        paths.append(path[: len(inputs)])
        sources.append(path[trained - 1])
        targets.append(example.ids[trained])
        owners.append(np.full(len(trained), owner))
    return PackedSequence(
        ids=_concatenated(ids),
        positions=_concatenated(positions),
        query_edges=query_edges,
        key_edges=key_edges,
        keys=_concatenated(keys),
        sources=_concatenated(sources),
        targets=_concatenated(targets),
        owners=_concatenated(owners),
        uses=np.bincount(_concatenated(paths)),
        histories=histories,
    )


def _concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays).astype(np.int64)
