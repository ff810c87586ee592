"""Sample episodes whose turns alternate with tools' results.

An episode keeps its slot of the cache to its end, and every step computes all slots in the same shapes. So an episode's
bits don't depend on what the others do, and none has to wait for another's tool.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainer.model.generation import draws
from trainer.model.generation.packed_decoder import PackedDecoder
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams, Turns
from trainer.model.generation.scheduler import append_token
from trainer.model.transfer import send

SampleTurns = Callable[[Sequence[Prompt], SamplingParams], list[SampledCompletion]]


@dataclass(frozen=True)
class EpisodeScheduler:
    decoder: PackedDecoder
    sampling: SamplingParams
    stop_ids: Sequence[int]
    between_tokens: Callable[[], None]
    turns: Turns
    rows_interact: bool  # Then all take their turns together, whenever their tools finish.

    def run(self, prompts: Sequence[Prompt]) -> list[SampledCompletion]:
        """Each prompt's episodes in turn."""
        sampling = self.sampling
        admitted = 0
        while admitted < len(prompts):
            self.between_tokens()
            admitted += len(self.decoder.admit(prompts[admitted:]))
        seeds = [(*prompt.seed, number) for prompt in prompts for number in range(sampling.copies)]
        uniforms = [
            draws.uniforms(seed if sampling.temperature else (0,), sampling.max_new_tokens + 1) for seed in seeds
        ]
        episodes = [SampledCompletion() for _ in seeds]
        is_sampling = np.ones(len(episodes), dtype=bool)
        calling: set[int] = set()
        while is_sampling.any() or calling:
            self.between_tokens()
            if is_sampling.any():
                calling |= self._sample_token(episodes, is_sampling, uniforms)
            for number, tokens in self._results(calling, is_idle=not is_sampling.any()).items():
                calling.remove(number)
                episode = episodes[number]
                stop = episode.ids[-1]
                if episode.go_on(tokens, sampling.max_new_tokens):
                    self.decoder.extend(number, [stop, *tokens])
                    is_sampling[number] = True
        return episodes

    def _sample_token(
        self, episodes: list[SampledCompletion], is_sampling: np.ndarray, uniforms: list[np.ndarray]
    ) -> set[int]:
        """Return the episodes that now call tools."""
        sampling = self.sampling
        logits = self.decoder.logits()
        uniform = np.array([[drawn[each.sampled_tokens]] for drawn, each in zip(uniforms, episodes, strict=True)])
        tokens, entropies = draws.draw(logits, sampling.temperature, sampling.top_p, send(uniform, logits.device))
        drawn = torch.stack([tokens.double(), entropies.double()], 1).tolist()
        calling = set()
        for number in np.flatnonzero(is_sampling).tolist():
            episode = episodes[number]
            append_token(episode, int(drawn[number][0]), drawn[number][1], self.stop_ids)
            if episode.stopped or len(episode.ids) >= sampling.max_new_tokens:
                is_sampling[number] = False
                if self.turns.end_turn(number, episode.last_turn, episode.stopped):
                    calling.add(number)
        if is_sampling.any():
            self.decoder.step(tokens, is_sampling)
        return calling

    def _results(self, calling: set[int], is_idle: bool) -> dict[int, list[int]]:
        if not self.rows_interact:
            return self.turns.results(may_wait=is_idle) if calling else {}
        return all_results(self.turns, len(calling), self.between_tokens) if is_idle else {}


def all_results(turns: Turns, count: int, between_tokens: Callable[[], None]) -> dict[int, list[int]]:
    results: dict[int, list[int]] = {}
    while len(results) < count:
        between_tokens()
        results |= turns.results(may_wait=True)
    return dict(sorted(results.items()))


def in_rounds(
    sample: SampleTurns,
    prompts: Sequence[Prompt],
    sampling: SamplingParams,
    turns: Turns,
    between_tokens: Callable[[], None],
) -> list[SampledCompletion]:
    """For models on transformers' cache, to which no tokens can be added. Each round reads the episodes again."""
    limit = sampling.max_new_tokens
    episodes = [SampledCompletion() for _ in range(len(prompts) * sampling.copies)]
    going_on = list(range(len(episodes)))
    sampled = sample(prompts, sampling)
    while going_on:
        calling = 0
        for number, turn in zip(going_on, sampled, strict=True):
            episode = episodes[number]
            room = limit - len(episode.ids)
            episode.ids += turn.ids[:room]
            episode.stopped = turn.stopped and len(turn.ids) <= room
            episode.entropy += turn.entropy
            calling += turns.end_turn(number, episode.last_turn, episode.stopped)
        results = all_results(turns, calling, between_tokens)
        going_on = [number for number, tokens in results.items() if episodes[number].go_on(tokens, limit)]
        if going_on:
            so_far = [
                _so_far(prompts[number // sampling.copies], episodes[number], number % sampling.copies)
                for number in going_on
            ]
            room = limit - min(len(episodes[number].ids) for number in going_on)
            sampled = sample(so_far, replace(sampling, copies=1, max_new_tokens=room))
    return episodes


def _so_far(prompt: Prompt, episode: SampledCompletion, copy: int) -> Prompt:
    return Prompt([*prompt.ids, *episode.ids], (*prompt.seed, copy, len(episode.given)))
