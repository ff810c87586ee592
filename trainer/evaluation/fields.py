"""Score each field of JSON completions, and count the commonest confusions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from trainer.reporting.score_names import FIELD_PREFIX
from trainer.rewards import parsing

WHOLE_COMPLETION = "answer"  # In place of a field's name, where the references are class labels.
MISSING = "(missing)"
NOT_JSON = "(not JSON)"
UNFINISHED = "(unfinished)"
MAX_FIELDS = 50
MAX_CLASSES = 50
MAX_LABEL_LENGTH = 60
MAX_CONFUSIONS = 5
WORD = re.compile(r"\w")

Mistakes = Counter[tuple[str, str]]  # By the expected and the predicted value.


class Confusion(TypedDict):
    expected: str
    predicted: str
    count: int


class FieldScores(NamedTuple):
    scores: list[dict[str, float]]  # For each completion: whether each of its reference's fields is right.
    confusions: dict[str, list[Confusion]]  # For each field: the commonest.
    confusions_left_out: dict[str, int]
    fields_left_out: int

    @property
    def details(self) -> dict[str, object]:
        """What an evaluation's result shows besides the scores."""
        return {name: value for name, value in self._asdict().items() if value and name != "scores"}


def score(completions: Sequence[str | None], references: Sequence[str]) -> FieldScores:
    """A completion is None if it is unfinished."""
    reference_fields = [parsing.fields(reference) or {} for reference in references]
    uses = Counter(name for values in reference_fields for name in values)
    scored_names = {name for name, _ in uses.most_common(MAX_FIELDS)}
    scores = []
    mistakes: dict[str, Mistakes] = defaultdict(Counter)
    for completion, expected in zip(completions, reference_fields, strict=True):
        predicted = _values_in(completion, [name for name in expected if name in scored_names])
        scores.append({FIELD_PREFIX + name: float(value == expected[name]) for name, value in predicted.items()})
        for name, value in predicted.items():
            if value != expected[name]:
                mistakes[name][_unquoted(expected[name], value)] += 1
    if not scored_names:
        mistakes[WHOLE_COMPLETION] = _class_mistakes(completions, references)
    confusions = {name: _commonest(counts) for name, counts in mistakes.items() if counts}
    left_out = {name: len(counts) - MAX_CONFUSIONS for name, counts in mistakes.items() if len(counts) > MAX_CONFUSIONS}
    return FieldScores(scores, confusions, left_out, len(uses) - len(scored_names))


def _values_in(completion: str | None, names: list[str]) -> dict[str, str]:
    """Each of these fields as JSON text, or why the completion lacks it."""
    if not names:
        return {}
    if completion is None:
        return dict.fromkeys(names, UNFINISHED)
    values = parsing.fields(completion)
    if values is None:
        return dict.fromkeys(names, NOT_JSON)
    return {name: values.get(name, MISSING) for name in names}


def _class_mistakes(completions: Sequence[str | None], references: Sequence[str]) -> Mistakes:
    """None are counted unless the references look like class labels: few, short and repeated."""
    labels = [parsing.without_reasoning(reference) for reference in references]
    classes = set(labels)
    if len(classes) > min(MAX_CLASSES, len(labels) - 1) or max(map(len, classes)) > MAX_LABEL_LENGTH:
        return Counter()
    predicted = [UNFINISHED if text is None else parsing.without_reasoning(text) for text in completions]
    return Counter((label, text) for label, text in zip(labels, predicted, strict=True) if label != text)


def _commonest(mistakes: Mistakes) -> list[Confusion]:
    return [
        Confusion(expected=expected, predicted=predicted, count=count)
        for (expected, predicted), count in mistakes.most_common(MAX_CONFUSIONS)
    ]


def _unquoted(expected: str, predicted: str) -> tuple[str, str]:
    """Show strings without their quotes, unless those are the only difference, or one has no word."""
    first, second = (json.loads(text) if text.startswith('"') else text for text in (expected, predicted))
    if first != second and WORD.search(first) and WORD.search(second):
        return first, second
    return expected, predicted
