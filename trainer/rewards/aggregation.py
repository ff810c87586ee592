"""Combine the functions' scores into one reward per completion, and a group's rewards into advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.rewards import functions
from trainer.rewards.calls import RewardInput, ScoringContext
from trainer.rewards.functions import Scorer

STD_EPSILON = 1e-4


@dataclass(frozen=True)
class RewardAggregator:
    functions: list[Scorer]
    weights: Sequence[float]

    def scores(self, inputs: Sequence[RewardInput], context: ScoringContext, seed: Sequence[int]) -> np.ndarray:
        """[completions, 1 + functions]: the reward, then each function's score. NaN stands for abstaining."""
        functions.seed(self.functions, combined_seed(seed), context)
        by_function = [function(inputs, context) for function in self.functions]
        by_completion = zip(*by_function, strict=True)
        return np.array([[self._reward(scores), *scores] for scores in by_completion], dtype=float)

    def _reward(self, scores: Sequence[float | None]) -> float:
        """The weighted sum of one completion's scores. NaN if every function abstains."""
        terms = [score * weight for score, weight in zip(scores, self.weights, strict=True) if score is not None]
        return sum(terms) if terms else math.nan


def combined_seed(seed: Sequence[int]) -> int:
    """Hash several numbers into one 32-bit seed."""
    return int(np.random.SeedSequence(list(seed)).generate_state(1)[0])


def advantages(rewards: np.ndarray) -> np.ndarray:
    """(reward - the group's mean) / the group's standard deviation. 0 for a completion without a reward."""
    scored = rewards[~np.isnan(rewards)]
    if len(scored) < 2 or scored.min() == scored.max():
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - scored.mean()) / (scored.std(ddof=1) + STD_EPSILON))
