"""What an objective may ask of the model: scores, sampled completions, and the starting model's scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from trainer.data.store.examples import Examples
from trainer.distributed.ranks import Ranks
from trainer.errors import CommandError, LostPeerError, Stopped
from trainer.inference.scoring import Scoring, micro_batcher
from trainer.methods.base import Method
from trainer.methods.lora import Lora
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.model.runner import ModelRunner
from trainer.objectives.base import Reduce, Reward, RewardPlayed, Score, Unit
from trainer.runtime.numbers import ceil_div

P = TypeVar("P")
T = TypeVar("T")


@dataclass
class ModelPolicy:
    """Implements `objectives.base.Policy`."""

    scoring: Scoring
    generator: Generator
    method: Method
    completions_at_once: int
    starting_weights: dict[str, Tensor]
    is_stopping: Callable[[], bool]  # On this rank.
    is_result: bool = False

    @property
    def ranks(self) -> Ranks:
        return self.scoring.ranks

    def cross_entropy(self, examples: Examples) -> np.ndarray:
        return self.scoring.cross_entropy(examples)

    def measure(self, units: Sequence[Unit], reduce: Reduce, width: int) -> np.ndarray:
        return self.scoring.measure(units, reduce, width)

    def score(self, units: Sequence[Unit], score: Score, width: int, other: ModelRunner | None = None) -> np.ndarray:
        if not other:
            return self.scoring.score(units, score, width)
        longest = max(len(sequence.ids) for unit in units for sequence in unit.sequences)
        ours = self.scoring.batcher
        batcher = micro_batcher(other.forward_path, other.model.config, longest, ours.tokens, None)
        scoring = replace(self.scoring, runner=other, batcher=replace(batcher, elastic=ours.elastic))
        return scoring.score(units, score, width)

    def roll_out(
        self, prompts: list[list[int]], seeds: Sequence[Sequence[int]], sampling: SamplingParams, reward: Reward[T]
    ) -> list[T]:
        batches = self._sampling_batches(len(prompts), sampling.copies)

        def sample(generator: Generator) -> list[list[SampledCompletion]]:
            sampled: list[SampledCompletion] = []
            for stream in self._streams(batches):
                chosen = [Prompt(prompts[position], seeds[position]) for position in stream]
                sampled += generator.sample(chosen, sampling, self.completions_at_once)
            remaining = iter(sampled)
            return [list(islice(remaining, len(batch) * sampling.copies)) for batch in batches]

        def with_texts(batch: range, samples: list[SampledCompletion], is_stopping: Callable[[], bool]) -> list[T]:
            return reward(batch, samples, list(map(self.generator.scored_text, samples)), is_stopping)

        return self._sampled_and_rewarded(batches, sample, with_texts)

    def play(
        self, count: int, copies: int, sample: Callable[[range, Generator], P], reward: RewardPlayed[P, T]
    ) -> list[T]:
        batches = self._sampling_batches(count, copies)
        return self._sampled_and_rewarded(
            batches, lambda generator: [sample(each, generator) for each in batches], reward
        )

    def write_adapter(self, folder: Path) -> None:
        assert isinstance(self.method, Lora)
        self.method.write(folder)

    def _sampled_and_rewarded(
        self, batches: list[range], sample: Callable[[Generator], list[P]], reward: RewardPlayed[P, T]
    ) -> list[T]:
        """A failure on one rank waits until all have met, and is then raised on all."""
        sampled: list[P] = []
        failure: CommandError | None = None
        try:
            with self.method.accumulating():  # Adapters are then cast once, and not for every token.
                sampled = sample(replace(self.generator, between_tokens=self._keep_sampling))
        except (Stopped, LostPeerError):
            raise
        except CommandError as error:
            failure = error
        self._wait_for_samplers()

        results: dict[int, T] = {}
        try:
            for batch, of_batch in zip(batches, sampled, strict=False):
                results.update(zip(batch, reward(batch, of_batch, self.is_stopping), strict=True))
        except CommandError as error:
            failure = error
        outcomes = self.ranks.gather((results, failure))
        self.scoring.check_stop()
        for of_rank, failure in outcomes:
            if failure:
                raise failure
            results = results | of_rank
        return [results[position] for position in range(len(results))]

    def _sampling_batches(self, prompts: int, completions: int) -> list[range]:
        """This rank's."""
        per_rank = prompts if self.scoring.batcher.elastic else ceil_div(prompts, self.ranks.size)
        size = max(1, min(self.completions_at_once // completions, per_rank))
        batches = [range(start, min(prompts, start + size)) for start in range(0, prompts, size)]
        return batches[self.ranks.rank :: self.ranks.size]

    def _streams(self, batches: list[range]) -> Sequence[Sequence[int]]:
        """A rank's prompts follow each other through the slots. In an elastic run, a batch keeps to itself."""
        if self.scoring.batcher.elastic or not batches:
            return batches
        return [[position for batch in batches for position in batch]]

    def _keep_sampling(self) -> None:
        self.scoring.check_stop()
        self.ranks.any(True)

    def _wait_for_samplers(self) -> None:
        """Answer the collectives of `_keep_sampling`, so that all ranks can stop between any two tokens."""
        self.scoring.check_stop()
        while self.ranks.any(False):
            self.scoring.check_stop()

    def starting_log_probs(self, units: Sequence[Unit], temperature: float) -> list[np.ndarray]:
        width = max(unit.trained_tokens for unit in units)

        def padded(log_probs: Sequence[Tensor], _unit: Unit) -> Tensor:
            return functional.pad(log_probs[0], (0, width - len(log_probs[0])))

        with self.as_started():
            rows = self.scoring.measure(units, padded, width, temperature)
        return [row[: unit.trained_tokens] for row, unit in zip(rows, units, strict=True)]

    @contextmanager
    def as_started(self) -> Iterator[None]:
        """Only the trained tensors are swapped, so an adapter's base is shared."""
        current = {name: parameter.data for name, parameter in self.method.parameters.items()}
        try:
            for name, parameter in self.method.parameters.items():
                parameter.data = self.starting_weights[name]
            yield
        finally:
            for name, parameter in self.method.parameters.items():
                parameter.data = current[name]
