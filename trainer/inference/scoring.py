"""Score examples without training on them. One loop serves `eval`, the held-out scores and the reference pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from trainer.data.batching.micro_batches import MAX_PADDING, MicroBatcher
from trainer.data.store.examples import Examples, Tokens
from trainer.distributed.ranks import Ranks
from trainer.errors import TrainingError
from trainer.model import sharding, structure
from trainer.model.generation import prefill
from trainer.model.runner import PADDED, ForwardPath, ModelRunner
from trainer.objectives.base import Reduce, Score, Unit
from trainer.settings.groups.model import ComputeSettings

EXAMPLES_AT_ONCE = 256
# With FSDP, the other ranks wait for this one's shards, so a rank without work runs this.
FILLER = [Tokens(np.zeros(2, dtype=np.int32), np.array([False, True]))]


def micro_batcher(
    path: ForwardPath, config: PretrainedConfig, longest: int | None, max_tokens: int, max_examples: int | None
) -> MicroBatcher:
    switch = structure.rope_switch(config)
    if path.rule is None or (switch and (longest or 0) > switch):
        # Full logits must stay small, and with LongRoPE a long example would change the others' angles.
        max_examples = 1
    is_padded = path.backend == PADDED
    return MicroBatcher(max_tokens, max_examples, path.share, is_padded, MAX_PADDING, path.rereads_prefixes)


def micro_batches_of_rank(by_rank: list[list[list[int]]], ranks: Ranks) -> list[list[int]]:
    """This rank's micro-batches, with empty ones added so that all ranks have equally many."""
    micro_batches = by_rank[ranks.rank]
    missing = max(map(len, by_rank)) - len(micro_batches)
    return micro_batches + [[]] * missing


@dataclass(frozen=True)
class Scoring:
    """Every rank must make the same calls, and gets all the results."""

    runner: ModelRunner
    batcher: MicroBatcher
    ranks: Ranks
    check_stop: Callable[[], None] = lambda: None  # Runs before each micro-batch.

    @classmethod
    def alone(cls, runner: ModelRunner, settings: ComputeSettings, longest: int) -> "Scoring":
        """In one process, outside a run."""
        tokens = settings.micro_batch_tokens or prefill.TOKENS_AT_ONCE[runner.device.type]
        path = runner.forward_path
        return cls(
            runner,
            micro_batcher(path, runner.model.config, longest, tokens, settings.per_device_eval_batch_size),
            Ranks(),
        )

    def cross_entropy(self, examples: Examples) -> np.ndarray:
        """[examples, 3]: the summed loss, the correctly predicted tokens and the trained tokens."""

        def score(micro_batch: list[Unit]) -> Tensor:
            return self.runner.example_scores([unit.sequences[0] for unit in micro_batch])

        scores = self._score_all(len(examples), lambda index: Unit((examples[index],)), score, width=2)
        return np.column_stack([scores, examples.index["trained"]])

    def measure(self, units: Sequence[Unit], reduce: Reduce, width: int, temperature: float = 1.0) -> np.ndarray:
        """[units, width]: what `reduce` makes of each unit's log-probabilities."""

        def score(micro_batch: list[Unit]) -> Tensor:
            sequences = [sequence for unit in micro_batch for sequence in unit.sequences]
            log_probs = iter(self.runner.log_probs(sequences, temperature))
            return torch.stack([reduce(list(islice(log_probs, len(unit.sequences))), unit) for unit in micro_batch])

        return self._score_all(len(units), units.__getitem__, score, width)

    def score(self, units: Sequence[Unit], score: Score, width: int) -> np.ndarray:
        return self._score_all(len(units), units.__getitem__, partial(score, self.runner), width)

    @torch.no_grad()
    def _score_all(
        self, count: int, unit_at: Callable[[int], Unit], score: Callable[[list[Unit]], Tensor], width: int
    ) -> np.ndarray:
        """[count, width]. Each rank fills the rows of its micro-batches, and the ranks' tables are summed."""
        rows = torch.zeros(count, width, dtype=torch.float64)
        try:
            with self.runner.evaluating():
                for start in range(0, count, EXAMPLES_AT_ONCE):
                    units = [unit_at(index) for index in range(start, min(count, start + EXAMPLES_AT_ONCE))]
                    by_rank = self.batcher.split_units([unit.sequences for unit in units], self.ranks.size)
                    micro_batches = micro_batches_of_rank(by_rank, self.ranks)
                    self.runner.expect(units[index].sequences[0].ids for each in micro_batches for index in each)
                    for indices in micro_batches:
                        self.check_stop()
                        if indices:
                            scores = score([units[index] for index in indices])
                            rows[[start + index for index in indices]] = scores.to("cpu", torch.float64)
                        elif hasattr(self.runner, "reshard"):
                            self.runner.hidden_states(FILLER)
        finally:
            sharding.reshard(self.runner)
        rows = self.ranks.sum(rows)
        if self.runner.dtype == torch.float16 and not rows.isfinite().all():
            raise TrainingError("The model's scores are not finite. It overflows in fp16: give --fp16 false.")
        return rows.numpy()
