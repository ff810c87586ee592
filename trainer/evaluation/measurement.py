"""One model's scores on one set of examples."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.reporting.intervals import Ratio
from trainer.rewards.calls import RewardInput

Scores = dict[str, Any]  # What `eval --json` prints. The keys depend on the data, the metrics and the tasks.
RowOutcome = dict[str, Any]  # A row's `place`, `prompt` and `reference`, and the model's `prediction` and `scores`.
KnownScores = dict[int, tuple[float, float]]  # By position: an example's summed loss and correctly predicted tokens.


@dataclass
class Measurement:
    ratios: dict[str, Ratio] = field(default_factory=dict)  # Scores with each example's part, for their intervals.
    details: Scores = field(default_factory=dict)  # Counts, confusions and the harness's scores.
    margins: np.ndarray | None = None  # On preference data: see `preferences.measure`.
    predictions: list[dict[str, Any]] = field(default_factory=list)  # The lines of predictions.jsonl.
    rows: list[RowOutcome] = field(default_factory=list)
    worst_first: list[RowOutcome] = field(default_factory=list)  # For the run's report.
    answers: list[RewardInput] = field(default_factory=list)  # For a judge: one for each of `predictions`.

    def add(self, other: "Measurement") -> None:
        """A row keeps its first prediction, and gets the scores of both."""
        self.ratios |= other.ratios
        self.details |= other.details
        self.predictions = self.predictions or other.predictions
        self.answers = self.answers or other.answers
        self.worst_first = self.worst_first or other.worst_first
        scores = {row["example"]: row["scores"] for row in other.rows}
        self.rows = [
            row | {"scores": row["scores"] | scores.get(row["example"], {})} for row in self.rows
        ] or other.rows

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
