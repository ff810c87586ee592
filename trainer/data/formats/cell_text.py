"""Write a cell's value as the text to train on. `name` is the cell's, for error messages."""

import json
import math
from datetime import date, time
from decimal import Decimal

from trainer.data.readers.rows import BadRowError, UnreadableCell, WrittenFloat


def as_text(value: object, name: str) -> str:
    if isinstance(value, str):
        if type(value) is UnreadableCell:
            raise BadRowError(value.problem)
        return value
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, int | float | Decimal | date | time):
        return str(value)
    raise BadRowError(f"`{name}` holds {_describe(value)} where text is expected. Write it as a string")


def as_text_or_json(value: object, name: str) -> str:
    return as_json(value, name) if isinstance(value, dict | list) else as_text(value, name)


def as_json(value: object, name: str) -> str:
    """As `json.dumps`, but a number keeps its spelling."""
    if isinstance(value, dict):
        entries = (f"{as_json(str(key), name)}: {as_json(item, name)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json(item, name) for item in value) + "]"
    if isinstance(value, int | float | Decimal) or value is None:
        return as_text(value, name) or "null"
    return json.dumps(as_text(value, name), ensure_ascii=False)


def _describe(value: object) -> str:
    if isinstance(value, dict):
        return "an object"
    return "a list" if isinstance(value, list) else "binary data"
