"""Decoders on transformers' own attention and cache, which work for any model."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from trainer.data.images.image import ids_among
from trainer.model import structure
from trainer.model.generation.requests import Prompt
from trainer.model.layers import recurrent
from trainer.model.runner import ModelRunner
from trainer.model.transfer import send

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def needs_transformers_cache(model: PreTrainedModel) -> bool:
    """Whether its layers keep more than keys and values, or take a token's position from transformers' cache."""
    config = model.config.get_text_config()
    reads_position = any(getattr(config, name, None) for name in ("attention_chunk_size", "attn_temperature_tuning"))
    return bool(recurrent.layers_of(model) or structure.rope_switch(model.config) or reads_position)


class PaddedDecoder:
    """Implements `scheduler.Decoder`. Prompts are padded on the left, and new ones wait until a batch has ended."""

    tokens_per_wait = 1
    ids: Tensor  # [completions, tokens], with the prompts.
    mask: np.ndarray  # False for padding.
    shifts: np.ndarray  # [completions, 1]: what a prompt's images add to the later tokens' positions.

    def __init__(self, runner: ModelRunner, slots: int = 1, copies: int = 1) -> None:
        self.runner = runner
        self.prompts_at_once = max(1, slots // copies)
        self.copies = copies
        self.rows = 0
        self.forward_parameters = inspect.signature(runner.model.forward).parameters
        cache_arguments = [name for name in CACHE_ARGUMENTS if name in self.forward_parameters]
        self.cache_argument = cache_arguments[0] if cache_arguments else "past_key_values"
        self.cache: Cache | None = None
        self.cached_tokens = 0
        self.is_recurrent = not getattr(runner.model.config.get_text_config(), "num_attention_heads", None)

    def admit(self, waiting: Sequence[Prompt]) -> list[Tensor | None]:
        if self.rows:
            return []
        prompts = [prompt.ids for prompt in waiting[: self.prompts_at_once]]
        self._start(prompts)
        return [None] * len(prompts)

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        lengths = np.array(list(map(len, prompts)))
        self.mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        ids = np.zeros(self.mask.shape, dtype=np.int64)
        ids[self.mask] = np.concatenate(prompts)
        self.ids = send(ids, self.runner.device)
        vision = self.runner.vision
        self.shifts = np.array([[vision.shift_after(prompt) if vision else 0] for prompt in prompts])
        self._next_logits = self._run().repeat_interleave(self.copies, 0)
        self.keep(np.arange(len(prompts)).repeat(self.copies))

    def logits(self) -> Tensor:
        return self._next_logits

    def keep(self, rows: np.ndarray) -> None:
        self.rows = len(rows)
        if not self.rows:
            self._end_batch()
            return
        index = send(rows, self.runner.device)
        self.ids = self.ids.index_select(0, index)
        self.mask = self.mask[rows]
        self.shifts = self.shifts[rows]
        if self.cache is not None:
            self.cache.reorder_cache(index)

    def _end_batch(self) -> None:
        self.cache = None

    def step(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)[:, None]], 1)
        self.mask = np.pad(self.mask, ((0, 0), (0, 1)), constant_values=True)
        if self.ids.shape[1] - 1 == structure.rope_switch(self.runner.model.config):
            self.cache = None  # LongRoPE changes every position's angles here.
        self._next_logits = self._run()

    def _run(self) -> Tensor:
        device = self.runner.device
        start = 0 if self.cache is None else self.cached_tokens
        new_ids = self.ids[:, start:]
        mask = self.mask[:, start:] if self.is_recurrent else self.mask
        positions = (self.mask.cumsum(1) - 1).clip(min=0)[:, start:].copy()
        shifted = send(positions + self.shifts, device)
        optional = {"position_ids": shifted, "logits_to_keep": 1, self.cache_argument: self.cache}
        inputs = {name: value for name, value in optional.items() if name in self.forward_parameters}
        inputs |= {"input_ids": new_ids, "attention_mask": send(mask, device, torch.int64), "use_cache": True}
        vision = self.runner.vision
        if not start and vision and vision.is_in([ids := new_ids.cpu().numpy()]):
            inputs |= {"position_ids": send(positions, device)} | vision.padded(ids, positions)
        output = self.runner.model(**inputs)
        self.runner.sampled_tokens += new_ids.numel()
        # If the model returns no cache, each token reads the whole sequence again.
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        self.cached_tokens = self.ids.shape[1]
        return output.logits[:, -1].float()


class ConversationDecoder(PaddedDecoder):
    """Takes one prompt after another, and reuses the cache of the previous prompt and its completion."""

    def _end_batch(self) -> None:
        """The cache stays."""

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        if self.cache is not None:
            (prompt,) = prompts
            cached_ids = self.ids[0, : self.cached_tokens].tolist()
            # The last token always runs, for its logits.
            length = _common_length(cached_ids, prompt[:-1])
            self._rewind(self.cache, 0 if ids_among(prompt[length:]) else length)  # An image needs a whole pass.
        super()._start(prompts)

    def _rewind(self, cache: Cache, length: int) -> None:
        if needs_transformers_cache(self.runner.model) or self.is_recurrent or not length:
            self.cache = None
        elif length < self.cached_tokens:
            try:
                cache.crop(length - self.cached_tokens)
            except RuntimeError:  # A sliding window has dropped what it would need.
                self.cache = None
        self.cached_tokens = length


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))
