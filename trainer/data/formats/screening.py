"""Check a row's unused columns for reasons not to train on it: its split, a bad rating, a preference pair, media."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from trainer.data.formats import advice, verdicts
from trainer.data.formats.api_responses import UNFINISHED_REASONS
from trainer.data.formats.cell_text import as_text, as_text_or_json
from trainer.data.formats.column_names import ColumnKind, kind_of, leaf_key
from trainer.data.formats.messages import MEDIA_KEYS
from trainer.data.images.image import TEXT_ONLY
from trainer.data.readers import splits
from trainer.data.readers.rows import BadRowError, Cells, DroppedRowError, ExcludedRowError, column_key
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy

CHOSEN_BY_REJECTED = {
    "rejected": "chosen",
    "rejected_response": "chosen_response",
    "response_rejected": "response_chosen",
    "rejected_answer": "chosen_answer",
    "rejected_completion": "chosen_completion",
    "rejected_output": "chosen_output",
    "non_preferred_output": "preferred_output",
    "response_k": "response_j",
}
FINISH_REASON_COLUMNS = ("finish_reason", "stop_reason", "done_reason")
ERROR_COLUMN = re.compile(r"((is|has|api|request|response)_)?(error|exception)(s|_message|_msg|_code)?")
STATUS_COLUMN = re.compile(r"((http|response)_)?status(_code)?|(http|response)_code")
NO_ERROR = re.compile(r"|0|\d+\.\d+|false|no|n|none|null|nil|nan|n/?a|ok|success|no.errors?|-+")
HTTP_ERROR = re.compile(r"[45]\d\d(\.0| .*)?")
STARS = frozenset(f"{number}{ending}" for number in range(11) for ending in ("", ".0"))
MAX_VERDICT_VALUES = 8  # A column with more is no verdict, unless its name says so.
MAX_WATCHED_COLUMNS = 1000  # In a JSON file every row may have its own.
MAX_STRAY_SHARE = 0.05  # A few cells such as n/a don't make a column of yes and no something else.

Places = dict[str, dict[str, str]]  # By column and value: where that value first stood.


class PreferenceDataError(UsageError):
    """Supervised training was given preference data. `kind` is "pairs" or "labelled"."""

    def __init__(self, message: str, kind: str = "pairs") -> None:  # Pickle passes only the message.
        super().__init__(message)
        self.kind = kind


@dataclass
class _SourceState:
    """The values in one source's unused columns. What they mean shows only once all are known."""

    texts: Places = field(default_factory=dict)  # Until a column has too many.
    stars: Places = field(default_factory=dict)
    split_names: Places = field(default_factory=dict)  # In columns that aren't named as a split.
    binary_ratings: Counter[str] = field(default_factory=Counter)
    other_ratings: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, str] = field(default_factory=dict)  # Raised if the column turns out to be a binary rating.


class Screen:
    def __init__(self, drop_rows: tuple[str, ...], ignore_columns: tuple[str, ...], first_reader: bool) -> None:
        self.drop_rows = drop_rows
        self.ignore_columns = ignore_columns
        self.first_reader = first_reader  # The run keeps `Legacy.FIRST_READER`, so only that one's checks apply.
        self.named_columns = list(ignore_columns)  # By either flag.
        self.dropped_values: dict[str, set[str]] = {}  # By column key.
        for entry in drop_rows:
            column, equals, value = map(str.strip, entry.partition("="))
            if not (column and equals):
                raise UsageError(f"--drop_rows can't read '{entry}'. Write COLUMN=VALUE, such as label=false.")
            self.dropped_values.setdefault(column_key(column), set()).add(value.lower())
            self.named_columns.append(column)
        self.wanted: dict[str, splits.Wanted] = {}  # By source.
        self.failure_columns: set[str] = set()  # Those that rows were dropped for.
        self.with_validation_rows: set[str] = set()  # Sources.
        self._ignored_keys = set(map(column_key, ignore_columns))
        self._source = _SourceState()

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        return cls(settings.drop_rows, settings.ignore_columns, settings.keeps(Legacy.FIRST_READER))

    def ignores(self, name: str) -> bool:
        return bool(self._ignored_keys) and column_key(name) in self._ignored_keys

    # Checks on one row

    def check_dropped(self, row: Cells) -> None:
        if not self.dropped_values:
            return
        for name, cell in row.items():
            values = self.dropped_values.get(column_key(name))
            if values and _lower_text(cell) in values:
                raise ExcludedRowError

    def check_split(self, unused: Cells, source: str) -> None:
        """Leave out a row that is marked for another split than its source's. The mark is removed from `unused`."""
        wanted = self.wanted.get(source, splits.ANY)
        if not unused and None in wanted:
            return
        marks = {name: _split_mark(name, cell) for name, cell in unused.items() if _is_split_column(name)}
        for name in filter(marks.get, marks):
            del unused[name]
        if wanted == splits.FOR_TRAINING:
            for name, cell in unused.items():
                if isinstance(cell, str) and len(cell) < 20 and cell.lower() in splits.MARKS:
                    self._source.split_names.setdefault(name, {})[cell.lower()] = source
        mark = splits.of_row(marks.values()) if marks else None
        if mark not in wanted:
            if mark == splits.VALIDATION:
                self.with_validation_rows.add(source)
            raise DroppedRowError(f"for_{mark or splits.TRAINING}")

    def check_media(self, unused: Cells) -> None:
        for name, cell in unused.items():
            if column_key(name) in MEDIA_KEYS and cell != "[]" and _is_filled(cell):
                problem = TEXT_ONLY if "image" in column_key(name) else "only text and images can be trained"
                raise BadRowError(
                    f"the row has `{name}`, and {problem}. Remove such rows, or give "
                    f"--ignore_columns {shlex.quote(name)} if the text makes sense without it"
                )

    def check_preferences(self, row: Cells, unused: Cells, used: Iterable[str], place: str) -> None:
        """Refuse a preference pair, unless its chosen completion is what trains."""
        for rejected in unused:
            chosen = chosen_beside(rejected, row)
            if chosen and all(row[name] != row[chosen] for name in used):
                raise PreferenceDataError(
                    f"{place}: `{chosen}` and `{rejected}` make a preference pair. Learning from both takes `dpo`. "
                    f"To train on the better answer alone, give --columns {shlex.quote(f'completion={chosen}')}"
                )

    def check_completion(self, row: Cells, unused: Cells, place: str) -> None:
        """Leave out a completion that failed, and refuse one that is rated as bad. A message's keys have no `row`."""
        if not self.first_reader:
            self._check_finished(row, unused)
        texts = self._source.texts
        for name, cell in unused.items():
            places = texts.get(name)
            if places is None and row and len(texts) < MAX_WATCHED_COLUMNS:
                places = texts[name] = {}
            if places is not None and len(places) <= MAX_VERDICT_VALUES and type(cell) is str:
                places.setdefault(cell, place)
            key = verdicts.key_of(name)
            if key and not isinstance(cell, dict) and not chosen_beside(name, row):
                self._check_rating(name, key, cell, place)

    def _check_finished(self, row: Cells, unused: Cells) -> None:
        for name in filter(_tells_outcome, unused):
            if leaf_key(name) in FINISH_REASON_COLUMNS and column_key(str(unused[name])) in UNFINISHED_REASONS:
                raise DroppedRowError("unfinished")
            if row and _is_failure(name, unused[name]):
                self.failure_columns.add(name)
                raise DroppedRowError("unfinished")

    def _check_rating(self, name: str, key: str, cell: object, place: str) -> None:
        column = column_key(name)
        if self.first_reader and column not in verdicts.VERDICT_COLUMNS:
            return
        written = _lower_text(cell)
        if not written:
            return
        value = written if self.first_reader else verdicts.in_english(written)
        if verdicts.is_bad(key, value):
            raise PreferenceDataError(_bad_completion_refusal(place, name, written), "labelled")
        if key.endswith("rating") and not self.first_reader and value in STARS:
            self._source.stars.setdefault(name, {}).setdefault(value, place)
        if not verdicts.is_binary_rating(key, value):
            self._source.other_ratings[column] += 1
            return
        self._source.binary_ratings[column] += 1
        if verdicts.is_bad_rating(key, value):
            self._source.refusals.setdefault(column, _bad_completion_refusal(place, name, written))

    # Checks on a whole source

    def end_source(self) -> None:
        self._refuse_binary_ratings()
        if not self.first_reader:
            self._refuse_verdict_words()
        self._refuse_low_stars()
        self._refuse_unnamed_split()
        self._source = _SourceState()

    def _refuse_binary_ratings(self) -> None:
        for column, refusal in self._source.refusals.items():
            if self._source.other_ratings[column] <= MAX_STRAY_SHARE * self._source.binary_ratings[column]:
                raise PreferenceDataError(refusal, "labelled")

    def _refuse_verdict_words(self) -> None:
        for name, as_written in self._source.texts.items():
            if len(as_written) > MAX_VERDICT_VALUES or not _may_be_verdict(name):
                continue
            places = {value.strip().lower(): place for value, place in as_written.items() if value.strip()}
            if bad := verdicts.bad_among(places):
                problem = f"{places[bad[0]]}: `{name}` is {bad[0][:80]}, which seems to mark a bad answer."
                raise self._drop_or_ignore_error(problem, name, bad)

    def _refuse_low_stars(self) -> None:
        for name, places in self._source.stars.items():
            low = sorted(value for value in places if float(value) <= 2)
            if low and max(map(float, places)) >= 4:
                raise self._drop_or_ignore_error(f"{places[low[0]]}: `{name}` is {low[0]}, a low rating.", name, low)

    def _refuse_unnamed_split(self) -> None:
        for name, places in self._source.split_names.items():
            others = sorted(value for value in places if splits.MARKS[value] != splits.TRAINING)
            if 0 < len(others) < len(places):
                problem = f"{places[others[0]]}: `{name}` seems to tell training rows from others."
                raise self._drop_or_ignore_error(problem, name, others)

    def _drop_or_ignore_error(self, problem: str, name: str, values: list[str]) -> UsageError:
        dropped = [*self.drop_rows, *(f"{name}={value}" for value in values)]
        return UsageError(
            f"{problem} To leave such rows out, give {advice.list_flag('drop_rows', dropped)}\n"
            f"To train on them, give {advice.list_flag('ignore_columns', [*self.ignore_columns, name])}"
        )


class PromptScreen(Screen):
    """Beside prompts to roll out, labels and ratings are for the reward functions, and say nothing against a row."""

    def check_preferences(self, row: Cells, unused: Cells, used: Iterable[str], place: str) -> None:
        pass

    def check_completion(self, row: Cells, unused: Cells, place: str) -> None:
        pass


def chosen_beside(name: str, row: Cells) -> str | None:
    """If `name` is a preference pair's rejected column, return the matching chosen column."""
    chosen = CHOSEN_BY_REJECTED.get(column_key(name))
    if not chosen:
        return None
    return next((other for other in row if column_key(other) == chosen), None)


@lru_cache(1 << 12)
def is_bookkeeping(name: str) -> bool:
    """Whether a scalar under this name needs no check at all, as an id doesn't."""
    if _is_split_column(name) or verdicts.key_of(name) or _tells_outcome(name) or column_key(name) in MEDIA_KEYS:
        return False
    return kind_of(name) is ColumnKind.BOOKKEEPING


@lru_cache(1 << 12)
def _is_split_column(name: str) -> bool:
    return leaf_key(name) in splits.NAME_COLUMNS or leaf_key(name) in splits.FLAG_COLUMNS


def _split_mark(name: str, cell: object) -> str | None:
    if isinstance(cell, str):
        cell = as_text(cell, name)  # It raises for a workbook's cell whose text is unknown.
    return splits.of_cell(leaf_key(name), cell)


@lru_cache(1 << 12)
def _tells_outcome(name: str) -> bool:
    """Whether a column says how the call that gave the completion ended."""
    key = leaf_key(name)
    if key in FINISH_REASON_COLUMNS:
        return True
    if any(
        step.isdigit() for step in name.split(".")
    ):  # A failed step in a list may be what the completion deals with.
        return False
    return bool(ERROR_COLUMN.fullmatch(key) or STATUS_COLUMN.fullmatch(key))


def _is_failure(name: str, cell: object) -> bool:
    """Whether a column says that the call failed, so that the completion is at best an error's text."""
    if ERROR_COLUMN.fullmatch(leaf_key(name)):
        return _is_filled(cell) and not NO_ERROR.fullmatch(_lower_text(cell).strip("[]{}"))
    return bool(HTTP_ERROR.fullmatch(_lower_text(cell)))


def _may_be_verdict(name: str) -> bool:
    """A good or bad sentiment is the text's, and a completion such as `correct` is no verdict on another."""
    key = leaf_key(name)
    return not (key.endswith("sentiment") or kind_of(name) is ColumnKind.COMPLETION or key in CHOSEN_BY_REJECTED)


def _is_filled(value: object) -> bool:
    """Arrow pads a row without an image with one that has an empty path."""
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        return any(map(_is_filled, value))
    return value is not None and value != ""


def _lower_text(value: object) -> str:
    if isinstance(value, str):
        return as_text(value, "label").strip().lower()
    return "" if isinstance(value, bytes) else as_text_or_json(value, "label").strip().lower()


def _bad_completion_refusal(place: str, column: str, value: str) -> str:
    return (
        f"{place}: `{column}` is {value}, which marks a bad answer, and this command would train on it. Learning from "
        "good and bad answers takes `kto`. To keep only the good rows, give "
        f"--drop_rows {shlex.quote(f'{column}={value}')} (or, if the column says nothing about the answer, "
        f"--ignore_columns {shlex.quote(column)})"
    )
