"""Seeded generation, for training, `eval` and `chat`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.data.templates import reasoning
from trainer.data.templates.formatter import Formatter
from trainer.model import structure
from trainer.model.generation import draws, episode_scheduler, packed_decoder, stacking
from trainer.model.generation.episode_scheduler import EpisodeScheduler
from trainer.model.generation.packed_decoder import PackedDecoder
from trainer.model.generation.padded_decoder import ConversationDecoder, PaddedDecoder, needs_transformers_cache
from trainer.model.generation.requests import DecodedCompletion, Prompt, SampledCompletion, SamplingParams, Turns
from trainer.model.generation.scheduler import Scheduler
from trainer.model.layers import attention
from trainer.model.runner import PADDED, ModelRunner

MOST_SLOTS = {"cpu": 64, "cuda": 256}
PADDED_SLOTS = 16
CPU_CACHE_BYTES = 2 << 30
PROMPTS_PER_CACHE = 4096
SIMILAR_LENGTHS = 64  # Tokens. A cache for shorter prompts must save more than this.


@contextmanager
def default_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """Temporarily reduce the model's generation config to token ids: `generate` fills unset options from it."""
    config = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id, pad_token_id=config.pad_token_id
    )
    try:
        yield
    finally:
        model.generation_config = config


@dataclass(frozen=True)
class Generator:
    runner: ModelRunner
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    between_tokens: Callable[[], None] = lambda: None  # May raise, to end generation early.
    decoder: ConversationDecoder | None = None  # Keeps its cache from one call to the next.
    with_think_tags: Callable[[str], str] = lambda text: text  # Rewrites a family's reasoning marks as `<think>`.

    @classmethod
    def of(cls, runner: ModelRunner, formatter: Formatter, decoder: ConversationDecoder | None = None) -> "Generator":
        """It stops at the same tokens as the saved model."""
        stop_ids = formatter.stop_ids(getattr(runner.model.generation_config, "eos_token_id", None))
        return cls(
            runner, formatter.tokenizer, stop_ids, decoder=decoder, with_think_tags=formatter.normalize_completion
        )

    def decode(self, ids: Sequence[int]) -> DecodedCompletion:
        """The text up to the first stop token."""
        end = next((position for position, token in enumerate(ids) if token in self.stop_ids), None)
        text = self.with_think_tags(self.tokenizer.decode(list(ids[:end])))
        return DecodedCompletion(text.strip(), stopped=end is not None)

    def prompt_text(self, ids: Sequence[int]) -> str:
        vision = self.runner.vision
        return self.tokenizer.decode(vision.processor.with_placeholders(ids) if vision else list(ids))

    def scored_text(self, completion: SampledCompletion) -> str:
        """What a reward function gets. As in TRL, it has no special tokens, and keeps its outer spaces."""
        ids = completion.ids[:-1] if completion.stopped else completion.ids
        raw = self.tokenizer.decode(ids)
        without_special = self.tokenizer.decode(ids, skip_special_tokens=True)
        tagged = self.with_think_tags(raw)
        # Special tokens may be all that tells the reasoning from the answer.
        loses_tags = any(tag in tagged and tag not in without_special for tag in (reasoning.OPEN, reasoning.CLOSE))
        return tagged if loses_tags or tagged != raw else without_special

    def greedy(self, prompts: Sequence[list[int]], max_new_tokens: int) -> list[DecodedCompletion]:
        """The greedy completion of each prompt."""
        completions = self.sample_by_length(list(map(Prompt, prompts)), SamplingParams(max_new_tokens))
        return [self.decode(completion.ids) for completion in completions]

    def sample_by_length(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, slots: int | None = None
    ) -> list[SampledCompletion]:
        """One completion for each prompt. Prompts of similar lengths share a cache, which is as wide as the longest."""
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
        completions: dict[int, SampledCompletion] = {}
        with self.prepared():
            while order:
                width = len(prompts[order[0]].ids) + sampling.max_new_tokens
                shortest = width / 2 - max(sampling.max_new_tokens, SIMILAR_LENGTHS)
                batch = [index for index in order[:PROMPTS_PER_CACHE] if len(prompts[index].ids) >= shortest]
                del order[: len(batch)]
                chosen = [prompts[index] for index in batch]
                sampled = self._sample(chosen, sampling, slots or self._slots_that_fit(width))
                completions.update(zip(batch, sampled, strict=True))
        return [completions[index] for index in range(len(prompts))]

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        slots: int | None = None,
        on_token: Callable[[list[SampledCompletion]], None] = lambda _: None,
    ) -> list[SampledCompletion]:
        """Each prompt's completions in turn. At most `slots` of them are sampled at once; by default, all."""
        with self.prepared():
            return self._sample(prompts, sampling, slots or len(prompts) * sampling.copies, on_token)

    def episodes(self, prompts: Sequence[Prompt], sampling: SamplingParams, turns: Turns) -> list[SampledCompletion]:
        """Each prompt's episodes in turn, all at once. `max_new_tokens` bounds an episode, with its tools' results."""
        model = self.runner.model
        end = max(len(prompt.ids) for prompt in prompts) + sampling.max_new_tokens
        has_room = structure.is_rotary(model.config) or end < (structure.position_limit(model.config) or sys.maxsize)
        with self.prepared():
            if not (self.is_packed and has_room and end <= (structure.longest_batched(model.config) or end)):
                return episode_scheduler.in_rounds(self.sample, prompts, sampling, turns, self.between_tokens)
            self.runner.expect(prompt.ids for prompt in prompts)
            decoder = PackedDecoder(self.runner, prompts, sampling, len(prompts) * sampling.copies, fixed_shapes=True)
            rows_interact = _rows_interact(model)
            scheduler = EpisodeScheduler(decoder, sampling, self.stop_ids, self.between_tokens, turns, rows_interact)
            return scheduler.run(prompts)

    def turn_text(self, ids: Sequence[int]) -> str:
        return self.scored_text(SampledCompletion(list(ids), stopped=bool(ids) and ids[-1] in self.stop_ids))

    @cached_property
    def is_packed(self) -> bool:
        runner = self.runner
        return not (self.decoder or runner.forward_path.backend == PADDED or needs_transformers_cache(runner.model))

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Set the model up for generating. To do that once for many calls, make them inside."""
        runner = self.runner
        with torch.no_grad(), runner.evaluating(), ExitStack() as held:
            if self.is_packed:
                held.enter_context(stacking.stacked_weights(runner))
            with runner.autocast():
                yield

    def _sample(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        slots: int,
        on_token: Callable[[list[SampledCompletion]], None] = lambda _: None,
    ) -> list[SampledCompletion]:
        config = self.runner.model.config
        longest = max(len(prompt.ids) for prompt in prompts)
        # A model with learned positions can't generate past its last one.
        position_limit = (None if structure.is_rotary(config) else structure.position_limit(config)) or sys.maxsize
        end = longest + sampling.max_new_tokens
        overrun = max(packed_decoder.TOKENS_PER_WAIT.values())
        # The longest prompt must not cut the others' completions short, or change them.
        if len(prompts) > 1 and (end + overrun > position_limit or end > (structure.longest_batched(config) or end)):
            return [sample for prompt in prompts for sample in self._sample([prompt], sampling, slots)]
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, position_limit - longest))
        if sampling.max_new_tokens <= 0:
            return [SampledCompletion() for _ in range(sampling.copies)]

        self.runner.expect(prompt.ids for prompt in prompts)
        schedule = partial(
            Scheduler, sampling=sampling, stop_ids=self.stop_ids, between_tokens=self.between_tokens, on_token=on_token
        )
        if self.is_packed:
            return schedule(PackedDecoder(self.runner, prompts, sampling, slots)).run(prompts)
        decoder = self.decoder or PaddedDecoder(self.runner, slots, sampling.copies)
        decoder.rows = 0  # An interrupted completion has left its row.
        with attention.using(self.runner.model, self.runner.forward_path.reference_attention):
            return schedule(decoder).run(prompts)

    def _slots_that_fit(self, tokens: int) -> int:
        """It follows from the machine's size, and not from what is free now, so that a second run has the same bits."""
        runner = self.runner
        path = runner.forward_path
        if not self.is_packed:
            return PADDED_SLOTS
        budget = CPU_CACHE_BYTES
        if runner.device.type == "cuda":
            weights = sum(tensor.nbytes for tensor in runner.model.state_dict().values())
            budget = (torch.cuda.get_device_properties(runner.device).total_memory - weights) // 2
        key_width = runner.dtype.itemsize if path.fused_decoding else 4
        per_layer = max(
            call.key_heads * (call.key_size * key_width + call.value_size * runner.dtype.itemsize)
            for call in path.attention_calls
        )
        vocabulary = runner.model.config.get_text_config().vocab_size
        per_slot = tokens * per_layer * len(structure.blocks(runner.model)) + draws.BYTES_PER_LOGIT * vocabulary
        return max(1, min(MOST_SLOTS[runner.device.type], budget // per_slot))


def _rows_interact(model: PreTrainedModel) -> bool:
    """An expert's matmul has the rows that were routed to it, and int8 picks its outliers among all rows."""
    return bool(structure.experts(model)) or any("8bit" in type(module).__name__ for module in model.modules())
