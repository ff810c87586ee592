"""The built-in rewards. Each gives 0 to 1, and abstains on a row that lacks the reference that it needs."""

import re
from collections.abc import Callable
from typing import Any

from trainer.errors import UsageError, nearest
from trainer.rewards import final_number, first_rewards, parsing

Scores = list[float | None]
Scorer = Callable[[str, str, list[int]], float | None]  # Takes a completion's text, its reference and its token ids.

REQUIRED_REFERENCE = {
    "exact_match": "a reference answer",
    "final_number": "a reference answer with a number",
    "json_fields": "a reference answer that is a JSON object",
}
CHOICES = (*REQUIRED_REFERENCE, "json_valid", "regex:PATTERN", "length_limit:TOKENS", "judge:RUBRIC.md")


def _exact_match(completion: str, reference: str, _ids: list[int]) -> float | None:
    expected = parsing.without_reasoning(reference)
    if not expected:
        return None
    return float(parsing.without_reasoning(completion) == expected)


def _final_number(completion: str, reference: str, _ids: list[int]) -> float | None:
    expected = final_number.find(reference)
    if expected is None:
        return None
    predicted = final_number.find(completion)
    return float(predicted is not None and final_number.are_equal(predicted, expected))


def _json_fields(completion: str, reference: str, _ids: list[int]) -> float | None:
    expected = parsing.fields(reference)
    if not expected:
        return None
    predicted = parsing.fields(completion) or {}
    return sum(predicted.get(name) == value for name, value in expected.items()) / len(expected)


def _json_valid(completion: str, _reference: str, _ids: list[int]) -> float:
    return float(parsing.is_json(parsing.without_reasoning(completion)))


WITHOUT_ARGUMENT: dict[str, Scorer] = {
    "exact_match": _exact_match,
    "final_number": _final_number,
    "json_fields": _json_fields,
    "json_valid": _json_valid,
}


def _scorer(flag: str, entry: str) -> Scorer:
    if entry in WITHOUT_ARGUMENT:
        return WITHOUT_ARGUMENT[entry]
    name, _, argument = entry.partition(":")
    if name == "length_limit" and re.fullmatch(r"[1-9][0-9]{0,8}", argument):
        return lambda _completion, _reference, ids: float(len(ids) <= int(argument))
    if name == "regex" and argument:
        try:
            pattern = re.compile(argument, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"--{flag}: the pattern in '{entry}' can't be read: {error}. Correct it.") from None
        return lambda completion, _reference, _ids: float(bool(pattern.search(completion.strip())))
    raise UsageError(
        f"--{flag} can't be '{entry}'.{nearest(entry, CHOICES)} "
        f"Give FILE.py:FUNCTION, MODULE:FUNCTION, or one of: {', '.join(CHOICES)}."
    )


def load(flag: str, entry: str, keeps_first_rewards: bool = False) -> Callable[..., Scores]:
    """The reward that an entry of --reward or --metric names, as a function in TRL's form."""
    scorer = _scorer(flag, entry)

    def score(completion: Any, reference: object, ids: list[int], finished: bool) -> float | None:
        text = str(completion[0]["content"])
        expected = "" if reference is None else str(reference)
        if keeps_first_rewards and entry == "final_number":
            return first_rewards.final_number(text, expected)
        if finished or keeps_first_rewards:
            return scorer(text, expected, ids)
        # An unfinished completion earns 0, unless the row can't be scored at all.
        return None if scorer("", expected, ids) is None else 0.0

    def function(
        completions: list[object], reference: list[object], completion_ids: list[list[int]], finished: list[bool]
    ) -> Scores:
        return list(map(score, completions, reference, completion_ids, finished))

    return function
