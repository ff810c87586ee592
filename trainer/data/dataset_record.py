"""What a run's record says about its data."""

from typing import Any, NotRequired, TypedDict


class SourceRecord(TypedDict):
    name: str
    checksum: str


class DataRecord(TypedDict):
    reader: NotRequired[int]  # Absent: 1.
    sources: list[SourceRecord]
    eval_sources: list[SourceRecord]
    tokens_checksum: str
    held_out_checksum: str
    shapes: list[str]
    feedback: NotRequired[str | None]
    counts: dict[str, dict[str, Any]]
