"""Turn token ids that have images into a model's inputs.

The features enter at the decoder, by their places. So a placeholder that the model has sampled stays a token.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.data.batching.prefix_tree import PackedSequence
from trainer.data.images import decoding
from trainer.data.images.image import ids_among
from trainer.data.images.processor import ImageProcessor
from trainer.distributed.machine import Machine
from trainer.model.loading import towers
from trainer.model.loading.source import ModelSource
from trainer.model.transfer import send
from trainer.model.vision.prefetch import Prefetcher
from trainer.model.vision.tower import AttachedTower, FrozenTower, Tower

ModelInputs = dict[str, Any]  # The keyword arguments of the model's forward pass.


class _Features(NamedTuple):
    places: Tensor  # Among all the batch's tokens.
    values: Tensor  # [levels, places, hidden]


class Vision:
    def __init__(
        self,
        model: PreTrainedModel,
        source: ModelSource,
        processor: ImageProcessor,
        machine: Machine,
        cache_dir: str | None,
    ) -> None:
        """If `model` was loaded without its tower, that of `source` is used."""
        is_attached = towers.for_images(model)
        tower: Tower = (
            AttachedTower(model, machine) if is_attached else FrozenTower(source, processor, machine, cache_dir)
        )
        self.processor = processor
        self.family = processor.family
        self._tower = tower
        self._device = machine.device
        self._pixels = Prefetcher(processor, tower.needs_pixels)
        self._grid = lru_cache(4096)(self._find_grid)
        model.get_decoder().register_forward_pre_hook(_insert_features, with_kwargs=True)

    def is_in(self, sequences: Iterable[np.ndarray]) -> bool:
        return bool(self.processor.library) and any(ids.min(initial=0) < 0 for ids in sequences)

    def expect(self, sequences: Iterable[Sequence[int] | np.ndarray]) -> None:
        """Begin to decode the images of these sequences, which come next."""
        if self.processor.library:
            self._pixels.expect(image_id for ids in sequences for image_id in ids_among(ids))

    # Inputs. They replace those of the same names that text alone would have.

    def packed(self, sequence: PackedSequence) -> ModelInputs:
        inputs = self._tokens_and_features(sequence.ids[None])
        lengths = np.diff(sequence.query_edges)
        shifts = [
            self._shifts(ids)[:, -1 - length : -1] for ids, length in zip(sequence.histories, lengths, strict=True)
        ]
        return inputs | self._positions(sequence.positions[None], np.concatenate(shifts, 1)[:, None])

    def padded(self, ids: np.ndarray, positions: np.ndarray) -> ModelInputs:
        """For the model's own attention. Both are [rows, tokens]."""
        inputs = self._tokens_and_features(ids)
        if self.family.token_types_argument:
            inputs[self.family.token_types_argument] = send(ids < 0, self._device, torch.int64)
        return inputs | self._positions(positions, np.stack([self._shifts(row)[:, :-1] for row in ids], 1))

    def _tokens_and_features(self, ids: np.ndarray) -> ModelInputs:
        inputs: ModelInputs = {"input_ids": send(self.processor.with_placeholders(ids), self._device)}
        places = np.flatnonzero(ids < 0)
        filling = ids.flatten()[places]
        by_image = {each: self._tower.features(each, partial(self._pixels.take, each)) for each in ids_among(filling)}
        pieces = []
        start = 0
        while start < len(filling):
            pieces.append(by_image[filling[start]])
            end = start + pieces[-1].shape[1]
            assert end <= len(filling) and (filling[start:end] == filling[start]).all(), "an image is not whole"
            start = end
        if pieces:
            inputs["image_features"] = _Features(send(places, self._device), torch.cat(pieces, 1))
        return inputs

    # Positions in three dimensions: an image's tokens have a row and a column, and take up only its longer side.

    def _positions(self, positions: np.ndarray, shifts: np.ndarray) -> ModelInputs:
        if not shifts.any():
            return {}
        return {"position_ids": send(np.concatenate([positions[None], positions + shifts]), self._device)}

    def shift_after(self, ids: Sequence[int] | np.ndarray) -> int:
        """What the positions of the tokens that follow these differ by from their indices."""
        return int(self._shifts(np.asarray(ids))[0, -1]) if self.processor.library else 0

    def _shifts(self, ids: np.ndarray) -> np.ndarray:
        """[3, tokens + 1]: each token's position minus its index, and then those of a token that follows."""
        shifts = np.zeros((3, len(ids) + 1), dtype=np.int64)
        if not self.family.has_grid:
            return shifts
        edges = np.flatnonzero(np.diff(ids < 0, prepend=False, append=False))
        for start, end in list(pairwise(edges))[::2]:
            rows, columns = self._grid(int(ids[start]))
            index = np.arange(end - start)
            shifts[:, start:end] += np.stack([0 * index, index // columns, index % columns]) - index
            shifts[:, end:] += max(rows, columns) - len(index)
        return shifts

    def _find_grid(self, image_id: int) -> tuple[int, int]:
        return self.family.grid(decoding.size_of(self.processor.library[image_id]))


def _insert_features(
    _decoder: nn.Module, arguments: tuple[Any, ...], inputs: ModelInputs
) -> tuple[tuple[Any, ...], ModelInputs]:
    features: _Features | None = inputs.pop("image_features", None)
    if features is None:
        return arguments, inputs
    embeddings = inputs["inputs_embeds"]
    places = features.places.to(embeddings.device)
    first, *deeper = features.values.to(embeddings)
    inputs["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, places, first).view(embeddings.shape)
    if deeper:
        is_image = places.new_zeros(embeddings.shape[:2].numel(), dtype=torch.bool).index_fill_(0, places, True)
        inputs |= {"visual_pos_masks": is_image.view(embeddings.shape[:2]), "deepstack_visual_embeds": deeper}
    return arguments, inputs
