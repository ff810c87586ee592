"""What a run's record says about its data."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    from trainer.data.store.kinds import DataKind

# Increment when a release tokenizes the same file differently, so that a refused resume can say why.
READER_VERSION = 3


class SourceRecord(TypedDict):
    name: str
    checksum: str


class SourceCounts(TypedDict):
    read: int  # Rows.
    dropped: int  # Rows.
    examples: int
    trained_tokens: NotRequired[int]
    held_out: NotRequired[int]
    drawn: NotRequired[int]  # Examples that the run trains on, with repeats.
    passes: NotRequired[float]
    token_share: NotRequired[float]  # Of the tokens that the run trains on.


class SplitCounts(TypedDict):
    """The totals that code uses by name. There is one more for every other key of `counts.LABELS`."""

    examples: int
    held_out: int
    good: int
    not_good: int
    no_reference: int
    duplicated: int
    shared_with_eval: int
    tokens: int
    trained_tokens: int | None  # None for prompts, whose completions are sampled.
    places: dict[str, list[str]]  # By event: the first few rows that it happened to.
    sources: NotRequired[dict[str, SourceCounts]]  # By name, if there are several.


class DataRecord(TypedDict):
    reader: NotRequired[int]  # `READER_VERSION`. Absent: 1.
    sources: list[SourceRecord]
    eval_sources: list[SourceRecord]
    tokens_checksum: str
    held_out_checksum: str
    shapes: list[str]  # The dataset formats.
    feedback: NotRequired["DataKind | None"]  # None or absent: "supervised".
    counts: dict[str, SplitCounts]  # By split: "train", and perhaps "eval".
    images_checksum: NotRequired[str]  # Of their contents, if the data has any.
    answers_checksum: NotRequired[str]  # Of a teacher's answers. The other checksums are then of the prompts alone.


def data_kind(record: DataRecord) -> "DataKind":
    return record.get("feedback") or "supervised"


class PromptColumns(TypedDict):
    """The columns that made a run's prompts, as its data spelled them."""

    meanings: dict[str, str]  # By column. That of one in `--prompt_columns` is empty, and of images "image".
    required: list[str]  # Those that every row had.
