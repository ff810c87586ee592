"""Every score is a ratio of two sums over examples, so one bootstrap serves them all."""

import math
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000


class Ratio(NamedTuple):
    numerators: np.ndarray
    denominators: np.ndarray

    @property
    def value(self) -> float:
        return float(self.numerators.sum() / self.denominators.sum())

    def resampled(self, seed: int) -> np.ndarray:
        """The same seed draws the same examples, which pairs two models' values."""
        random, count = np.random.RandomState(seed), len(self.numerators)
        draws = (random.randint(count, size=count) for _ in range(RESAMPLES))
        return np.array([self.numerators[drawn].sum() / self.denominators[drawn].sum() for drawn in draws])


def interval(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def compare(base: dict[str, Ratio], tuned: dict[str, Ratio], seed: int) -> dict[str, dict[str, object]]:
    """For each score, 95% intervals of both values and of their paired difference."""
    compared: dict[str, dict[str, object]] = {}
    for name, ratio in tuned.items():
        if name not in base or len(base[name].numerators) != len(ratio.numerators):  # A user's function abstained.
            continue
        before, after = base[name].resampled(seed), ratio.resampled(seed)
        compared[name] = {
            "base": base[name].value,
            "base_interval": interval(before),
            "tuned": ratio.value,
            "tuned_interval": interval(after),
            "difference": ratio.value - base[name].value,
            "difference_interval": interval(after - before),
        }
    return compared
