"""The built-in rewards. Each gives 0 to 1, and abstains on a row that lacks the reference that it needs."""

import re
from collections.abc import Callable
from typing import Any

from trainer.errors import UsageError, nearest
from trainer.rewards import reading

Scores = list[float | None]


def _exact_match(answer: str, reference: str) -> float | None:
    wanted = reading.without_reasoning(reference)
    return float(reading.without_reasoning(answer) == wanted) if wanted else None


def _final_number(answer: str, reference: str) -> float | None:
    wanted = reading.final_number(reference)
    return None if wanted is None else float(reading.final_number(answer) == wanted)


def _json_fields(answer: str, reference: str) -> float | None:
    wanted, found = reading.fields(reference), reading.fields(answer) or {}
    return sum(found.get(name) == value for name, value in wanted.items()) / len(wanted) if wanted else None


# For each: its score of an answer against a reference, and what that reference must be.
COMPARING = {
    "exact_match": (_exact_match, "a reference answer"),
    "final_number": (_final_number, "a reference answer with a number"),
    "json_fields": (_json_fields, "a reference answer that is a JSON object"),
}
FORMS = (*COMPARING, "json_valid", "regex:PATTERN", "length_limit:TOKENS")


def _texts(completions: list[Any]) -> list[str]:
    return [one if isinstance(one, str) else one[-1]["content"] for one in completions]


def load(flag: str, text: str) -> Callable[..., Scores]:
    name, _, argument = text.partition(":")
    if text in COMPARING:
        compare = COMPARING[text][0]
        return lambda completions, reference: [
            compare(answer, "" if wanted is None else str(wanted))
            for answer, wanted in zip(_texts(completions), reference, strict=True)
        ]
    if text == "json_valid":
        return lambda completions: [
            float(reading.is_json(reading.without_reasoning(one))) for one in _texts(completions)
        ]
    if name == "length_limit" and re.fullmatch(r"[1-9][0-9]{0,8}", argument):
        return lambda completion_ids: [float(len(ids) <= int(argument)) for ids in completion_ids]
    if name == "regex" and argument:
        try:
            pattern = re.compile(argument, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"--{flag}: the pattern in '{text}' can't be read: {error}. Correct it.") from None
        return lambda completions: [float(bool(pattern.search(one.strip()))) for one in _texts(completions)]
    raise UsageError(
        f"--{flag} can't be '{text}'.{nearest(text, FORMS)} Give FILE.py:FUNCTION, or one of: {', '.join(FORMS)}."
    )
