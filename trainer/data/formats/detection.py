"""Detect a row's dataset format from its column names, or say why that fails.

A column has a meaning, such as "output" for one named `response`. A format is a set of meanings.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trainer.data.formats import suggestions
from trainer.data.formats.column_names import FALLBACK_PROMPT_COLUMNS
from trainer.data.formats.examples import MASKS, PROMPT_INPUTS, PROMPT_MEANINGS, holds_messages
from trainer.data.formats.messages import WEIGHT_KEYS, ends_in_completion
from trainer.data.formats.screening import PromptScreen, Screen
from trainer.data.readers.rows import Cells, column_key
from trainer.errors import UsageError, nearest

Names = tuple[str, ...]
Columns = dict[str, str]  # By meaning: the name of the column that has it.

TURN_KEYS = (*WEIGHT_KEYS, "tool_calls", "tool_call_id", "reasoning_content")
TOKEN_KEYS = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
SYNONYMS = {
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction",),
    "prompt": ("prompt",),
    "question": ("question",),
    "input": ("input", "context"),
    "output": ("output", "completion", "response", "answer"),
    "options": ("options", "choices"),
    "text": ("text",),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "conversation_id": ("conversation_id", "chat_id", "dialogue_id", "conv_id", "dialog_id", "session_id", "thread_id"),
    "turn": ("turn", "turn_index", "turn_idx", "turn_number", "turn_id", "message_index", "position"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    **{name: (name,) for name in ("chat_template_kwargs", "input_ids", *TOKEN_KEYS, *TURN_KEYS)},
}
MEANINGS = {name: meaning for meaning, names in SYNONYMS.items() for name in names}
# These names get a meaning only in a row that has no column of the usual names.
FALLBACK_COMPLETION_COLUMNS = ("solution",)
REFERENCE_COLUMNS = ("reference", "reference_answer", "ground_truth", "solution", "correct_answer", "expected_answer")
CLASSIFIED_COLUMNS = ("text", "sentence")
CLASS_COLUMNS = ("label", "labels")

CHAT_EXTRAS = ("system", "chat_template_kwargs")
PAIR_EXTRAS = (*CHAT_EXTRAS, "history", "tools", "reasoning_content")
DatasetFormat = tuple[str, Names, Names]  # Its name, the meanings that it needs, and the others that it reads.
# In order of precedence. "pair" is a prompt with its completion, and "turn" is one message per row.
DATASET_FORMATS: tuple[DatasetFormat, ...] = (
    ("chat", ("messages",), (*CHAT_EXTRAS, "tools", "output")),
    ("choice", ("question", "options", "output"), (*CHAT_EXTRAS, "input")),
    *(("pair", (prompt, "output"), (*PAIR_EXTRAS, "input")) for prompt in PROMPT_MEANINGS),
    ("pair", ("input", "output"), PAIR_EXTRAS),
    ("turn", ("role", "content"), ("conversation_id", "turn", *TURN_KEYS)),
    ("text", ("text",), ()),
    ("tokens", ("input_ids",), TOKEN_KEYS),
)
FORMATS_BY_DATASET_TYPE = {"text": ("text",), "hub": ("text",), "s2s": ("pair",), "chat": ("chat", "turn")}
MAX_REMEMBERED = 1000  # Column names, or sets of them. In a JSON file every row may have its own.


class Detected(NamedTuple):
    format: str  # Empty if none fits.
    columns: Columns


class FormatDetector:
    """`mappings` are the entries of --columns."""

    def __init__(
        self, formats: Sequence[DatasetFormat], mappings: Names, dataset_type: str | None, screen: Screen
    ) -> None:
        self.formats = formats
        self.dataset_type = dataset_type
        self.screen = screen
        self.mapped_meanings = dict(map(_parse_mapping, mappings))  # By the column's name in lower case.
        self._as_typed = {lowered(name): name.strip() for entry in mappings for name in entry.split("=", 1)}
        self.mapped: Columns = {meaning: self._as_typed[name] for name, meaning in self.mapped_meanings.items()}
        self.wants_prose = dataset_type in ("text", "hub") or "text" in self.mapped
        self.used_columns: set[str] = set()  # In lower case.
        self._reads_references = isinstance(screen, PromptScreen)
        self._cache: dict[tuple[Names, Names], Detected | None] = {}

    def detect(self, row: Cells) -> Detected:
        # Tables give every row every column, so a column without a value says nothing about this row's format.
        header = tuple(row)
        filled = tuple([name for name, cell in row.items() if cell is not None and cell != ""])
        detected = self.match(filled, header) or self.match(header, header)
        if detected is None:
            return self._chat_in_completion_column(row, filled) or Detected("", {})
        columns = detected.columns
        if detected.format == "text":
            # A prompt with an empty completion, and a text column beside it, is still no plain text.
            by_header = self.match(header, header)
            if by_header and any(map(row.get, by_header.columns.values())):
                return by_header
        has_spare_completion = detected.format == "chat" and "output" in columns and "output" not in self.mapped
        if has_spare_completion and ends_in_completion(row[columns["messages"]]):
            return Detected("chat", {meaning: name for meaning, name in columns.items() if meaning != "output"})
        return detected

    def match(self, filled: Names, header: Names) -> Detected | None:
        """The format of a row that has the columns in `header`, and values in those of `filled`."""
        key = (filled, header)
        if key not in self._cache:
            if len(self._cache) > MAX_REMEMBERED:
                self._cache.clear()
            self._cache[key] = self._first_match(filled, header)
        return self._cache[key]

    def meanings(self, row: Cells) -> set[str]:
        return set(self._columns(tuple(row), tuple(row))[0])

    def _first_match(self, filled: Names, header: Names) -> Detected | None:
        columns, mapped = self._columns(filled, header)
        for name, required, optional in self.formats:
            if self.dataset_type and name not in FORMATS_BY_DATASET_TYPE[self.dataset_type]:
                continue
            meanings = (*required, *optional)
            if set(required) <= set(columns) and set(mapped) <= set(meanings):
                used = {meaning: columns[meaning] for meaning in meanings if meaning in columns}
                self.used_columns.update(map(lowered, used.values()))
                return Detected(name, used)
        return None

    def _chat_in_completion_column(self, row: Cells, filled: Names) -> Detected | None:
        """The column that is mapped as the completion may hold the whole conversation."""
        _, mapped = self._columns(filled, tuple(row))
        name = mapped.get("output")
        if not (name and holds_messages(row[name])):
            return None
        self.used_columns.add(lowered(name))
        return Detected("chat", {"messages": name})

    def _columns(self, filled: Names, header: Names) -> tuple[Columns, Columns]:
        """Return the filled column for each meaning, and separately those that come from --columns."""
        by_lowered = {lowered(name): name for name in header if not self.screen.ignores(name)}
        mapped = {meaning: by_lowered[name] for name, meaning in self.mapped_meanings.items() if name in by_lowered}
        unmapped = {key: name for key, name in by_lowered.items() if key not in self.mapped_meanings}
        by_key = {column_key(name): name for name in unmapped.values()} | unmapped
        # In reverse, so that the first of several synonyms is assigned last.
        usual = [(MEANINGS[key], by_key[key]) for key in reversed(MEANINGS) if key in by_key]
        fallbacks = self._fallback_columns(by_key, {meaning for meaning, _ in usual} | mapped.keys())
        usual = [(meaning, name) for meaning, name in usual if name not in fallbacks.values()]
        columns = {meaning: name for meaning, name in (*usual, *fallbacks.items()) if name in filled}
        if self.screen.first_reader and "role" not in columns:
            columns.pop("reasoning_content", None)
        elif {"instruction", "question"} <= columns.keys() and {"input", "options"}.isdisjoint(columns | mapped):
            columns["input"] = columns.pop("question")
        mapped = {meaning: name for meaning, name in mapped.items() if name in filled}
        return columns | mapped, mapped

    def _fallback_columns(self, by_key: dict[str, str], known: set[str]) -> Columns:
        """Columns of less usual names, for the meanings that aren't `known` yet."""

        def first_of(keys: Names) -> str | None:
            return next((by_key[key] for key in keys if key in by_key), None)

        columns: Columns = {}
        if "output" not in known and (completion := first_of(self._fallback_completion_keys())):
            columns["output"] = completion
        has_prompt = not known.isdisjoint((*PROMPT_INPUTS, "role", "input_ids"))
        if has_prompt or self.wants_prose or self.screen.first_reader:
            return columns
        if prompt := first_of(FALLBACK_PROMPT_COLUMNS):
            columns["prompt"] = prompt
        elif text := first_of(CLASSIFIED_COLUMNS):
            if "output" in known or "output" in columns:
                columns["input"] = text
            elif label := first_of(CLASS_COLUMNS):
                columns["output"] = label
                columns["input"] = text
        return columns

    def _fallback_completion_keys(self) -> Names:
        if self.screen.first_reader:
            return ("reference",) if self._reads_references else ()
        return REFERENCE_COLUMNS if self._reads_references else FALLBACK_COMPLETION_COLUMNS

    # Explaining a failure

    def require_mapped(self, seen: Names) -> None:
        """Raise if no row used a column that --columns names."""
        if unused := self.mapped_meanings.keys() - self.used_columns:
            raise UsageError(self._explain_mapping(min(unused), seen))

    def explain_unknown(self, row: Cells) -> str:
        """Say why no format fits. No final full stop, since it may end in a flag to copy."""
        names = tuple(row)
        if absent := self.mapped_meanings.keys() - map(lowered, names):
            problem = self._explain_mapping(min(absent), names)
        else:
            wanted = f"dataset_type {self.dataset_type}" if self.dataset_type else "a known format"
            problem = (
                f"the columns ({listing(names)}) don't make {wanted}. The formats: messages; conversations; "
                "instruction, input, output; prompt, completion; question, answer; input, output; role, content; "
                "text; text, label; input_ids."
            )
        if len(names) > 2:
            problem += " --prompt_columns and --completion_columns take several columns each."
        problem += " Add a missing column"
        columns, mapped = self._columns(names, names)
        unused = {name: row[name] for name in names if name not in columns.values() and not self.screen.ignores(name)}
        if flag := suggestions.columns_flag(unused, columns, mapped, self.dataset_type in ("text", "hub")):
            problem += f", or map yours: {flag}"
        return problem

    def _explain_mapping(self, column: str, names: Names) -> str:
        typed = self._as_typed[column]
        if column in map(lowered, names):
            return f"--columns maps '{typed}', which no row's format uses. The columns: {listing(names)}."
        hint = nearest(column, {name.lower() for name in names})
        return f"--columns names '{typed}', and there is no such column. The columns: {listing(names)}.{hint}"


def lowered(name: str) -> str:
    """How --columns compares names. Unlike `column_key`, it keeps `a b` and `a_b` apart."""
    return name.strip().lower()


def listing(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:20])


def _parse_mapping(entry: str) -> tuple[str, str]:
    """Return the user's column, in lower case, and its meaning. They may be written in either order."""
    ours, _, theirs = map(lowered, entry.partition("="))
    if ours and ours not in MEANINGS and theirs in MEANINGS:
        return ours, MEANINGS[theirs]
    if ours not in MEANINGS or not theirs:
        hint = nearest(ours, MEANINGS) if ours and theirs else ""
        raise UsageError(
            f"--columns can't read '{entry}'.{hint} Write OURS=YOURS, where OURS is one of: {', '.join(MEANINGS)}."
        )
    return theirs, MEANINGS[ours]
