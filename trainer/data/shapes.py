"""Recognise what a row is from its column names, and read it as a chat, a pair or a text."""

import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.data.messages import Chat, as_text, read_messages, read_tools, structured
from trainer.data.rows import BadRowError, Passage, Row
from trainer.errors import UsageError, nearest

LETTERS = string.ascii_uppercase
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
    "conversation_id": ("conversation_id", "chat_id", "dialogue_id"),
    "weight": ("weight",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
MEANINGS = {name: meaning for meaning, names in SYNONYMS.items() for name in names}
ASKING = ("instruction", "prompt", "question")
# In order of precedence: (shape, the columns that it needs, the others that it reads).
SHAPES = (
    ("chat", ("messages",), ("system", "tools")),
    ("choice", ("question", "options", "output"), ("input", "system")),
    *(("pair", (asking, "output"), ("input", "system", "history", "tools")) for asking in ASKING),
    ("pair", ("input", "output"), ("system", "history", "tools")),
    ("turn", ("role", "content"), ("conversation_id", "weight")),
    ("text", ("text",), ()),
)
ALLOWED = {"text": ("text",), "hub": ("text",), "s2s": ("pair",), "chat": ("chat", "turn")}


@dataclass
class Pair:
    instruction: str
    input: str
    output: str
    system: str = ""
    options: int = 0

    @property
    def question(self) -> str:
        return "\n\n".join(filter(None, (self.instruction, self.input)))

    def as_chat(self) -> Chat:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Chat(
            [*system, {"role": "user", "content": self.question}, {"role": "assistant", "content": self.output}]
        )


Example = Chat | Pair | Passage
Layout = tuple[str, dict[str, str]]  # A shape, and the column that holds each of its parts.


class Shaper:
    def __init__(self, columns: tuple[str, ...], dataset_type: str | None) -> None:
        self.renamed = dict(map(_read_mapping, columns))
        self.dataset_type = dataset_type
        self.unread: set[str] = set()
        self.read_columns: set[str] = set()
        self.found: set[str] = set()
        self._layouts: dict[tuple[str, ...], Layout | None] = {}

    def is_header(self, names: list[str]) -> bool:
        return self._layout(tuple(names)) is not None

    def examples(self, rows: Iterable[Row], source: str) -> Iterator[tuple[Row, Example | BadRowError]]:
        """Flat role/content rows gather into conversations; any other row is one example."""
        turns: list[tuple[Row, dict[str, Any]]] = []
        recognised = False
        for row in rows:
            try:
                shape, parts = self._parts(row, source, recognised)
                recognised = True
                if turns and (shape != "turn" or _starts_conversation(turns[-1][1], parts)):
                    yield _conversation(turns)
                    turns = []
                if shape == "turn":
                    turns.append((row, parts))
                else:
                    yield row, _example(shape, parts)
            except BadRowError as error:
                yield row, error
        if turns:
            yield _conversation(turns)

    def _parts(self, row: Row, source: str, recognised: bool) -> tuple[str, dict[str, Any]]:
        value = row.value
        if row.problem:
            raise BadRowError(row.problem)
        if isinstance(value, Passage):
            if self.dataset_type not in (None, "text", "hub"):
                raise UsageError(f"{source} is plain text, but dataset_type is {self.dataset_type}. Leave it out.")
            return "passage", {"passage": value}
        if isinstance(value, list):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise BadRowError('a row must be an object, such as {"prompt": "...", "completion": "..."}')
        # Tables give every row every column, so a column without a value says nothing about this row's shape.
        names = tuple(name for name, item in value.items() if item is not None and item != "")
        layout = self._layout(names) or self._layout(tuple(value))
        if layout is None:
            problem = self._unknown(tuple(value))
            if recognised or any(name.lower() in MEANINGS or name.lower() in self.renamed for name in value):
                raise BadRowError(problem)
            raise UsageError(f"{source}, {row.unit} {row.number}: {problem}.")
        shape, columns = layout
        if shape == "text" and (fuller := self._layout(tuple(value))) and any(map(value.get, fuller[1].values())):
            shape, columns = fuller  # A pair with an empty answer, and a text column beside it, is still a pair.
        self.found.add(shape)
        if len(columns) < len(names):
            self.unread.update(name for name in names if name not in columns.values())
        return shape, {meaning: value[name] for meaning, name in columns.items()}

    def _layout(self, names: tuple[str, ...]) -> Layout | None:
        if names not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            self._layouts[names] = layout = self._detect(names)
            self.read_columns.update(name.strip().lower() for name in (layout[1].values() if layout else ()))
        return self._layouts[names]

    def _detect(self, names: tuple[str, ...]) -> Layout | None:
        folded = {name.strip().lower(): name for name in names}
        asked = {meaning: folded[name] for name, meaning in self.renamed.items() if name in folded}
        columns = {
            MEANINGS[name]: folded[name] for name in reversed(MEANINGS) if name in folded and name not in self.renamed
        }
        columns |= asked
        for shape, needed, optional in SHAPES:
            wanted = not self.dataset_type or shape in ALLOWED[self.dataset_type]
            if wanted and all(name in columns for name in needed) and set(asked) <= {*needed, *optional}:
                return shape, {name: columns[name] for name in (*needed, *optional) if name in columns}
        return None

    def _unknown(self, names: tuple[str, ...]) -> str:
        shown = [name[:40] for name in names[:20]]
        example = f"prompt={shown[0]},completion={shown[-1]}" if len(shown) > 1 else f"text={''.join(shown) or 'NAME'}"
        kind = f"dataset_type {self.dataset_type}" if self.dataset_type else "a known shape"
        return (
            f"the columns ({', '.join(shown)}) don't make {kind}. The shapes: messages; conversations; "
            "instruction, input, output; prompt, completion; question, answer; input, output; role, content; text. "
            f"Add a missing column, or map yours: --columns {example}"
        )


def _read_mapping(entry: str) -> tuple[str, str]:
    ours, _, theirs = (part.strip().lower() for part in entry.partition("="))
    if ours not in MEANINGS and theirs in MEANINGS:
        ours, theirs = theirs, ours
    if ours not in MEANINGS or not theirs:
        raise UsageError(
            f"--columns can't read '{entry}'.{nearest(ours, MEANINGS) if theirs else ''} "
            f"Write OURS=YOURS, where OURS is one of: {', '.join(MEANINGS)}."
        )
    return theirs, MEANINGS[ours]


def _starts_conversation(last: dict[str, Any], turn: dict[str, Any]) -> bool:
    if "conversation_id" in turn:
        return turn["conversation_id"] != last.get("conversation_id")
    return str(turn["role"]).strip().lower() == "system"


def _conversation(turns: list[tuple[Row, dict[str, Any]]]) -> tuple[Row, Chat | BadRowError]:
    for row, parts in turns:
        try:
            read_messages([parts], "role")
        except BadRowError as error:
            return row, error
    return turns[0][0], Chat(read_messages([parts for _, parts in turns], "role"))


def _example(shape: str, parts: dict[str, Any]) -> Example:
    if shape == "passage":
        return parts["passage"]
    if shape == "text":
        return Passage(as_text(parts["text"], "text"), is_last=True)
    system = as_text(parts.get("system"), "system")
    if shape == "chat":
        return _chat(read_messages(parts["messages"], "messages"), system, parts)
    asked = next((parts[name] for name in ASKING if name in parts), None)
    if shape == "choice":
        return _choice(as_text(asked, "question"), parts, system)
    if isinstance(asked, list):  # A prompt and a completion that are themselves messages.
        context = [message | {"weight": 0} for message in read_messages(asked, "prompt")]
        answer = (
            parts["output"]
            if isinstance(parts["output"], list)
            else [{"role": "assistant", "content": parts["output"]}]
        )
        return _chat(context + read_messages(answer, "completion"), system, parts)
    pair = Pair(
        as_text(asked, "prompt"), as_text(parts.get("input"), "input"), as_text(parts["output"], "output"), system
    )
    history = structured(parts.get("history"), "history")
    if not history and not read_tools(parts.get("tools")):
        return pair
    if not isinstance(history or [], list) or not all(
        isinstance(turn, list) and len(turn) == 2 for turn in history or ()
    ):
        raise BadRowError("`history` must be a list of [question, answer] pairs")
    turns = [*(history or ()), (pair.question, pair.output)]
    messages = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return _chat(read_messages(messages, "history"), system, parts)


def _chat(messages: list[dict[str, Any]], system: str, parts: dict[str, Any]) -> Chat:
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, read_tools(parts.get("tools")))


def _choice(question: str, parts: dict[str, Any], system: str) -> Pair:
    options, answer = structured(parts["options"], "options"), parts["output"]
    if isinstance(options, dict) and set(options) == {"label", "text"}:
        options = dict(zip(options["label"], options["text"], strict=False))
    if not isinstance(options, dict | list) or not 2 <= len(options) <= len(LETTERS):
        raise BadRowError(f"`options` must be a list or an object with 2 to {len(LETTERS)} entries")
    texts = [as_text(option, "options") for option in (options.values() if isinstance(options, dict) else options)]
    labels = [str(label).upper() for label in options] if isinstance(options, dict) else list(LETTERS[: len(texts)])
    written = as_text(answer, "answer").strip()
    positions = [str(index) for index in range(len(texts))]
    is_index = isinstance(answer, int) and isinstance(options, list)
    readings = [(written.upper(), labels), (written, texts), (written, positions)]
    for value, among in reversed(readings) if is_index else readings:
        if value in among:
            listing = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
            asked = "\n\n".join(filter(None, (as_text(parts.get("input"), "input"), question, listing)))
            return Pair(f"{asked}\n\nAnswer with the letter.", "", LETTERS[among.index(value)], system, len(texts))
    raise BadRowError(f"the answer {written!r} is not among the options. Give its letter, its text or its index from 0")
