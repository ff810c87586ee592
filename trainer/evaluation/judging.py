"""`--metric judge:RUBRIC.md`: grade a model's answers, check the judge against the user, or compare two models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.evaluation.measurement import Measurement
from trainer.reporting.intervals import Ratio
from trainer.rewards import judge as judges
from trainer.rewards.calls import RewardInput
from trainer.rewards.judge import GRADES, Judge, Verdict
from trainer.runtime import console

VERDICT_WORDS = {
    **dict.fromkeys(("true", "yes", "pass", "good"), 1.0),
    **dict.fromkeys(("false", "no", "fail", "bad"), 0.0),
}
LOWEST_PASS = 4  # The judge's grade, where the user's are pass and fail.


def add_grades(measurement: Measurement, judge: Judge) -> None:
    verdicts = judge.grade(measurement.answers)
    for line, verdict in zip(measurement.predictions, verdicts, strict=True):
        line |= {f"{judge.name}_grade": verdict.value, f"{judge.name}_reason": verdict.reason}
    _add_scores(measurement, judge, [verdict.score for verdict in verdicts], verdicts)
    measurement.worst_first.sort(key=lambda row: row["scores"].get(judge.name, math.inf))


def add_wins(measurements: Sequence[Measurement], names: Sequence[str], judge: Judge) -> list[dict[str, Any]]:
    """Score each model by its wins over the first, which has a half everywhere. Return the verdicts."""
    first, *others = measurements
    rivals = {answer.place: answer for answer in first.answers}
    _add_scores(first, judge, [0.5] * len(first.answers), [])
    lines = []
    for name, measurement in zip(names[1:], others, strict=True):
        answers = [answer for answer in measurement.answers if answer.place in rivals]
        verdicts = judge.compare([rivals[answer.place] for answer in answers], answers)
        wins = {answer.place: verdict.value for answer, verdict in zip(answers, verdicts, strict=True)}
        _add_scores(measurement, judge, [wins.get(answer.place) for answer in measurement.answers], verdicts)
        for answer, verdict in zip(answers, verdicts, strict=True):
            texts = {"first_answer": rivals[answer.place].text, "answer": answer.text}
            lines.append({"run": name, "row": answer.place, **texts, "win": verdict.value, "reason": verdict.reason})
    return lines


def _add_scores(
    measurement: Measurement, judge: Judge, scores: Sequence[float | None], verdicts: Sequence[Verdict]
) -> None:
    rows = {row["example"]: row for row in measurement.rows}
    worst = {row["example"]: row for row in measurement.worst_first}
    read = []
    for line, score in zip(measurement.predictions, scores, strict=True):
        if score is not None and not math.isnan(score):
            line[judge.name] = score
            for row in filter(None, (rows.get(line["example"]), worst.get(line["example"]))):
                row["scores"][judge.name] = score
            read.append(score)
    if read:
        measurement.ratios[judge.name] = Ratio.mean(read)
    unread = [verdict.reason for verdict in verdicts if verdict.value is None]
    measurement.details[f"{judge.name}_unread"] = len(unread)
    if unread:
        console.notice(
            f"{len(unread):,} of the judge's {len(verdicts):,} verdicts can't be read, and count for nothing. "
            f"{console.excerpt(unread[0], 200)}"
        )


def add_agreement(measurement: Measurement, judge: Judge) -> None:
    """The user's grades are of the rows' own answers, so the judge grades those too."""
    graded = [row for row in measurement.answers if row.reference and judges.users_grade(row) not in (None, "")]
    users = np.array(list(map(_number, graded)))
    if not graded:
        return
    if np.isnan(users).any():
        place = graded[int(np.isnan(users).argmax())].place
        console.notice(f"At {place}, `grade` is neither a number nor pass or fail, so the judge isn't checked by it.")
        return
    verdicts = judge.grade([row._replace(text=row.reference, finished=True) for row in graded])
    is_read = np.array([verdict.value is not None for verdict in verdicts])
    ours = np.array([verdict.value for verdict in verdicts if verdict.value is not None], dtype=float)
    users = users[is_read]
    measurement.details[f"{judge.name}_checked_rows"] = len(ours)
    if len(ours) and np.isin(users, (0, 1)).all():
        measurement.ratios[f"{judge.name}_agreement"] = Ratio.mean((ours >= LOWEST_PASS) == (users == 1))
    elif len(ours) and np.isin(users, GRADES).all():
        measurement.ratios[f"{judge.name}_agreement"] = Ratio.mean(ours == users)
    if len(set(ours)) > 1 and len(set(users)) > 1:
        measurement.details[f"{judge.name}_correlation"] = float(np.corrcoef(_ranks(ours), _ranks(users))[0, 1])


def _number(row: RewardInput) -> float:
    text = str(judges.users_grade(row)).strip().lower()
    try:
        return VERDICT_WORDS[text] if text in VERDICT_WORDS else float(text)
    except ValueError:
        return math.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks, as in Spearman's correlation."""
    in_order = np.sort(values)
    return (in_order.searchsorted(values, "left") + in_order.searchsorted(values, "right")) / 2
