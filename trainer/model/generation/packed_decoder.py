"""The fast decoder. Prompts run as packed sequences, as in training, and completions in the slots of one cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trainer.model.generation import prefill
from trainer.model.generation.kv_cache import CacheShape, KeyValueCache
from trainer.model.generation.prefill import Prefill
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.runner import ModelRunner

TOKENS_PER_WAIT = {"cpu": 1, "cuda": 16}
FEWEST_FREE = 1 / 8  # Of the slots. A prefill reads all weights, so it waits for several prompts.
SHORTEST_PREFIX = 8  # Below this, a copy for each prompt costs less than two more matmuls in every layer.
PROMPT_SLOTS_PER_GROUP = 2  # A prompt stays until its last completion ends.


class PackedDecoder:
    """Implements `scheduler.Decoder`."""

    def __init__(
        self,
        runner: ModelRunner,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        slots: int,
        fixed_shapes: bool = False,
    ) -> None:
        self.runner = runner
        self.tokens_per_wait = 1 if sampling.grammar else TOKENS_PER_WAIT[runner.device.type]
        self.prefix = _shared_prefix(prompts) if runner.forward_path.share else []
        groups = min(len(prompts), max(1, slots // sampling.copies))
        shape = CacheShape(
            slots=groups * sampling.copies,
            copies=sampling.copies,
            prompt_slots=min(len(prompts), PROMPT_SLOTS_PER_GROUP * groups) if sampling.copies > 1 else 0,
            prefix_length=len(self.prefix),
            longest_prompt=max(len(prompt.ids) for prompt in prompts) - len(self.prefix),
            longest_completion=sampling.max_new_tokens + self.tokens_per_wait,
        )
        self.cache = KeyValueCache(shape, runner.device, runner.forward_path.fused_decoding, fixed_shapes)
        self._hidden: Tensor | None = None  # [rows, hidden]: what the head gets next.
        self._is_filling = True

    def admit(self, waiting: Sequence[Prompt]) -> list[Tensor | None]:
        cache = self.cache
        has_enough_room = cache.shape.slots - len(cache) >= FEWEST_FREE * cache.shape.slots
        self._is_filling = bool(cache.room) and (self._is_filling or has_enough_room)
        if not self._is_filling:
            return []
        runner = self.runner
        if self._hidden is None and self.prefix:
            Prefill.of([Prompt(self.prefix)], share=False).run(runner, cache.storing_prefix())
        lengths = [len(prefill.inputs_of(prompt)) - len(self.prefix) for prompt in waiting[: cache.room]]
        count = max(1, int((np.cumsum(lengths) <= prefill.TOKENS_AT_ONCE[runner.device.type]).sum()))
        packed = Prefill.of(waiting[:count], runner.forward_path.share, cached=len(self.prefix))
        earlier = [self._hidden] if len(cache) and self._hidden is not None else []
        shifts = [runner.vision.shift_after(prompt.ids) if runner.vision else 0 for prompt in packed.prompts]
        hidden, references = packed.run(runner, cache.storing_prompts(packed.paths, shifts))
        self._hidden = torch.cat([*earlier, hidden.repeat_interleave(cache.shape.copies, 0)])
        return references

    def logits(self) -> Tensor:
        assert self._hidden is not None
        return self.runner.logits(self._hidden)

    def keep(self, rows: np.ndarray) -> None:
        self.cache.keep(rows)

    def step(self, tokens: Tensor, advances: np.ndarray | None = None) -> None:
        """A row that doesn't advance computes something that is never used."""
        runner = self.runner
        inputs = runner.packed_inputs(tokens.to(runner.device), self.cache.begin_token(), self.cache)
        self._hidden = runner.head_inputs(inputs, None)
        self.cache.end_token(advances)
        runner.sampled_tokens += len(tokens) if advances is None else int(advances.sum())

    def extend(self, row: int, ids: Sequence[int]) -> None:
        """Add several tokens to one row."""
        assert self._hidden is not None
        cached, shift = self.cache.position_of(row)
        sequence = Prefill.of([Prompt([0] * cached + list(ids))], share=False, cached=cached).sequence
        sequence = replace(sequence, positions=sequence.positions + shift)
        (self._hidden[row],) = prefill.hidden_states(self.runner, sequence, self.cache.extending(row, len(ids)))


def _shared_prefix(prompts: Sequence[Prompt]) -> list[int]:
    """What all prompts start with, if that is worth a part of its own. It has no image, and needs no logits."""
    if len(prompts) == 1:
        return []
    limit = min(len(prompt.ids) for prompt in prompts)
    limit = min([limit, *(int(prompt.reference.trained.argmax()) for prompt in prompts if prompt.reference)]) - 1
    starts = np.array([prompt.ids[:limit] for prompt in prompts])
    length = int(((starts == starts[0]).all(0) & (starts[0] >= 0)).cumprod().sum())
    return starts[0, :length].tolist() if length >= SHORTEST_PREFIX else []
