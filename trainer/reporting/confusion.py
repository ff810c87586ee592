"""Lay out a confusion matrix as a picture: a row for each right class, and a column for each chosen one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MOST_CLASSES = 80
LONGEST_LABEL = 28
LETTER_WIDTH = 6.6


class Square(NamedTuple):
    x: int
    y: int
    rows: int
    share: float  # Of the right class's rows.
    is_right: bool
    title: str


class Picture(NamedTuple):
    labels: list[str]
    margin: int  # For the labels.
    step: int
    squares: list[Square]
    left_out: int  # Classes.

    @property
    def size(self) -> int:
        return self.margin + self.step * len(self.labels)


def picture(matrix: Sequence[Mapping[str, Any]]) -> Picture:
    """Of too many classes, those in the most mistakes are shown."""
    support: Counter[str] = Counter()
    mistakes: Counter[str] = Counter()
    for entry in matrix:
        support[entry["expected"]] += entry["count"]
        for label in (entry["expected"], entry["predicted"]):
            mistakes[label] += entry["count"] * (entry["expected"] != entry["predicted"])
    labels = sorted(label for label, _ in mistakes.most_common(MOST_CLASSES))
    short = [label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…" for label in labels]
    margin = round(LETTER_WIDTH * max(map(len, short))) + 12
    step = 34 if len(labels) <= 15 else 13
    offsets = {label: margin + step * number for number, label in enumerate(labels)}
    squares = [
        Square(
            x=offsets[entry["predicted"]],
            y=offsets[entry["expected"]],
            rows=entry["count"],
            share=entry["count"] / support[entry["expected"]],
            is_right=entry["expected"] == entry["predicted"],
            title=f"{entry['expected']} → {entry['predicted']}: {entry['count']}",
        )
        for entry in matrix
        if {entry["expected"], entry["predicted"]} <= offsets.keys()
    ]
    return Picture(short, margin, step, squares, len(mistakes) - len(labels))
