"""Take a row's images out of its columns and its messages, and put a mark for each in its place in the text."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.data.formats import advice
from trainer.data.formats.examples import PROMPT_INPUTS, Example, PromptCompletion
from trainer.data.formats.messages import Chat, Message, parse_cell
from trainer.data.images import image
from trainer.data.images.image import SLOT, TAG, TEXT_ONLY, Image
from trainer.data.images.locating import Locator, source_in
from trainer.data.readers import nested
from trainer.data.readers.rows import BadRowError, Cell, Cells, as_list, column_key
from trainer.errors import UsageError

USUAL_COLUMNS = frozenset(f"image{ending}" for ending in ("", "s", "_url", "_urls", "_path", "_paths"))
ANSWER_COLUMNS = ("label", "labels", "caption", "text", "class", "category")  # Of a row that has no prompt.
TAGS = re.compile(rf"{TAG}\n|\n{TAG}\Z|{TAG}")  # LLaVA's line break belongs to the tag.
IN_TEXT = re.compile(r"<img>[^<\n]{1,999}</img>|\]\(data:image/")  # Qwen-VL's form, and Markdown's.


@dataclass
class RowImages:
    named: tuple[str, ...] = ()  # By --image_columns.
    text_columns: Collection[str] = ()  # The keys of the columns that other flags use or ignore.
    locator: Locator | None = None  # Of the source that is being read. None if the model takes no images.
    source_name: str = ""

    def columns(self, cells: Collection[str]) -> list[str]:
        by_key = {column_key(name): name for name in cells}
        named = [by_key[key] for key in map(column_key, self.named) if key in by_key]
        usual = USUAL_COLUMNS | {"file_name"} if Path(self.source_name).stem == "metadata" else USUAL_COLUMNS
        return named or [name for key, name in by_key.items() if key in usual and key not in self.text_columns]

    def sources(self, cells: Cells, columns: Sequence[str]) -> list[Cell]:
        sources = []
        for name in columns:
            cell = cells[name]
            if isinstance(cell, str) and cell.lstrip().startswith(('["', "[]", "[{", '{"')):
                cell = parse_cell(cell, name)
            sources += [source for item in as_list(cell) if (source := source_in(item))]
        return sources

    def refuse_unread(self, cells: Cells, place: str) -> None:
        """A column of image files that isn't known as one would be left out, or trained as text."""
        for column, whole in cells.items():
            is_nested = isinstance(whole, dict) and not whole.keys() <= {"bytes", "path"}
            for name, cell in nested.leaves(column, whole) if is_nested else [(column, whole)]:
                is_named = column_key(name) in self.text_columns or column_key(column) in self.text_columns
                if not is_named and self._holds_image(cell):
                    raise UsageError(
                        f"{place}: `{name}` seems to hold images. To show them to the model, give "
                        f"{advice.list_flag('image_columns', [name])}\n"
                        f"To leave them out, give --ignore_columns {shlex.quote(name)}"
                    )

    def refuse_as_prompt(self, cells: Cells, names: Sequence[str], place: str) -> None:
        for name in names:
            if self._holds_image(cells.get(name)):
                raise UsageError(
                    f"{place}: `{name}` holds images, and as a prompt column it would show the model only their names. "
                    f"Name it only in {advice.list_flag('image_columns', [name])}"
                )

    def _holds_image(self, cell: Cell) -> bool:
        assert self.locator
        if isinstance(cell, list) and cell:
            cell = cell[0]
        if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:
            cell = source_in(cell)
        if isinstance(cell, str):
            return cell.startswith("data:image/") or (image.has_suffix(cell) and self.locator.has_file(cell))
        return isinstance(cell, bytes)

    def attach(self, example: Example, sources: list[Cell] | None) -> Example:
        """`sources` are those of the row's columns, or None if it has no such column."""
        if self.locator and isinstance(example, Chat | PromptCompletion):
            _refuse_images_as_text(example, has_column=sources is not None)
        if isinstance(example, PromptCompletion):
            if sources is None:
                return example
            (question,), images = self._marked([{"role": "user", "content": example.question}], sources)
            return replace(example, instruction=question["content"], input="", images=images) if images else example
        if isinstance(example, Chat) and (sources is not None or any("images" in each for each in example.messages)):
            messages, images = self._marked(example.messages, sources)
            return replace(example, messages=messages, images=images)
        if sources:
            raise BadRowError("it has an image, but no prompt and answer. Give it those, or `messages`")
        return example

    def _marked(self, messages: list[Message], sources: list[Cell] | None) -> tuple[list[Message], list[Image]]:
        if not self.locator:
            raise BadRowError(f"a message has an image, and {TEXT_ONLY}")
        if sources is not None and not any(None in message.get("images", ()) for message in messages):
            messages = _with_slots(messages, len(sources))
        in_text = [source for message in messages for source in message.get("images", ())]
        if in_text.count(None) != len(sources or ()):
            raise BadRowError(
                f"its text has places for {in_text.count(None)} image(s), and its columns have {len(sources or ())}. "
                f"Give each image one {TAG}, or one image part"
            )
        from_columns = iter(sources or ())
        images = [self.locator.image(source or next(from_columns)) for source in in_text]
        remaining = iter(images)
        return [_with_marks(message, remaining) for message in messages], images


def _refuse_images_as_text(example: Chat | PromptCompletion, has_column: bool) -> None:
    """Such a row is about an image that the model would not see."""
    for message in example.messages if isinstance(example, Chat) else example.as_chat().messages:
        text = message["content"]
        if message["role"] != "user" or not ("<im" in text or "data:image/" in text):
            continue
        if IN_TEXT.search(text):
            raise BadRowError(f"its text holds an image. Move that to an `image` column, and put {TAG} in its place")
        if not (has_column or message.get("images")) and (text.startswith(TAG) or text.endswith(TAG)):
            raise BadRowError(f"its text has an {TAG}, and it has no image. Name the column with --image_columns")


def with_implied_sides(cells: Cells, images: int, meanings: Collection[str]) -> tuple[Cells, list[str]]:
    """Beside an image, a row needs no prompt, and a label or a caption is its answer. Also return that column."""
    by_key = {column_key(name): name for name in cells}
    answers = [] if "output" in meanings else [by_key[key] for key in ANSWER_COLUMNS if key in by_key][:1]
    cells = {"completion" if name in answers else name: cell for name, cell in cells.items()}
    if set(meanings).isdisjoint(PROMPT_INPUTS):
        cells["prompt"] = TAG * images
    return cells, answers


def _with_slots(messages: list[Message], count: int) -> list[Message]:
    """The columns' images go where the tags are, or else before the first question."""
    slotted = [_tags_as_slots(message) if message["role"] in ("user", "tool") else message for message in messages]
    if not count or any(None in message.get("images", ()) for message in slotted):
        return slotted
    for index, message in enumerate(slotted):
        if message["role"] == "user":
            images = [*[None] * count, *message.get("images", ())]
            slotted[index] = message | {"content": SLOT * count + message["content"], "images": images}
            break
    return slotted


def _tags_as_slots(message: Message) -> Message:
    in_text = iter(message.get("images", ()))
    images = [
        next(in_text, None) if place == SLOT else None for place in re.findall(f"{SLOT}|{TAG}", message["content"])
    ]
    return message | {"content": TAGS.sub(SLOT, message["content"]), "images": images}


def _with_marks(message: Message, images: Iterator[Image]) -> Message:
    content = message["content"]
    for _ in message.get("images", ()):
        content = content.replace(SLOT, next(images).mark, 1)
    return {key: value for key, value in message.items() if key != "images"} | {"content": content}
