"""Make an example from a row's parts: a chat, a prompt with its completion, a text, or ready-made tokens.

`parts` are the row's cells by their meaning. What an example leaves out is added to `unused`.
"""

import re
import string
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainer.data.formats.cell_text import as_text, as_text_or_json
from trainer.data.formats.messages import (
    IMAGE_PARTS,
    PRINTED_MESSAGES,
    TEXT_PARTS,
    Chat,
    Message,
    is_message,
    paragraphs,
    parse_cell,
    read_message,
    read_messages,
    read_system,
    read_tools,
)
from trainer.data.images.image import Image
from trainer.data.readers.rows import BadRowError, Cell, Cells, Passage, as_list, without_nulls
from trainer.data.store.examples import IGNORED

LETTERS = string.ascii_uppercase
PROMPT_MEANINGS = ("instruction", "prompt", "question")
PROMPT_INPUTS = (*PROMPT_MEANINGS, "input", "messages")  # A row that has any of these meanings has a prompt.
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


@dataclass
class PromptCompletion:
    instruction: str
    input: str
    output: str
    system: str = ""
    options: int = 0  # How many a multiple-choice question has.
    template_kwargs: Cells | None = None
    images: Sequence[Image] = ()  # Those whose marks are in its question.

    @property
    def question(self) -> str:
        return paragraphs(self.instruction, self.input)

    def as_chat(self) -> Chat:
        messages = [{"role": "user", "content": self.question}, {"role": "assistant", "content": self.output}]
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        return Chat(messages, images=self.images)


@dataclass
class Pretokenized:
    ids: array
    trained: bytes  # The loss mask.


Example = Chat | PromptCompletion | Passage | Pretokenized


def make(dataset_format: str, parts: Cells, answer_format: str | None, unused: Cells) -> Example:
    if dataset_format == "passage":
        return parts["passage"]
    if dataset_format == "text":
        return Passage(as_text(parts["text"], "text"), is_last=True)
    if dataset_format == "tokens":
        return _pretokenized(parts)
    example: Chat | PromptCompletion
    if dataset_format == "choice":
        example = _multiple_choice(parts, answer_format)
    elif dataset_format == "pair":
        example = _prompt_completion(parts, unused)
    else:
        messages = read_messages(parts["messages"], "messages", unused)
        if "output" in parts:
            messages = _with_completion(messages, decode_cell(parts["output"], "completion"), unused)
        example = _chat(messages, parts, unused)
    if reasoning := as_text(parts.get("reasoning_content"), "reasoning_content"):
        example = to_chat(example)
        example.messages[-1] = {"reasoning": reasoning} | example.messages[-1]
    if kwargs := parse_cell(parts.get("chat_template_kwargs"), "chat_template_kwargs"):
        if not isinstance(kwargs, dict):
            raise BadRowError('`chat_template_kwargs` must be an object, such as {"enable_thinking": false}')
        example.template_kwargs = without_nulls(kwargs)
    return example


def to_chat(example: Chat | PromptCompletion) -> Chat:
    return example.as_chat() if isinstance(example, PromptCompletion) else example


def require_prompt(example: Example) -> None:
    """A completion of nothing would teach the model to say it unasked."""
    lacks_prompt = False
    if isinstance(example, PromptCompletion):
        lacks_prompt = not example.question.strip() and bool(example.output.strip())
    elif isinstance(example, Chat):
        lacks_prompt = _lacks_prompt(example.messages)
    if lacks_prompt:
        raise BadRowError("its prompt is empty. Fill it in, or remove the row")


def _lacks_prompt(messages: list[Message]) -> bool:
    has_prompt = False
    has_completion = False
    has_empty_user_turn = False
    for message in messages:
        if message["role"] == "assistant":
            if message["content"] or len(message) > 2:  # It may hold only reasoning or tool calls.
                has_completion = True
        elif message["content"].strip():
            has_prompt = True
        elif message["role"] == "user":
            has_empty_user_turn = True
    return has_completion and (has_empty_user_turn or not has_prompt)


def holds_messages(value: object) -> bool:
    """Whether this is a message or a list of them."""
    first = value[0] if isinstance(value, list) and value else None
    return is_message(first or value) or (isinstance(first, dict) and first.keys() >= {"role", "content"})


def decode_cell(value: Cell, name: str) -> Cell:
    """Decode a cell that holds messages as JSON text, or text as a list of content parts."""
    if isinstance(value, str):
        if PRINTED_MESSAGES.match(value):
            return parse_cell(value, name)  # Raises, with advice on the format.
        if LIST_OF_OBJECTS.match(value):
            with suppress(BadRowError):
                parsed = parse_cell(value, name)
                if holds_messages(parsed):
                    return parsed
    elif isinstance(value, list) and value and all(map(_is_text_part, value)):
        return read_message({"role": "user", "content": value})["content"]
    elif name == "prompt" and isinstance(value, list) and any(map(_is_image_part, value)):
        return [{"role": "user", "content": value}]
    return value


def _is_image_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS


# Prompts and completions


def _prompt_completion(parts: Cells, unused: Cells) -> Chat | PromptCompletion:
    """The example is a chat if either side holds messages, or if the row has a history or tools."""
    prompt = decode_cell(next((parts[meaning] for meaning in PROMPT_MEANINGS if meaning in parts), None), "prompt")
    context = parts.get("input")
    completion = decode_cell(parts["output"], "completion")
    if "question" in parts and isinstance(completion, list) and not _has_object(completion):
        raise BadRowError("`answer` holds a list, which may mean several right answers. Write one, as a string")
    if prompt is None and isinstance(context, dict) and "messages" in context:  # OpenAI's preference pairs.
        parts = {"tools": context.get("tools")} | parts
        prompt = context["messages"]
        context = None
    elif prompt is None and holds_messages(context):
        prompt = context
        context = None
    if isinstance(prompt, list) and (not prompt or _has_object(prompt)):
        if context:
            unused["input"] = context
        messages = read_messages(prompt, "prompt", unused)
        return _chat(_with_completion(messages, completion, unused), parts, unused)

    completes_with_messages = holds_messages(completion)
    example = PromptCompletion(
        as_text_or_json(prompt, "prompt"),
        as_text_or_json(context, "input"),
        "" if completes_with_messages else as_text_or_json(completion, "output"),
        read_system(parts.get("system")),
    )
    history = parse_cell(parts.get("history"), "history") or []
    if not history and not completes_with_messages and not read_tools(parts.get("tools")):
        return example
    return _chat(_after_history(history, example, completion, unused), parts, unused)


def _has_object(items: list[Cell]) -> bool:
    return any(isinstance(item, dict) for item in items)


def _after_history(history: Cell, example: PromptCompletion, completion: Cell, unused: Cells) -> list[Message]:
    """`history` holds messages, which are context, or [question, answer] pairs, whose answers train."""
    if isinstance(history, list) and holds_messages(history):
        prompt = [*read_messages(history, "history", unused), {"role": "user", "content": example.question}]
        return _with_completion(prompt, completion, unused)
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadRowError("`history` must be a list of [question, answer] pairs")
    turns = []
    for question, answer in (*history, (example.question, example.output)):
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    messages = read_messages(turns, "history")
    if holds_messages(completion):
        return _with_completion(messages[:-1], completion, unused)
    return messages


def _with_completion(prompt: list[Message], cell: Cell, unused: Cells) -> list[Message]:
    """Append the completion in `cell`. No message of the prompt is trained, not even an assistant's."""
    if holds_messages(cell):
        completion = read_messages(as_list(cell), "completion", unused)
    else:
        completion = [{"role": "assistant", "content": as_text_or_json(cell, "completion")}]
    # Preference data often repeats the prompt in each completion, or the chosen completion in the messages.
    if prompt[-1] == completion[-1] and len(prompt) > 1:
        prompt = prompt[:-1]
    if completion[: len(prompt)] == prompt:
        completion = completion[len(prompt) :]
    elif len(prompt) == 1 and any(message["content"] == prompt[0]["content"] for message in completion[:-1]):
        return completion
    context = [message | {"weight": 0} for message in prompt]
    if completion and context[-1]["role"] == "assistant" == completion[0]["role"] and "tool_calls" not in context[-1]:
        context[-1]["prefix"] = True
    return context + completion


def _chat(messages: list[Message], parts: Cells, unused: Cells) -> Chat:
    system = read_system(parts.get("system"))
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system and messages[0]["content"] != system:
        unused["system"] = system
    return Chat(messages, read_tools(parts.get("tools")))


# Multiple choice


def _multiple_choice(parts: Cells, answer_format: str | None) -> PromptCompletion:
    labels, texts = _read_options(parts["options"])
    index = _answer_index(as_text(parts["output"], "answer").strip(), labels, texts, answer_format)
    prompt = paragraphs(
        as_text(parts.get("input"), "input"),
        as_text(parts["question"], "question"),
        "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)),
        "Answer with the letter.",
    )
    return PromptCompletion(prompt, "", LETTERS[index], read_system(parts.get("system")), len(texts))


def _read_options(cell: Cell) -> tuple[list[str], list[str]]:
    """Return the options' labels and their texts."""
    options = parse_cell(cell, "options")
    if isinstance(options, dict) and set(options) == {"label", "text"}:
        options = dict(zip(options["label"], options["text"], strict=False))
    elif isinstance(options, dict):
        options = without_nulls(options)
    if not isinstance(options, dict | list) or not 2 <= len(options) <= len(LETTERS):
        raise BadRowError(f"`options` must be a list or an object with 2 to {len(LETTERS)} entries")
    if isinstance(options, list):
        options = dict(zip(LETTERS, options, strict=False))
    return [str(label).upper() for label in options], [as_text(text, "options") for text in options.values()]


def _answer_index(answer: str, labels: list[str], texts: list[str], answer_format: str | None) -> int:
    spellings = {
        "letter": labels,
        "text": [text.strip() for text in texts],
        "index": [str(index) for index in range(len(texts))],
        "number": [str(index + 1) for index in range(len(texts))],
    }
    if answer_format:
        formats = [answer_format]
    elif labels[0].isdigit():  # A number then means the label, and not a position.
        formats = ["letter", "text"]
    else:
        formats = ["letter", "text", "index"]
    indices = {}
    for name in formats:
        written = answer.upper() if name == "letter" else answer
        if written in spellings[name]:
            indices[name] = spellings[name].index(written)
    if len(set(indices.values())) > 1:
        meanings = " and ".join(f"option {LETTERS[index]} by its {name}" for name, index in indices.items())
        flags = " or ".join(f"--answer_format {name}" for name in indices)
        raise BadRowError(f"the answer {answer!r} is ambiguous: it is {meanings}. Give {flags}")
    if not indices:
        fix = "Give its letter, its text or its index from 0 (from 1 with --answer_format number)"
        if answer_format:
            fix = f"With --answer_format {answer_format} it must be an option's {answer_format}"
        raise BadRowError(f"the answer {answer!r} is not among the options. {fix}")
    return next(iter(indices.values()))


# Ready-made tokens


def _pretokenized(parts: Cells) -> Pretokenized:
    lists = {name: _integers(value, name) for name, value in parts.items() if value not in (None, "")}
    seq_lengths = lists.pop("seq_lengths", [])
    ids = lists.get("input_ids", [])
    for name, values in lists.items():
        if len(values) != len(ids):
            raise BadRowError(f"`{name}` has {len(values)} entries and `input_ids` {len(ids)}. Give one for each token")
    if not all(0 <= token < 1 << 31 for token in ids):
        raise BadRowError("`input_ids` holds a number that is no token id. Only `labels` may hold -100")
    labels = lists.get("labels", ids)
    attention_mask = lists.get("attention_mask", [1] * len(ids))
    unpadded = [index for index, is_token in enumerate(attention_mask) if is_token]
    if any(labels[index] not in (IGNORED, ids[index]) for index in unpadded):
        raise BadRowError("`labels` differs from `input_ids`. Each must be its token's id or -100, not shifted")
    position_ids = lists.get("position_ids", range(len(ids)))
    signs_of_packing = {
        "attention_mask": max(lists.get("attention_mask", ()), default=0) > 1,
        "position_ids": any(position_ids[index] == 0 for index in unpadded[1:]),
        "seq_lengths": len(seq_lengths) > 1,
    }
    for name, is_packed in signs_of_packing.items():
        if is_packed:
            raise BadRowError(f"`{name}` shows several packed examples. Give each a row, and use --packing")
    masks = [lists[name] for name in MASKS if name in lists]
    trained = bytes(labels[index] != IGNORED and all(mask[index] for mask in masks) for index in unpadded)
    return Pretokenized(array("i", [ids[index] for index in unpadded]), trained)


def _integers(value: Cell, name: str) -> list[int]:
    values = parse_cell(value, name)
    if not isinstance(values, list) or not all(isinstance(item, int) for item in values):
        raise BadRowError(f"`{name}` must be a list of whole numbers")
    return values
