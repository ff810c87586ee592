"""Each example's row as the data had it, for the user's reward and metric functions."""

import json
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data.formats import asking
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.images import image
from trainer.data.store.examples import Examples

FILE = "rows.jsonl"


class Original(NamedTuple):
    """A line of the file is this as a JSON list. A run's `held_out.rows` has it by these names."""

    prompt: Any  # A conversation's messages, the text of a prompt, or None.
    columns: dict[str, Any]
    place: str
    reference: str
    chat: dict[str, Any] | None = None  # For prompts: the fields of the `Chat` that asks, with its images' marks.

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


def line_for(row: object, example: object, place: str, with_chat: bool) -> bytes:
    columns = row if isinstance(row, dict) else {}
    fields: list[object] = [prompt_of(example), columns, place, reference_of(example)]
    if with_chat and isinstance(example, Chat | PromptCompletion):
        question = asking.question_of(example)
        fields.append(
            {"messages": question.messages, "tools": question.tools, "template_kwargs": question.template_kwargs}
        )
    return json.dumps(fields, default=_as_text, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _as_text(cell: object) -> str:
    return f"({len(cell):,} bytes)" if isinstance(cell, bytes) else str(cell)


def prompt_of(example: object) -> list[dict[str, object]] | str | None:
    if isinstance(example, Chat):
        messages = asking.question_of(example).messages
        return [message | {"content": image.with_tags(message["content"])} for message in messages]
    return image.with_tags(example.question) if isinstance(example, PromptCompletion) else None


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
