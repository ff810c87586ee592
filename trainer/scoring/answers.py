"""Score a generated answer against its reference."""

import re

from rapidfuzz.distance import LCSseq

from trainer.data.shapes import LETTERS
from trainer.rewards.reading import is_json as is_json
from trainer.rewards.reading import without_reasoning as without_reasoning

# Scripts without spaces count by character.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")
CHOICES = (
    re.compile(r"^\W*([A-Za-z])\W*$"),
    re.compile(r"^\W*([A-Z])[.):\n]"),
    re.compile(r"(?i:answer|option|choice)(?: is)?\W+([A-Z])\b"),
)


def rouge_l(answer: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of lower-cased words."""
    first, second = WORD.findall(answer.lower()), WORD.findall(reference.lower())
    if not first or not second:
        return float(answer == reference)
    return 2 * LCSseq.similarity(first, second) / (len(first) + len(second))


def chosen_letter(answer: str, options: int) -> str | None:
    letters = (match[1].upper() for pattern in CHOICES if (match := pattern.search(answer)))
    return next((letter for letter in letters if letter in LETTERS[:options]), None)


def score(answer: str, reference: str, stopped: bool, options: int) -> dict[str, float]:
    answer, reference = without_reasoning(answer), without_reasoning(reference)
    scores = {
        "exact_match": float(answer == reference),
        "rouge_l": rouge_l(answer, reference),
        "json_valid": float(is_json(answer)),
        "stop_rate": float(stopped),
    }
    return scores | {"choice_accuracy": float(chosen_letter(answer, options) == reference)} if options else scores
