"""What a data set's answers look like: whether they, or fields of them, come from a short list of classes.

A class list goes by its field's name, or by `WHOLE` if the answer itself is the class.
"""

import json
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, NotRequired, TypedDict

from trainer.data.formats.cell_text import as_text_or_json
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.store import originals
from trainer.runtime import console

WHOLE = ""
MOST_CLASSES = 500
MOST_NUMBERS = 11  # More are results, such as sums, and not a scale.
LONGEST_LABEL = 80
FEWEST_ROWS_PER_CLASS = 3  # On average.
MOST_UNSEEN = 0.05  # The share of rows whose label occurs once estimates how often a new row has an unknown one.
MOST_COPIED = 0.5  # Values that the prompts spell out, such as names, go on past any list.
MOST_UNKNOWN = 0.25  # Of the held-out rows, if that makes at least `FEWEST_UNKNOWN` labels.
FEWEST_UNKNOWN = 3
MOST_FIELDS = 50
SHOWN_CLASSES = 12
NUMBER = re.compile(r"[-+$€£]?[\d.,/%]+")
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

Classes = dict[str, dict[str, int]]  # For each list, each class's rows, the commonest first.


class FieldRecord(TypedDict):
    types: list[str]  # As JSON Schema names them.
    required: bool
    longest: int  # In characters.
    values: NotRequired[list[Any]]  # Those of its classes, if it has any.


class AnswerFormat(TypedDict):
    """It is saved in a result's tunecrate.json."""

    classes: Classes
    fields: dict[str, FieldRecord]  # Empty unless every answer is a JSON object.
    calibration: NotRequired[dict[str, list[float]]]  # By list, and for `WHOLE`: see `inference/calibration.py`.


class Spelling(TypedDict):
    field: str
    label: str
    usual: str  # The commonest label that differs from it only in case or spacing.
    place: str  # Of its first row.


def folded(label: str) -> str:
    return "".join(unicodedata.normalize("NFC", label).casefold().split())


def label_of(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def labels_in(answer: str, classes: Classes) -> dict[str, str]:
    """The answer's label for each list. One that differs from a class only in case or spacing counts as that class."""
    values = {WHOLE: answer} if WHOLE in classes else as_object(answer) or {}
    labels = {}
    for field, known in classes.items():
        label = label_of(values.get(field))
        if label not in known:
            label = next((name for name in known if folded(name) == folded(label)), label)
        labels[field] = label
    return labels


class _FirstRow(NamedTuple):
    value: object
    source: str
    place: str


class _Values:
    """Of the whole answers, or of one field."""

    def __init__(self) -> None:
        self.rows = 0
        self.longest = 0
        self.types: set[str] = set()
        self.counts: Counter[str] | None = Counter()  # None once they can't be classes.
        self.first: dict[str, _FirstRow] = {}  # By label.
        self.rows_by_source: Counter[str] = Counter()
        self.is_open = False  # The held-out rows have other labels.
        self._copied = 0

    def add(self, value: object, prompt: str, source: str, place: str) -> None:
        label = label_of(value)
        self.rows += 1
        self.rows_by_source[source] += 1
        self.longest = max(self.longest, len(label))
        self.types.add(JSON_TYPES.get(type(value), "null"))
        if self.counts is None:
            return
        self.counts[label] += 1
        self.first.setdefault(label, _FirstRow(value, source, place))
        is_label = len(label) <= LONGEST_LABEL and "\n" not in label.strip() and not isinstance(value, list | dict)
        if not is_label or len(self.counts) > 4 * MOST_CLASSES:
            self.counts = None
            self.first.clear()
        elif _spells(prompt, label):
            # A prompt that lists the classes has the others too.
            self._copied += not any(_spells(prompt, other) for other in islice(self.first, 3) if other != label)

    def check_against(self, held_out: "_Values") -> None:
        known = set(map(folded, self.labels()))
        unknown = [rows for label, rows in held_out.labels().items() if folded(label) not in known]
        self.is_open = len(unknown) >= FEWEST_UNKNOWN and sum(unknown) > MOST_UNKNOWN * held_out.rows

    def labels(self) -> dict[str, int]:
        return dict(self.counts.most_common()) if self.counts else {}

    def classes(self) -> dict[str, int]:
        if self.counts is None or self._has_source_of_free_text():
            return {}
        if self.is_open or self._copied > MOST_COPIED * self.rows:
            return {}
        distinct: Counter[str] = Counter()
        for label, rows in self.counts.items():
            distinct[folded(label)] += rows
        most = MOST_NUMBERS if all(map(NUMBER.fullmatch, filter(None, distinct))) else MOST_CLASSES
        seen_once = sum(rows == 1 for rows in distinct.values())
        is_short_list = 2 <= len(distinct) <= min(most, self.rows / FEWEST_ROWS_PER_CLASS)
        return self.labels() if is_short_list and seen_once <= MOST_UNSEEN * self.rows else {}

    def _has_source_of_free_text(self) -> bool:
        """However small it is in the mix."""
        seen_once = Counter(self.first[label].source for label, rows in self.labels().items() if rows == 1)
        return any(rows > max(1, self.rows_by_source[source] / 2) for source, rows in seen_once.items())


class AnswerSurvey:
    """Watches the rows go by, in bounded memory."""

    def __init__(self) -> None:
        self._whole = _Values()
        self._fields: dict[str, _Values] | None = {}  # None once an answer is no JSON object.
        self._are_plain = True

    def add(self, example: object, source: str, place: str) -> None:
        self._are_plain = self._are_plain and _has_plain_answer(example)
        if not self._are_plain:
            return
        answer = originals.reference_of(example)
        if not answer.strip():  # The row is dropped.
            return
        prompt = _prompt_text(example)
        self._whole.add(answer, prompt, source, place)
        values = None if self._fields is None else as_object(answer)
        if not values or self._fields is None or len(self._fields.keys() | values.keys()) > MOST_FIELDS:
            self._fields = None
            return
        for name, value in values.items():
            self._fields.setdefault(name, _Values()).add(value, prompt, source, place)

    def check_against(self, held_out: "AnswerSurvey") -> None:
        """A list that often lacks a held-out row's label is no list of classes."""
        for name in self._surveyed.keys() & held_out._surveyed.keys():
            self._surveyed[name].check_against(held_out._surveyed[name])

    def result(self, takes_any_labels: bool = False) -> AnswerFormat | None:
        """None for free text. With `takes_any_labels`, a list counts even if these rows are too few to show one."""
        if not self._are_plain:
            return None
        listed = _Values.labels if takes_any_labels else _Values.classes
        classes = {name: known for name, values in self._surveyed.items() if (known := listed(values))}
        fields: dict[str, FieldRecord] = {}
        for name, values in (self._fields or {}).items():
            fields[name] = {"types": sorted(values.types), "required": values.rows == self._whole.rows, "longest": 0}
            fields[name]["longest"] = values.longest
            if name in classes:
                fields[name]["values"] = [values.first[label].value for label in classes[name]]
        # Where the keys are the content, as in a map from names to counts, there is no fixed form to hold to.
        has_form = any(field["required"] for field in fields.values()) and WHOLE not in fields
        if self._fields and not has_form:
            return None
        return AnswerFormat(classes=classes, fields=fields) if classes or fields else None

    def spellings(self) -> list[Spelling]:
        """The labels that differ from a commoner one only in case or spacing."""
        spellings = []
        for field, values in self._surveyed.items():
            usual: dict[str, str] = {}
            for label in values.classes():
                if usual.setdefault(folded(label), label) != label:
                    place = values.first[label].place
                    spellings.append(Spelling(field=field, label=label, usual=usual[folded(label)], place=place))
        return spellings

    @property
    def _surveyed(self) -> dict[str, _Values]:
        return self._fields or {WHOLE: self._whole}


def _prompt_text(example: object) -> str:
    if isinstance(example, Chat):
        return "\n".join(message["content"] for message in example.messages[:-1])
    assert isinstance(example, PromptCompletion)
    return example.question


def _spells(prompt: str, label: str) -> bool:
    """As whole words."""
    return label in prompt and bool(label.strip() and re.search(rf"(?<!\w){re.escape(label)}(?!\w)", prompt))


def _has_plain_answer(example: object) -> bool:
    """Reasoning, tool calls and lettered options need the model's own words."""
    if isinstance(example, PromptCompletion):
        return not example.options and "</think>" not in example.output
    if not isinstance(example, Chat):
        return False
    last = example.messages[-1]
    is_text = last.keys().isdisjoint(("reasoning", "tool_calls")) and "</think>" not in last["content"]
    return last["role"] == "assistant" and is_text


def respelled(example: Chat | PromptCompletion, classes: Classes) -> Chat | PromptCompletion:
    """With its labels spelled as in `classes`."""
    answer = originals.reference_of(example)
    labels = labels_in(answer, classes)
    values = as_object(answer) or {}
    changed = {name: label for name, label in labels.items() if isinstance(values.get(name), str)}
    if WHOLE in labels:
        answer = labels[WHOLE]
    elif values | changed != values:
        answer = as_text_or_json(values | changed, "answer")
    if isinstance(example, PromptCompletion):
        return replace(example, output=answer)
    *earlier, last = example.messages
    return replace(example, messages=[*earlier, last | {"content": answer}]) if last["role"] == "assistant" else example


def without_spellings(classes: Classes, spellings: list[Spelling]) -> Classes:
    unusual = {(spelling["field"], spelling["label"]) for spelling in spellings}
    return {
        field: {label: rows for label, rows in known.items() if (field, label) not in unusual}
        for field, known in classes.items()
    }


def describe_spellings(spellings: list[Spelling]) -> str:
    shown = [f"{each['label']!r} ({each['place']}) beside {each['usual']!r}" for each in spellings[:3]]
    more = f", and {len(spellings) - len(shown)} more" if len(spellings) > len(shown) else ""
    return (
        f"Some labels differ only in case or spacing: {'; '.join(shown)}{more}. If they are one class, give "
        "--similar_labels merge. If they are not, give --similar_labels keep."
    )


def summary(classes: Classes) -> str:
    lines = []
    for field, known in classes.items():
        lines.append(f"{len(known):,} classes{f' of {field}' if field else ''} (--classes false takes them as text):")
        rows = [(f"{count:,}".rjust(13), console.excerpt(label, 60) or "(blank)") for label, count in known.items()]
        if len(rows) > SHOWN_CLASSES:
            rows[SHOWN_CLASSES // 2 : -SHOWN_CLASSES // 2] = [("", "…")]
        lines.append(console.table(rows))
    return "\n".join(lines)
