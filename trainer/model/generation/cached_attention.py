"""Attention over the key-value cache in plain matmuls: for a CPU, and as the reference of a GPU's kernel."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.model.layers.packed_layout import Options
from trainer.model.transfer import send

BLOCK = 128  # Keys.
Multiply = Callable[[Tensor, Tensor, "Occupancy"], Tensor]


class KeysAndValues(NamedTuple):
    keys: Tensor  # [slots, key heads, capacity, size]
    values: Tensor


class CachedLayer(NamedTuple):
    prefix: KeysAndValues
    prompts: KeysAndValues
    completions: KeysAndValues


@dataclass(frozen=True)
class Occupancy:
    """What the cache holds before a token. Each array has an entry for each completion."""

    prefix_length: int
    copies: int
    prompt_slots: np.ndarray
    copy_numbers: np.ndarray
    prompt_lengths: np.ndarray  # In the prompts' part.
    lengths: np.ndarray  # In its own slot.
    _sent: dict[Hashable, Tensor] = field(default_factory=dict, init=False)  # All layers share these.

    @classmethod
    def empty(cls, prefix_length: int, copies: int) -> "Occupancy":
        return cls(prefix_length, copies, *np.zeros((4, 0), dtype=np.int64))

    @property
    def _columns(self) -> np.ndarray:
        return np.stack([self.prompt_slots, self.copy_numbers, self.prompt_lengths, self.lengths])

    def extended(self, prompt_slots: np.ndarray, prompt_lengths: np.ndarray, lengths: np.ndarray) -> "Occupancy":
        """With the completions of more prompts. Each argument has an entry for each prompt."""
        added = np.stack([prompt_slots, prompt_slots, prompt_lengths, lengths]).repeat(self.copies, 1)
        added[1] = np.arange(added.shape[1]) % self.copies
        return Occupancy(self.prefix_length, self.copies, *np.concatenate([self._columns, added], 1))

    def selected(self, rows: np.ndarray) -> "Occupancy":
        return Occupancy(self.prefix_length, self.copies, *self._columns[:, rows])

    def advanced(self, tokens: np.ndarray | int) -> "Occupancy":
        return replace(self, lengths=self.lengths + tokens)

    @property
    def positions(self) -> np.ndarray:
        return self.prefix_length + self.prompt_lengths + self.lengths

    def table(self) -> np.ndarray:
        return np.stack([self.prompt_slots, self.prompt_lengths, self.lengths, self.positions])

    def sent(self, name: Hashable, make: Callable[[], np.ndarray], device: torch.device) -> Tensor:
        if (name, device) not in self._sent:
            self._sent[name, device] = send(make(), device)
        return self._sent[name, device]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: CachedLayer,
    occupancy: Occupancy,
    scale: float,
    options: Options,
    sinks: Tensor | None,
    slot_width: int | None = None,
) -> Tensor:
    count, heads, size = query.shape
    key_heads = key.shape[1]
    slots, places = occupancy.sent("new", lambda: np.stack([np.arange(count), occupancy.lengths]), query.device)
    layer.completions.keys[slots, :, places] = key.float()
    layer.completions.values[slots, :, places] = value

    widths = [
        occupancy.prefix_length,
        int(occupancy.prompt_lengths.max()),
        slot_width or int(occupancy.lengths.max()) + 1,
    ]
    ways: list[tuple[Multiply, Multiply]] = [(_by_prefix, _by_prefix), (_by_prompt, _by_prompt), (_by_slot, _by_slot)]
    if slot_width:
        ways[-1] = (_scores_in_blocks, _values_in_blocks)
    parts = [
        (way, part.keys[:, :, :width], part.values[:, :, :width])
        for way, part, width in zip(ways, layer, widths, strict=True)
        if width
    ]
    query = (query.float() * scale).view(count, key_heads, -1, size)
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.cat([score(query, keys.mT, occupancy) for (score, _), keys, _ in parts], -1)
        if options.softcap:
            scores.div_(options.softcap).tanh_().mul_(options.softcap)
        scores.add_(occupancy.sent(options.window, lambda: _mask(occupancy, widths, options.window), query.device))
        if sinks is not None:  # A sink has no value.
            scores = torch.cat([scores, sinks.float().view(1, key_heads, -1, 1).expand(count, -1, -1, -1)], -1)
        weights = scores.softmax(-1).to(value.dtype)[..., : sum(widths)].split(list(filter(None, widths)), -1)
        *shared, output = (
            weigh(of_part, values, occupancy) for ((_, weigh), _, values), of_part in zip(parts, weights, strict=True)
        )
    for of_part in shared:
        output.add_(of_part)
    return output.view(count, heads, -1)


def _mask(occupancy: Occupancy, widths: list[int], window: int | None) -> np.ndarray:
    """[completions, 1, 1, keys of all parts], to be added to the scores."""
    count = len(occupancy.lengths)
    lengths = np.stack([np.full(count, occupancy.prefix_length), occupancy.prompt_lengths, occupancy.lengths + 1], 1)
    starts = lengths.cumsum(1) - lengths
    places = np.concatenate([np.arange(width) for width in widths])
    is_hidden = places >= lengths.repeat(widths, 1)
    if window:
        is_hidden |= starts.repeat(widths, 1) + places <= occupancy.positions[:, None] - window
    return np.where(is_hidden, np.float32(-np.inf), np.float32(0))[:, None, None]


# Each multiplies `rows`, which is [completions, key heads, group, columns], by one part's matrices.


def _by_slot(rows: Tensor, matrices: Tensor, _occupancy: Occupancy) -> Tensor:
    return rows @ matrices[: len(rows)]


def _used_blocks(occupancy: Occupancy) -> list[slice]:
    """Their shapes are fixed, and one that only another row uses adds an exact zero, so no row changes another."""
    return [slice(start, start + BLOCK) for start in range(0, int(occupancy.lengths.max()) + 1, BLOCK)]


def _scores_in_blocks(rows: Tensor, keys: Tensor, occupancy: Occupancy) -> Tensor:
    scores = rows.new_zeros(*rows.shape[:-1], keys.shape[-1])
    for block in _used_blocks(occupancy):
        scores[..., block] = _by_slot(rows, keys[..., block], occupancy)
    return scores


def _values_in_blocks(weights: Tensor, values: Tensor, occupancy: Occupancy) -> Tensor:
    products = (_by_slot(weights[..., block], values[:, :, block], occupancy) for block in _used_blocks(occupancy))
    return reduce(Tensor.add_, products)


def _by_prefix(rows: Tensor, matrices: Tensor, _occupancy: Occupancy) -> Tensor:
    product = rows.transpose(0, 1).flatten(1, 2) @ matrices[0]
    return product.unflatten(1, (len(rows), -1)).transpose(0, 1)


def _by_prompt(rows: Tensor, matrices: Tensor, occupancy: Occupancy) -> Tensor:
    """A prompt's matrix is read once for all its completions. A finished one's place takes any row."""
    prompts = int(occupancy.prompt_slots.max()) + 1
    places = occupancy.prompt_slots * occupancy.copies + occupancy.copy_numbers

    def row_of_each_place() -> np.ndarray:
        row_numbers = np.zeros(prompts * occupancy.copies, dtype=np.int64)
        row_numbers[places] = np.arange(len(places))
        return row_numbers

    grouped = rows.index_select(0, occupancy.sent("rows", row_of_each_place, rows.device))
    product = grouped.unflatten(0, (prompts, -1)).transpose(1, 2).flatten(2, 3) @ matrices[:prompts]
    by_place = product.unflatten(2, (occupancy.copies, -1)).transpose(1, 2).flatten(0, 1)
    return by_place.index_select(0, occupancy.sent("places", lambda: places, rows.device))
