"""What `compare --data` finds for one model, against the one that was named first."""

from typing import Any, TypedDict

from trainer.reporting.intervals import Interval


class Paired(TypedDict):
    score: str  # Its name.
    value: float
    value_interval: Interval | None
    rows: int
    difference: float
    interval: Interval | None
    fixed: int  # Rows that score higher.
    broken: int
    verdict: str
    changes: list[dict[str, Any]]  # Some of those rows, the broken ones first.
