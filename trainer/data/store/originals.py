"""Each example's row as the data had it, for the user's reward and metric functions."""

import json
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat, Message
from trainer.data.images import image
from trainer.data.store.examples import Examples

FILE = "rows.jsonl"


class Original(NamedTuple):
    """A line of the file is this as a JSON list. A run's `held_out.rows` has it by these names."""

    prompt: Any  # A conversation's messages, the text of a prompt, or None.
    columns: dict[str, Any]
    place: str
    reference: str

    @property
    def question(self) -> str:
        """The user's own text: of a conversation, the last message that isn't the assistant's."""
        if isinstance(self.prompt, list):
            return next((message["content"] for message in self.prompt[::-1] if message["role"] != "assistant"), "")
        return self.prompt or ""

    @property
    def short_place(self) -> str:
        """Without the file's folders."""
        return self.place.rpartition("/")[2]


def line_for(row: object, example: object, place: str) -> bytes:
    columns = row if isinstance(row, dict) else {}
    fields = [_prompt_of(example), columns, place, reference_of(example)]
    return json.dumps(fields, default=_as_text, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _as_text(cell: object) -> str:
    return f"({len(cell):,} bytes)" if isinstance(cell, bytes) else str(cell)


def _prompt_of(example: object) -> list[dict[str, object]] | str | None:
    if isinstance(example, Chat):
        messages = [message | {"content": image.with_tags(message["content"])} for message in prompt_messages(example)]
        return [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    return image.with_tags(example.question) if isinstance(example, PromptCompletion) else None


def prompt_messages(chat: Chat) -> list[Message]:
    """The messages before the assistant's last one, or all if it has none."""
    messages = chat.messages
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return messages[:index]
    return messages


def reference_of(example: object) -> str:
    """The text of the example's last completion."""
    if isinstance(example, Chat):
        completions = (message for message in reversed(example.messages) if message["role"] == "assistant")
        return next((message["content"] for message in completions), "")
    return example.output if isinstance(example, PromptCompletion) else ""


class Originals:
    """The file has a line for each example of `store`."""

    def __init__(self, folder: Path, store: Examples) -> None:
        with (folder / FILE).open("rb") as file:
            self._line_starts = np.cumsum([0, *map(len, file)])
            self._text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offsets = store.index["offset"]

    def of(self, examples: Examples, position: int) -> Original:
        """`examples` is any selection of the store."""
        line = int(np.searchsorted(self._offsets, examples.index["offset"][position]))
        return Original(*json.loads(self._text[self._line_starts[line] : self._line_starts[line + 1]]))
