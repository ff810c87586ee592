"""Batched, seeded generation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from trainer.model import attention, structure
from trainer.model.scorer import Scorer


@contextmanager
def plain_decoding(model: Any) -> Iterator[None]:
    """Temporarily reduce the model's generation config to token ids: `generate` fills unset options from it."""
    own = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=own.bos_token_id, eos_token_id=own.eos_token_id, pad_token_id=own.pad_token_id
    )
    try:
        yield
    finally:
        model.generation_config = own


class Answer(NamedTuple):
    text: str
    stopped: bool


@dataclass(frozen=True)
class Generator:
    scorer: Scorer
    tokenizer: Any
    stop_ids: list[int]
    between_tokens: Callable[[], None] = lambda: None  # May raise, to end generation early.

    def text_of(self, ids: Sequence[int]) -> Answer:
        end = next((at for at, token in enumerate(ids) if token in self.stop_ids), None)
        return Answer(self.tokenizer.decode(list(ids[:end])).strip(), end is not None)

    @torch.no_grad()
    def answer(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        batch_size: int = 16,
        temperature: float = 0,
        top_p: float = 1,
        seed: int = 0,
    ) -> list[Answer]:
        model = self.scorer.model
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        options = sampling if temperature else {"do_sample": False}
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        answers: dict[int, Answer] = {}
        was_training = model.training
        model.eval()
        torch.manual_seed(seed)
        try:
            with (
                attention.using(model, self.scorer.route.stock_attention),
                self.scorer.autocast(),
                plain_decoding(model),
            ):
                for start in range(0, len(order), batch_size):
                    chosen = order[start : start + batch_size]
                    batch = self._batch([prompts[index] for index in chosen], max_new_tokens, options)
                    answers.update(zip(chosen, batch, strict=True))
        finally:
            model.train(was_training)
        return [answers[index] for index in range(len(prompts))]

    def _batch(self, prompts: list[list[int]], max_new_tokens: int, options: dict[str, Any]) -> list[Answer]:
        model, device = self.scorer.model, self.scorer.device
        width, padding = len(prompts[0]), (self.stop_ids or [0])[0]
        limit = None if structure.is_rotary(model.config) else structure.position_limit(model.config)
        room = min(max_new_tokens, limit - width) if limit else max_new_tokens
        if room < max_new_tokens and len(prompts) > 1:  # The longest prompt must not cut the others' answers short.
            return [self._batch([prompt], max_new_tokens, options)[0] for prompt in prompts]
        if room <= 0:
            return [Answer("", False)]

        def check_stop(ids: torch.Tensor, _scores: Any, **_: Any) -> torch.Tensor:
            self.between_tokens()
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        output = model.generate(
            input_ids=torch.tensor([[padding] * (width - len(ids)) + ids for ids in prompts], device=device),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
            max_new_tokens=room,
            eos_token_id=self.stop_ids or None,
            pad_token_id=padding,
            stopping_criteria=[check_stop],
            use_cache=True,
            **options,
        )
        return [self.text_of(ids) for ids in output[:, width:].tolist()]
