"""Turn the model's probability for its answer into the chance that the answer is right, by Platt's scaling.

confidence = sigmoid(slope * logit(probability) + shift)
"""

from collections.abc import Sequence

import numpy as np

UNCHANGED = (1.0, 0.0)
PRIOR_WEIGHT = 2.0  # It keeps the fit near `UNCHANGED` where the held-out rows say little.
SURE = 1e-6  # fp32 logits tell nothing beyond this.
LEAST_SLOPE = 0.05
BINS = 10


def _logit(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.clip(SURE, 1 - SURE)
    return np.log(clipped / (1 - clipped))


def confidence(probability: float, scaling: Sequence[float]) -> float:
    slope, shift = scaling
    return float(1 / (1 + np.exp(-(slope * _logit(np.array(probability)) + shift))))


def fit(probabilities: Sequence[float], is_right: Sequence[bool]) -> list[float]:
    """The slope and the shift with the lowest log-loss, by Newton's method."""
    inputs = np.column_stack([_logit(np.array(probabilities)), np.ones(len(probabilities))])
    targets = np.array(is_right, dtype=float)
    prior = np.array(UNCHANGED)

    def loss(scaling: np.ndarray) -> float:
        logits = inputs @ scaling
        return (np.logaddexp(0, logits) - targets * logits).sum() + PRIOR_WEIGHT / 2 * ((scaling - prior) ** 2).sum()

    scaling = prior
    for _ in range(50):
        predicted = np.exp(-np.logaddexp(0, -inputs @ scaling))
        gradient = inputs.T @ (predicted - targets) + PRIOR_WEIGHT * (scaling - prior)
        hessian = (inputs.T * predicted * (1 - predicted)) @ inputs + PRIOR_WEIGHT * np.eye(2)
        step = np.linalg.solve(hessian, gradient)
        scaling = min((scaling - step / 2**halvings for halvings in range(20)), key=loss)
    return [round(max(LEAST_SLOPE, float(scaling[0])), 4), round(float(scaling[1]), 4)]


def expected_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over equal ranges of confidence."""
    bins = np.minimum(confidences * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(confidences))
