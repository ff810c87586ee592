"""What the attention layers of one forward pass share: the segments of the packed sequence, their indices and masks."""

from bisect import bisect_right
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching.prefix_tree import PackedSequence
from trainer.data.images.families import BothWays
from trainer.model.layers.recurrent_layout import RecurrentLayout
from trainer.model.transfer import send
from trainer.runtime.numbers import round_up

MASK_ALIGNMENT = 16  # CUDA's kernel copies a mask, in every layer, unless its rows start at multiples of this.
FEWEST_UNREAD = 1 / 8  # The share of tokens from which it pays to leave them out of the last block.
# For generation: it stores a layer's keys and values, and returns them after any cached ones.
ThroughCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Options:
    scale: float | None
    window: int | None
    softcap: float | None
    dropout: float
    chunk: int | None  # A query sees only the keys in its own chunk of this many positions.


@dataclass(frozen=True)
class AttentionCall:
    """The head sizes and features that a layer needs from the back end. Each distinct one gets a self-test."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    windowed: bool = False
    softcap: float | None = None
    sinks: bool = False


class Rows(NamedTuple):
    """Some tokens of a packed sequence."""

    indices: Tensor
    total: int


class ImageSplit(NamedTuple):
    """A packed sequence's queries, parted into text and images."""

    text: "PackedLayout"  # A segment for each stretch between images.
    images: list[tuple[int, np.ndarray]]  # Each one's number of tokens, and its keys, which end with its own.
    order: np.ndarray  # The text's queries, and then the images'.


class PackedLayout:
    """The segments of a packed sequence, and the indices and masks that all layers share.

    It travels to each layer as the keyword argument `packed_layout`, so that a recomputed layer gets it too.
    """

    def __init__(
        self,
        sequence: PackedSequence,
        backend: str,
        has_sinks: bool = False,
        legacy: bool = False,
        legacy_arithmetic: bool = False,
    ) -> None:
        self.sequence = sequence
        self.backend = backend
        self.has_sinks = has_sinks
        self.legacy = legacy  # The run keeps `Legacy.FIRST_ATTENTION`.
        self.legacy_arithmetic = legacy_arithmetic  # The run keeps `Legacy.FIRST_ARITHMETIC`.
        self.query_lengths = [end - start for start, end in pairwise(sequence.query_edges)]
        self.key_lengths = [end - start for start, end in pairwise(sequence.key_edges)]
        self.gathers_keys = not np.array_equal(sequence.keys, np.arange(len(sequence.ids)))
        # For the self-test:
        self.layers_seen = 0
        self.distinct_calls: dict[AttentionCall, list[int]] = {}  # The layers that make each.
        self.through_cache: ThroughCache | None = None
        self.images_see_both_ways: BothWays | None = None
        self._cache: dict[Hashable, Tensor] = {}
        self._chunked: dict[int, PackedLayout] = {}

    def indices(
        self,
        name: Hashable,
        make: Callable[[], np.ndarray | list[int]],
        device: torch.device,
        dtype: torch.dtype = torch.int64,
    ) -> Tensor:
        """Make and send indices once for all layers."""
        cache_key = (name, device, dtype)
        if cache_key not in self._cache:
            self._cache[cache_key] = send(np.asarray(make()), device, dtype)
        return self._cache[cache_key]

    def with_prefixes(self, states: Tensor, dim: int) -> Tensor:
        """Put a copy of each segment's prefix before it. `dim` is the dimension of the tokens."""
        if not self.gathers_keys:
            return states
        return states.index_select(dim, self.indices("keys", lambda: self.sequence.keys, states.device))

    @cached_property
    def with_sinks(self) -> "PackedLayout":
        """The layout in which each segment's keys start with the sink, which is stored after the last key."""
        sequence = self.sequence
        keys = np.insert(sequence.keys, sequence.key_edges[:-1], sequence.keys.max() + 1)
        edges = [edge + segment for segment, edge in enumerate(sequence.key_edges)]
        return PackedLayout(replace(sequence, keys=keys, key_edges=edges), self.backend, True, self.legacy)

    @cached_property
    def recurrent(self) -> RecurrentLayout:
        return RecurrentLayout.of(self.sequence, shares_states=not self.legacy_arithmetic)

    @cached_property
    def _read_tokens(self) -> np.ndarray:
        return np.unique(self.sequence.sources)

    def read_rows(self, device: torch.device) -> Rows | None:
        """The tokens whose logits are needed, or None if that is nearly all."""
        tokens = len(self.sequence.ids)
        if len(self._read_tokens) > (1 - FEWEST_UNREAD) * tokens:
            return None
        return Rows(self.indices("read", lambda: self._read_tokens, device), tokens)

    def from_first_read(self, device: torch.device) -> tuple["PackedLayout", Rows]:
        """The layout in which each segment's queries start at its first token that is read, and those queries.

        No token of an image is read but its last, so this layout is causal throughout.
        """
        sequence = self.sequence
        read = self._read_tokens
        segments, firsts = np.unique(np.searchsorted(sequence.query_edges, read, "right") - 1, return_index=True)
        queries = [
            np.arange(*span) for span in zip(read[firsts], np.take(sequence.query_edges, segments + 1), strict=True)
        ]
        keys = [sequence.keys[sequence.key_edges[segment] : sequence.key_edges[segment + 1]] for segment in segments]
        shortened = replace(
            sequence,
            query_edges=np.cumsum([0, *map(len, queries)]).tolist(),
            key_edges=np.cumsum([0, *map(len, keys)]).tolist(),
            keys=np.concatenate(keys),
        )
        layout = PackedLayout(shortened, self.backend, legacy=self.legacy)
        layout.through_cache = self.through_cache
        return layout, Rows(send(np.concatenate(queries), device), len(sequence.ids))

    def split_at_images(self, is_sliding: bool) -> ImageSplit | None:
        """None if such a layer attends causally throughout."""
        if self.images_see_both_ways == "all layers" or (self.images_see_both_ways and is_sliding):
            return self._image_split
        return None

    @cached_property
    def _image_split(self) -> ImageSplit | None:
        sequence = self.sequence
        is_image = sequence.ids < 0
        if not is_image.any():
            return None
        edges = np.union1d(sequence.query_edges, np.flatnonzero(np.diff(is_image)) + 1)
        texts: list[tuple[int, np.ndarray]] = []
        images: list[tuple[int, np.ndarray]] = []
        for start, end in pairwise(edges.tolist()):
            segment = bisect_right(sequence.query_edges, start) - 1
            later = sequence.query_edges[segment + 1] - end
            keys = sequence.keys[sequence.key_edges[segment] : sequence.key_edges[segment + 1] - later]
            (images if is_image[start] else texts).append((end - start, keys))
        text = replace(
            sequence,
            query_edges=np.cumsum([0, *(queries for queries, _ in texts)]).tolist(),
            key_edges=np.cumsum([0, *(len(keys) for _, keys in texts)]).tolist(),
            keys=np.concatenate([keys for _, keys in texts]),
        )
        return ImageSplit(PackedLayout(text, self.backend), images, np.argsort(is_image, kind="stable"))

    def in_chunks(self, size: int) -> "PackedLayout":
        """The layout in which segments end at every `size` positions, and see no key of an earlier chunk."""
        if size in self._chunked:
            return self._chunked[size]
        sequence = self.sequence
        keys = []
        query_edges = [0]
        key_edges = [0]
        for queries, path in zip(self.query_lengths, np.split(sequence.keys, sequence.key_edges[1:-1]), strict=True):
            prefix = len(path) - queries
            for start in range(prefix - prefix % size, len(path), size):
                end = min(start + size, len(path))
                keys.append(path[start:end])
                query_edges.append(query_edges[-1] + end - max(start, prefix))
                key_edges.append(key_edges[-1] + end - start)
        chunked = replace(sequence, query_edges=query_edges, key_edges=key_edges, keys=np.concatenate(keys))
        self._chunked[size] = PackedLayout(chunked, self.backend)
        return self._chunked[size]

    def causal_mask(self, queries: int, keys: int, options: Options, like: Tensor) -> Tensor:
        """`new_mask`, made once for all layers."""
        cache_key = (queries, keys, options.window, options.chunk, like.device, like.dtype)
        if cache_key not in self._cache:
            self._cache[cache_key] = self.new_mask(queries, keys, options, like)
        return self._cache[cache_key]

    def new_mask(self, queries: int, keys: int, options: Options, like: Tensor) -> Tensor:
        """[queries, keys]: an additive mask, aligned bottom right, so the queries are the last of the keys."""
        prefix = keys - queries
        blocked = like.new_full((queries, round_up(keys, MASK_ALIGNMENT)), -torch.inf)
        mask = blocked.triu(prefix + 1)
        if options.window:
            mask.add_(blocked.tril_(prefix - options.window))
        mask = mask[:, :keys]
        if options.chunk:
            for start in range(options.chunk, keys, options.chunk):
                mask[max(0, start - prefix) :, :start] = -torch.inf
        if self.has_sinks:
            mask[:, 0] = 0
        return mask
