"""Score each field of JSON answers, and count the commonest confusions."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trainer.rewards.reading import fields as read
from trainer.rewards.reading import without_reasoning

PREFIX = "field/"
WHOLE_ANSWER = "answer"
MISSING, NOT_JSON = "(missing)", "(not JSON)"
MOST_FIELDS, MOST_CLASSES, LONGEST_CLASS, MOST_CONFUSIONS = 50, 50, 60, 5
WORD = re.compile(r"\w")


def score(
    answers: Sequence[str], references: Sequence[str]
) -> tuple[list[dict[str, float]], dict[str, list[dict[str, Any]]]]:
    """For each answer, whether each of its reference's fields is right; and for each field, its confusions."""
    expected = [read(reference) or {} for reference in references]
    common = {name for name, _ in Counter(name for own in expected for name in own).most_common(MOST_FIELDS)}
    scores: list[dict[str, float]] = []
    wrong: dict[str, Counter[tuple[str, str]]] = {}
    for answer, wanted in zip(answers, expected, strict=True):
        found = read(answer) if wanted else None
        given = {name: NOT_JSON if found is None else found.get(name, MISSING) for name in wanted if name in common}
        scores.append({PREFIX + name: float(value == wanted[name]) for name, value in given.items()})
        for name in (name for name, value in given.items() if value != wanted[name]):
            wrong.setdefault(name, Counter())[_unquoted(wanted[name], given[name])] += 1
    if not common and _are_classes(plain := list(map(without_reasoning, references))):
        pairs = zip(plain, map(without_reasoning, answers), strict=True)
        wrong[WHOLE_ANSWER] = Counter((reference, answer) for reference, answer in pairs if reference != answer)
    return scores, {
        name: [
            {"expected": wanted, "predicted": given, "count": count}
            for (wanted, given), count in pairs.most_common(MOST_CONFUSIONS)
        ]
        for name, pairs in wrong.items()
        if pairs
    }


def _are_classes(references: Sequence[str]) -> bool:
    kinds = set(references)
    return len(kinds) <= min(MOST_CLASSES, len(references) - 1) and max(map(len, kinds)) <= LONGEST_CLASS


def _unquoted(expected: str, predicted: str) -> tuple[str, str]:
    """Show strings without their quotes, unless those are the only difference, or one has no word."""
    first, second = (json.loads(text) if text.startswith('"') else text for text in (expected, predicted))
    return (expected, predicted) if first == second or not all(map(WORD.search, (first, second))) else (first, second)
