"""Continuous batching: when a completion ends, a waiting prompt takes its slot.

What runs together follows only from the prompts and their tokens, never from timing, so a second run has the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.errors import TrainingError
from trainer.model.generation import draws, prefill
from trainer.model.generation.requests import Matcher, Prompt, SampledCompletion, SamplingParams
from trainer.model.transfer import send


class Decoder(Protocol):
    """It has a row for each completion that is being sampled."""

    tokens_per_wait: int  # The host reads the sampled tokens this seldom. Until then, finished rows run on.

    def admit(self, waiting: Sequence[Prompt]) -> list[Tensor | None]:
        """Prefill as many of the first prompts as it has room for, and add rows for their completions.

        Return for each of those its reference's scores, as [labels, 2], or None.
        """

    def logits(self) -> Tensor:
        """[rows, vocabulary], in fp32."""

    def keep(self, rows: np.ndarray) -> None:
        """Keep only these rows, in this order."""

    def step(self, tokens: Tensor) -> None:
        """Take each row's newest token."""


class _Row(NamedTuple):
    completion: SampledCompletion
    uniforms: np.ndarray  # One for each token.
    matcher: Matcher | None


@dataclass(frozen=True)
class Scheduler:
    decoder: Decoder
    sampling: SamplingParams
    stop_ids: Sequence[int]
    between_tokens: Callable[[], None]
    on_token: Callable[[list[SampledCompletion]], None]

    def run(self, prompts: Sequence[Prompt]) -> list[SampledCompletion]:
        """Each prompt's completions in turn."""
        copies = self.sampling.copies
        completions = [SampledCompletion() for _ in range(len(prompts) * copies)]
        references: list[Tensor | None] = []  # One for each prompt so far.
        rows: list[_Row] = []
        while rows or len(references) < len(prompts):
            self.between_tokens()
            while len(references) < len(prompts) and (admitted := self.decoder.admit(prompts[len(references) :])):
                for index in range(len(references) * copies, (len(references) + len(admitted)) * copies):
                    rows.append(self._row(completions[index], (*prompts[index // copies].seed, index % copies)))
                references += admitted
                self.between_tokens()
            tokens = self._sample(rows)
            self.on_token(completions)
            kept = _filling_gaps(np.array([self._is_unfinished(row.completion) for row in rows]))
            if len(kept) < len(rows):
                self.decoder.keep(kept)
                rows = [rows[index] for index in kept]
                tokens = tokens.index_select(0, send(kept, tokens.device))
            if rows:
                self.decoder.step(tokens)
        for completion, scores in zip(completions[::copies], references, strict=True):
            completion.reference_scores = prefill.summed(scores)
        return completions

    def _row(self, completion: SampledCompletion, seed: Sequence[int]) -> _Row:
        count = self.sampling.max_new_tokens + self.decoder.tokens_per_wait
        uniforms = draws.uniforms(seed, count) if self.sampling.temperature else np.zeros(count)
        return _Row(completion, uniforms, self.sampling.grammar.start() if self.sampling.grammar else None)

    def _is_unfinished(self, completion: SampledCompletion) -> bool:
        return not completion.stopped and len(completion.ids) < self.sampling.max_new_tokens

    def _sample(self, rows: list[_Row]) -> Tensor:
        """Sample until the next wait, and return the last tokens."""
        sampling = self.sampling
        count = min(
            self.decoder.tokens_per_wait, sampling.max_new_tokens - min(len(row.completion.ids) for row in rows)
        )
        logits = self.decoder.logits()
        if sampling.grammar:
            logits = _without_forbidden(logits, [row.matcher for row in rows if row.matcher])
        uniforms = np.stack([row.uniforms[len(row.completion.ids) :][:count] for row in rows], 1)  # [count, rows]
        drawn: list[tuple[Tensor, Tensor]] = []
        likeliest: list[Tensor] = []
        for uniform in send(uniforms, logits.device):
            if drawn:
                self.decoder.step(drawn[-1][0])
                logits = self.decoder.logits()
            drawn.append(draws.draw(logits, sampling.temperature, sampling.top_p, uniform[:, None]))
            if sampling.top_k:
                likeliest.append(sampling.top_k(logits))
        tokens, entropies = (torch.stack(values, 1).double() for values in zip(*drawn, strict=True))
        for row, of_row in zip(rows, torch.stack([tokens, entropies], 2).tolist(), strict=True):  # The only wait.
            for token, entropy in of_row:
                if self._is_unfinished(row.completion):
                    append_token(row.completion, int(token), entropy, self.stop_ids)
        if likeliest:
            _keep_likeliest(rows, torch.stack(likeliest, 1).cpu().numpy())
        if sampling.grammar:
            _advance_matchers(rows, logits.log_softmax(-1).gather(1, drawn[-1][0][:, None]))
        return drawn[-1][0]


def append_token(completion: SampledCompletion, token: int, entropy: float, stop_ids: Sequence[int]) -> None:
    if np.isnan(entropy):
        raise TrainingError(
            "The model's output is NaN while sampling. In fp16, give --fp16 false; or lower --learning_rate."
        )
    completion.ids.append(token)
    completion.stopped = token in stop_ids
    completion.entropy += entropy


def _filling_gaps(is_kept: np.ndarray) -> np.ndarray:
    """The rows to keep, in the order that moves the fewest: the last ones take the places of those that go."""
    count = int(is_kept.sum())
    rows = np.arange(count)
    rows[~is_kept[:count]] = np.flatnonzero(is_kept[count:]) + count
    return rows


def _without_forbidden(logits: Tensor, matchers: list[Matcher]) -> Tensor:
    is_allowed = np.zeros(logits.shape, dtype=bool)  # The head may have more rows than the tokenizer has tokens.
    for of_row, matcher in zip(is_allowed, matchers, strict=True):
        allowed = matcher.allowed()[: len(of_row)]
        of_row[: len(allowed)] = allowed
    return logits.where(send(is_allowed, logits.device), -torch.inf)


def _keep_likeliest(rows: list[_Row], likeliest: np.ndarray) -> None:
    for (completion, *_), of_row in zip(rows, likeliest, strict=True):
        completion.top_k.extend(of_row[: len(completion.ids) - len(completion.top_k)])


def _advance_matchers(rows: list[_Row], log_probs: Tensor) -> None:
    for row, (log_prob,) in zip(rows, log_probs.tolist(), strict=True):
        assert row.matcher
        row.matcher.take(row.completion.ids[-1])
        row.completion.log_probs.append(log_prob)
