"""The prompts that an export is checked on: the user's rows, or built-in ones."""

import re
from dataclasses import dataclass, field

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.formats.messages import Message
from trainer.data.images import shapes
from trainer.data.images.image import TAG, Image, ids_among
from trainer.data.store import kinds
from trainer.data.store.examples import Examples
from trainer.errors import UsageError
from trainer.export import prompt_layout
from trainer.inference.prompt_format import PromptFormat, assistant, system, user

IMAGE_CASES = 4
QUESTIONS = (
    "What is the capital of France?",
    "Name three colours.",
    "What is 12 + 30? Answer with the number.",
    "Translate into English: Grüße aus Köln.",
    'Which value has "a" in {"a": 1, "b": [2, 3]}?',
    "Say hello in one sentence.",
)
CHATS = (
    [user(QUESTIONS[0])],
    [system("Be brief."), user("Two lines:\n\tcafé, 東京 and 3.14159")],
    [user(QUESTIONS[1]), assistant("Red, green, blue."), user("Two more?"), assistant("Pink, grey."), user("Thanks!")],
    [system("Be brief."), user(QUESTIONS[2]), assistant("42"), user("And doubled?")],
)


@dataclass(frozen=True)
class Case:
    messages: list[Message]
    prompt: list[int]  # As training tokenized it.
    reference: list[int] = field(default_factory=list)
    options: int = 0  # Of a multiple-choice question.


def built_in(prompt_format: PromptFormat, limit: int) -> list[Case]:
    chats = [[user(question)] for question in QUESTIONS[: limit or None]]
    return [Case(chat, prompt_format.ids(chat)) for chat in chats]


def from_rows(examples: Examples, dataset: Dataset, limit: int) -> list[Case]:
    """The first `limit` of the examples that have a prompt. A limit of 0 takes all. See `of_text` and `of_images`."""
    examples = kinds.preferred(examples)
    cases = []
    for position in np.flatnonzero(examples.index["completion_start"])[: limit or None].tolist():
        ids = examples[position].ids.tolist()
        start, end, options = examples.index[position][["completion_start", "completion_end", "options"]]
        prompt = dataset.originals.of(examples, position).prompt if dataset.originals else None
        messages = [user(prompt)] if isinstance(prompt, str) else prompt or []
        cases.append(Case(messages, ids[:start], ids[start:end], int(options)))
    if not cases:
        raise UsageError("The rows to check with have no prompts: they are plain text, or cut by max_length.")
    return cases


def of_text(cases: list[Case]) -> list[Case]:
    return [case for case in cases if not ids_among(case.prompt)]


def of_images(cases: list[Case], prompt_format: PromptFormat) -> list[Case]:
    """A few of those with images, or else a drawn picture. Their messages have the images' marks."""
    processor = prompt_format.formatter.images
    assert processor
    chats = []
    for case in cases:
        images = [processor.library[image_id] for image_id in ids_among(case.prompt)]
        tags = sum(message["content"].count(TAG) for message in case.messages)
        if images and tags == len(images) and prompt_layout.is_plain(case.messages):
            chats.append((case.messages, images))
        if len(chats) == IMAGE_CASES:
            break
    chats = chats or [([user(f"{TAG}What is in this picture?")], [shapes.example()])]
    return [_with_marks(messages, images, prompt_format) for messages, images in chats]


def _with_marks(messages: list[Message], images: list[Image], prompt_format: PromptFormat) -> Case:
    assert prompt_format.formatter.images
    prompt_format.formatter.images.library.loose |= {image.id: image for image in images}
    marks = (image.mark for image in images)
    marked = [message | {"content": re.sub(TAG, lambda _: next(marks), message["content"])} for message in messages]
    return Case(marked, prompt_format.ids(marked))
