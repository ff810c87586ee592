"""One model's scores on one set of examples."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.reporting.intervals import Ratio

Scores = dict[str, Any]  # What `eval --json` prints. The keys depend on the data, the metrics and the tasks.
KnownScores = dict[int, tuple[float, float]]  # By position: an example's summed loss and correctly predicted tokens.


@dataclass
class Measurement:
    ratios: dict[str, Ratio] = field(default_factory=dict)  # Scores with each example's part, for their intervals.
    details: Scores = field(default_factory=dict)  # Counts, confusions and the harness's scores.
    margins: np.ndarray | None = None  # On preference data: see `preferences.measure`.
    predictions: list[dict[str, Any]] = field(default_factory=list)  # The lines of predictions.jsonl.
    worst_first: list[dict[str, str]] = field(default_factory=list)  # Completions for the run's report.

    def add(self, generated: "Measurement") -> None:
        self.ratios |= generated.ratios
        self.details |= generated.details
        self.predictions = generated.predictions
        self.worst_first = generated.worst_first

    @property
    def values(self) -> dict[str, float]:
        return {name: ratio.value for name, ratio in self.ratios.items()}

    @property
    def scores(self) -> Scores:
        values = self.values
        if "loss" in values:
            values = {"loss": values["loss"], "perplexity": _perplexity(values["loss"])} | values
        return values | self.details


def _perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
