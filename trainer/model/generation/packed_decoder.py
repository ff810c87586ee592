"""The fast decoder. Prompts run as packed sequences, as in training, and completions in the slots of one cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching import prefix_tree
from trainer.data.batching.prefix_tree import PackedSequence
from trainer.data.store.examples import Tokens
from trainer.model import head
from trainer.model.generation.kv_cache import CacheShape, KeyValueCache, ThroughCache
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.layers.fused import Projection
from trainer.model.runner import ModelRunner
from trainer.model.transfer import send

TOKENS_PER_WAIT = {"cpu": 1, "cuda": 16}
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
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
        stacked_head: Projection | None,
    ) -> None:
        self.runner = runner
        self.stacked_head = stacked_head
        self.tokens_per_wait = TOKENS_PER_WAIT[runner.device.type]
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
        self.cache = KeyValueCache(shape, runner.device, runner.forward_path.fused_decoding)
        self._hidden: Tensor | None = None  # [rows, hidden]: what the head gets next.
        self._is_filling = True

    def admit(self, waiting: Sequence[Prompt]) -> list[Tensor | None]:
        cache = self.cache
        has_enough_room = cache.shape.slots - len(cache) >= FEWEST_FREE * cache.shape.slots
        self._is_filling = bool(cache.room) and (self._is_filling or has_enough_room)
        if not self._is_filling:
            return []
        if self._hidden is None and self.prefix:
            sequence, _ = _pack([np.array(self.prefix)], share=False)
            self._prefill(replace(sequence, sources=sequence.sources[-1:]), cache.storing_prefix())
        inputs = [_inputs(prompt)[len(self.prefix) :] for prompt in waiting[: cache.room]]
        fitting = np.cumsum(list(map(len, inputs))) <= PREFILL_TOKENS[self.runner.device.type]
        count = max(1, int(fitting.sum()))
        return self._admit(waiting[:count], inputs[:count])

    def _admit(self, prompts: Sequence[Prompt], inputs: list[np.ndarray]) -> list[Tensor | None]:
        skipped = len(self.prefix)
        sequence, paths = _pack(inputs, self.runner.forward_path.share)
        prompt_paths = [path[: len(prompt.ids) - skipped] for prompt, path in zip(prompts, paths, strict=True)]
        labels = [np.flatnonzero(prompt.reference.trained if prompt.reference else []) for prompt in prompts]
        label_sources = [path[places - 1 - skipped] for path, places in zip(paths, labels, strict=True)]
        last_tokens = np.array([path[-1] for path in prompt_paths]).repeat(self.cache.shape.copies)
        sequence = replace(sequence, sources=np.concatenate([last_tokens, *label_sources]))

        rows = len(self.cache)
        hidden = self._prefill(_after_prefix(sequence, skipped), self.cache.storing_prompts(prompt_paths))
        new_rows = hidden[: len(last_tokens)]
        self._hidden = torch.cat([self._hidden, new_rows]) if rows and self._hidden is not None else new_rows
        return self._score(prompts, labels, hidden[len(last_tokens) :])

    def _score(self, prompts: Sequence[Prompt], labels: list[np.ndarray], hidden: Tensor) -> list[Tensor | None]:
        runner = self.runner
        if not len(hidden):
            return [None] * len(prompts)
        assert runner.forward_path.rule
        targets = [prompt.reference.ids[prompt.reference.trained] for prompt in prompts if prompt.reference]
        sent = send(np.concatenate(targets), runner.device, torch.int64)
        scores = head.token_scores(runner.model.get_output_embeddings(), runner.forward_path.rule, hidden, sent)
        return [part if len(part) else None for part in scores.split(list(map(len, labels)))]

    def _prefill(self, sequence: PackedSequence, through_cache: ThroughCache) -> Tensor:
        runner = self.runner
        layout = runner.forward_path.layout(sequence)
        layout.through_cache = through_cache
        ids, positions = send(np.stack([sequence.ids, sequence.positions]), runner.device)
        runner.sampled_tokens += len(ids)
        return runner.head_inputs(runner.packed_inputs(ids, positions, layout), send(sequence.sources, runner.device))

    def logits(self) -> Tensor:
        rule = self.runner.forward_path.rule
        assert rule and self._hidden is not None
        if self.stacked_head:
            return rule(self.stacked_head(self._hidden))
        return head.logits(self.runner.model.get_output_embeddings(), rule, self._hidden)

    def keep(self, rows: np.ndarray) -> None:
        self.cache.keep(rows)

    def step(self, tokens: Tensor) -> None:
        runner = self.runner
        inputs = runner.packed_inputs(tokens.to(runner.device), self.cache.begin_token(), self.cache)
        self._hidden = runner.head_inputs(inputs, None)
        self.cache.end_token()
        runner.sampled_tokens += len(tokens)


def _inputs(prompt: Prompt) -> np.ndarray:
    return prefix_tree.inputs_of(prompt.reference) if prompt.reference else np.array(prompt.ids)


def _shared_prefix(prompts: Sequence[Prompt]) -> list[int]:
    """What all prompts start with, if that is worth a part of its own. It has no token whose logits are needed."""
    if len(prompts) == 1:
        return []
    limit = min(len(prompt.ids) for prompt in prompts)
    limit = min([limit, *(int(prompt.reference.trained.argmax()) for prompt in prompts if prompt.reference)]) - 1
    starts = np.array([prompt.ids[:limit] for prompt in prompts])
    length = int((starts == starts[0]).all(0).cumprod().sum())
    return starts[0, :length].tolist() if length >= SHORTEST_PREFIX else []


def _pack(inputs: list[np.ndarray], share: bool) -> tuple[PackedSequence, list[np.ndarray]]:
    """The packed sequence, and where each one's tokens are in it."""
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tolist())  # Only neighbours share.
    # With a dummy label at the end, every token is an input, and `sources` says where it is.
    examples = [Tokens(np.append(inputs[index], 0), np.arange(len(inputs[index]) + 1) > 0) for index in order]
    sequence = prefix_tree.pack(examples, share)
    paths = np.split(sequence.sources, np.cumsum([len(inputs[index]) for index in order]))
    return sequence, [paths[index] for index in np.argsort(order)]


def _after_prefix(sequence: PackedSequence, length: int) -> PackedSequence:
    """Each segment also attends to the cached prefix, whose keys follow the sequence's own."""
    prefix = len(sequence.ids) + np.arange(length)
    starts = sequence.key_edges[:-1]
    return replace(
        sequence,
        positions=sequence.positions + length,
        keys=np.insert(sequence.keys, np.repeat(starts, length), np.tile(prefix, len(starts))),
        key_edges=[edge + segment * length for segment, edge in enumerate(sequence.key_edges)],
    )
