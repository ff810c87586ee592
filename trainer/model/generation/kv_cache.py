"""The key-value cache of generation. It is allocated once, with a slot for each completion that is being sampled.

It stores each token once, in one of three parts: the prefix that all prompts share, the rest of a prompt that has
several completions, and a completion's own slot. A prompt with one completion is kept in that completion's slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.model.generation import cached_attention
from trainer.model.generation.cached_attention import CachedLayer, KeysAndValues, Occupancy
from trainer.model.layers.packed_layout import Options, ThroughCache
from trainer.model.transfer import send


@dataclass(frozen=True)
class CacheShape:
    slots: int
    copies: int  # Completions for each prompt.
    prompt_slots: int  # 0 with one copy.
    prefix_length: int
    longest_prompt: int  # Without the prefix.
    longest_completion: int

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The slots and the capacity of each."""
        in_own_slot = 0 if self.prompt_slots else self.longest_prompt
        return [
            (1, self.prefix_length),
            (self.prompt_slots, self.longest_prompt - in_own_slot),
            (self.slots, in_own_slot + self.longest_completion),
        ]


class _Destination(NamedTuple):
    """Where the tokens of a packed sequence are stored. Each array has an entry for each stored token."""

    part: int
    tokens: np.ndarray
    slots: np.ndarray
    places: np.ndarray


class KeyValueCache:
    """It stands in for the `PackedLayout` in the attention function, and gets one token of each completion.

    The completions always fill the first slots.
    """

    def __init__(self, shape: CacheShape, device: torch.device, fused: bool, fixed_shapes: bool = False) -> None:
        """With `fixed_shapes`, no row's length changes the order of another's sums."""
        self._width = shape.parts[-1][1] if fixed_shapes else None
        self.shape = shape
        self.device = device
        self.fused = fused
        self.occupancy = Occupancy.empty(shape.prefix_length, shape.copies)
        self._layers: list[CachedLayer] = []
        self._next_layer = 0
        # For each slot: its prompt's slot, that prompt's length, its own length, its index and its position. A
        # step advances this on the device, so it needs nothing from the host.
        self._shifts = np.zeros(0, dtype=np.int64)
        self._state = torch.zeros(5, shape.slots, dtype=torch.int64, device=device)
        self._state_is_stale = True

    def __len__(self) -> int:
        return len(self.occupancy.lengths)

    @property
    def room(self) -> int:
        """For prompts, each with all its completions."""
        room = (self.shape.slots - len(self)) // self.shape.copies
        return min(room, len(self._free_prompt_slots())) if self.shape.prompt_slots else room

    def _free_prompt_slots(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.shape.prompt_slots), self.occupancy.prompt_slots)

    # Prefill

    def storing_prefix(self) -> ThroughCache:
        tokens = np.arange(self.shape.prefix_length)
        return self._storing(_Destination(0, tokens, np.zeros_like(tokens), tokens), adds_prefix=False)

    def storing_prompts(self, paths: Sequence[np.ndarray], shifts: Sequence[int]) -> ThroughCache:
        """Give these prompts' completions the next slots. `paths` has each one's indices in a packed sequence.

        `shifts` has for each prompt what its images add to the later tokens' positions.
        """
        lengths = np.array(list(map(len, paths)))
        self._shifts = np.append(self._shifts, np.repeat(shifts, self.shape.copies))
        if self.shape.prompt_slots:
            part = 1
            slots = self._free_prompt_slots()[: len(paths)]
            self.occupancy = self.occupancy.extended(slots, lengths, np.zeros_like(lengths))
        else:
            part = 2
            slots = len(self) + np.arange(len(paths))
            self.occupancy = self.occupancy.extended(np.zeros_like(lengths), np.zeros_like(lengths), lengths)
        self._state_is_stale = True
        places = np.concatenate([np.arange(length) for length in lengths])
        destination = _Destination(part, np.concatenate(paths), slots.repeat(lengths), places)
        return self._storing(destination, adds_prefix=self.shape.prefix_length > 0)

    def _storing(self, destination: _Destination, adds_prefix: bool) -> ThroughCache:
        self._next_layer = 0
        tokens, slots, places = send(np.stack(destination[1:]), self.device)

        def through_cache(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            layer = self._take_layer(key, value)
            for stored, states in zip(layer[destination.part], (key, value), strict=True):
                stored[slots, :, places] = states.index_select(0, tokens).to(stored.dtype)
            if not adds_prefix:
                return key, value
            keys, values = (stored[0].transpose(0, 1).to(value.dtype) for stored in layer.prefix)
            return torch.cat([keys, key]), torch.cat([values, value])

        return through_cache

    def _take_layer(self, key: Tensor, value: Tensor) -> CachedLayer:
        if self._next_layer == len(self._layers):
            parts = [self._allocate(key, value, *part) for part in self.shape.parts]
            self._layers.append(CachedLayer(*parts))
        self._next_layer += 1
        return self._layers[self._next_layer - 1]

    def _allocate(self, key: Tensor, value: Tensor, slots: int, capacity: int) -> KeysAndValues:
        _, heads, key_size = key.shape
        values = value.new_zeros(slots, heads, capacity, value.shape[2])
        if self.fused:
            return KeysAndValues(key.new_zeros(slots, heads, capacity, key_size), values)
        # In fp32, so that the scores are, as in training's attention. Transposed, the matmul is twice as fast.
        return KeysAndValues(key.new_zeros(slots, heads, key_size, capacity, dtype=torch.float32).mT, values)

    # Decoding

    def keep(self, rows: np.ndarray) -> None:
        """Slot i gets the completion in slot `rows[i]`. Only those that change their slot are copied."""
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        if len(moved):
            length = int(self.occupancy.lengths[rows[moved]].max())
            sources, targets = send(np.stack([rows[moved], moved]), self.device)
            for layer in self._layers:
                for stored in layer.completions:
                    used = stored[:, :, :length]
                    used.index_copy_(0, targets, used.index_select(0, sources))
        self.occupancy = self.occupancy.selected(rows)
        self._shifts = self._shifts[rows]
        self._state_is_stale = True

    def begin_token(self) -> Tensor:
        """Return each completion's position."""
        self._next_layer = 0
        if self._state_is_stale:
            table = self.occupancy.table()
            self._state[:, : len(self)] = send(np.vstack([table, table[3] + self._shifts]), self.device)
            self._state_is_stale = False
        return self._state[4, : len(self)]

    def end_token(self, advances: np.ndarray | None = None) -> None:
        """By default, every completion has one more token."""
        if advances is None:
            self._state[2:].add_(1)
        else:
            self._state_is_stale = True
        self.occupancy = self.occupancy.advanced(1 if advances is None else advances)

    def position_of(self, row: int) -> tuple[int, int]:
        """Its cached tokens, and what its images add to that for the next one's position."""
        return int(self.occupancy.positions[row]), int(self._shifts[row])

    def extending(self, row: int, count: int) -> ThroughCache:
        """Store `count` more tokens in one slot. Their keys come after all that it has cached."""
        occupancy = self.occupancy
        length = occupancy.lengths[row]
        parts = [
            (0, occupancy.prefix_length),
            (occupancy.prompt_slots[row], occupancy.prompt_lengths[row]),
            (row, length),
        ]
        self.occupancy = occupancy.advanced(count * (np.arange(len(self)) == row))
        self._state_is_stale = True
        self._next_layer = 0

        def through_cache(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            layer = self._take_layer(key, value)
            joined = []
            for of_parts, new in zip(zip(*layer, strict=True), (key, value), strict=True):
                of_parts[-1][row, :, length : length + count] = new.transpose(0, 1)
                cached = [stored[slot, :, :size] for stored, (slot, size) in zip(of_parts, parts, strict=True) if size]
                joined.append(torch.cat([*(states.transpose(0, 1).to(value.dtype) for states in cached), new]))
            return joined[0], joined[1]

        return through_cache

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
        """Store the next layer's key and value, and attend. Takes and returns [completions, heads, size]."""
        layer = self._take_layer(key, value)
        scale = options.scale or query.shape[-1] ** -0.5
        if not self.fused:
            return cached_attention.attend(query, key, value, layer, self.occupancy, scale, options, sinks, self._width)
        from trainer.model.kernels import decode

        cached = [stored for part in layer for stored in part]
        return decode.attend((query, key, value), cached, self._state, sinks, scale, options.window, options.softcap)
