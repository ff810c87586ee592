"""Read the text, the number or the JSON fields of an answer. It is only ever parsed, never run."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

DEEPEST = 4
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
# A dash after a digit is a range or a subtraction, not a sign.
NUMBER = re.compile(r"((?<![\w)])[-−]\$?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def is_json(text: str) -> bool:
    """Whether `text` is a JSON object or array. Bare numbers don't count, or any arithmetic answer would pass."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####` or `\\boxed{`, or without those, the last number."""
    text = without_reasoning(text)
    marked = max(text.rfind("####"), text.rfind("\\boxed{"))
    found = (NUMBER.findall(text[marked:])[:1] if marked >= 0 else []) or NUMBER.findall(text)[-1:]
    return next((Decimal("-" * bool(sign) + digits.replace(",", "")) for sign, digits in found), None)


def fields(text: str) -> dict[str, str] | None:
    """A JSON object's fields by their dotted paths, each as JSON text. None if the text is no such object."""
    text = without_reasoning(text)
    try:
        value = json.loads(fenced[1] if (fenced := FENCED.fullmatch(text)) else text)
        return dict(_leaves(value, "", DEEPEST)) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def _leaves(value: dict[str, Any], path: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, item in value.items():
        if isinstance(item, dict) and item and depth:
            yield from _leaves(item, f"{path}{key}.", depth - 1)
        else:
            plain = int(item) if isinstance(item, float) and item.is_integer() else item
            yield path + key, json.dumps(plain, ensure_ascii=False, sort_keys=True)
