"""The memory for sampling completions."""

from dataclasses import dataclass

from trainer.memory.footprint import FP32, ModelShape
from trainer.memory.peak import Uses
from trainer.model.generation import draws, packed_decoder, stacking
from trainer.objectives.base import RolloutShape
from trainer.runtime.numbers import ceil_div


@dataclass(frozen=True)
class SamplingMemory:
    rollouts: RolloutShape
    model: ModelShape
    width: int  # Bytes per element of the compute dtype.
    copies_prompts: bool  # transformers' cache holds a prompt once for each completion.
    device: str
    prompts_per_rank: int

    def uses(self, prompts: int) -> Uses:
        """With this many prompts at once, each of the greatest length, and no completion that ends early."""
        block = self.model.block
        completions = prompts * self.rollouts.completions
        prompt_length = self.rollouts.longest_prompt
        completion_length = self.rollouts.completion_tokens + packed_decoder.TOKENS_PER_WAIT[self.device]

        prompt_slots = max(prompts, min(self.prompts_per_rank, packed_decoder.PROMPT_SLOTS_PER_GROUP * prompts))
        cached_prompts = completions if self.copies_prompts else prompt_slots
        cached_tokens = cached_prompts * prompt_length + completions * completion_length
        key_width = self.width if self.copies_prompts else FP32
        cache = cached_tokens * self.model.layers * block.keys * (key_width + self.width)

        prefill = prompts * prompt_length * (3 * block.inner + 4 * block.hidden) * self.width
        scores = 3 * block.heads * (prompt_length + completion_length) * FP32
        decoding = completions * (draws.BYTES_PER_LOGIT * self.model.vocabulary + scores)
        weights = 0 if self.copies_prompts else stacking.copied_bytes(self.model.parameters, self.device == "cuda")
        return {"key-value cache": cache, "sampling": weights + max(prefill, decoding)}

    def most_prompts(self, wanted: int, available_bytes: float) -> int:
        """Halve the number of prompts until they fit."""
        prompts = wanted
        while prompts > 1 and sum(self.uses(prompts).values()) > available_bytes:
            prompts = ceil_div(prompts, 2)
        return prompts
