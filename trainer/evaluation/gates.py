"""`--fail_under` and `--fail_over`."""

import math
from typing import NamedTuple

from trainer.errors import CheckError, UsageError, nearest
from trainer.evaluation.measurement import Scores
from trainer.reporting import score_names
from trainer.rewards import functions
from trainer.settings.commands.evaluate import EvalSettings


class Gate(NamedTuple):
    flag: str
    score: str
    bound: float

    def is_passed_by(self, value: float) -> bool:
        """NaN never passes."""
        return value >= self.bound if self.flag == "fail_under" else value <= self.bound


def read(settings: EvalSettings) -> list[Gate]:
    """Parse the thresholds. A bare number is an upper bound on the loss, or a lower bound on the main accuracy."""
    accuracy = "exact_match" if settings.generate else "token_accuracy"
    gates = [_parse("fail_over", entry, "loss") for entry in settings.fail_over]
    gates += [_parse("fail_under", entry, accuracy) for entry in settings.fail_under]
    for gate in gates:
        _require_score(gate, settings)
    return gates


def _parse(flag: str, entry: str, default_score: str) -> Gate:
    score, _, number = entry.replace(":", "=").rpartition("=")
    try:
        bound = float(number)
    except ValueError:
        raise UsageError(f"--{flag} can't read '{entry}'. Write SCORE=NUMBER, such as {default_score}=0.8.") from None
    if math.isnan(bound):
        raise UsageError(f"--{flag} can't read '{entry}': its bound is not a number.")
    return Gate(flag, score.strip() or default_score, bound)


def _require_score(gate: Gate, settings: EvalSettings) -> None:
    flag, score, _ = gate
    is_field = score.startswith(score_names.FIELD_PREFIX)
    if (is_field or score in score_names.OF_COMPLETIONS) and not settings.generate:
        raise UsageError(f"--{flag} {score} needs --generate.")
    known = (*score_names.BUILT_IN, *score_names.OF_CLASSES, *score_names.OF_CALLS, *functions.names(settings.metric))
    may_be_task = settings.tasks and "/" in score
    if not (
        score in known
        or is_field
        or score.startswith((score_names.SOURCE_LOSS_PREFIX, "accuracy/", "judge_"))
        or may_be_task
        or settings.has_tools  # The environment and the tools name some scores.
    ):
        raise UsageError(
            f"--{flag}: no score '{score}'.{nearest(score, known)} The scores: {', '.join(known)}, "
            "field/NAME, loss/SOURCE, TASK/METRIC."
        )


def enforce(gates: list[Gate], scores: Scores) -> None:
    missed = []
    for gate in gates:
        if gate.score not in scores:
            present = ", ".join(name for name, value in scores.items() if isinstance(value, float))
            raise UsageError(f"--{gate.flag}: this evaluation has no score '{gate.score}'. It has: {present}.")
        value = scores[gate.score]
        if not gate.is_passed_by(value):
            missed.append(f"{gate.score} is {value:.4g}, {gate.flag.removeprefix('fail_')} {gate.bound:g}")
    if missed:
        raise CheckError(f"The model missed its threshold: {'; '.join(missed)}.")
