"""Score the classes that a model chooses against the right ones."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.data import answer_format
from trainer.data.answer_format import WHOLE, AnswerFormat, Classes
from trainer.evaluation import questions
from trainer.evaluation.measurement import KnownScores, Measurement
from trainer.evaluation.questions import Question
from trainer.inference import calibration
from trainer.inference.answering import Answer, Answerer
from trainer.reporting.intervals import Ratio
from trainer.runtime import console

CONFIDENCE_NOISE = 1e-5  # Of another batch, and of the six digits that `predict` writes.
PRECISIONS = (95, 99)
NO_ANSWER = "(no answer)"


class Judged(NamedTuple):
    """The dicts are by class list."""

    answer: Answer
    expected: dict[str, str]
    predicted: dict[str, str]

    def is_right(self, name: str = WHOLE) -> bool:
        return self.expected == self.predicted if name == WHOLE else self.expected[name] == self.predicted[name]


def judge(answers: Sequence[Answer], asked: Sequence[Question], classes: Classes) -> list[Judged]:
    judged = []
    for answer, question in zip(answers, asked, strict=True):
        predicted = (
            dict.fromkeys(classes, NO_ANSWER) if answer.problem else answer_format.labels_in(answer.text, classes)
        )
        judged.append(Judged(answer, answer_format.labels_in(question.label, classes), predicted))
    return judged


def calibrated(answers: AnswerFormat, judged: Sequence[Judged]) -> AnswerFormat:
    answered = [row for row in judged if not row.answer.problem]
    scalings = {
        name: calibration.fit(
            [row.answer.probabilities[name] for row in answered], [row.is_right(name) for row in answered]
        )
        for name in (WHOLE, *answers["classes"])
        if answered
    }
    return AnswerFormat(classes=answers["classes"], fields=answers["fields"], calibration=scalings)


def measure(answerer: Answerer, asked: Sequence[Question]) -> tuple[Measurement, KnownScores]:
    assert answerer.answers
    classes = answerer.answers["classes"]
    judged = judge(answerer.answer([question.prompt for question in asked]), asked, classes)
    unknown = [label for row in judged for name, label in row.expected.items() if label not in classes[name]]
    if unknown:
        console.notice(
            f"{len(unknown):,} label(s), such as {console.excerpt(unknown[0], 60)!r}, are of no class that the model "
            "knows, so they count as wrong. --classes false scores the answers as text."
        )
    measurement = scores(judged, classes)
    measurement.rows = [
        questions.outcome(question, row.answer.text, {"accuracy": float(row.is_right())})
        | {"confidence": row.answer.confidences.get(WHOLE, 0.0)}
        for question, row in zip(asked, judged, strict=True)
    ]
    # The surest mistakes first: those are often mistakes in the labels.
    measurement.worst_first = sorted(measurement.rows, key=lambda row: (row["scores"]["accuracy"], -row["confidence"]))
    return measurement, questions.known_scores(asked, [row.answer.reference_scores for row in judged])


def scores(judged: Sequence[Judged], classes: Classes) -> Measurement:
    """With several lists, a row is right if all its labels are, and a class is named FIELD=LABEL."""
    is_right = np.array([row.is_right() for row in judged], dtype=float)
    confidences = np.array([row.answer.confidences.get(WHOLE, 0.0) for row in judged])
    measurement = Measurement({"accuracy": Ratio.mean(is_right)})
    pairs: Counter[tuple[str, str]] = Counter()
    for name in classes:
        prefix = f"{name}=" if len(classes) > 1 else ""
        pairs.update((prefix + row.expected[name], prefix + row.predicted[name]) for row in judged)
        if prefix:
            measurement.ratios[f"accuracy/{name}"] = Ratio.mean([row.is_right(name) for row in judged])
    by_class = _by_class(pairs)
    measurement.details["macro_f1"] = float(np.mean([of_class["f1"] for of_class in by_class.values()]))
    measurement.details["calibration_error"] = calibration.expected_error(confidences, is_right)
    for percent in PRECISIONS:
        share, threshold = _automated(confidences, is_right, percent / 100)
        measurement.details |= {f"automated_at_{percent}": share, f"threshold_at_{percent}": threshold}
    measurement.details["classes"] = by_class
    measurement.details["confusion_matrix"] = [
        {"expected": expected, "predicted": predicted, "count": count}
        for (expected, predicted), count in pairs.most_common()
    ]
    return measurement


def _by_class(pairs: Counter[tuple[str, str]]) -> dict[str, dict[str, float]]:
    """For each class that is expected or predicted."""
    support: Counter[str] = Counter()
    chosen: Counter[str] = Counter()
    for (expected, predicted), count in pairs.items():
        support[expected] += count
        if not predicted.endswith(NO_ANSWER):
            chosen[predicted] += count
    return {
        label: {
            "precision": pairs[label, label] / max(1, chosen[label]),
            "recall": pairs[label, label] / max(1, support[label]),
            "f1": 2 * pairs[label, label] / (chosen[label] + support[label]),
            "support": support[label],
        }
        for label in sorted(support.keys() | chosen.keys())
    }


def _automated(confidences: np.ndarray, is_right: np.ndarray, precision: float) -> tuple[float, float | None]:
    """The largest share of rows, taken from the surest down, that has this precision; and a confidence just below."""
    order = np.argsort(-confidences, kind="stable")
    ranked = confidences[order]
    counts = np.arange(1, len(order) + 1)
    following = np.append(ranked[1:], ranked[-1] - 2 * CONFIDENCE_NOISE)
    can_end_here = ranked - following > CONFIDENCE_NOISE
    fitting = counts[can_end_here & (is_right[order].cumsum() >= precision * counts - 1e-9)]
    if not len(fitting):
        return 0.0, None
    last = fitting[-1] - 1
    margin = min(ranked[last] - following[last], 2 * CONFIDENCE_NOISE) / 2
    return float(fitting[-1] / len(order)), round(float(ranked[last] - margin), 6)
