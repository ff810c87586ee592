"""Gather rows that hold one message each into conversations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainer.data.formats.messages import Chat, Message, join_turns, read_message
from trainer.data.readers.rows import BadRowError, Cells, ExcludedRowError, Row

NO_IMAGES = "a table with a message per row can't have images. Give each conversation a row"
RowResult = tuple[Row, Chat | BadRowError]


@dataclass(slots=True)
class _Conversation:
    first_row: Row
    unreadable_rows: int  # How many of the file's rows were unreadable when its latest turn came.
    messages: list[Message] = field(default_factory=list)
    turn_numbers: list[int | None] = field(default_factory=list)  # From the `turn` column.
    problem: BadRowError | None = None

    def lose(self, row: Row, error: BadRowError | None = None) -> None:
        """One of its rows can't be used, so none can."""
        if self.problem:
            return
        if isinstance(error, ExcludedRowError):
            self.problem = error
        else:
            self.problem = BadRowError(f"its conversation lacks the unreadable {row.unit} {row.number}")

    def finish(self) -> Iterator[RowResult]:
        if not self.messages:
            return
        try:
            chat = self.problem or Chat(join_turns(self._sorted_messages()))
        except BadRowError as error:
            chat = error
        yield self.first_row._replace(size=len(self.messages)), chat

    def _sorted_messages(self) -> list[Message]:
        """Sort by turn number. Repeated numbers are accepted only if the rows are already in order."""
        numbers = [number for number in self.turn_numbers if number is not None]
        if len(numbers) < len(self.messages) or numbers == sorted(numbers):
            return self.messages
        by_number = dict(zip(numbers, self.messages, strict=True))
        if len(by_number) < len(numbers):
            raise BadRowError(
                "the turn numbers of this conversation repeat and are out of order. Sort its rows, and give each "
                "conversation its own conversation_id"
            )
        return [by_number[number] for number in sorted(numbers)]


class TurnCollector:
    """Groups one file's rows. Conversations with ids may be interleaved, so they are complete only at its end."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Conversation] = {}
        self._open: list[_Conversation] = []
        self._latest: _Conversation | None = None
        self._unreadable_rows = 0
        self._last_unreadable: Row | None = None
        self._next_lacks_a_row = False

    def add(self, row: Row, parts: Cells, problem: BadRowError | None) -> Iterator[RowResult]:
        """Add one message row. If it has a problem, the row and its whole conversation are dropped."""
        is_system = str(parts["role"]).strip().lower() == "system"
        conversation_id = parts.pop("conversation_id", None)
        turn_number = _whole_number(parts.pop("turn", None))
        conversation = self._conversation_of(row, conversation_id, is_system, turn_number)
        if not self._by_id and len(self._open) > 1:
            yield from self._open.pop(0).finish()
        try:
            if problem:
                raise problem
            message = read_message(parts)
            if "images" in message:
                raise BadRowError(NO_IMAGES)
        except BadRowError as error:
            conversation.lose(row, error)
            yield row, error
        else:
            if self._last_unreadable and self._may_lack_a_row(conversation, message):
                conversation.lose(self._last_unreadable)
            conversation.messages.append(message)
            conversation.turn_numbers.append(turn_number)
        conversation.unreadable_rows = self._unreadable_rows
        self._latest = conversation
        self._next_lacks_a_row = False

    def add_unreadable(self, row: Row) -> None:
        """Its conversation is unknown, so drop any that spans it, and the adjacent one that it likeliest belongs to."""
        self._unreadable_rows += 1
        self._last_unreadable = row
        latest = self._latest
        if latest and latest.messages and latest.messages[-1]["role"] != "assistant":
            latest.lose(row)
        else:
            self._next_lacks_a_row = True

    def interrupt(self) -> Iterator[RowResult]:
        """A row of another format ends a conversation that has no id."""
        self._next_lacks_a_row = False
        if not self._by_id:
            yield from self.finish()

    def finish(self) -> Iterator[RowResult]:
        remaining = self._open[::-1]  # Popping frees each one as soon as it is passed on.
        self._open = []
        self._by_id = {}
        self._latest = None
        while remaining:
            yield from remaining.pop().finish()

    def _may_lack_a_row(self, conversation: _Conversation, message: Message) -> bool:
        starts_with_assistant = not conversation.messages and message["role"] == "assistant"
        spans_unreadable_row = conversation.unreadable_rows < self._unreadable_rows
        return self._next_lacks_a_row or starts_with_assistant or spans_unreadable_row

    def _conversation_of(
        self, row: Row, conversation_id: object, is_system: bool, turn_number: int | None
    ) -> _Conversation:
        key = "" if conversation_id is None else str(conversation_id).strip()
        conversation = self._by_id.get(key) if key else self._latest
        if key and conversation and turn_number is not None and turn_number not in conversation.turn_numbers:
            return conversation
        # A system message starts a new conversation if there is no id, or if concatenated files reuse an id.
        if conversation is None or (is_system and (not key or conversation is not self._latest)):
            conversation = _Conversation(Row(None, row.number, row.unit), self._unreadable_rows)
            self._open.append(conversation)
            if key:
                self._by_id[key] = conversation
        return conversation


def _whole_number(value: object) -> int | None:
    digits = re.fullmatch(r"\s*(\d{1,18})(?:\.0)?\s*", str(value))
    return int(digits[1]) if digits else None
